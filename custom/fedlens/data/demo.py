"""Demo data, for a simulation without files."""

import numpy as np
import pandas as pd

from fedlens.federation.site import DemoShare

TARGET = "diagnosis"
DESCRIPTION = "the Wisconsin breast cancer table that scikit-learn ships (Wolberg, Mangasarian and Street)"


def demo_table() -> pd.DataFrame:
    from sklearn.datasets import load_breast_cancer

    cancer = load_breast_cancer()
    # Labels, not codes: scikit-learn codes benign as 1, which would make it the positive class.
    return pd.DataFrame(cancer.data, columns=cancer.feature_names).assign(
        **{TARGET: cancer.target_names[cancer.target]}
    )


def outside_rows() -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """For a private demo: 50 public rows, a fifth as test rows that stay outside the run, and the sites' rows."""
    table = demo_table()
    shuffled = table.iloc[np.random.default_rng(0).permutation(len(table))]
    return shuffled[:50], shuffled[50 : 50 + len(table) // 5], shuffled[50 + len(table) // 5 :]


def demo_share(share: DemoShare, private: bool) -> pd.DataFrame:
    return (outside_rows()[2] if private else demo_table()).iloc[share.index :: share.sites]

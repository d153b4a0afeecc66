"""Demo data, for a simulation without files."""

import pandas as pd

TARGET = "diagnosis"
DESCRIPTION = "the Wisconsin breast cancer table that scikit-learn ships (Wolberg, Mangasarian and Street)"


def demo_table() -> pd.DataFrame:
    from sklearn.datasets import load_breast_cancer

    cancer = load_breast_cancer()
    # Labels, not codes: scikit-learn codes benign as 1, which would make it the positive class.
    return pd.DataFrame(cancer.data, columns=cancer.feature_names).assign(
        **{TARGET: cancer.target_names[cancer.target]}
    )

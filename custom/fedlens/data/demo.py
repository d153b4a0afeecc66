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


def card_table() -> pd.DataFrame:
    """Synthetic transactions. Fraud comes in three patterns, each of which shifts a few of the components."""
    rng, rows = np.random.default_rng(0), 30_000
    fraud = rng.random(rows) < 0.008
    patterns = rng.normal(0, 3, (3, 28)) * (rng.random((3, 28)) < 0.2)
    shifts = patterns[rng.integers(3, size=rows)] * (fraud * rng.uniform(0.3, 1.3, rows))[:, None]
    components = (rng.standard_t(8, (rows, 28)) + shifts) * np.geomspace(1.8, 0.3, 28)
    table = pd.DataFrame(components.round(5), columns=[f"V{number}" for number in range(1, 29)])
    table.insert(0, "Time", np.sort(rng.integers(0, 172_800, rows)))
    return table.assign(Amount=rng.lognormal(3 + 0.5 * fraud, 1.4).round(2), Class=fraud.astype(int))


def demo_share(share: DemoShare, private: bool = False) -> pd.DataFrame:
    table = card_table() if share.job == "fraud_fedavg" else outside_rows()[2] if private else demo_table()
    return table.iloc[share.index :: share.sites]

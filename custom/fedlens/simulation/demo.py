"""Demo data, for a simulation without files."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.explain.forest import Node, forest_of
from fedlens.federation.site import DemoShare
from fedlens.files import write_folder
from fedlens.recommender.catalogue import generated_catalogue, genres_of
from fedlens.recommender.generator import generate_users
from fedlens.tables.outside.models import Column
from fedlens.tables.outside.tree_files import TreesFile

CANCER_TARGET = "diagnosis"
CANCER = "the Wisconsin breast cancer table that scikit-learn ships (Wolberg, Mangasarian and Street)"


def cancer_table() -> pd.DataFrame:
    from sklearn.datasets import load_breast_cancer

    cancer = load_breast_cancer()
    # Labels, not codes: scikit-learn codes benign as 1, which would make it the positive class.
    return pd.DataFrame(cancer.data, columns=cancer.feature_names).assign(
        **{CANCER_TARGET: cancer.target_names[cancer.target]}
    )


def outside_rows() -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Divide a private demo's table: 50 public rows, a fifth as test rows outside the run, and the sites' rows."""
    table = cancer_table()
    shuffled = table.iloc[np.random.default_rng(0).permutation(len(table))]
    return shuffled[:50], shuffled[50 : 50 + len(table) // 5], shuffled[50 + len(table) // 5 :]


def card_table() -> pd.DataFrame:
    """Return synthetic transactions. Fraud comes in three patterns, each of which shifts a few of the components."""
    rng, rows = np.random.default_rng(0), 30_000
    fraud = rng.random(rows) < 0.008
    patterns = rng.normal(0, 3, (3, 28)) * (rng.random((3, 28)) < 0.2)
    shifts = patterns[rng.integers(3, size=rows)] * (fraud * rng.uniform(0.3, 1.3, rows))[:, None]
    components = (rng.standard_t(8, (rows, 28)) + shifts) * np.geomspace(1.8, 0.3, 28)
    table = pd.DataFrame(components.round(5), columns=[f"V{number}" for number in range(1, 29)])
    table.insert(0, "Time", np.sort(rng.integers(0, 172_800, rows)))
    return table.assign(Amount=rng.lognormal(3 + 0.5 * fraud, 1.4).round(2), Class=fraud.astype(int))


def _write_rows(table: pd.DataFrame, path: Path, share: DemoShare) -> Path:
    table.iloc[share.index :: share.sites].to_csv(path.with_suffix(".csv"), index=False)
    return path.with_suffix(".csv")


def write_cancer_rows(path: Path, share: DemoShare) -> Path:
    return _write_rows(outside_rows()[2] if share.private else cancer_table(), path, share)


def write_unseen_cancer_rows(path: Path, share: DemoShare) -> Path:
    return _write_rows(outside_rows()[2], path, share)


def demo_trees() -> TreesFile:
    """Return scikit-learn's boosted trees, trained on the rows of the cancer table that no demo site holds."""
    from sklearn.ensemble import GradientBoostingClassifier

    rows = pd.concat(outside_rows()[:2])
    x, y = rows.drop(columns=CANCER_TARGET), rows[CANCER_TARGET] == "malignant"
    model = GradientBoostingClassifier(n_estimators=60, min_samples_leaf=10, init="zero", random_state=0).fit(x, y)
    trees = []
    for tree in (estimator.tree_ for estimator in model.estimators_[:, 0]):
        children = zip(tree.children_left, tree.children_right, strict=True)
        values = tree.value.ravel()
        splits = zip(
            model.learning_rate * values, tree.feature, children, np.nextafter(tree.threshold, np.inf), strict=True
        )
        nodes = [Node(value, 0, max(feature, -1), pair, threshold) for value, feature, pair, threshold in splits]
        trees.append((0, nodes, 0))
    return TreesFile("scikit-learn", "binary", [Column(name=name) for name in x.columns], forest_of(np.zeros(1), trees))


def write_card_rows(path: Path, share: DemoShare) -> Path:
    return _write_rows(card_table(), path, share)


def demo_images(share: DemoShare) -> tuple[Array, Array]:
    from sklearn.datasets import load_digits

    digits, own = load_digits(), slice(share.index, None, share.sites)
    return (digits.images[own] * 255 / 16).round().astype(np.uint8), digits.target[own]


def write_demo_images(path: Path, share: DemoShare) -> Path:
    x, y = demo_images(share)
    np.savez(path.with_suffix(".npz"), x=x, y=y)
    return path.with_suffix(".npz")


def write_demo_users(path: Path, share: DemoShare) -> Path:
    items = generated_catalogue()
    users, interactions = generate_users(list(items["item_id"]), *genres_of(items)).share(share.index, share.sites)
    tables = {"users.csv": users, "interactions.csv": interactions}
    write_folder(path, {name: table.to_csv(index=False).encode() for name, table in tables.items()})
    return path

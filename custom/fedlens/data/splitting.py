"""Splitting one table into simulated sites."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import pandas as pd

from fedlens.arrays import Array, seeded
from fedlens.data.holdout import persons
from fedlens.data.profile import FEW_VALUES, named_as_identifier
from fedlens.data.table import Table
from fedlens.errors import FedlensError

Split = Literal["iid", "dirichlet", "skewed"]
MIN_PEOPLE = 16  # so that a site keeps the smallest group after holding rows out
_ALPHA = 0.5


def split_table(table: Table, target: str, group: str | None, sites: int, split: Split, seed: int) -> Array:
    """The site of each row. One person's rows, and duplicates of a row in a table that has few, go to one site."""
    copies = pd.factorize(table.row_hashes())[0]
    units = copies if group is None and copies.max() >= len(table) / 2 else persons(table, group)
    outcome, rng = _ordinal(table, target), seeded("split", seed)
    return assign(units, outcome, lambda: _skewing_feature(table, target, group), sites, split, rng)


def assign(
    units: Array, outcome: Array, feature: Callable[[], Array], sites: int, split: Split, rng: np.random.Generator
) -> Array:
    """The site of each row. Rows of one of `units` go together, by the `outcome` and the `feature` of the first."""
    _, first, unit_of_row = np.unique(units, return_index=True, return_inverse=True)
    if len(first) < MIN_PEOPLE * sites:
        raise FedlensError(f"{len(first)} people are too few for {sites} sites of {MIN_PEOPLE}. Lower --sites.")
    if split == "iid":
        assigned = rng.permutation(len(first)) % sites
    elif split == "dirichlet":
        assigned = dirichlet(outcome[first], sites, rng)
    else:
        assigned = skewed(outcome[first], feature()[first], sites, rng)
    return np.asarray(assigned[unit_of_row])


def dirichlet(outcome: Array, sites: int, rng: np.random.Generator) -> Array:
    """Each class, or each fifth of a continuous target, is shared out in Dirichlet(0.5) proportions."""
    classes = outcome if len(np.unique(outcome)) <= FEW_VALUES else np.floor(5 * _ranks(outcome))
    assigned = np.empty(len(outcome), int)
    for label in np.unique(classes):
        rows = classes == label
        assigned[rows] = rng.choice(sites, rows.sum(), p=rng.dirichlet([_ALPHA] * sites))
    while (sizes := np.bincount(assigned, minlength=sites)).min() < MIN_PEOPLE:
        assigned[rng.choice(np.flatnonzero(assigned == sizes.argmax()))] = sizes.argmin()
    return assigned


def skewed(outcome: Array, feature: Array, sites: int, rng: np.random.Generator) -> Array:
    """Skew in quantity, label and one feature.

    Rows are sorted by the rank of the target plus that of the feature (reversed if it falls as the target rises)
    plus Gaussian noise of 0.25, with ranks in [0, 1]. They are then cut into sites whose sizes run from 1 to 4.
    """
    by_outcome, by_feature = _ranks(outcome), _ranks(feature)
    direction = 1 if np.dot(by_outcome - 0.5, by_feature - 0.5) >= 0 else -1
    order = np.argsort(by_outcome + direction * by_feature + rng.normal(0, 0.25, len(outcome)))
    shares = rng.permutation(np.linspace(1, 4, sites))
    spare = len(outcome) - MIN_PEOPLE * sites
    ends = np.round(np.cumsum(MIN_PEOPLE + spare * shares / shares.sum()))
    assigned = np.empty(len(outcome), int)
    assigned[order] = np.searchsorted(ends, np.arange(len(outcome)), side="right")
    return assigned


def _ranks(values: Array) -> Array:
    return np.asarray((pd.Series(values).rank().to_numpy() - 0.5) / len(values))


def _ordinal(table: Table, name: str) -> Array:
    parsed = table.parse(name)
    if np.isfinite(parsed.values).sum() > parsed.text.sum():
        return np.nan_to_num(parsed.values, nan=np.nanmedian(parsed.values))
    labels = table.labels(name)
    return labels.mapped(np.argsort(np.argsort([label.casefold() for label in labels.names])), -1)


def _skewing_feature(table: Table, target: str, group: str | None) -> Array:
    """The first numeric column that is no identifier."""
    for name in table.names:
        if (
            name not in (target, group)
            and not named_as_identifier(name)
            and np.isfinite(table.parse(name).values).any()
        ):
            return _ordinal(table, name)
    return np.zeros(len(table))

"""Assigning rows, images or users to simulated sites."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from fedlens.arrays import Array, seeded
from fedlens.errors import FedlensError
from fedlens.tables.columns.profile import FEW_VALUES

Split = Literal["iid", "dirichlet", "skewed"]
MIN_PEOPLE = 16  # so that a site keeps the smallest group after holding rows out
_ALPHA = 0.5


@dataclass(frozen=True)
class Cut:
    """A request to divide the pooled data at `path` among simulated `sites`, into files in `folder`."""

    path: Path
    sites: Sequence[str]
    split: Split
    folder: Path
    seed: int


def assign(units: Array, outcome: Array, feature: Callable[[], Array], cut: Cut) -> Array:
    """The site of each row. Rows of one of `units` go together, by the `outcome` and the `feature` of the first."""
    sites, rng = len(cut.sites), seeded("split", cut.seed)
    _, first, unit_of_row = np.unique(units, return_index=True, return_inverse=True)
    if len(first) < MIN_PEOPLE * sites:
        raise FedlensError(f"{len(first)} people are too few for {sites} sites of {MIN_PEOPLE}. Lower --sites.")
    if cut.split == "iid":
        assigned = rng.permutation(len(first)) % sites
    elif cut.split == "dirichlet":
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

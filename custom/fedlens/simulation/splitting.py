"""Assigning people to simulated sites, and splitting images or a recommender's users that way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from fedlens.arrays import Array, Rng, seeded
from fedlens.errors import FedlensError
from fedlens.files import write_folder
from fedlens.images.patients import owners, refuse_repeats
from fedlens.images.pictures import ImageSource
from fedlens.images.reading import SHARE, read_images, write_share
from fedlens.reading import label_key
from fedlens.recommender.catalogue import read_catalogue
from fedlens.recommender.folder import USUAL, Layout, table_file
from fedlens.recommender.users import ages, has_age_bands, read_records
from fedlens.tables.columns.profile import FEW_VALUES

Split = Literal["iid", "dirichlet", "skewed"]
MIN_PEOPLE = 16  # so that a site keeps the smallest group after holding rows out
_ALPHA = 0.5
_THUMBNAIL = 64  # pixels


@dataclass(frozen=True)
class Cut:
    """A request to divide the pooled data at `path` among simulated `sites`, into files in `folder`."""

    path: Path
    sites: Sequence[str]
    split: Split
    folder: Path
    seed: int


def assign(units: Array, outcome: Array, feature: Callable[[], Array], cut: Cut) -> Array:
    """Return the site of each row. The rows of a unit go together, by the `outcome` and `feature` of its first."""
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


def dirichlet(outcome: Array, sites: int, rng: Rng) -> Array:
    """Each class, or each fifth of a continuous target, is shared out in Dirichlet(0.5) proportions."""
    classes = outcome if len(np.unique(outcome)) <= FEW_VALUES else np.floor(5 * _ranks(outcome))
    assigned = np.empty(len(outcome), int)
    for label in np.unique(classes):
        rows = classes == label
        assigned[rows] = rng.choice(sites, rows.sum(), p=rng.dirichlet([_ALPHA] * sites))
    while (sizes := np.bincount(assigned, minlength=sites)).min() < MIN_PEOPLE:
        assigned[rng.choice(np.flatnonzero(assigned == sizes.argmax()))] = sizes.argmin()
    return assigned


def skewed(outcome: Array, feature: Array, sites: int, rng: Rng) -> Array:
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


def split_images(cut: Cut, source: ImageSource) -> dict[str, Path]:
    """The feature by which skewed sites differ is brightness. A patient's images, or an image's copies, go together."""
    images = read_images(cut.path, source.model_copy(update={"side": _THUMBNAIL}))
    if source.group is None:  # once they are spread over the sites, no site might see it
        refuse_repeats(images)
    order = images.labels.mapped(np.argsort(np.argsort([label_key(name) for name in images.labels.names])), -1)
    assigned = assign(owners(images, source.group), order, lambda: np.array([one.mean() for one in images.pixels]), cut)
    files = {site: cut.folder / f"{site}{SHARE}" for site in cut.sites}
    for number, path in enumerate(files.values()):
        write_share(path, cut.path, images, np.flatnonzero(assigned == number), first=not number)
    return files


def split_users(cut: Cut, layout: Layout) -> dict[str, Path]:
    """Sites hold different users. Uneven splits go by age, and skewed ones also by how active a user is."""
    records = read_records(cut.path, layout)
    everyone = np.arange(len(records.users))
    activity = np.bincount(records.user_of[records.user_of >= 0], minlength=len(everyone))
    age = records.users.labels("age").codes if has_age_bands(records.users) else np.nan_to_num(ages(records.users))
    assigned = assign(everyone, age, lambda: activity, cut)
    for number, site in enumerate(cut.sites):
        users = records.users.frame[assigned == number].to_parquet(index=False)
        interactions = records.interactions.frame[assigned[records.user_of] == number].to_parquet(index=False)
        write_folder(cut.folder / site, {"users.parquet": users, "interactions.parquet": interactions})
    return {site: cut.folder / site for site in cut.sites}


def united_catalogue(folders: Sequence[Path], scratch: Path, layout: Layout = USUAL) -> Path | None:
    """Return the items tables of all simulated sites, as one."""
    files = [file for folder in folders if (file := table_file(folder, "items", layout))]
    if not files:
        return None
    items = pd.concat(read_catalogue(file, layout) for file in files)
    items.drop_duplicates("item_id").to_parquet(scratch / "items.parquet", index=False)
    return scratch / "items.parquet"

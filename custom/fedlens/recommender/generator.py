"""The paper's synthetic users: ten demographic classes, each with its preferred genres."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from fedlens.arrays import Array, seeded
from fedlens.errors import FedlensError

_PLACES_AND_AGES = [("urban", 18, 35), ("rural", 18, 35), ("urban", 45, 70), ("rural", 45, 70), ("remote", 18, 70)]
CLASSES = [(gender, *group) for gender, group in product("FM", _PLACES_AND_AGES)]
"""Gender, location, and the least and greatest age. Those who live remotely are each gender's outliers."""

_COMMON_GENRES = 12
_LOYALTY = 0.9  # the share of a user's positives that have a preferred genre


@dataclass(frozen=True)
class Generated:
    users: pd.DataFrame
    interactions: pd.DataFrame
    preferred: list[tuple[str, ...]]  # by class

    def share(self, index: int, sites: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return one site's users and their interactions."""
        users = self.users.iloc[index::sites].drop(columns="class")
        return users, self.interactions[self.interactions["user_id"].isin(users["user_id"])]


def generate_users(
    ids: Sequence[str], genres: Sequence[str], flags: Array, users: int = 2000, negatives: float = 1.0, seed: int = 0
) -> Generated:
    """`flags` is `(items, genres)`. Each user has 5 to 50 positives, and `negatives` times as many with label 0."""
    if len(genres) < 3 or len(ids) < 20:
        raise FedlensError("To generate users, the catalogue needs at least 20 items and 3 genres.")
    rng = seeded("users", seed)
    common = np.argsort(-flags.sum(axis=0), kind="stable")[:_COMMON_GENRES]
    tastes = [rng.choice(common, 2, replace=False) for _ in CLASSES]
    kinds, people, rows = rng.integers(len(CLASSES), size=users), [], []
    for number, kind in enumerate(kinds, 1):
        gender, location, youngest, oldest = CLASSES[kind]
        people.append((f"synthetic-{number}", gender, rng.integers(youngest, oldest + 1), location, kind + 1))
        liked = (flags[:, tastes[kind]] / flags[:, tastes[kind]].sum(axis=0)).mean(axis=1)
        count = min(int(rng.integers(5, 51)), len(ids) // 4)
        chosen = rng.choice(len(ids), count, replace=False, p=_LOYALTY * liked + (1 - _LOYALTY) / len(ids))
        others = rng.permutation(np.setdiff1d(np.flatnonzero(liked == 0), chosen))[: round(negatives * count)]
        rows += [(people[-1][0], ids[item], label) for label, items in ((1, chosen), (0, others)) for item in items]
    return Generated(
        pd.DataFrame(people, columns=["user_id", "gender", "age", "location", "class"]),
        pd.DataFrame(rows, columns=["user_id", "item_id", "label"]),
        [tuple(genres[genre] for genre in taste) for taste in tastes],
    )

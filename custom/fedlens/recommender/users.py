"""A site's users and interactions, and how they become the towers' inputs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data import TEST, TRAIN, VALIDATION, Categorical
from fedlens.data.holdout import uniform_draws
from fedlens.errors import FedlensError, Refusal
from fedlens.reading import Table, label_key
from fedlens.recommender.folder import read_named_table, table_file
from fedlens.recommender.item_vectors import Items

_GENDERS = {**dict.fromkeys(["f", "female", "w", "woman", "0"], 0.0), **dict.fromkeys(["m", "male", "man", "1"], 1.0)}
_OLDEST = 110


def ages(users: Table) -> Array:
    """An impossible age counts as missing."""
    values = users.numbers("age") if "age" in users else np.full(len(users), np.nan)
    return np.where((values >= 0) & (values <= _OLDEST), values, np.nan)


class UserInputs(Section):
    """The paper codes gender as 0 or 1, and a location as its place in a list.

    `centred` inputs are ±1 for gender, without which it could never be a reason for a woman, and one for each
    location. A missing field is then zero.
    """

    ages: tuple[float, float]
    locations: tuple[str, ...]
    centred: bool

    @property
    def names(self) -> list[str]:
        return ["gender", "age", *([f"location:{name}" for name in self.locations] if self.centred else ["location"])]

    def encode(self, users: Table) -> Array:
        gender, place = np.full(len(users), 0.5), np.full(len(users), len(self.locations))
        if "gender" in users:
            labels = users.labels("gender")
            gender = labels.mapped(np.array([_GENDERS.get(label_key(name), 0.5) for name in labels.names]), 0.5)
        if "location" in users:
            place = Categorical(name="location", categories=self.locations).codes(users)
        age = np.nan_to_num(((ages(users) - self.ages[0]) / (self.ages[1] - self.ages[0])).clip(0, 1), nan=0.5)
        if self.centred:
            columns = [2 * gender - 1, 4 * age - 2, place[:, None] == np.arange(len(self.locations))]
        else:
            columns = [gender, age, np.where(place < len(self.locations), place / max(len(self.locations) - 1, 1), 0.5)]
        return np.column_stack(columns).astype(np.float32)


@dataclass(frozen=True)
class Records:
    """`users` has a row for each user, also for one who is only in `interactions`."""

    users: Table
    interactions: Table
    user_of: Array  # for each interaction, a row of `users`, or -1

    @classmethod
    def joined(cls, users: Table | None, interactions: Table) -> "Records":
        active = interactions.labels("user_id")
        frame = users.frame.drop_duplicates() if users else pd.DataFrame({"user_id": pd.Series([], dtype="str")})
        frame = frame.rename(columns={users.resolve("user_id"): "user_id"}) if users else frame
        keys = pd.Index(frame["user_id"].map(label_key))
        if keys.has_duplicates:
            raise Refusal("bad_tables", detail=f"User '{keys[keys.duplicated()][0]}' has two different rows in users.")
        unlisted = list({label_key(name): name for name in active.names if label_key(name) not in keys}.values())
        if unlisted:
            frame = pd.concat([frame.astype({"user_id": "str"}), pd.DataFrame({"user_id": unlisted})])
        rows = pd.Index(frame["user_id"].map(label_key)).get_indexer(pd.Index(list(map(label_key, active.names))))
        return cls(Table(frame.reset_index(drop=True)), interactions, active.mapped(rows, -1))

    def pairs(self, items: Items, threshold: float | None) -> pd.DataFrame:
        """`user`, `item` and `liked`, once for each pair, and without those whose item or outcome is unknown."""
        table, named = self.interactions, self.interactions.labels("item_id")
        outcome = np.ones(len(table))
        if threshold is not None:
            outcome = table.numbers("rating") - threshold
        elif "label" in table:
            outcome = table.numbers("label") - 0.5
        pairs = pd.DataFrame(
            {"user": self.user_of, "item": named.mapped(items.positions(named.names), -1), "liked": outcome >= 0}
        )
        usable = pairs[(pairs["user"] >= 0) & (pairs["item"] >= 0) & np.isfinite(outcome)]
        return usable.groupby(["user", "item"], as_index=False).agg(liked=("liked", "any"))

    def parts(self, pairs: pd.DataFrame, items: Items, seed: int, validation: float, test: float) -> Array:
        """Each user's positives, and their negatives, are held out in these shares, in the order of a hash."""
        users, names = (
            pd.util.hash_array(np.array([label_key(name) for name in ids], object))
            for ids in (self.users.column("user_id"), items.about.ids)
        )
        draws = uniform_draws(users[pairs["user"]] + 3 * names[pairs["item"]], seed)
        order = pd.Series(draws).groupby([pairs["user"], pairs["liked"]])
        place, count = order.rank(method="first").to_numpy(), order.transform("size").to_numpy()
        tested, validated = (
            np.where(count >= 3, np.maximum(np.floor(share * count), share > 0), 0) for share in (test, validation)
        )
        return np.where(place <= tested, TEST, np.where(place <= tested + validated, VALIDATION, TRAIN))


def read_records(folder: Path) -> Records:
    try:
        users, interactions = table_file(folder, "users"), table_file(folder, "interactions")
        if interactions is None:
            raise FedlensError(f"{folder} has no interactions table.")
        return Records.joined(
            read_named_table(users, "user_id") if users else None, read_named_table(interactions, "user_id")
        )
    except FedlensError as error:
        raise Refusal("bad_tables", detail=str(error)) from None

"""A site's users and interactions, and how they become the towers' inputs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data import TEST, TRAIN, VALIDATION, Categorical
from fedlens.data.features import Feature
from fedlens.data.holdout import uniform_draws
from fedlens.errors import FedlensError, Refusal, quoted
from fedlens.reading import Table, label_key
from fedlens.reading.dates import times
from fedlens.recommender.folder import USUAL, Layout, read_named_table, require, table_file
from fedlens.recommender.further import encode_further
from fedlens.recommender.item_vectors import Items

WOMEN = ("f", "female", "w", "woman", "0", "women", "females", "2")
MEN = ("m", "male", "man", "1", "men", "males")
FIELDS = ("gender", "age", "location")
_OLDEST = 110


def ages(users: Table) -> Array:
    """An impossible age counts as missing."""
    values = users.numbers("age") if "age" in users else np.full(len(users), np.nan)
    return np.where((values >= 0) & (values <= _OLDEST), values, np.nan)


def has_age_bands(users: Table) -> bool:
    """Tell whether ages are mostly words, such as 20-30."""
    if "age" not in users:
        return False
    parsed = users.parse("age")
    return users.declared("age").kind == "categorical" or parsed.text.sum() > np.isfinite(parsed.values).sum()


class UserInputs(Section):
    """The paper codes gender as 0 or 1, and a location as its place in a list.

    `centred` inputs are ±1 for gender, without which it could never be a reason for a woman, and one for each
    location. A missing field is then zero.
    """

    ages: tuple[float, float]
    locations: tuple[str, ...]
    centred: bool
    women: tuple[str, ...] = WOMEN[:5]
    men: tuple[str, ...] = MEN[:4]
    absent: tuple[str, ...] = ()  # the `FIELDS` that too few users have in that form
    further: tuple[Feature, ...] = ()  # which may include gender in other words, and bands of age

    @property
    def names(self) -> list[str]:
        names = ["gender", "age", *([f"location:{name}" for name in self.locations] if self.centred else ["location"])]
        for one in self.further:
            names += [
                f"{one.name}:{level}" for level in (one.levels if isinstance(one, Categorical) else range(one.width))
            ]
        return names

    @property
    def groups(self) -> dict[str, Array]:
        """Return the positions of the inputs of each column that users have."""
        owners = ["gender", "age", *["location"] * (len(self.locations) if self.centred else 1)]
        owners = [None if name in self.absent else name for name in owners]  # type: ignore[misc]
        owners += [one.name for one in self.further for _ in range(one.width)]
        return {name: np.flatnonzero(np.array(owners) == name) for name in dict.fromkeys(owners) if name}

    def encode(self, users: Table) -> Array:
        gender, place = np.full(len(users), 0.5), np.full(len(users), len(self.locations))
        if "gender" in users and "gender" not in self.absent:
            labels = users.labels("gender")
            codes = dict.fromkeys(self.women, 0.0) | dict.fromkeys(self.men, 1.0)
            gender = labels.mapped(np.array([codes.get(label_key(name), 0.5) for name in labels.names]), 0.5)
        if "location" in users:
            place = Categorical(name="location", categories=self.locations).codes(users)
        for bands in (
            one for one in self.further if one.name == "age" and isinstance(one, Categorical) and "age" in users
        ):
            if ((bands.codes(users) == len(bands.categories)) & np.isfinite(users.parse("age").values)).mean() > 0.5:
                raise Refusal("bad_tables", detail=f"Ages must be in the model's bands: {quoted(bands.categories)}.")
        years = np.full(len(users), np.nan) if "age" in self.absent else ages(users)
        age = np.nan_to_num(((years - self.ages[0]) / (self.ages[1] - self.ages[0])).clip(0, 1), nan=0.5)
        if self.centred:
            columns = [2 * gender - 1, 4 * age - 2, place[:, None] == np.arange(len(self.locations))]
        else:
            columns = [gender, age, np.where(place < len(self.locations), place / max(len(self.locations) - 1, 1), 0.5)]
        return np.column_stack([*columns, *encode_further(self.further, users)]).astype(np.float32)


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
        frame = frame[frame["user_id"].astype("str").fillna("").str.strip() != ""]
        keys = pd.Index(frame["user_id"].map(label_key))
        if keys.has_duplicates:
            raise Refusal("bad_tables", detail=f"User '{keys[keys.duplicated()][0]}' has two different rows in users.")
        unlisted = list({label_key(name): name for name in active.names if label_key(name) not in keys}.values())
        if len(keys) and active.names and not keys.isin(map(label_key, active.names)).any():
            detail = f"No user_id of the interactions, such as '{active.names[0]}', is in users, which has '{keys[0]}'."
            raise Refusal("bad_tables", detail=detail)
        if unlisted:
            frame = pd.concat([frame.astype({"user_id": "str"}), pd.DataFrame({"user_id": unlisted})])
        rows = pd.Index(frame["user_id"].map(label_key)).get_indexer(pd.Index(list(map(label_key, active.names))))
        return cls(Table(frame.reset_index(drop=True), interactions.reading), interactions, active.mapped(rows, -1))

    def outcomes(self, threshold: float | None) -> Array:
        """Return a number for each interaction: below 0 for a negative, and NaN where it is unknown."""
        table = self.interactions
        if threshold is not None:
            if "rating" not in table:
                advice = "Rename yours or, for training, name it with data.columns.rating."
                raise Refusal("bad_tables", detail=f"The interactions have no 'rating' for data.threshold. {advice}")
            return table.numbers("rating") - threshold
        labels = table.numbers("label", flag=True) if "label" in table else np.ones(len(table))
        if not np.isin(labels[np.isfinite(labels)], (-1, 0, 1)).all():
            advice = "For ratings, set data.columns.rating=label and data.threshold."
            raise Refusal("bad_tables", detail=f"The interactions have a label other than 0 or 1. {advice}")
        return labels - 0.5

    def moments(self, time: str | None) -> Array | float:
        if time and time not in self.interactions:
            raise Refusal("bad_tables", detail=f"The interactions have no column '{time}', which data.time names.")
        return np.nan_to_num(times(self.interactions, time)[0], nan=-np.inf) if time else 0.0

    def pairs(self, items: Items, threshold: float | None, time: str | None = None) -> pd.DataFrame:
        """`user`, `item`, `liked` and the first `time`, once for each pair whose item and outcome are known."""
        named, outcome = self.interactions.labels("item_id"), self.outcomes(threshold)
        pairs = pd.DataFrame(
            {"user": self.user_of, "item": named.mapped(items.positions(named.names), -1), "liked": outcome >= 0}
        )
        pairs["time"] = self.moments(time)
        usable = pairs[(pairs["user"] >= 0) & (pairs["item"] >= 0) & np.isfinite(outcome)]
        return usable.groupby(["user", "item"], as_index=False).agg(liked=("liked", "any"), time=("time", "min"))

    def parts(self, pairs: pd.DataFrame, items: Items, seed: int, validation: float, test: float) -> Array:
        """Each user's positives, and their negatives, are held out in these shares: the latest, and then by a hash."""
        users, names = (
            pd.util.hash_array(np.array([label_key(name) for name in ids], object))
            for ids in (self.users.column("user_id"), items.about.ids)
        )
        draws = uniform_draws(users[pairs["user"]] + 3 * names[pairs["item"]], seed)
        order = pd.Series(np.argsort(np.lexsort([draws, -pairs["time"].to_numpy()]))).groupby(
            [pairs["user"], pairs["liked"]]
        )
        place = order.rank(method="first").to_numpy()
        count = order.transform("size").to_numpy()
        tested, validated = (
            np.where(count >= 3, np.maximum(np.floor(share * count), share > 0), 0) for share in (test, validation)
        )
        return np.where(place <= tested, TEST, np.where(place <= tested + validated, VALIDATION, TRAIN))


def read_records(folder: Path, layout: Layout = USUAL) -> Records:
    try:
        listed = table_file(folder, "users", layout)
        met = table_file(folder, "interactions", layout)
        if met is None:
            raise FedlensError(f"{folder} has no interactions table. Name its file with data.files.interactions.")
        users = read_named_table(listed, "user_id", layout) if listed else None
        if users and (folder / "classes.json").exists():  # of `fedlens generate`, whose class is the planted answer
            users = users.with_rows(users.frame.drop(columns="class", errors="ignore"))
        require(interactions := read_named_table(met, "user_id", layout), "item_id", met.name)
        if "label" in layout.columns:
            require(interactions, "label", met.name)
        return Records.joined(users, interactions)
    except FedlensError as error:
        raise Refusal("bad_tables", detail=str(error)) from None

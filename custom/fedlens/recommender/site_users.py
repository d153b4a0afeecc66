"""What the recommender's steps see of a site: the catalogue that it was sent, and its own users, held out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data import TRAIN
from fedlens.data.holdout import people_by_code
from fedlens.errors import Refusal
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sizes, Sum, site_cache, stage, step
from fedlens.federation.site_config import Dataset
from fedlens.reading import Table
from fedlens.recommender.folder import USUAL, Layout
from fedlens.recommender.generator import generate_users
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.users import Records, UserInputs, read_records


class Holding(Section):
    threshold: float | None = Field(None, description="The least rating of a positive; by default every one is.")
    time: str | None = Field(None, description="A column of times, by which each user's latest items are held out.")
    validation: float = Field(
        0.1, ge=0, le=0.3, description="The share of each user's items held out to pick the best round."
    )
    test: float = Field(0.1, ge=0, le=0.3, description="The share of each user's items held out to score the model.")


class UserPlan(Section):
    inputs: UserInputs
    holding: Holding
    catalogue: str  # its digest
    seed: int
    layout: Layout = USUAL


@dataclass(frozen=True)
class Audience:
    x: Array  # (users, inputs)
    pairs: pd.DataFrame  # user, item, liked and part
    liked: list[Any]  # for each part, a sparse (users, items) matrix

    @classmethod
    def of(cls, records: Records, items: Items, plan: UserPlan) -> "Audience":
        from scipy.sparse import csr_array

        pairs = records.pairs(items, plan.holding.threshold, plan.holding.time)
        pairs["part"] = records.parts(pairs, items, plan.seed, plan.holding.validation, plan.holding.test)
        liked = [
            csr_array((np.ones(len(some), np.float32), (some["user"], some["item"])), (len(records.users), len(items)))
            for some in (pairs[pairs["liked"] & (pairs["part"] == part)] for part in range(3))
        ]
        return cls(plan.inputs.encode(records.users), pairs, liked)

    def history(self, before: int) -> Any:
        """Return the positives of the parts before one."""
        return sum(self.liked[1:before], self.liked[TRAIN])

    def met(self, before: int) -> Any:
        """Return all that users met in the parts before one, whether they liked it or not. It is never offered."""
        from scipy.sparse import csr_array

        some = self.pairs[self.pairs["part"] < before]
        return csr_array((np.ones(len(some), np.float32), (some["user"], some["item"])), self.liked[TRAIN].shape)

    def active(self, part: int) -> Array:
        """Return the users who have a positive in `part`."""
        return np.flatnonzero(np.diff(self.liked[part].indptr))


@site_cache
def site_items(site: Site) -> Items:
    if not site.public:
        raise Refusal("protocol", "a step before the catalogue")
    return Items.from_bytes(site.public)


@step("nothing: the site receives the catalogue's vectors")
def receive_items(site: Site, *, content: bytes) -> None:
    site.public = content


@site_cache
def site_records(site: Site, layout: Layout) -> Records:
    if isinstance(site.source, Dataset):
        return read_records(site.path, layout)
    items, share = site_items(site), site.source.share  # demo users are made for the catalogue that was sent
    users, interactions = generate_users(items.about.ids, items.about.genres, items.genre_flags).share(
        share.index, share.sites
    )
    return Records.joined(Table(users), Table(interactions))


@site_cache
def site_audience(site: Site, plan: UserPlan) -> Audience:
    if site_items(site).digest != plan.catalogue:
        raise Refusal("protocol", "another catalogue")
    return Audience.of(site_records(site, plan.layout), site_items(site), plan)


@step(
    "counts of users and of interactions, and of training positives by item",
    {"users": Blurred(), "parts": Sizes("4"), "items": Blurred("items")},
    COUNTS,
)
def interaction_counts(site: Site, *, plan: UserPlan) -> Sum:
    audience = site_audience(site, plan)
    if (users := len(audience.active(TRAIN))) < site.policy.min_group:
        raise Refusal("no_interactions")
    records, pairs = site_records(site, plan.layout), audience.pairs
    left_out = np.bincount(records.user_of + 1, minlength=len(records.users) + 1)  # first those without a user
    left_out[1:] -= np.bincount(pairs["user"], minlength=len(records.users))
    parts = [*np.bincount(pairs["part"], minlength=3), left_out.sum()]
    people = [*people_by_code(pairs["part"].to_numpy(), pairs["user"].to_numpy(), 3), np.count_nonzero(left_out[1:])]
    people[-1] += left_out[0]
    sums = {"users": users, "parts": parts, "items": audience.liked[TRAIN].sum(axis=0)}
    return Sum(sums, users, behind={"parts": people})


@dataclass(frozen=True)
class Interactions:
    users: int
    rows: dict[str, int]
    popularity: Array  # by item: its training positives, or 0 unless the smallest group surely liked it


@stage("interactions", [interaction_counts])
def count_interactions(federation: Federation, *, plan: UserPlan) -> Interactions:
    counts = federation.sum(interaction_counts(plan=plan))
    rows = dict(zip(("train", "validation", "test", "left_out"), map(round, counts["parts"].tolist()), strict=True))
    if rows["left_out"]:
        federation.progress.note(
            f"Left out: {rows['left_out']:,} interactions that repeat another, or lack a user, an outcome or a "
            "catalogue item."
        )
    popularity = np.where(federation.enough(counts["items"]), counts["items"], 0)
    return Interactions(round(float(counts["users"])), rows, popularity)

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
from fedlens.data.labels import MAX_CATEGORIES, label_counts, united
from fedlens.errors import FedlensError, Refusal
from fedlens.federation import COUNTS, Blurred, Federation, Labels, Site, Sizes, Sum, site_cache, stage, step
from fedlens.federation.site_config import Dataset
from fedlens.reading import Table
from fedlens.recommender.generator import generate_users
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.users import Records, UserInputs, ages, read_records

_USUAL_AGE, _AGE_SPREAD = 40, 15  # years: ages are summed in these units, in which one person adds about 1


class Holding(Section):
    threshold: float | None = Field(None, description="The least rating of a positive; by default every one is.")
    validation: float = Field(0.1, ge=0, le=0.3, description="The share of each user's items that chooses the round.")
    test: float = Field(0.1, ge=0, le=0.3, description="The share of each user's items that scores the model.")


class UserPlan(Section):
    inputs: UserInputs
    holding: Holding
    catalogue: str  # its digest
    seed: int


@dataclass(frozen=True)
class Audience:
    x: Array  # (users, inputs)
    pairs: pd.DataFrame  # user, item, liked and part
    liked: list[Any]  # for each part, a sparse (users, items) matrix

    @classmethod
    def of(cls, records: Records, items: Items, plan: UserPlan) -> "Audience":
        from scipy.sparse import csr_array

        pairs = records.pairs(items, plan.holding.threshold)
        pairs["part"] = records.parts(pairs, items, plan.seed, plan.holding.validation, plan.holding.test)
        liked = [
            csr_array((np.ones(len(some), np.float32), (some["user"], some["item"])), (len(records.users), len(items)))
            for some in (pairs[pairs["liked"] & (pairs["part"] == part)] for part in range(3))
        ]
        return cls(plan.inputs.encode(records.users), pairs, liked)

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
def site_records(site: Site) -> Records:
    if isinstance(site.source, Dataset):
        return read_records(site.path)
    items, share = site_items(site), site.source.share  # demo users are made for the catalogue that was sent
    users, interactions = generate_users(items.about.ids, items.about.genres, items.genre_flags).share(
        share.index, share.sites
    )
    return Records.joined(Table(users), Table(interactions))


@site_cache
def site_audience(site: Site, plan: UserPlan) -> Audience:
    if site_items(site).digest != plan.catalogue:
        raise Refusal("protocol", "another catalogue")
    return Audience.of(site_records(site), site_items(site), plan)


@step("the locations that at least the smallest group of this site's users share")
def common_locations(site: Site) -> Labels:
    users = site_records(site).users
    if len(users) < site.policy.min_group:
        raise Refusal("too_few_rows")
    return Labels({"location": label_counts(users.labels("location")) if "location" in users else {}}, len(users))


@step("the number of users with an age, and the sums of their ages and of its square", {"moments": Blurred("3")})
def age_moments(site: Site) -> Sum:
    known = (values := (ages(site_records(site).users) - _USUAL_AGE) / _AGE_SPREAD)[np.isfinite(values)]
    return Sum({"moments": [len(known), known.sum(), known @ known]}, len(known))


@step(
    "counts of users and of interactions, and of training positives by item",
    {"users": Blurred(), "parts": Sizes("4"), "items": Blurred("items")},
    COUNTS,
)
def interaction_counts(site: Site, *, plan: UserPlan) -> Sum:
    audience = site_audience(site, plan)
    if (users := len(audience.active(TRAIN))) < site.policy.min_group:
        raise Refusal("no_interactions")
    records, pairs = site_records(site), audience.pairs
    left_out = np.bincount(records.user_of + 1, minlength=len(records.users) + 1)  # first those without a user
    left_out[1:] -= np.bincount(pairs["user"], minlength=len(records.users))
    parts = [*np.bincount(pairs["part"], minlength=3), left_out.sum()]
    people = [*people_by_code(pairs["part"].to_numpy(), pairs["user"].to_numpy(), 3), np.count_nonzero(left_out[1:])]
    people[-1] += left_out[0]
    sums = {"users": users, "parts": parts, "items": audience.liked[TRAIN].sum(axis=0)}
    return Sum(sums, users, behind={"parts": people})


@stage("users", [common_locations, age_moments], title="Agreeing on users")
def agree_on_users(federation: Federation, *, centred: bool) -> UserInputs:
    """The range of ages is the mean ± 2 standard deviations, so it is no one's extreme."""
    locations = united(federation.each(common_locations()), "location")
    if len(locations) > MAX_CATEGORIES:
        raise FedlensError(f"There are {len(locations):,} locations, and the limit is {MAX_CATEGORIES:,}. Merge some.")
    count, total, squares = federation.sum(age_moments())["moments"]
    standard, square = (total / count, squares / count) if federation.enough(count) else (0.0, 1.0)
    mean, spread = _USUAL_AGE + _AGE_SPREAD * standard, max(2 * _AGE_SPREAD * np.sqrt(max(square - standard**2, 0)), 1)
    ends = max(np.floor(mean - spread), 0), np.ceil(mean + spread)
    return UserInputs(ages=ends, locations=locations, centred=centred)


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

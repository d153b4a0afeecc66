"""What the recommender's steps see of a site: the catalogue that it was sent, and its own users, held out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data.categories import MAX_CATEGORIES, united
from fedlens.data.holdout import TRAIN
from fedlens.data.recsys.generator import generate_users
from fedlens.data.recsys.item_vectors import Items
from fedlens.data.recsys.users import Records, UserInputs, ages, read_records
from fedlens.data.table import Table
from fedlens.errors import FedlensError, Refusal
from fedlens.federation.answers import Labels, Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import DemoShare, Site
from fedlens.federation.steps import step
from fedlens.privacy.ring import COUNTS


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
        """The users who have a positive in `part`."""
        return np.flatnonzero(np.diff(self.liked[part].indptr))


def _not_sent() -> Items:
    raise Refusal("protocol", "a step before the catalogue")


def site_items(site: Site) -> Items:
    return site.cached("items", None, _not_sent)


@step("nothing: the site receives the catalogue's vectors")
def receive_items(site: Site, *, content: bytes) -> None:
    site.cached("items", None, lambda: Items.from_bytes(content))


def site_records(site: Site) -> Records:
    def read() -> Records:
        if isinstance(site.source, DemoShare):
            items = site_items(site)
            generated = generate_users(items.about.ids, items.about.genres, items.genre_flags)
            users, interactions = generated.share(site.source.index, site.source.sites)
            return Records.joined(Table(users, {}), Table(interactions, {}))
        return read_records(site.source.path)

    return site.cached("records", None, read)


def site_audience(site: Site, plan: UserPlan) -> Audience:
    if site_items(site).digest != plan.catalogue:
        raise Refusal("protocol", "another catalogue")
    return site.cached("audience", plan, lambda: Audience.of(site_records(site), site_items(site), plan))


@step("the locations that at least the smallest group of this site's users share")
def common_locations(site: Site) -> Labels:
    users = site_records(site).users
    if len(users) < site.policy.min_group:
        raise Refusal("too_few_rows")
    if "location" not in users:
        return Labels({"location": {}}, len(users))
    labels = users.labels("location")
    counts = np.bincount(labels.codes[labels.codes >= 0], minlength=len(labels.names))
    return Labels({"location": dict(zip(labels.names, counts.tolist(), strict=True))}, len(users))


@step("the number of users with an age, and the sums of their ages and of its square", {"moments": "3"})
def age_moments(site: Site) -> Sum:
    known = (values := ages(site_records(site).users))[np.isfinite(values)]
    return Sum({"moments": [len(known), known.sum(), known @ known]}, len(known))


@step(
    "counts of users and of interactions, and of training positives by item",
    {"users": "", "parts": "4", "items": "items"},
    COUNTS,
)
def interaction_counts(site: Site, *, plan: UserPlan) -> Sum:
    audience = site_audience(site, plan)
    if (users := len(audience.active(TRAIN))) < site.policy.min_group:
        raise Refusal("no_interactions")
    parts = [
        *np.bincount(audience.pairs["part"], minlength=3),
        len(site_records(site).interactions) - len(audience.pairs),
    ]
    return Sum({"users": users, "parts": parts, "items": audience.liked[TRAIN].sum(axis=0)}, users)


def agree_on_users(federation: Federation, centred: bool) -> UserInputs:
    """The range of ages is the mean ± 2 standard deviations, so it is no one's extreme."""
    locations = united(federation.each(common_locations()), "location")
    if len(locations) > MAX_CATEGORIES:
        raise FedlensError(f"There are {len(locations):,} locations, and the limit is {MAX_CATEGORIES:,}. Merge some.")
    count, total, squares = federation.sum(age_moments())["moments"]
    mean = total / max(count, 1)
    spread = max(2 * np.sqrt(max(squares / max(count, 1) - mean**2, 0)), 1)
    return UserInputs(
        ages=(max(np.floor(mean - spread), 0), np.ceil(mean + spread)), locations=locations, centred=centred
    )

"""The background of a table: FedFCM as published, the sketch, or the one refined by the other."""

from typing import Literal

import numpy as np
from pydantic import Field

from fedlens.arrays import Array, seeded
from fedlens.background.copies import without_copies
from fedlens.background.fcm import federated_fcm, from_unit_box
from fedlens.background.matching import Matcher
from fedlens.background.sketch import Frequencies, sketch_sums
from fedlens.config import Section
from fedlens.data.schema import Categorical, Schema
from fedlens.data.site_rows import Plan
from fedlens.errors import FedlensError
from fedlens.explain.shapley import Background
from fedlens.federation.federation import Federation
from fedlens.learning.model import Model

_PUBLISHED_ITERATIONS = 100
_STARTING_ITERATIONS = 8
_PEOPLE_PER_CENTROID = 40  # with fewer, points refined from centroids lean towards the training rows


class BackgroundSettings(Section):
    method: Literal["refined", "sketch", "fcm"] = Field("refined", description="How the background is built.")
    size: int = Field(50, ge=1, le=1000, description="Its number of points, as far as the row count allows.")
    frequencies: int = Field(2048, ge=16, le=65536, description="The length of the sketch.")


def largest_size(people: int, min_group: int) -> int:
    """Points must stand for twice the smallest group on average, which leaves their weights room to differ."""
    return max(people // (2 * min_group), 1)


def build_background(
    federation: Federation, plan: Plan, model: Model, settings: BackgroundSettings, people: int, seed: int
) -> Background:
    """Valid encoded rows with weights, none of which copies a row or stands for less than the smallest group."""
    schema, rng = plan.columns, seeded("background", seed)
    size, floor = min(settings.size, largest_size(people, federation.min_group)), federation.min_group / people
    if size < settings.size:
        federation.progress.note(f"The background has {size} points, as many as {people} people allow.")
    if settings.method == "fcm":
        centroids, mass = federated_fcm(federation, plan, rng.random((size, schema.inputs)), _PUBLISHED_ITERATIONS)
        points = schema.valid(from_unit_box(schema, centroids[mass >= min(floor, mass.max())]))
        return without_copies(federation, plan, _evenly(points), lambda kept: _evenly(kept.points), rng)
    if settings.method == "refined" and people >= _PEOPLE_PER_CENTROID * size:
        centroids, mass = federated_fcm(federation, plan, rng.random((size, schema.inputs)), _STARTING_ITERATIONS)
        # Centroids that have merged would move as one for ever.
        start = Background(from_unit_box(schema, centroids) + rng.normal(0, 0.05, centroids.shape), mass)
    else:
        start = _evenly(random_rows(schema, size, rng))
    frequencies = Frequencies(count=settings.frequencies, seed=seed, emphasis=emphasis(model, rng))
    sums = federation.sum(sketch_sums(plan=plan, frequencies=frequencies))
    if not sums["rows"]:
        raise FedlensError("No site has enough training rows for a background.")
    matcher = Matcher(schema, frequencies.matrix(schema), sums["sketch"] / sums["rows"], floor)
    return without_copies(federation, plan, matcher.fit(start), matcher.reweigh, rng)


def _evenly(points: Array) -> Background:
    return Background(points, np.full(len(points), 1 / len(points)))


def random_rows(schema: Schema, count: int, rng: np.random.Generator) -> Array:
    """Valid encoded rows that know nothing of the data but each column's centre, scale and categories."""
    rows = rng.normal(size=(count, schema.inputs))
    for feature, block in schema.blocks:
        if not isinstance(feature, Categorical):
            rows[:, block.start + 1 : block.stop] -= 0.5
    return schema.valid(rows)


def emphasis(model: Model, rng: np.random.Generator) -> tuple[float, ...]:
    """How much of the sketch each feature gets: mostly as far as the model responds to it."""
    schema = model.schema
    rows, others = random_rows(schema, 256, rng), random_rows(schema, 256, rng)
    logits = model.logits(rows)
    swapped = (model.logits(np.where(schema.owners == index, others, rows)) for index in range(len(schema.features)))
    response = np.array([np.sqrt(np.square(changed - logits).mean()) for changed in swapped])
    shares = response / max(response.sum(), 1e-30) + 0.2 / len(response)
    return tuple(np.round(shares / shares.sum(), 6).tolist())

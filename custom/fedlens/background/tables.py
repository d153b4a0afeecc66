"""The background of a table: FedFCM as published, the sketch, or the one refined by the other."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field

from fedlens import hardware
from fedlens.arrays import Array, seeded
from fedlens.background.copies import without_copies
from fedlens.background.fcm import federated_fcm, from_unit_box
from fedlens.background.matching import Matcher
from fedlens.background.sketch import frequencies, sketch_sums
from fedlens.config import Section
from fedlens.data.schema import Categorical, Schema
from fedlens.data.site_rows import Plan
from fedlens.errors import FedlensError
from fedlens.explain.game import Background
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
    slopes = model_slopes(model, rng)
    sums = federation.sum(sketch_sums(plan=plan, slopes=slopes, count=settings.frequencies, seed=seed))
    if not sums["rows"]:
        raise FedlensError("No site has enough training rows for a background.")
    matcher = Matcher(
        schema, frequencies(schema, slopes, settings.frequencies, seed), sums["sketch"] / sums["rows"], floor
    )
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


def model_slopes(model: Model, rng: np.random.Generator) -> Array:
    """`(64, inputs)`: the gradient of a logit at random rows."""
    x = torch.tensor(random_rows(model.schema, 64, rng), device=hardware.device(), requires_grad=True)
    logits = model.network(x)
    chosen = logits[np.arange(len(x)), rng.integers(logits.shape[1], size=len(x))]
    return torch.autograd.grad(chosen.sum(), x)[0].cpu().numpy()

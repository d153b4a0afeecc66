"""The background of a table: FedFCM as published, the sketch, or the one refined by the other."""

from functools import cached_property
from typing import Literal

import numpy as np
import torch
from pydantic import Field

from fedlens import hardware
from fedlens.arrays import Array, seeded
from fedlens.background.copies import without_copies
from fedlens.background.fcm import federated_fcm, from_unit_box
from fedlens.background.matching import Matcher
from fedlens.background.sketch import frequencies, sketch_of, sketch_sums
from fedlens.config import Section
from fedlens.data.schema import Categorical, Schema
from fedlens.data.site_rows import Plan
from fedlens.explain.game import Background
from fedlens.federation.federation import Federation
from fedlens.learning.model import Model

_PUBLISHED_ITERATIONS = 100
_STARTING_ITERATIONS, _STARTING_ROWS = 8, 20_000  # enough for centroids that the sketch then moves
_PEOPLE_PER_CENTROID = 40  # with fewer, points refined from centroids lean towards the training rows


class BackgroundSettings(Section):
    method: Literal["refined", "sketch", "fcm"] = Field("refined", description="How the background is built.")
    size: int = Field(50, ge=1, le=1000, description="Its number of points, as far as the row count allows.")
    frequencies: int = Field(2048, ge=16, le=65536, description="The length of the sketch; noise shortens it.")
    tolerance: float = Field(0.03, gt=0, description="Above this audited relative error, the background is doubled.")
    max_size: int = Field(200, ge=1, le=1000, description="The size beyond which it is not doubled.")
    audit: bool = Field(True, description="Measure the distance from pooled-data explanations.")


def largest_size(people: int, min_group: int) -> int:
    """Points must stand for twice the smallest group on average, which leaves their weights room to differ."""
    return max(people // (2 * min_group), 1)


class Builder:
    """Makes backgrounds of valid encoded rows, none of which copies a row or stands for less than the smallest group.

    The sketch is asked for once. Under differential privacy, with `noise`, it is all that the sites release; with
    no `people` they release nothing, and the background describes the `public` rows.
    """

    def __init__(
        self,
        federation: Federation,
        plan: Plan,
        model: Model,
        settings: BackgroundSettings,
        people: int,
        seed: int,
        noise: float | None = None,
        public: Array | None = None,
    ) -> None:
        self._federation, self._plan, self._model, self._settings = federation, plan, model, settings
        self._people, self._seed, self._noise, self._public = people, seed, noise, public
        self._private = noise is not None or not people
        self._rng = seeded("background", seed)
        behind = people or len(public if public is not None else ())
        self.largest, self._floor = (
            largest_size(behind, federation.min_group),
            min(federation.min_group / max(behind, 1), 1),
        )

    def build(self, size: int) -> Background:
        schema, rng, method = self._plan.columns, self._rng, self._settings.method
        if method == "fcm":
            centroids, mass = self._centroids(size, _PUBLISHED_ITERATIONS)
            points = schema.valid(centroids[mass >= min(self._floor, mass.max())])
            return without_copies(
                self._federation,
                self._plan,
                Background.evenly(points),
                lambda kept: Background.evenly(kept.points),
                rng,
            )
        if method == "refined" and not self._private and self._people >= _PEOPLE_PER_CENTROID * size:
            centroids, mass = self._centroids(size, _STARTING_ITERATIONS, self._people // _STARTING_ROWS)
            # Centroids that have merged would move as one for ever.
            start = Background(centroids + rng.normal(0, 0.05, centroids.shape), mass)
        else:
            start = Background.evenly(random_rows(schema, size, rng))
        fitted = self._matcher.fit(start)
        return (
            fitted
            if self._private
            else without_copies(self._federation, self._plan, fitted, self._matcher.reweigh, rng)
        )

    def probes(self, count: int) -> Array:
        """Synthetic rows that resemble the data and take no part in any background."""
        size = min(count, self.largest)
        fitted = self._matcher.fit(
            Background.evenly(random_rows(self._plan.columns, size, self._rng)), equal_weights=True
        )
        points = np.resize(fitted.points, (count, fitted.points.shape[1]))
        return self._plan.columns.valid(points + self._rng.normal(0, 0.1, points.shape))

    def _centroids(self, size: int, iterations: int, stride: int = 1) -> tuple[Array, Array]:
        start = self._rng.random((size, self._plan.columns.inputs))
        centroids, mass = federated_fcm(self._federation, self._plan, start, iterations, stride)
        return from_unit_box(self._plan.columns, centroids), mass

    @cached_property
    def _matcher(self) -> Matcher:
        schema, count = self._plan.columns, self._settings.frequencies
        slopes = model_slopes(self._model, self._rng)
        # The noise in the mean sketch, for each root of its length.
        blur = self._noise * np.sqrt(len(self._federation.sites)) / self._people if self._noise else 0.0
        count = min(count, max(round(1 / blur), 64)) if blur else count
        waves = frequencies(schema, slopes, count, self._seed)
        if not self._people:
            return Matcher(schema, waves, self._expected(waves, self._public), self._floor)
        call = sketch_sums(plan=self._plan, slopes=slopes, count=count, seed=self._seed)
        sums = self._federation.sum(call, noise=self._noise)
        if not blur:
            return Matcher(schema, waves, sums["sketch"] / sums["rows"], self._floor)
        # Shrink towards what is known without the sites, as far as the noise accounts for the difference.
        expected = self._expected(waves, self._public)
        surprise, variance = sums["sketch"] / self._people - expected, blur**2 * (count + 1)
        trust = max(1 - variance / np.square(surprise).mean(), 0.1)
        return Matcher(schema, waves, expected + trust * surprise, self._floor)

    def _expected(self, waves: Array, public: Array | None) -> Array:
        rows = random_rows(self._plan.columns, 4096, self._rng) if public is None else public
        return sketch_of(rows, np.full(len(rows), 1 / len(rows)), waves)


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

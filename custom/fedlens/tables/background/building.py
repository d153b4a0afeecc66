"""The background of a table: FedFCM as published, the sketch, or the one refined by the other."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from fedlens.arrays import Array, Rng, seeded
from fedlens.config import Section
from fedlens.data import Plan
from fedlens.explain.game import Background
from fedlens.federation import Federation, stage
from fedlens.tables.background.copies import copy_counts, without_copies
from fedlens.tables.background.fcm import federated_fcm, from_unit_box, membership_sums
from fedlens.tables.background.matching import Matcher
from fedlens.tables.background.sketch import Sketch
from fedlens.tables.models.model import Study

_PUBLISHED_ITERATIONS = 100
_STARTING_ITERATIONS, _STARTING_ROWS = 8, 20_000  # enough for centroids that the sketch then moves
_PEOPLE_PER_CENTROID = 40  # with fewer, points refined from centroids lean towards the training rows


class BackgroundSettings(Section):
    method: Literal["refined", "sketch", "fcm"] = Field("refined", description="How the background is built.")
    size: int = Field(50, ge=1, le=1000, description="Its number of points, as far as the row count allows.")
    frequencies: int = Field(2048, ge=16, le=65536, description="The length of the sketch; noise shortens it.")
    tolerance: float = Field(0.008, gt=0, description="Above this audited relative error, the background is doubled.")
    max_size: int = Field(200, ge=1, le=1000, description="The size beyond which it is not doubled.")
    audit: bool = Field(True, description="Fit it to pooled-data explanations, and measure its distance.")


@dataclass(frozen=True)
class Builder:
    """Makes backgrounds of valid encoded rows, none of which copies a row or stands for less than the smallest group.

    Under differential privacy the sites are asked nothing more, and the noise of the `sketch` keeps their rows out.
    """

    federation: Federation
    plan: Plan
    sketch: Sketch | None  # the published method needs none
    people: int  # whom the sketch describes

    def build(self, method: str, size: int, *, rough: bool = False) -> Background:
        """A `rough` background is quicker, and is only the start of a fit."""
        size = min(size, most_points(self.federation, self.people))
        federation, schema = self.federation, self.plan.columns
        rng = seeded("background", federation.seed, size, *(["rough", method] if rough else []))
        floor = min(federation.min_group / max(self.people, 1), 1)
        if method == "fcm":
            centroids, mass = self._centroids(size, rng, _PUBLISHED_ITERATIONS)
            points = Background.evenly(schema.valid(centroids[mass >= min(floor, mass.max())]))
            return without_copies(federation, self.plan, points, lambda kept: Background.evenly(kept.points), rng)
        if method == "refined" and federation.allows(membership_sums) and self.people >= _PEOPLE_PER_CENTROID * size:
            centroids, mass = self._centroids(size, rng, _STARTING_ITERATIONS, self.people // _STARTING_ROWS)
            # Centroids that have merged would move as one for ever.
            start = Background(centroids + rng.normal(0, 0.05, centroids.shape), mass)
        else:
            start = Background.evenly(schema.random_rows(size, rng))
        matcher = self._matcher(floor)
        fitted = Background(**federation.once("points", lambda: vars(matcher.fit(start, rough=rough))))
        if not federation.allows(copy_counts):
            return fitted
        return without_copies(federation, self.plan, fitted, matcher.reweigh, rng)

    def _centroids(self, size: int, rng: Rng, iterations: int, stride: int = 1) -> tuple[Array, Array]:
        start = rng.random((size, self.plan.columns.inputs))
        centroids, mass = federated_fcm(self.federation, self.plan, start, iterations, stride)
        return from_unit_box(self.plan.columns, centroids), mass

    def _matcher(self, floor: float) -> Matcher:
        assert self.sketch
        return Matcher(self.plan.columns, self.sketch, self.federation.seed, floor)


def most_points(federation: Federation, people: int) -> int:
    """Points must stand for twice the smallest group on average, which leaves their weights room to differ."""
    return max(people // (2 * federation.min_group), 1)


@stage("background", [membership_sums, copy_counts], title="Building the background")
def build_background(
    federation: Federation, *, study: Study, sketch: Sketch | None, method: str, size: int, rough: bool
) -> Background:
    return Builder(federation, study.plan, sketch, study.people).build(method, size, rough=rough)

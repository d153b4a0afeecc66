"""New synthetic rows made from a background's points: probes that stand for real rows, and candidate points."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from fedlens.arrays import Array, Rng
from fedlens.data import Plan
from fedlens.explain.game import Background
from fedlens.federation import Federation, stage
from fedlens.tables.columns.quantiles import Distribution, distributions, measured_columns, rows_up_to
from fedlens.tables.models.model import Study

_STRETCHES = 48  # into which a column is cut, at the least
_PROBE_SPREAD = 0.3  # of a normal score; it keeps nine tenths of a correlation
_PLAIN_SPREAD = 0.1  # standard deviations, where a column's distribution is not known
_MOST_SWAPPED = 0.5  # of a row's features
_MOST_SHIFT = 0.15  # of a column's rows


@stage("distributions", [rows_up_to])
def measure_distributions(federation: Federation, *, study: Study) -> dict[str, Distribution]:
    least = 2 * federation.min_group * study.rows / study.people
    return distributions(federation, study.plan, lambda _below: max(study.rows / _STRETCHES, least))


@dataclass(frozen=True)
class Variants:
    """Numbers are moved along their columns' `distributions`, so a heavy tail or a spike keeps its shape."""

    plan: Plan
    distributions: Mapping[str, Distribution]  # none under differential privacy

    def probes(self, background: Background, count: int, rng: Rng) -> Array:
        at = background.weights.cumsum().searchsorted((rng.permutation(count) + rng.random()) / count)
        rows = background.points[at.clip(max=len(background.points) - 1)]
        if not self.distributions:
            return self.plan.columns.valid(rows + rng.normal(0, _PLAIN_SPREAD, rows.shape))
        noise = rng.normal(0, _PROBE_SPREAD, rows.shape)
        places = self._places(ndtri(self._places(rows, rows, rng)) + noise, rows, rng)
        return self.plan.columns.valid(self._at(places, rows))

    def crossed_probes(self, background: Background, count: int, rng: Rng) -> Array:
        """Swap some features between probes, so that a fit to them also holds between the background's points."""
        rows = self.probes(background, count, rng)
        return self._crossed(rows, rng.permutation(rows), rng)

    def candidates(self, background: Background, count: int, rng: Rng) -> Array:
        """Swap some features between two points. In half of the candidates, also shift the numbers."""
        schema, points, weights = self.plan.columns, background.points, background.weights
        first = rng.choice(len(points), count, p=(weights + 1 / len(points)) / 2)
        rows = self._crossed(points[first], points[rng.choice(len(points), count, p=weights)], rng)
        shifts = rng.normal(size=rows.shape) * rng.uniform(0, _MOST_SHIFT, (count, 1))
        shifted = self._at((self._places(rows, rows, rng) + shifts).clip(0, 1), rows)
        return schema.valid(np.where((rng.random((count, 1)) < 0.5) & (rng.random(rows.shape) < 0.7), shifted, rows))

    def _crossed(self, rows: Array, others: Array, rng: Rng) -> Array:
        schema = self.plan.columns
        swapped = rng.random((len(rows), len(schema.features))) < rng.uniform(0, _MOST_SWAPPED, (len(rows), 1))
        return np.where(swapped[:, schema.owners], others, rows)

    def _places(self, values: Array, rows: Array, rng: Rng) -> Array:
        """Return each value's place from 0 to 1 among those of the `rows` that have a number there."""
        places = np.full(values.shape, 0.5)
        for _, block in measured_columns(self.plan):
            filled = np.flatnonzero(~rows[:, block.start + 1 : block.stop].any(axis=1))
            order = filled[np.lexsort((rng.random(len(filled)), values[filled, block.start]))]
            places[order, block.start] = (np.arange(len(order)) + rng.uniform(0.01, 0.99, len(order))) / len(order)
        return places

    def _at(self, places: Array, rows: Array) -> Array:
        """Return `rows` with the numbers that lie at these `places` of their columns."""
        rows = rows.copy()
        for feature, block in measured_columns(self.plan):
            known = self.distributions[feature.name]
            values = np.interp(places[:, block.start] * known.below[-1], known.below, known.edges)
            rows[:, block.start] = feature.standardise(np.ceil(values) if feature.whole else values)
        return rows

"""The server's side of scoring on the sites' rows: it refines the edges, and turns blurred cells into metric sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.data.score_cells import FIRST_EDGES
from fedlens.data.score_estimates import confusion_from, products_from
from fedlens.data.score_sums import FINE_BINS, RESIDUAL_EDGES, score_bins
from fedlens.evaluation.intervals import Noisy
from fedlens.federation import Call, Federation

FINAL, EACH_ROUND = 6, 2  # refinements of the edges
_MOST_PIECES = 4  # into which one refinement cuts a stretch; many edges in an empty one would average out the blur
_TAIL_SHARE, _WHOLE_SHARE = 0.05, 0.01  # a stretch may hold so much of the rows beyond it, and at most so much of all
_UNSEEN = 1.75  # deviations of the blur: fewer rows beyond an edge count as none


@dataclass(frozen=True)
class Estimate:
    """One group's metric sums, which are empty if it has too few people, and the cells that they come from."""

    sums: Arrays = field(default_factory=dict)
    noisy: Noisy | None = None


@dataclass
class _Curve:
    """The blurred counts of rows from each of the `edges` upwards."""

    edges: Array
    above: Array
    further_rows: Array

    def add(self, edges: Array, above: Array, further_rows: Array) -> None:
        order = np.argsort(edges := np.append(self.edges, edges))
        self.edges, self.above = edges[order], np.append(self.above, above)[order]
        self.further_rows = np.append(self.further_rows, further_rows)[order]

    def smoothed(self) -> tuple[Array, Array]:
        """Return the edges with the last bin's end, and counts that never rise."""
        from scipy.optimize import isotonic_regression

        above = np.maximum(isotonic_regression(self.above, increasing=False).x, 0)
        return np.append(self.edges, FINE_BINS), np.append(above, 0)

    def further_edges(self, min_group: int) -> Array:
        """Cut each stretch that holds several times the rows that one should."""
        edges, above = self.smoothed()
        rows_each = above[:-1] / np.maximum(above[:-1] - np.maximum(self.further_rows, 0), 1)
        beyond = np.minimum(above[1:], above[0] - above[:-1])
        wanted = np.maximum(
            min_group * np.maximum(rows_each, 1), np.minimum(_TAIL_SHARE * beyond, _WHOLE_SHARE * above[0])
        )
        pieces = np.clip(-np.diff(above) // wanted, 1, _MOST_PIECES).astype(int)
        cuts = [np.linspace(a, b, count + 1)[1:-1] for a, b, count in zip(edges, edges[1:], pieces, strict=False)]
        return np.setdiff1d(np.concatenate(cuts).round().astype(int), edges)

    def histogram(self, bins: int, blur: float, min_group: int) -> Array:
        """Spread the rows smoothly between the edges."""
        from scipy.interpolate import PchipInterpolator

        edges, above = self.smoothed()
        if above[0] < min_group:
            return np.zeros(bins)
        rows = float(np.median(above[above >= above[0] - (_UNSEEN + 1) * blur]))  # several edges count all rows
        above = np.where(above <= _UNSEEN * blur, 0, np.where(above >= rows - _UNSEEN * blur, rows, above))
        return np.asarray(np.maximum(-np.diff(PchipInterpolator(edges, above)(np.linspace(0, FINE_BINS, bins + 1))), 0))


def gather_scores(
    federation: Federation, ask: Callable[[Array | None], Call], refinements: int = FINAL, *, training: bool = False
) -> list[Estimate]:
    """Return an estimate for everyone, and then for each subgroup. `ask` makes the step from the edges."""
    totals = federation.sum(ask(None), training=training)
    groups = [
        [_Curve(FIRST_EDGES, *counts) for counts in zip(above, further, strict=True)]
        for above, further in zip(totals["above"], totals["further_rows"], strict=True)
    ]
    curves = [curve for group in groups for curve in group]
    for _ in range(refinements):
        wanted = [curve.further_edges(federation.min_group) for curve in curves]
        if not (most := max(map(len, wanted))):
            break
        # No row lies above the last bin, so a curve that needs fewer edges asks about no one.
        edges = np.stack([np.pad(some, (0, most - len(some)), constant_values=FINE_BINS) for some in wanted])
        sums = federation.sum(ask(edges.reshape(len(groups), -1, most)), training=training)
        counts = (sums[name].reshape(len(curves), most) for name in ("above", "further_rows"))
        for curve, some, above, further in zip(curves, wanted, *counts, strict=True):
            curve.add(some, above[: len(some)], further[: len(some)])
    return [_estimate(federation, totals, number, group) for number, group in enumerate(groups)]


def _value_sums(cells: Array) -> Arrays:
    """Add the squared errors back to the explained squares. The errors cannot sum to less than their sizes imply."""
    totals = cells.copy()
    totals[..., 3] = np.maximum(totals[..., 3], totals[..., 4] ** 2 / totals[..., 0])
    totals[..., 2] += totals[..., 3]
    return {"products": products_from(totals)}


def _estimate(federation: Federation, totals: Arrays, group: int, curves: list[_Curve]) -> Estimate:
    blur, outputs, of_values = federation.blur, len(curves) // 2, "products" in totals
    cells = totals["products" if of_values else "outcomes"][group].copy()
    rows = float(totals["rows"])
    if group:
        rows = float(cells[0] if of_values else cells[: 4 if outputs == 1 else 2].sum())
    if not (federation.enough(rows, by=2) if group else rows):
        return Estimate()
    bins = len(RESIDUAL_EDGES) - 1 if of_values else score_bins(outputs)
    histograms = np.stack([curve.histogram(bins, blur, federation.min_group) for curve in curves])
    if of_values:
        # The sites' blur is their own, so it is judged from the terms' sizes: a square's outliers are several times it.
        cells[0], (explained, error) = rows, np.abs(cells[2:4]) / rows
        mixed = 5 * explained + 3 * math.sqrt(explained * error)
        sizes = np.array([0, 1.5 * math.sqrt(explained + error), mixed, 5 * error, 1.5 * math.sqrt(error)])
        deviation = blur * math.sqrt(len(federation.sites)) * sizes
        noisy = Noisy(cells, deviation, _value_sums)
        return Estimate(noisy.estimate(cells) | {"residuals": histograms[0]}, noisy)
    confusion = partial(confusion_from, rows=rows, least=2 * math.sqrt(3) * blur)
    noisy = Noisy(cells, np.full(len(cells), blur), lambda noised: {"confusion": confusion(noised)})
    return Estimate(noisy.estimate(cells) | {"scores": histograms.reshape(outputs, 2, bins)}, noisy)

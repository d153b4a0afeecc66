"""Where each numeric column's ramps begin and end: its quantiles, found by narrowing in on blurred counts."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data import TRAIN, Numeric, Plan, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, stage, stage_cache, step
from fedlens.tables.columns.agreement import Agreement

_PEOPLE_PER_RAMP = 200
_MOST_RAMPS = 1024  # in all, which bounds the time that a row takes
_PIECES, _REFINEMENTS = 4, 9  # together they resolve a millionth of the range, as a heavy tail needs
_CLOSE = 0.5  # of a ramp's rows: a stretch that holds fewer is not cut again


def _ramped_inputs(plan: Plan) -> list[tuple[Numeric, slice]]:
    numeric = [(feature, block) for feature, block in plan.columns.blocks if isinstance(feature, Numeric)]
    return [(feature, block) for feature, block in numeric if not feature.whole or feature.high - feature.low > 1]


@stage_cache
def _sorted_inputs(site: Site, plan: Plan) -> list[Array]:
    """Return each column's standardised values, without its missing cells and its piles."""
    x, columns = site_part(site, plan, TRAIN).x, []
    for _, block in _ramped_inputs(plan):
        start = x.numeric.searchsorted(block.start)
        cells = x.compact[:, start : start + block.stop - block.start]
        columns.append(np.sort(cells[~cells[:, 1:].any(axis=1), 0]))
    return columns


@step("how many rows lie up to a few values of each numeric column", {"below": Blurred("edges")}, COUNTS)
def rows_up_to(site: Site, *, plan: Plan, edges: list[Array]) -> Sum:
    rows, columns = site_part(site, plan, TRAIN), _sorted_inputs(site, plan)
    below = [column.searchsorted(own.astype(np.float32), "right") for column, own in zip(columns, edges, strict=True)]
    return Sum({"below": np.concatenate(below)}, rows.people, {"below": rows_per_person(rows.persons)})


@stage("knots", [rows_up_to])
def find_knots(federation: Federation, *, agreement: Agreement, most: int) -> list[list[float]]:
    """Return each input's knots in standardised units. A column with too few people for two ramps has none."""
    plan, inputs = agreement.plan, _ramped_inputs(agreement.plan)
    ramps = min(most, agreement.counts.people // _PEOPLE_PER_RAMP, _MOST_RAMPS // max(len(inputs), 1))
    if ramps < 2 or not inputs:
        return []
    each = agreement.counts.rows["train"] / ramps
    edges, below = [np.zeros(0) for _ in inputs], [np.zeros(0) for _ in inputs]
    wanted = [_cuts(feature, np.array([feature.low]), np.array([feature.high])) for feature, _ in inputs]
    for _ in range(_REFINEMENTS):
        asked = [feature.standardise(own) for (feature, _), own in zip(inputs, wanted, strict=True)]
        counts = federation.sum(rows_up_to(plan=plan, edges=asked))["below"]
        for at, own in enumerate(np.split(counts, np.cumsum(list(map(len, wanted)))[:-1])):
            order = np.argsort(joined := np.append(edges[at], wanted[at]))
            edges[at], below[at] = joined[order], np.append(below[at], own)[order]
            crowded = np.diff(below[at]) > _CLOSE * each
            wanted[at] = np.setdiff1d(_cuts(inputs[at][0], edges[at][:-1][crowded], edges[at][1:][crowded]), edges[at])
        if not any(map(len, wanted)):
            break
    knots = {
        block.start: _knots(feature, own, counts, each)
        for (feature, block), own, counts in zip(inputs, edges, below, strict=True)
    }
    return [knots[at] if len(knots.get(at, ())) > 2 else [] for at in range(plan.columns.inputs)]


def _cuts(feature: Numeric, starts: Array, ends: Array) -> Array:
    cuts = np.linspace(starts, ends, _PIECES + 1)
    return np.unique(cuts.round() if feature.whole else cuts)


def _knots(feature: Numeric, edges: Array, below: Array, each: float) -> list[float]:
    """Return the ends, and the first edge that reaches each quantile. A very common value so gets a knot."""
    below = np.maximum.accumulate(below)
    reached = below.searchsorted(np.arange(each, below[-1] - each / 2, each))
    after_lowest = [1] if feature.whole and below[0] > each else []  # as from none to one
    knots = np.unique(feature.standardise(edges[[0, *after_lowest, *reached, -1]]).astype(np.float32))
    return list(map(float, knots))

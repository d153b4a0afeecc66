"""Where each numeric column's ramps begin and end: at its quantiles."""

import numpy as np

from fedlens.data import Numeric
from fedlens.federation import Federation, stage
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.columns.quantiles import Distribution, distributions, measured_columns, rows_up_to

_PEOPLE_PER_RAMP = 200
_MOST_RAMPS = 1024  # in all, which bounds the time that a row takes
_CLOSE = 0.5  # of a ramp's rows: a stretch that holds fewer is not cut again


@stage("knots", [rows_up_to])
def find_knots(federation: Federation, *, agreement: Agreement, most: int) -> list[list[float]]:
    """Return each input's knots in standardised units. A column with too few people for two ramps has none."""
    plan, inputs = agreement.plan, measured_columns(agreement.plan)
    ramps = min(most, agreement.counts.people // _PEOPLE_PER_RAMP, _MOST_RAMPS // max(len(inputs), 1))
    if ramps < 2 or not inputs:
        return []
    each = agreement.counts.rows["train"] / ramps
    found = distributions(federation, plan, lambda _below: _CLOSE * each)
    knots = {block.start: _knots(feature, found[feature.name], each) for feature, block in inputs}
    return [knots[at] if len(knots.get(at, ())) > 2 else [] for at in range(plan.columns.inputs)]


def _knots(feature: Numeric, distribution: Distribution, each: float) -> list[float]:
    """Return the ends, and the first edge that reaches each quantile. A very common value so gets a knot."""
    edges, below = distribution.edges, distribution.below
    reached = below.searchsorted(np.arange(each, below[-1] - each / 2, each))
    after_lowest = [1] if feature.whole and below[0] > each else []  # as from none to one
    knots = np.unique(feature.standardise(edges[[0, *after_lowest, *reached, -1]]).astype(np.float32))
    return list(map(float, knots))

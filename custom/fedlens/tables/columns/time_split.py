"""Holding out the latest rows. The two moments that part them are found by bisection on summed counts."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data import Source, count_people, site_persons, site_table
from fedlens.data.holdout import Holdout
from fedlens.errors import FedlensError
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, Votes, stage, stage_cache, step
from fedlens.reading.dates import times

_REACH = 46.0  # asinh of a time beyond any in nanoseconds since 1970
_TOLERANCE = 0.001  # of the rows
_MOST_HALVINGS = 55  # after which a double cannot tell the two ends apart


@step(
    "how many rows lie after each of two moments, and votes on whether the times are dates or plain numbers",
    {"later": Blurred("moments"), "kinds": Votes("2")},
    COUNTS,
)
def rows_after(site: Site, *, source: Source, column: str, moments: Array) -> Sum:
    values, dated, people = _times(site, source, column)
    return Sum({"later": [np.sum(values >= moment) for moment in moments], "kinds": [dated, not dated]}, people)


@stage_cache
def _times(site: Site, source: Source, column: str) -> tuple[Array, bool, int]:
    values, dated = times(site_table(site, source), column)
    return values, dated, count_people(site_persons(site, source)[np.isfinite(values)])


@stage("time", [rows_after])
def split_in_time(federation: Federation, *, source: Source, column: str, holdout: Holdout) -> Holdout:
    def later_than(moments: Array) -> Array:
        sums = federation.sum(rows_after(source=source, column=column, moments=moments))
        if sums["kinds"].all():
            raise FedlensError(
                f"The time column '{column}' has dates at some sites and plain numbers at others. Write dates at all, "
                "or give it the type date in the dictionary if those numbers are a workbook's days."
            )
        return sums["later"]

    if not federation.enough(timed := later_than(np.array([-np.inf]))[0]):
        raise FedlensError(f"The time column '{column}' is empty, or nearly so.")
    wanted = np.array([holdout.validation + holdout.test, holdout.test])
    tolerance = max(_TOLERANCE, 2 / timed)
    low, high = np.full(2, -_REACH), np.where(wanted > 0, _REACH, _REACH * 2)
    low[wanted == 0] = high[wanted == 0]
    for _ in range(_MOST_HALVINGS):
        if not (open_ := low < high).any():
            break
        middle, excess = (low + high) / 2, np.zeros(2)
        excess[open_] = later_than(np.sinh(middle[open_])) / timed - wanted[open_]
        close = np.abs(excess) <= np.minimum(tolerance, wanted / 2)
        low = np.where(close | (excess > 0), middle, low)
        high = np.where(close | (excess < 0), middle, high)
    # Where many rows share a time, the earlier end holds them all out, rather than none.
    return holdout.model_copy(update={"time": column, "cuts": tuple(np.sinh(low).tolist())})

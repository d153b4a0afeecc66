"""Holding out the latest rows. The two moments that part them are found by bisection on summed counts."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data import Source, count_people, site_persons, site_table
from fedlens.data.holdout import Holdout
from fedlens.errors import FedlensError
from fedlens.federation import COUNTS, Federation, Site, Sum, stage, stage_cache, step

_REACH = 46.0  # asinh of a time beyond any in nanoseconds since 1970
_TOLERANCE = 0.001  # of the rows
_MOST_HALVINGS = 55  # after which a double cannot tell the two ends apart


@step("how many rows have a time, and how many lie after each of two moments", {"timed": "", "later": "2"}, COUNTS)
def rows_after(site: Site, *, source: Source, column: str, moments: Array) -> Sum:
    times, people = _times(site, source, column)
    return Sum({"timed": np.isfinite(times).sum(), "later": [np.sum(times >= moment) for moment in moments]}, people)


@stage_cache
def _times(site: Site, source: Source, column: str) -> tuple[Array, int]:
    times = site_table(site, source).times(column)
    return times, count_people(site_persons(site, source)[np.isfinite(times)])


@stage("time", [rows_after])
def split_in_time(federation: Federation, *, source: Source, column: str, holdout: Holdout) -> Holdout:
    wanted = np.array([holdout.validation + holdout.test, holdout.test])
    low, high = np.full(2, -_REACH), np.where(wanted > 0, _REACH, _REACH * 2)
    low[wanted == 0] = high[wanted == 0]
    for _ in range(_MOST_HALVINGS):
        middle = (low + high) / 2
        counts = federation.sum(rows_after(source=source, column=column, moments=np.sinh(middle)))
        if not counts["timed"]:
            raise FedlensError(f"The time column '{column}' is empty, or nearly so.")
        excess = counts["later"] / counts["timed"] - wanted
        close = np.abs(excess) <= max(_TOLERANCE, 1 / counts["timed"])
        low, high = np.where(close | (excess > 0), middle, low), np.where(close | (excess < 0), middle, high)
        if close.all():
            break
    # Where many rows share a time, the earlier end holds them all out, rather than none.
    return holdout.model_copy(update={"time": column, "cuts": tuple(np.sinh(low).tolist())})

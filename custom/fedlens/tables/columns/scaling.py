"""The range, centre and scale of numeric columns, from sums and counts that tell no one's extreme value.

Rough moments give a start. From there the server walks outwards only for as long as at least the smallest group
lies beyond, and narrows that last step by bisection. It never asks how far out the remaining few are.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data import TRAIN, Numeric, Plan, site_parts, site_persons, site_table
from fedlens.federation import COUNTS, MOMENTS, Federation, Site, Step, Sum, stage_cache, step

_PRECISION = 1 / 64  # of the column's spread


@dataclass(frozen=True)
class _SortedColumn:
    """Each is sorted. Where a row is a person, all three are one array."""

    values: Array  # of the training rows that have one
    lowest: Array  # each person's least value
    highest: Array  # each person's greatest value


@stage_cache
def _sorted_columns(site: Site, plan: Plan, names: list[str]) -> list[_SortedColumn]:
    table, persons = site_table(site, plan.source), site_persons(site, plan.source)
    training, columns = site_parts(site, plan) == TRAIN, []
    for name in names:
        values = table.numbers(name)
        kept = training & np.isfinite(values)
        least = most = ordered = np.sort(values[kept])
        if plan.source.group:
            by_person = pd.Series(values[kept]).groupby(persons[kept])
            least, most = np.sort(by_person.min()), np.sort(by_person.max())
        columns.append(_SortedColumn(ordered, least, most))
    return columns


def _people(columns: list[_SortedColumn]) -> Array:
    return np.array([len(column.highest) for column in columns])


@step("sums and squares of each numeric column, with the site's extremes pulled in", {"moments": "columns 4"}, MOMENTS)
def rough_moments(site: Site, *, plan: Plan, names: list[str]) -> Sum:
    columns = _sorted_columns(site, plan, names)
    moments = np.zeros((len(columns), 4))
    for index, column in enumerate(columns):
        if (people := len(column.highest)) > 1:
            rank = min(site.policy.min_group, people // 4 + 1)
            values = np.clip(column.values, column.lowest[rank - 1], column.highest[-rank])
            moments[index] = people, len(values), values.sum(), np.square(values).sum()
    return Sum({"moments": moments}, _people(columns))


@step("how many people lie beyond a threshold in each numeric column", {"beyond": "columns 2"}, COUNTS)
def people_beyond(site: Site, *, plan: Plan, names: list[str], thresholds: Array) -> Sum:
    columns = _sorted_columns(site, plan, names)
    beyond = [
        [column.lowest.searchsorted(low, "right"), len(column.highest) - column.highest.searchsorted(high)]
        for column, (low, high) in zip(columns, thresholds, strict=True)
    ]
    return Sum({"beyond": beyond}, _people(columns))


@step("sums and squares of each numeric column within its agreed range", {"moments": "columns 4"})
def bounded_moments(site: Site, *, plan: Plan, names: list[str], ranges: Array) -> Sum:
    columns, moments = _sorted_columns(site, plan, names), []
    for column, (low, high) in zip(columns, ranges, strict=True):
        within = (np.clip(column.values, low, high) - low) / (high - low or 1)
        moments.append([len(within), within.sum(), np.square(within).sum(), np.any(column.values % 1)])
    return Sum({"moments": moments}, _people(columns))


def scale_columns(federation: Federation, plan: Plan, names: list[str], rows: int) -> dict[str, Numeric]:
    """Describe the numeric columns among `names` that enough of the `rows` training rows fill."""
    people, count, total, squares = federation.sum(rough_moments(plan=plan, names=names))["moments"].T
    centre, spread = _mean_and_deviation(count, total, squares)
    spread = np.where(spread > 0, np.maximum(spread, 1e-7 * np.abs(centre)), np.maximum(np.abs(centre), 1))
    ranges = _find_ranges(federation, plan, names, centre, spread)
    moments = federation.sum(bounded_moments(plan=plan, names=names, ranges=ranges))["moments"]
    mean, deviation = _mean_and_deviation(*moments.T[:3])
    return {
        name: Numeric(
            name=name,
            low=low,
            high=high,
            centre=low + mean[index] * (high - low),
            scale=deviation[index] * (high - low) or 1.0,
            whole=moments[index, 3] == 0,
            missing=rows - count[index] >= federation.min_group,
        )
        for index, (name, (low, high)) in enumerate(zip(names, ranges, strict=True))
        if people[index] >= 3 * federation.min_group  # a group beyond each end of the range, and one within
    }


def _mean_and_deviation(count: Array, total: Array, squares: Array) -> tuple[Array, Array]:
    mean = total / np.maximum(count, 1)
    return mean, np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))


def _find_ranges(federation: Federation, plan: Plan, names: list[str], centre: Array, spread: Array) -> Array:
    """Return `(columns, 2)`: on each side, a round number close to the smallest group's innermost value."""
    centre, spread, side = centre[:, None], spread[:, None], np.array([-1.0, 1.0])
    inner, outer = np.zeros((len(names), 2)), np.full((len(names), 2), np.inf)  # distances, in spreads
    while (open_ := outer - inner > _PRECISION * np.maximum(inner / 4, 1)).any():
        probe = np.where(open_, np.where(np.isinf(outer), np.maximum(2 * inner, 2), (inner + outer) / 2), inner)
        call = people_beyond(plan=plan, names=names, thresholds=centre + side * probe * spread)
        enough = federation.sum(call)["beyond"] >= federation.min_group
        inner, outer = np.where(open_ & enough, probe, inner), np.where(open_ & ~enough, probe, outer)
    ends = np.vectorize(roundest)(centre + side * inner * spread, centre + side * outer * spread)
    return np.sort(ends, axis=1)


def roundest(a: float, b: float) -> float:
    """Return the number with the fewest digits between `a` and `b`."""
    low, high = sorted((float(a), float(b)))
    slack = 1e-9 * (high - low)
    if low - slack <= 0 <= high + slack:
        return 0.0
    first = -math.ceil(math.log10(max(abs(low), abs(high))))
    candidates = (round((low + high) / 2, digits) for digits in range(first, first + 17))
    return next((number for number in candidates if low - slack <= number <= high + slack), low)


SCALING_STEPS: list[Step[...]] = [rough_moments, people_beyond, bounded_moments]

"""The range, centre and scale of numeric columns, from sums and counts that tell no one's extreme value.

Rough moments give a start. From there the server walks outwards only for as long as at least the smallest group
lies beyond, and narrows that last step by bisection. It never asks how far out the remaining few are.
"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data import TRAIN, Numeric, Plan, count_people, site_parts, site_persons, site_table
from fedlens.data.targets import Regression
from fedlens.federation import (
    COUNTS,
    MOMENTS,
    Blurred,
    Federation,
    Measured,
    Site,
    Sizes,
    Step,
    Sum,
    Votes,
    stage_cache,
    step,
)
from fedlens.privacy.cells import one_persons_part
from fedlens.tables.columns.labels import distinct_people
from fedlens.tables.columns.piles import far_values

_PRECISION = 1 / 64  # of the column's spread
_LEAST_SPREAD = 1e-12  # of the mean; less is the rounding of a constant


@dataclass(frozen=True)
class _SortedColumn:
    """Each array is sorted. Where a row is a person, all three are one."""

    values: Array  # of the training rows that have one
    lowest: Array  # each person's least value
    highest: Array  # each person's greatest value
    gaps: int  # the training people with a missing cell


@stage_cache
def _sorted_columns(site: Site, plan: Plan, names: list[str]) -> list[_SortedColumn]:
    table, persons = site_table(site, plan.source), site_persons(site, plan.source)
    training, columns = site_parts(site, plan) == TRAIN, []
    features = {feature.name: feature for feature in plan.columns.features}
    target = plan.columns.target
    people = distinct_people(site, plan.source)
    for name in names:
        values = table.numbers(name)
        numeric = features.get(name) or cast(Regression, target).numeric
        kept = training & np.isfinite(cast(Numeric, numeric).measured(values))
        if name in features:  # far values that are too rare here to be named would together stretch the range
            for value in far_values(values):
                if count_people(people[kept & (values == value)]) < site.policy.min_group:
                    kept &= values != value
        least = most = ordered = np.sort(values[kept])
        if plan.source.group:
            by_person = pd.Series(values[kept]).groupby(persons[kept])
            least, most = np.sort(by_person.min()), np.sort(by_person.max())
        columns.append(_SortedColumn(ordered, least, most, count_people(persons[training & np.isnan(values)])))
    return columns


def _people(columns: list[_SortedColumn]) -> Array:
    return np.array([len(column.highest) for column in columns])


@step(
    "each numeric column's mean and mean square, with the site's extremes pulled in, times its number of training rows",
    {"weight": Sizes("columns"), "total": Measured("columns")},
    MOMENTS,
)
def rough_moments(site: Site, *, plan: Plan, names: list[str], centres: Array | None) -> Sum:
    """Without `centres` it gives the means, and with them the mean squared distances from those."""
    columns = _sorted_columns(site, plan, names)
    rows = np.sum(site_parts(site, plan) == TRAIN)
    means, one_person = np.zeros((2, len(columns)))
    for index, column in enumerate(columns):
        if (people := len(column.highest)) > 1:
            rank = min(site.policy.min_group, people // 4 + 1)
            terms = np.clip(column.values, column.lowest[rank - 1], column.highest[-rank])
            if centres is not None:
                terms = np.square(terms - centres[index])
            means[index], one_person[index] = terms.mean(), one_persons_part(terms - terms.mean()) / people
    sums = {"weight": np.full(len(columns), rows), "total": rows * means}
    return Sum(sums, _people(columns), {"total": rows * one_person})


@step("how many people lie beyond a threshold in each numeric column", {"beyond": Blurred("columns 2")}, COUNTS)
def people_beyond(site: Site, *, plan: Plan, names: list[str], thresholds: Array) -> Sum:
    columns = _sorted_columns(site, plan, names)
    beyond = [
        [column.lowest.searchsorted(low, "right"), len(column.highest) - column.highest.searchsorted(high)]
        for column, (low, high) in zip(columns, thresholds, strict=True)
    ]
    return Sum({"beyond": beyond}, _people(columns))


@step(
    "sums and squares of each numeric column within its agreed range, and how many people lack a value",
    {"moments": Measured("columns 3"), "people": Blurred("columns 2"), "fractions": Votes("columns")},
)
def bounded_moments(site: Site, *, plan: Plan, names: list[str], ranges: Array, units: Array) -> Sum:
    """`units` has a rough centre and spread for each column, in which the values are summed."""
    columns, moments, one_person = _sorted_columns(site, plan, names), [], []
    for column, (low, high), (centre, spread) in zip(columns, ranges, units, strict=True):
        standard = (np.clip(column.values, low, high) - centre) / spread
        people = max(len(column.highest), 1)
        terms = np.stack([np.ones_like(standard), standard, np.square(standard)]).T
        moments.append(terms.sum(axis=0))
        one_person.append(one_persons_part(terms) * len(standard) / people)
    sums = {
        "moments": moments,
        "people": [[len(column.highest), column.gaps] for column in columns],
        "fractions": [np.any(column.values % 1) for column in columns],
    }
    everyone = max(len(column.highest) + column.gaps for column in columns)
    return Sum(sums, _people(columns), {"moments": one_person}, behind={"people": everyone})


def scale_columns(federation: Federation, plan: Plan, names: list[str]) -> dict[str, Numeric]:
    """Describe the numeric columns among `names` that enough training people fill."""
    centre = _rough_means(federation, plan, names, None)
    spread = np.sqrt(np.maximum(_rough_means(federation, plan, names, centre), 0))
    varies = spread > _LEAST_SPREAD * np.abs(centre)
    spread = np.where(varies, np.maximum(spread, 1e-7 * np.abs(centre)), np.maximum(np.abs(centre), 1))
    ranges = _find_ranges(federation, plan, names, centre, spread)
    for index in np.flatnonzero(~varies):  # an end that no one lies beyond is the one value of all
        at_centre = np.abs(ranges[index] - centre[index]) <= _PRECISION * spread[index] * (1 + 1e-6)
        ranges[index, at_centre] = float(f"{centre[index]:.12g}")
    widths = ranges[:, 1] - ranges[:, 0]
    spread = np.where(varies | (widths == 0), spread, widths)
    units = np.stack([centre, spread], axis=1)
    sums = federation.sum(bounded_moments(plan=plan, names=names, ranges=ranges, units=units))
    (count, total, squares), (people, gaps) = sums["moments"].T, sums["people"].T
    mean = total / np.maximum(count, 1)
    # A group lies at each end of the range, which bounds the deviation from below, whatever the blur.
    least = widths * np.sqrt(federation.min_group / 2 / np.maximum(count, 1))
    deviation = np.maximum(spread * np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0)), least)
    return {
        name: Numeric(
            name=name,
            low=low,
            high=high,
            centre=np.clip(centre[index] + mean[index] * spread[index], low, high),
            scale=deviation[index] if low < high else 1.0,
            whole=sums["fractions"][index] == 0,
            missing=bool(federation.enough(gaps[index])),
        )
        for index, (name, (low, high)) in enumerate(zip(names, ranges, strict=True))
        # A group beyond each end of the range, and one within.
        if min(people[index], count[index]) >= 3 * federation.min_group
    }


def _rough_means(federation: Federation, plan: Plan, names: list[str], centres: Array | None) -> Array:
    sums = federation.sum(rough_moments(plan=plan, names=names, centres=centres))
    return np.asarray(sums["total"] / np.maximum(sums["weight"], 1))


def _find_ranges(federation: Federation, plan: Plan, names: list[str], centre: Array, spread: Array) -> Array:
    """Return `(columns, 2)`: on each side, a round number close to the smallest group's innermost value."""
    centre, spread, side = centre[:, None], spread[:, None], np.array([-1.0, 1.0])
    inner, outer = np.zeros((len(names), 2)), np.full((len(names), 2), np.inf)  # distances, in spreads
    while (open_ := outer - inner > _PRECISION * np.maximum(inner / 4, 1)).any():
        probe = np.where(open_, np.where(np.isinf(outer), np.maximum(2 * inner, 2), (inner + outer) / 2), inner)
        # A side that is settled asks about no one, or its blur could be averaged away.
        thresholds = np.where(open_, centre + side * probe * spread, side * np.inf)
        enough = federation.enough(
            federation.sum(people_beyond(plan=plan, names=names, thresholds=thresholds))["beyond"]
        )
        inner = np.where(open_ & enough, probe, inner)
        outer = np.where(open_ & ~enough, probe, outer)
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

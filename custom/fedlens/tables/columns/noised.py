"""Evidence about the columns under differential privacy, from noised counts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedlens.arrays import Array, Arrays
from fedlens.data import TRAIN, Numeric, Plan, Source, count_people, person_shares, site_parts, site_persons, site_table
from fedlens.data.holdout import one_row_each, part_counts, row_totals
from fedlens.data.labels import Named
from fedlens.federation import BY_RECORD, COUNTS, Federation, Noised, Site, Stage, Sum, stage, step
from fedlens.privacy.budget import CATEGORIES, COUNTS_SHARE, TYPES
from fedlens.reading import Table
from fedlens.reading.dates import date_cells
from fedlens.tables.columns import profile
from fedlens.tables.columns.evidence import Counts, Facts, Levels
from fedlens.tables.columns.labels import common_labels
from fedlens.tables.columns.noised_scaling import scale_privately

_LIKELY, _SURE, _CERTAIN = 2.0, 3.0, 4.0  # deviations of the noise; what stops a job must be certain
_NEAR = 64  # whole numbers in one block of this length are near each other
_MOST_UNSEEN = 0.02  # a column is constant only if the noise could hide no more people than this, as a rare flag has
_MOSTLY, _NEARLY_ALL = 0.8, 0.95

# A column's cells: numbers less text, dates less codes, people whose value another has too, people whose value is
# only near another's, and people without the commonest value. One person moves one of the first two, one of the next
# two, and the last, each by at most 1. Weights favour what decides the type or, in a column of people, their repeats.
_SQUARED_NORM = 1.5
_WEIGHTS = np.array([1, 1, 0.5, 0.5, 0.5])
_PERSON_WEIGHTS = np.array([0, 0, math.sqrt(_SQUARED_NORM), 0, 0])


def _column_cells(table: Table, name: str, votes: Array) -> Array:
    """Count the cells of one column, over the rows `votes`."""
    parsed, labels = table.parse(name), table.labels(name)
    numbers = np.isfinite(parsed.values[votes]) & (not pd.api.types.is_bool_dtype(table.column(name)))
    codes, dates = labels.codes[votes], date_cells(table, name)[votes]
    coded = table.code_cells(name)[votes] & ~dates
    text = (parsed.text | np.isfinite(parsed.values))[votes] & ~numbers & ~dates & ~coded
    numbers &= ~dates & ~coded
    values = np.unique(parsed.values[votes][numbers])
    whole = values[values % 1 == 0]
    repeats = numbers.sum() + np.sum(text | coded) - len(values) - len(np.unique(codes[text | coded]))
    near = len(whole) - len(np.unique(whole // _NEAR))
    differing = len(votes) - np.bincount(codes + 1).max()
    cells = numbers.sum() - text.sum(), dates.sum() - coded.sum(), repeats, near, differing
    return np.asarray(cells * (_PERSON_WEIGHTS if profile.names_person(name) else _WEIGHTS))


@step(
    "noised counts for each column: of numbers, text and dates, and of repeated values",
    {"cells": Noised("columns 5"), "people": Noised(), "small_target": Noised()},
    COUNTS,
    under=BY_RECORD,
    sensitivity=lambda arguments: math.sqrt(_SQUARED_NORM * len(arguments["columns"]) + 2),
)
def noisy_types(site: Site, *, source: Source, columns: list[str]) -> Sum:
    table = site_table(site, source)
    votes = one_row_each(site_persons(site, source), site.rng)
    small = np.isin(table.parse(source.target).values[votes], np.arange(-1, profile.FEW_VALUES + 1)).sum()
    cells = [_column_cells(table, name, votes) for name in columns]
    return Sum({"cells": cells, "people": len(votes), "small_target": small}, len(votes))


@step(
    "noised counts of people by part, and of training people by class",
    {"parts": Noised("4"), "classes": Noised("classes")},
    COUNTS,
    under=BY_RECORD,
    sensitivity=lambda arguments: math.sqrt(2 if arguments["by_class"] else 1),
)
def noisy_counts(site: Site, *, plan: Plan, by_class: bool) -> Sum:
    parts = site_parts(site, plan)
    persons = site_persons(site, plan.source)
    target = plan.columns.target
    shares = person_shares(persons)
    classes: Array = np.zeros(0)
    if by_class:
        y = target.values(site_table(site, plan.source), lenient=True)[parts == TRAIN]
        classes = np.bincount(y.astype(int), shares[parts == TRAIN], len(target.classes))
    return Sum({"parts": part_counts(parts, shares), "classes": classes}, count_people(persons))


@stage("types", [noisy_types], share=TYPES)
def _count_types(federation: Federation, *, source: Source, names: list[str]) -> tuple[Arrays, float]:
    federation.allot(columns=len(names) + 2)
    call = noisy_types(source=source, columns=names)
    return federation.sum(call), federation.deviation(call)


@stage("categories", [common_labels], share=CATEGORIES)
def _name_labels(federation: Federation, *, source: Source, names: list[str]) -> Named:
    federation.allot(columns=len(names))
    return federation.each(common_labels(source=source, columns=names))


@stage("counts", [noisy_counts], share=COUNTS_SHARE)
def _count_people(federation: Federation, *, plan: Plan, by_class: bool) -> Counts:
    federation.allot(columns=2 if by_class else 1)
    call = noisy_counts(plan=plan, by_class=by_class)
    sums, deviation = federation.sum(call), federation.deviation(call)
    rows = row_totals(sums["parts"]) | {"validation": 0}
    rows["train"] = max(rows["train"], round(deviation), 2 * federation.min_group)
    if not plan.holdout.test:
        rows["test"] = 0
    if rows["without_target"] <= _CERTAIN * deviation:
        rows["without_target"] = 0
    return Counts(rows, rows["train"], dict(zip(plan.columns.target.classes, sums["classes"], strict=False)))


NOISED_STAGES: list[Stage[..., Any]] = [_count_types, _name_labels, _count_people, scale_privately]


class NoisedEvidence:
    too_sparse = "is too sparse to describe under privacy noise; public rows or data.ranges would keep it"

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._uniform: set[str] = set()  # the columns that have one value at each site, as far as can be seen
        self._with_gaps: set[str] = set()

    def facts(self, source: Source, names: list[str]) -> dict[str, Facts]:
        sums, deviation = _count_types(self._federation, source=source, names=names)
        found = {}
        for name, cells in zip(names, sums["cells"], strict=True):
            found[name] = self._column_facts(name, cells, float(sums["people"]), deviation)
            if name == source.target:
                few_values = sums["small_target"] > _NEARLY_ALL * cells[0] - _SURE * deviation
                found[name] = Facts(numeric=cells[0] > 0, many_valued=not few_values)
        return found

    def _column_facts(self, name: str, cells: Array, people: float, deviation: float) -> Facts:
        """Apply the rules of `Profile` to counts whose noise has this `deviation` before their weights are undone."""
        if profile.names_person(name):
            return Facts(identifier=True, repeats=cells[2] > _CERTAIN * deviation)
        balance, dates, repeats, near, differing = cells / _WEIGHTS
        coded = -dates > max(_CERTAIN * deviation, profile.LEAST_CODED * people)
        filled = abs(balance) - dates if coded else abs(balance)
        sites = len(self._federation.sites)
        wide_deviation = deviation / _WEIGHTS[-1]
        numeric = balance > 0 and not coded
        doubt = _SURE * wide_deviation
        if differing < _LIKELY * wide_deviation and doubt < _MOST_UNSEEN * people:
            self._uniform.add(name)
        if people - filled > doubt:
            self._with_gaps.add(name)

        def has_more_values_than(limit: float) -> bool:
            """Where the noise is great, the nearer of "few" and "all different" is taken."""
            return bool(filled - repeats > max(limit, min(limit + doubt, people / 2)))

        # Whole numbers so close together that chance would repeat them, and yet they do not repeat.
        chance_repeats = filled * filled / max(filled - near, filled / _NEAR, 1) / (2 * _NEAR)
        serial = near > _MOSTLY * filled and repeats < doubt < chance_repeats / 2
        few_ids = profile.named_as_identifier(name) and not has_more_values_than(profile.FEW_CODES * sites)
        contact = profile.names_contact(name) and has_more_values_than(profile.FEW_VALUES * sites)
        return Facts(
            filled=max(filled, dates) > _LIKELY * deviation,
            numeric=numeric,
            dates=dates > filled,
            identifier=serial or contact or (profile.named_as_identifier(name) and not few_ids),
            repeats=repeats > _CERTAIN * wide_deviation,
            free_text=not numeric and has_more_values_than(profile.most_labels(filled, sites)),
            few_ids=few_ids,
            coded=coded,
        )

    def labels(self, source: Source, names: list[str]) -> Named:
        return _name_labels(self._federation, source=source, names=names)

    def is_count(self, source: Source, classes: Sequence[str]) -> bool:
        return False

    def piles(self, plan: Plan, names: list[str]) -> dict[str, tuple[float, ...]]:
        return {}

    def counts(self, plan: Plan, *, by_class: bool) -> Counts:
        levels = dict.fromkeys(self._uniform, Levels(other=False, missing=False))
        return replace(_count_people(self._federation, plan=plan, by_class=by_class), levels=levels)

    def scales(self, plan: Plan, names: list[str], counts: Counts) -> dict[str, Numeric]:
        people, uniform, gaps = sum(counts.rows.values()), self._uniform, self._with_gaps
        scaled = scale_privately(self._federation, source=plan.source, names=names, people=people)
        constant = {name: Numeric(name=name) for name, (_, one_bin) in scaled.items() if one_bin and name in uniform}
        return {name: one.model_copy(update={"missing": name in gaps}) for name, (one, _) in scaled.items()} | constant

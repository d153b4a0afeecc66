"""Table 1: each feature's summary and its missing share, overall and by outcome."""

import math

import numpy as np

from fedlens.arrays import Array
from fedlens.data import Categorical, Numeric, Plan, Schema, count_people, site_parts, site_persons, site_table
from fedlens.data.features import OTHER
from fedlens.data.holdout import rows_per_person
from fedlens.data.site_rows import site_outcomes
from fedlens.data.targets import Regression
from fedlens.federation import Blurred, Federation, Measured, Site, Sum, stage, step
from fedlens.privacy.cells import one_persons_part
from fedlens.reading import Table
from fedlens.reading.cells import spelling
from fedlens.results.summary import Cohort, CohortCell
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.columns.scaling import roundest

_MOST_CLASSES = 10  # with more, the table is not broken down


def _cut(target: Regression) -> float:
    return roundest(target.numeric.centre - target.unit / 10, target.numeric.centre + target.unit / 10)


def _outcome_names(plan: Plan) -> list[str]:
    """A numeric target is cut near its mean."""
    target = plan.columns.target
    if not plan.source.target or len(target.classes) > _MOST_CLASSES:
        return []
    if isinstance(target, Regression):
        return [f"below {_cut(target):g}", f"{_cut(target):g} or more"]
    return list(target.classes)


def _levels(feature: Numeric | Categorical) -> list[str]:
    """Return what is counted beside the missing cells. Other numbers have a mean."""
    if isinstance(feature, Categorical):
        return [*feature.categories, OTHER]
    return [spelling(feature.high)] if feature.is_flag else []


def _codes(feature: Numeric | Categorical, table: Table) -> Array:
    """Return each row's place among the `_levels`, one past them if it is missing or a pile, and else two past."""
    if isinstance(feature, Categorical):
        return feature.codes(table)
    values, missing = feature.measured(feature.values(table)), len(_levels(feature))
    return np.where(np.isnan(values), missing, np.where(feature.is_flag & (values >= feature.high), 0, missing + 1))


def _measured(schema: Schema) -> list[Numeric]:
    return [feature for feature in schema.features if isinstance(feature, Numeric) and not feature.is_flag]


@step(
    "by outcome, counts of each category and of missing cells, and each number's sum and squares",
    {"rows": Blurred("outcomes"), "counts": Blurred("outcomes levels"), "moments": Measured("outcomes numbers 2")},
)
def cohort_sums(site: Site, *, plan: Plan) -> Sum:
    """A site adds even a few rows to an outcome, since each has enough over all sites to be a class."""
    table = site_table(site, plan.source)
    schema = plan.columns
    usable = site_parts(site, plan) >= 0
    y = site_outcomes(site, plan.source, schema.target)
    persons = site_persons(site, plan.source)[usable]
    y = y >= _cut(schema.target) if isinstance(schema.target, Regression) else y
    groups = [usable & (y == number) for number in range(len(_outcome_names(plan)))] or [usable]
    counts, measured = [], _measured(schema)
    for feature in schema.features:
        codes, size = _codes(feature, table), len(_levels(feature)) + 1
        counts.append([np.bincount(codes[group], minlength=size)[:size] for group in groups])
    moments, one_person = np.zeros((2, len(groups), len(measured), 2))
    for at, feature in enumerate(measured):
        values = np.nan_to_num(feature.standardise(feature.measured(feature.values(table))))
        for number, group in enumerate(groups):
            own = values[group]
            terms = np.stack([own, own**2]).T
            moments[number, at], one_person[number, at] = terms.sum(axis=0), one_persons_part(terms)
    each, rows = rows_per_person(persons), [group.sum() for group in groups]
    sums = {"rows": rows, "counts": np.hstack(counts), "moments": moments}
    return Sum(sums, count_people(persons), {"rows": each, "counts": each, "moments": each * one_person})


@stage("cohort", [cohort_sums])
def describe_cohort(federation: Federation, *, agreement: Agreement) -> Cohort:
    """It describes all rows that have an outcome. A share of too few people is given as 0."""
    schema = agreement.plan.columns
    names = _outcome_names(agreement.plan)
    each = agreement.counts.rows_each
    sums = federation.sum(cohort_sums(plan=agreement.plan))
    rows, counts, moments = (
        np.concatenate([sums[key].sum(0)[None], sums[key]]) for key in ("rows", "counts", "moments")
    )
    rows[0] = sum(agreement.counts.rows[part] for part in ("train", "validation", "test"))
    # Everyone's count leaves out those that are too small to show, or it would give them by subtraction.
    large = federation.enough(counts[1:] / each)
    hidden = (counts[1:] * ~large).sum(axis=0)
    counts[1:] *= large
    counts[0] = counts[1:].sum(axis=0) + hidden * federation.enough(hidden / each, math.sqrt(len(large)))
    sizes = [len(_levels(feature)) + 1 for feature in schema.features]
    numbers = _measured(schema)

    def cell(feature: Numeric | Categorical, group: int, own: Array) -> CohortCell:
        shares = np.minimum(own / rows[group], 1).tolist()
        found = CohortCell(missing=shares[-1])
        if levels := _levels(feature):
            found["shares"] = dict(zip(levels, shares[:-1], strict=True))
        elif isinstance(feature, Numeric) and federation.enough((filled := rows[group] * (1 - shares[-1])) / each, 2):
            mean, square = moments[group, numbers.index(feature)] / filled
            found["mean"] = float(np.clip(feature.centre + feature.scale * mean, feature.low, feature.high))
            found["sd"] = float(feature.scale * np.sqrt(max(square - mean**2, 0)))
        return found

    shown = {name: at for at, name in enumerate(names, 1) if federation.enough(rows[at] / each)}
    cohort = Cohort(rows=round(rows[0]), outcomes={name: round(rows[at]) for name, at in shown.items()}, features={})
    for feature, own in zip(schema.features, np.split(counts, np.cumsum(sizes)[:-1], axis=1), strict=True):
        by_outcome = {name: cell(feature, at, own[at]) for name, at in shown.items()}
        cohort["features"][feature.name] = {"overall": cell(feature, 0, own[0]), "by_outcome": by_outcome}
    return cohort

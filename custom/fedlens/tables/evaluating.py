"""A result on rows that its user has at hand: their metrics, and their drift. Nothing is sent, so all is exact."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedlens.arrays import seeded
from fedlens.data import Output, Plan, count_people
from fedlens.data.holdout import persons_if_named, rows_per_person
from fedlens.errors import FedlensError
from fedlens.evaluation.comparisons import gaps
from fedlens.evaluation.intervals import Intervals
from fedlens.evaluation.metrics import Metrics
from fedlens.explain.game import Background
from fedlens.reading import Table
from fedlens.results.summary import Breakdown
from fedlens.tables.drift.comparison import Drift, NewRows, compare
from fedlens.tables.drift.reference import Reference
from fedlens.tables.evidence.importance import COUNTED_ROWS, ROUGH, Importance, attribution_terms
from fedlens.tables.evidence.outcomes import table_outcomes
from fedlens.tables.evidence.subgroups import MAX_GROUPS, Subgroups, bands, feature_named, members
from fedlens.tables.models.model import Predictor

_EXPLAINED = 300  # rows whose Shapley values are compared, where each is slow to explain


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    rows: int
    without_target: int
    intervals: Intervals
    by_subgroup: dict[str, Breakdown]


def evaluate(plan: Plan, predictor: Predictor, table: Table, columns: Sequence[str]) -> Evaluation:
    rows, by_subgroup = table_outcomes(predictor, table, plan.source.group), {}
    for column in columns:
        groups = bands(feature_named(plan, column)) or Subgroups(
            column=column, names=sorted(table.labels(column).names)
        )
        if len(groups.names) > MAX_GROUPS:
            raise FedlensError(f"'{column}' has {len(groups.names):,} labels, and a subgroup's limit is {MAX_GROUPS}.")
        found = zip(groups.names, members([groups], table, rows.positions), strict=True)
        metrics = {name: rows[member].metrics() for name, member in found if member.any()}
        by_subgroup[column] = Breakdown(groups=metrics, gaps=gaps(metrics))
    overall = rows.metrics()
    return Evaluation(overall["metrics"], len(rows.y), len(table) - len(rows.y), overall["intervals"], by_subgroup)


def drift(
    plan: Plan, predictor: Predictor, table: Table, reference: Reference, background: Background, output: Output
) -> Drift:
    if not len(table):
        raise FedlensError("There are no rows to compare.")
    schema, group, rng = plan.columns, plan.source.group, seeded("drift")
    x, owners = schema.encode_compactly(table), persons_if_named(table, group)
    sample = rng.permutation(len(x))[: COUNTED_ROWS if predictor.counted(output) else _EXPLAINED]
    sums = []
    for some in np.array_split(sample, min(len(sample), 6)):  # each with coalitions of its own, whose errors cancel
        values = predictor.explain(x.among(some), background, output, ROUGH, int(rng.integers(2**32))).values
        sums.append(attribution_terms(values / schema.target.unit).sum(axis=0))
    attributions = Importance(np.sum(sums, axis=0) / len(sample), count_people(owners[sample]))
    columns = reference.grid.column_counts(schema, table, x.positions)
    predictions = reference.grid.prediction_counts(predictor.margin(x))
    return compare(schema, reference, NewRows(columns, predictions, rows_per_person(owners), attributions))

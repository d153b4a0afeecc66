"""Global importance: the mean absolute Shapley value over the sites' rows, from sums."""

from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array
from fedlens.data import TRAIN, Output, Plan, Schema, site_part
from fedlens.explain.game import Background
from fedlens.explain.shapley import ShapleySettings
from fedlens.federation import Federation, Measured, Site, Sizes, Sum, stage, step
from fedlens.privacy.cells import one_persons_part
from fedlens.results.summary import by_size
from fedlens.tables.models.model import Study, TableModel

ROUGH = ShapleySettings(exact_up_to=7, tolerance=0.03, evaluations=6400)
"""Enough for a mean over hundreds of rows, and for a plot."""


_EVALUATIONS = 3_000_000
_FEWEST_ROWS, _MOST_ROWS = 100, 600
COUNTED_ROWS = 20_000  # where a row takes microseconds


@dataclass(frozen=True)
class Importance:
    """Each feature's mean `attribution_terms`, in the target's deviations, and about how many people gave them."""

    means: Array
    people: float

    def ranked(self, schema: Schema) -> dict[str, float]:
        return by_size(schema.names, np.maximum(self.means[0], 0) * schema.target.unit)


def attribution_terms(values: Array) -> Array:
    """Return `(rows, 3, features)`: the values' size, and those of the last output with their squares."""
    return np.stack([np.abs(values).mean(axis=2), values[..., -1], values[..., -1] ** 2], axis=1)


@step(
    "the sums of each feature's Shapley values, of their sizes and of their squares, over a sample of rows",
    {"total": Measured("3 features"), "rows": Sizes()},
)
def importance_sums(
    site: Site, *, plan: Plan, model: TableModel, background: Background, output: Output, fraction: float
) -> Sum:
    rows, predictor = site_part(site, plan, TRAIN), model.predictor_at(site, plan.columns)
    sample = rows[rows.sample(round(fraction * len(rows)), site.policy.min_group, site.rng)]
    values = predictor.explain(sample.x, background, output, ROUGH, int(site.rng.integers(2**32))).values
    terms = attribution_terms(values / plan.columns.target.unit) * len(rows)
    one_person = one_persons_part(terms) / sample.people
    return Sum({"total": terms.mean(axis=0), "rows": len(rows)}, sample.people, {"total": one_person})


@stage("importance", [importance_sums], title="Explaining")
def measure_importance(federation: Federation, *, study: Study, background: Background, rows: int | None) -> Importance:
    """Use about so many of the sites' `rows` or, where they may not be asked, the background's own."""
    plan = study.plan
    schema = study.plan.columns
    predictor = study.predictor
    output = study.output
    if not federation.allows(importance_sums):
        values = predictor.shapley(background.points, background, output, ROUGH, federation.seed).values
        return Importance(
            np.tensordot(background.weights, attribution_terms(values / schema.target.unit), 1), len(values)
        )
    # A row of a wide table takes at least four walks through its features for each background point.
    affordable = _EVALUATIONS // (4 * len(background.points) * len(schema.features))
    usual = COUNTED_ROWS if predictor.counted(output) else min(max(affordable, _FEWEST_ROWS), _MOST_ROWS)
    fraction = (rows or usual) / study.rows
    call = importance_sums(plan=plan, model=predictor.model, background=background, output=output, fraction=fraction)
    totals = federation.sum(call)
    return Importance(totals["total"] / totals["rows"], min(fraction * study.rows, study.people))

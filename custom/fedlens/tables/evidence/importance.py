"""Global importance: the mean absolute Shapley value over the sites' rows, from sums."""

import numpy as np

from fedlens.data import TRAIN, Output, Plan, site_part
from fedlens.explain.game import Background
from fedlens.explain.shapley import ShapleySettings
from fedlens.federation import Federation, Measured, Site, Sizes, Sum, stage, step
from fedlens.privacy.cells import one_persons_part
from fedlens.results.summary import by_size
from fedlens.tables.models.model import Study, TableModel

ROUGH = ShapleySettings(exact_up_to=7, evaluations=6400)
"""Enough for a mean over hundreds of rows, and for a plot."""


_EVALUATIONS = 3_000_000
_FEWEST_ROWS, _MOST_ROWS = 100, 600


@step(
    "the sum of absolute Shapley values of each feature, over a sample of rows",
    {"total": Measured("features"), "rows": Sizes()},
)
def importance_sums(
    site: Site, *, plan: Plan, model: TableModel, background: Background, output: Output, fraction: float
) -> Sum:
    rows, predictor = site_part(site, plan, TRAIN), model.predictor_at(site, plan.columns)
    sample = rows[rows.sample(round(fraction * len(rows)), site.policy.min_group, site.rng)]
    values = predictor.shapley(sample.x, background, output, ROUGH, int(site.rng.integers(2**32))).values
    sizes = np.abs(values).mean(axis=2) * len(rows) / plan.columns.target.unit
    one_person = one_persons_part(sizes) / sample.people
    return Sum({"total": sizes.mean(axis=0), "rows": len(rows)}, sample.people, {"total": one_person})


@stage("importance", [importance_sums], title="Explaining")
def measure_importance(
    federation: Federation, *, study: Study, background: Background, rows: int | None
) -> dict[str, float]:
    """Use about so many of the sites' `rows` or, where they may not be asked, the background's own."""
    plan, schema, predictor, output = study.plan, study.plan.columns, study.predictor, study.output
    if not federation.allows(importance_sums):
        values = predictor.shapley(background.points, background, output, ROUGH, federation.seed).values
        return by_size(schema.names, background.weights @ np.abs(values).mean(axis=2))
    # A row of a wide table takes at least four walks through its features for each background point.
    affordable = _EVALUATIONS // (4 * len(background.points) * len(schema.features))
    fraction = (rows or min(max(affordable, _FEWEST_ROWS), _MOST_ROWS)) / study.rows
    call = importance_sums(plan=plan, model=predictor.model, background=background, output=output, fraction=fraction)
    totals = federation.sum(call)
    return by_size(schema.names, np.maximum(totals["total"], 0) / totals["rows"] * schema.target.unit)

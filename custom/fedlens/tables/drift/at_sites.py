"""Drift of the sites' rows from those that trained a result: over all sites, and at each that publishes its figures."""

from fedlens.data import TRAIN, Plan, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.explain.game import Background
from fedlens.federation import COUNTS, Federation, Figures, Site, Sum, stage, step
from fedlens.tables.drift.comparison import Drift, NewRows, compare
from fedlens.tables.drift.reference import BIN_CELLS, Grid, Reference, binned, by_column
from fedlens.tables.evidence.importance import measure_importance
from fedlens.tables.models.model import Study, TableModel


@step("how many rows lie in each range of the columns and of the predictions that a result keeps", BIN_CELLS, COUNTS)
def drift_counts(site: Site, *, plan: Plan, model: TableModel, grid: Grid) -> Sum:
    return binned(site, plan, model, grid, [site_part(site, plan, TRAIN)])


@step("which of this site's columns have drifted and by how much, only if its policy has site_figures")
def drift_figures(site: Site, *, plan: Plan, model: TableModel, reference: Reference) -> Figures:
    """The keys are the features' positions, and `predictions`. A figure is a PSI, to two decimals."""
    rows, schema, grid = site_part(site, plan, TRAIN), plan.columns, reference.grid
    predictions = grid.prediction_counts(model.predictor_at(site, schema).margin(rows.x))
    columns = grid.column_counts(schema, rows.x.table, rows.x.positions)
    found = compare(schema, reference, NewRows(columns, predictions, rows_per_person(rows.persons), None))
    figures = {str(at): one for at, one in enumerate(found["features"].values())} | {
        "predictions": found["predictions"]
    }
    return Figures({key: round(one["psi"], 2) for key, one in figures.items() if one["drifted"]}, rows.people)


@stage("drift", [drift_counts, measure_importance, drift_figures], title="Comparing the rows with those of training")
def measure_drift(federation: Federation, *, study: Study, reference: Reference, background: Background) -> Drift:
    """The `study` has the result's own model, and the `background` is its own, as when it was trained."""
    plan = study.plan
    schema = study.plan.columns
    model = study.predictor.model
    each = study.rows / study.people
    sums = federation.sum(drift_counts(plan=plan, model=model, grid=reference.grid))
    columns, predictions = (sums[name] * federation.enough(sums[name] / each) for name in BIN_CELLS)
    attributions = measure_importance(federation, study=study, background=background, rows=None)
    found = compare(
        schema, reference, NewRows(by_column(schema, reference.grid, columns), predictions, each, attributions)
    )
    found["sites"] = {
        site: {
            "features": {name: own[str(at)] for at, name in enumerate(schema.names) if str(at) in own},
            "predictions": own.get("predictions"),
        }
        for site, own in federation.figures(drift_figures(plan=plan, model=model, reference=reference)).items()
    }
    return found

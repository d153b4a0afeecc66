"""A site's own figures: the federated model on its test rows, beside the model that it would have had alone."""

from fedlens.data import TEST, TRAIN, Plan, site_part
from fedlens.evaluation.intervals import flat_metrics, group_metrics
from fedlens.evaluation.metrics import Metrics, relative_error
from fedlens.federation import ALWAYS, Figures, Site, site_cache, step
from fedlens.files import Files
from fedlens.results.delivery import DELIVERY, store_copy
from fedlens.tables.evidence.audit import Audit, own_values
from fedlens.tables.models.model import Predictor, TableModel


@site_cache
def own_metrics(site: Site, plan: Plan, model: TableModel) -> Metrics:
    """Return this site's sizes, the model's metrics on its test rows and, as `alone_…`, those of its own model."""
    rows = site_part(site, plan, TEST)

    def measure(predictor: Predictor, prefix: str = "") -> Metrics:
        return flat_metrics(group_metrics(predictor.metric_sums(rows.x, rows.y), plan.columns.target.unit), prefix)

    metrics: Metrics = {"train_rows": len(site_part(site, plan, TRAIN)), "test_rows": len(rows)}
    metrics |= measure(model.predictor_at(site, plan.columns))
    if len(rows) and metrics["train_rows"] and (alone := model.trained_alone(site, plan)):
        metrics |= measure(alone, "alone_")
    return metrics


@step("this site's own row counts and metrics, only if its policy has site_figures")
def site_figures(site: Site, *, plan: Plan, model: TableModel) -> Figures:
    return Figures(own_metrics(site, plan, model), site_part(site, plan, TEST).people)


@step(DELIVERY, under=ALWAYS)
def keep_table_result(site: Site, *, plan: Plan, model: TableModel, audit: Audit | None, files: Files) -> None:
    error = None
    if audit:
        values, rows = own_values(site, plan, model, audit.question)
        error = relative_error(values / rows, audit.pooled) if rows else None
    store_copy(site, files, own_metrics(site, plan, model), error)

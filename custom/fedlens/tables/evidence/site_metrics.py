"""A site's own figures: the federated model on its test rows, beside the model that it would have had alone."""

from fedlens.data import TEST, TRAIN, Plan, site_part
from fedlens.evaluation.intervals import flat_metrics
from fedlens.evaluation.metrics import Metrics
from fedlens.federation import ALWAYS, Figures, Site, site_cache, step
from fedlens.files import Files
from fedlens.results.delivery import DELIVERY, store_copy
from fedlens.tables.background.pooled import audited_gains
from fedlens.tables.evidence.audit import Audit
from fedlens.tables.evidence.outcomes import Scored, part_outcomes, scored_outcomes
from fedlens.tables.models.model import TableModel


@site_cache
def own_metrics(site: Site, scored: Scored) -> Metrics:
    """Return this site's sizes, the metrics of its scored rows and, as `alone_…`, those of its own model."""
    plan, rows = scored.plan, scored_outcomes(site, scored)
    metrics: Metrics = {"test_rows": len(rows.y), **flat_metrics(rows.metrics(clipped=True))}
    if scored.part == TEST:
        metrics["train_rows"] = len(site_part(site, plan, TRAIN))
    comparable = len(rows.y) and metrics.get("train_rows") and not scored.folds
    if comparable and (alone := scored.model.trained_alone(site, plan)):
        metrics |= flat_metrics(part_outcomes(site, plan, alone, TEST).metrics(clipped=True), "alone_")
    return metrics


@step("this site's own row counts and metrics, only if its policy has site_figures")
def site_figures(site: Site, *, scored: Scored) -> Figures:
    return Figures(own_metrics(site, scored), scored_outcomes(site, scored).people)


@step(DELIVERY, under=ALWAYS)
def keep_table_result(
    site: Site, *, plan: Plan, model: TableModel, scored: Scored | None, audit: Audit | None, files: Files
) -> None:
    error = None
    if audit:
        own = audited_gains(site, plan, model, audit.question)
        error = audit.distance(own.total / own.rows) if own.rows else None
    store_copy(site, files, own_metrics(site, scored or Scored(plan=plan, model=model)), error)

"""Training a model again on other rows, to score it: fold by fold, or without one site at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fedlens.data import TRAIN
from fedlens.evaluation.comparisons import pooled
from fedlens.evaluation.metrics import Metrics
from fedlens.federation import Federation, stage
from fedlens.learning import Trained
from fedlens.methods.table_start import Start
from fedlens.results.chapters import site_group
from fedlens.results.summary import LeftOut
from fedlens.tables.columns.agreement import recounted
from fedlens.tables.evidence.outcomes import Fold, Scored
from fedlens.tables.evidence.site_metrics import site_figures
from fedlens.tables.models.linear import Linear

Refit = Callable[[Start], tuple[Start, Trained[Any]]]
"""A job's own way from a start to a model. The start comes back with its baselines."""


def _with_holdout(federation: Federation, start: Start, **changes: object) -> Start:
    plan = start.agreement.plan
    plan = plan.model_copy(update={"holdout": plan.holdout.model_copy(update=changes)})
    return replace(start, agreement=recounted(federation, agreement=start.agreement, plan=plan), baselines={})


def cross_validation(
    federation: Federation, start: Start, refit: Refit, count: int
) -> tuple[list[Fold], list[dict[str, Linear]]]:
    """Return the folds, and the baselines of each."""
    folds, baselines = [], []
    for number in range(count):
        federation.progress.stage(f"Cross-validation: fold {number + 1} of {count}")
        own, trained = refit(_with_holdout(federation, start, test=1 / count, fold=number))
        folds.append(Fold(holdout=own.agreement.plan.holdout, model=trained.model))
        baselines.append(own.baselines)
    return folds, baselines


@stage("left out", [site_figures])
def score_left_out(federation: Federation, *, scored: Scored, site: str) -> Metrics:
    return dict(federation.figures(site_figures(scored=scored), only=site)[site])


def leave_sites_out(federation: Federation, start: Start, refit: Refit, threshold: float) -> LeftOut:
    """Each site that publishes its figures scores, on all its rows, a model that the others have trained."""
    plan, sites = start.agreement.plan, {}
    whole = plan.holdout.model_copy(update={"validation": 0.0, "test": 0.0, "time": None})
    for site in federation.publishing:
        federation.progress.stage(f"Leaving out site '{site}'")
        with federation.without(site):
            _, trained = refit(_with_holdout(federation, start, without=site))
        model = trained.model.model_copy(update={"threshold": threshold})
        scored = Scored(plan=plan.model_copy(update={"holdout": whole}), model=model, part=TRAIN)
        sites[site] = score_left_out(federation, scored=scored, site=site)
    return LeftOut(sites=sites, pooled=pooled({site: site_group(figures) for site, figures in sites.items()}))

"""Scoring a model on the sites' test rows."""

from fedlens.arrays import Arrays
from fedlens.data.holdout import TEST, TRAIN
from fedlens.data.site_rows import Plan, site_part
from fedlens.federation.answers import Figures, Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.metrics import Metrics, metrics_from, table_sums
from fedlens.learning.model import site_model
from fedlens.learning.networks import Architecture
from fedlens.privacy.ring import COUNTS


def _test_sums(site: Site, plan: Plan, architecture: Architecture, weights: Arrays) -> Sum:
    rows = site_part(site, plan, TEST)
    logits = site_model(site, plan.columns, architecture, weights).logits(rows.x)
    return Sum(table_sums(plan.columns.target, logits, rows.y), rows.people)


@step(
    "the confusion matrix and histograms of scores on test rows",
    {"confusion": "classes classes", "scores": "outputs 2 bins"},
    COUNTS,
)
def class_scores(site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays) -> Sum:
    return _test_sums(site, plan, architecture, weights)


@step("sums and a histogram of errors on test rows", {"products": "5 5", "residuals": "bins"})
def value_scores(site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays) -> Sum:
    return _test_sums(site, plan, architecture, weights)


def score(federation: Federation, plan: Plan, architecture: Architecture, weights: Arrays) -> Arrays:
    scores = class_scores if plan.columns.target.classes else value_scores
    return federation.sum(scores(plan=plan, architecture=architecture, weights=weights))


def own_figures(site: Site, plan: Plan, architecture: Architecture, weights: Arrays) -> Metrics:
    sizes = {"train_rows": len(site_part(site, plan, TRAIN)), "test_rows": len(site_part(site, plan, TEST))}
    sums = _test_sums(site, plan, architecture, weights).values
    return {**sizes, **metrics_from(plan.columns.target, dict(sums))}


@step("this site's own row counts and metrics, only if its policy has site_figures")
def site_figures(site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays) -> Figures:
    return Figures(own_figures(site, plan, architecture, weights), site_part(site, plan, TEST).people)

"""Scoring a model on the sites' held-out rows, overall and by subgroup."""

import numpy as np

from fedlens.arrays import Arrays
from fedlens.data.holdout import TEST, VALIDATION, count_people
from fedlens.data.site_rows import Plan, site_part, site_parts, site_table
from fedlens.data.subgroups import Subgroups
from fedlens.federation.answers import Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.metrics import table_sums
from fedlens.learning.model import site_model
from fedlens.learning.networks import Architecture
from fedlens.privacy.ring import COUNTS


def _sums_by_group(
    site: Site, plan: Plan, architecture: Architecture, weights: Arrays, groups: Subgroups | None, part: int
) -> Sum:
    """The first group is everyone."""
    rows, target = site_part(site, plan, part), plan.columns.target
    logits = site_model(site, plan.columns, architecture, weights).logits(rows.x)
    members = [np.ones(len(rows), bool)]
    if groups:
        codes = groups.codes(site_table(site, plan.source))[site_parts(site, plan) == part]
        members += [codes == number for number in range(len(groups.names))]
    sums = [table_sums(target, logits[chosen], rows.y[chosen]) for chosen in members]
    people = np.array([count_people(rows.persons[chosen]) for chosen in members])
    return Sum({name: np.stack([one[name] for one in sums]) for name in sums[0]}, people)


@step(
    "the confusion matrix and histograms of scores on held-out rows",
    {"confusion": "groups classes classes", "scores": "groups outputs 2 bins"},
    COUNTS,
)
def class_scores(
    site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays, groups: Subgroups | None, part: int
) -> Sum:
    return _sums_by_group(site, plan, architecture, weights, groups, part)


@step("sums and a histogram of errors on held-out rows", {"products": "groups 5 5", "residuals": "groups bins"})
def value_scores(
    site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays, groups: Subgroups | None, part: int
) -> Sum:
    return _sums_by_group(site, plan, architecture, weights, groups, part)


def score(
    federation: Federation,
    plan: Plan,
    architecture: Architecture,
    weights: Arrays,
    groups: Subgroups | None = None,
    part: int = TEST,
) -> list[Arrays]:
    """The sums of everyone, then of each subgroup. A site leaves out a subgroup of which it has too few."""
    scores = class_scores if plan.columns.target.classes else value_scores
    call = scores(plan=plan, architecture=architecture, weights=weights, groups=groups, part=part)
    sums = federation.sum(call, training=part == VALIDATION)
    return [
        {name: values[group] for name, values in sums.items()}
        for group in range(1 + len(groups.names if groups else ()))
    ]

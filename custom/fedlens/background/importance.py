"""Global importance: the mean absolute Shapley value over the sites' rows, from sums."""

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.data.holdout import TRAIN
from fedlens.data.site_rows import Plan, site_part
from fedlens.explain.game import Background
from fedlens.explain.shapley import ShapleySettings, shapley_values
from fedlens.federation.answers import Sum
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.model import Output, site_model
from fedlens.learning.networks import Architecture

ROUGH = ShapleySettings(exact_up_to=7, evaluations=6400)
"""Enough for a mean over hundreds of rows, and for a plot."""


@step("the sum of absolute Shapley values of each feature, over a sample of rows", {"total": "features", "rows": ""})
def importance_sums(
    site: Site,
    *,
    plan: Plan,
    architecture: Architecture,
    weights: Arrays,
    points: Array,
    shares: Array,
    output: Output,
    fraction: float,
) -> Sum:
    rows = site_part(site, plan, TRAIN)
    sample = rows[rows.sample(round(fraction * len(rows)), site.policy.min_group, site.rng)]
    function = site_model(site, plan.columns, architecture, weights).function(output)
    seed = int(site.rng.integers(2**32))
    values = shapley_values(function, sample.x, Background(points, shares), plan.columns.owners, ROUGH, seed).values
    return Sum(
        {"total": np.abs(values).mean(axis=(0, 2)) * len(rows) / plan.columns.target.unit, "rows": len(rows)},
        sample.people,
    )

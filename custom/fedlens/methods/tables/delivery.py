"""A site's own copy of a result on tables."""

from typing import Any

from fedlens.arrays import Array, Arrays
from fedlens.background.audit import Question, distance, own_values
from fedlens.data.holdout import TRAIN
from fedlens.data.site_rows import Plan, site_part
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.model import site_model
from fedlens.learning.networks import Architecture
from fedlens.learning.own_figures import own_figures
from fedlens.methods.base import Files
from fedlens.methods.delivery import store_copy


@step("nothing: the site stores its copy of the result")
def keep_table_result(
    site: Site,
    *,
    plan: Plan,
    architecture: Architecture,
    weights: Arrays,
    local: LocalTraining,
    audit: Question | None,
    pooled: Array | None,
    files: Files,
) -> None:
    own: dict[str, Any] = {"metrics": own_figures(site, plan, architecture, weights, local)}
    if audit and pooled is not None:
        rows = site_part(site, plan, TRAIN)
        values = own_values(site, site_model(site, plan.columns, architecture, weights), plan, audit)
        own["own_background_error"] = distance(values / (rows.people if site.promise else len(rows)), pooled)
    store_copy(site, files, own)

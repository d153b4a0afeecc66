"""A site's own figures: the federated model on its test rows, beside the model that it would have had alone."""

import numpy as np

from fedlens.arrays import Arrays, seeded
from fedlens.data.holdout import TEST, TRAIN, VALIDATION
from fedlens.data.site_rows import Part, Plan, site_part
from fedlens.federation.answers import Figures
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.figures import with_intervals
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.metrics import Metrics, table_sums
from fedlens.learning.model import Model, site_model
from fedlens.learning.networks import Architecture, build_network, load_weights, weights_of
from fedlens.learning.table_training import fit, total_loss


def _own_model(site: Site, plan: Plan, architecture: Architecture, local: LocalTraining) -> Model:
    """What this site would have had alone: the same network, trained on its rows and chosen on its validation rows."""
    model = Model(plan.columns, build_network(architecture.model_copy(update={"calibration": None}), site.network))
    rows, validation = site_part(site, plan, TRAIN), site_part(site, plan, VALIDATION)
    steps = min(max(len(rows) // 100, 15), 200)
    settings = local.model_copy(update={"optimiser": "adam", "learning_rate": 0.003, "steps": steps, "epochs": None})
    best, least = weights_of(model.network), np.inf
    for _ in range(10):
        fit(model, rows, settings, site.rng)
        if (loss := total_loss(model, validation)[0]) <= least:
            best, least = weights_of(model.network), loss
    return Model(plan.columns, load_weights(model.network, best))


def _metrics(model: Model, rows: Part) -> Metrics:
    target = model.schema.target
    return with_intervals(target, table_sums(target, model.logits(rows.x), rows.y))


def own_figures(site: Site, plan: Plan, architecture: Architecture, weights: Arrays, local: LocalTraining) -> Metrics:
    """This site's sizes, the federated model's metrics on its test rows and, as `alone_…`, those of its own model."""

    def compute() -> Metrics:
        # Seeded apart from the call, since either of two steps may be the first to ask.
        site.rng, rows = seeded("own model", site.name), site_part(site, plan, TEST)
        federated = _metrics(site_model(site, plan.columns, architecture, weights), rows)
        alone = _metrics(_own_model(site, plan, architecture, local), rows) if len(rows) else {}
        sizes = {"train_rows": len(site_part(site, plan, TRAIN)), "test_rows": len(rows)}
        return {**sizes, **federated, **{f"alone_{name}": value for name, value in alone.items()}}

    return site.cached("figures", (plan, weights), compute)


@step("this site's own row counts and metrics, only if its policy has site_figures")
def site_figures(
    site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays, local: LocalTraining
) -> Figures:
    return Figures(own_figures(site, plan, architecture, weights, local), site_part(site, plan, TEST).people)

"""FedAvg's site steps for tables."""

import numpy as np
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, Arrays
from fedlens.data.holdout import TRAIN, VALIDATION
from fedlens.data.site_rows import Part, Plan, site_part
from fedlens.federation.answers import Sum, Update
from fedlens.federation.federation import Federation
from fedlens.federation.protocols import Means
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.fedavg import BY_ROWS, Aggregator, Training, TrainingSettings, fedavg, validation_means
from fedlens.learning.local_training import LocalTraining, train_locally
from fedlens.learning.model import Model, loss, site_model, training_targets
from fedlens.learning.networks import Architecture, change_since
from fedlens.learning.shap_weighting import BY_IMPORTANCE, EXPLAINED_ROWS, importance_factors, site_importance
from fedlens.privacy.ring import WEIGHTS

_PRIOR = {True: 1.0, False: 0.3}  # for classes, and for a standardised value


def fit(model: Model, rows: Part, local: LocalTraining, rng: np.random.Generator) -> int:
    target, network = model.schema.target, model.network
    factor = 0.5 if target.numeric else 1.0  # the squared error curves more than the cross-entropy, at the same rate

    def batch_loss(batch: Tensor) -> Tensor:
        at = batch.cpu().numpy()
        return factor * loss(target, network(hardware.tensor(rows.x[at])), training_targets(target, rows.y[at]))

    return train_locally(network, batch_loss, len(rows), local, rng)


def total_loss(model: Model, rows: Part) -> tuple[float, int]:
    """The summed loss, and how many classes were right."""
    target, logits = model.schema.target, model.logits(rows.x)
    total = loss(target, hardware.tensor(logits).float(), training_targets(target, rows.y), "none").double().sum()
    predicted = logits.argmax(axis=1) if target.task == "multiclass" else logits[:, 0] >= 0
    return total.item(), int(np.sum(predicted == rows.y)) if target.classes else 0


@step("the change of the weights after training on this site's rows, times its number of rows", ring=WEIGHTS)
def weight_update(
    site: Site,
    *,
    plan: Plan,
    architecture: Architecture,
    weights: Arrays,
    local: LocalTraining,
    reference: Array | None,
) -> Update:
    """With `reference` rows, the change is also sent weighted by this site's importances against them."""
    model, rows = site_model(site, plan.columns, architecture, weights), site_part(site, plan, TRAIN)
    steps = fit(model, rows, local, site.rng)
    weightings: dict[str, float | Arrays] = {BY_ROWS: len(rows)}
    if reference is not None:
        explained = rows.x[site.rng.permutation(len(rows))[:EXPLAINED_ROWS]]
        weightings[BY_IMPORTANCE] = importance_factors(
            model, site_importance(model, explained, reference, site.rng), len(rows)
        )
    return Update(change_since(model.network, weights), rows.people, weightings, steps)


@step("the loss and the number of right answers on validation rows", {"rows": "", "loss": "", "right": ""})
def validation_sums(site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays) -> Sum:
    rows = site_part(site, plan, VALIDATION)
    total, right = total_loss(site_model(site, plan.columns, architecture, weights), rows)
    return Sum({"rows": len(rows), "loss": total, "right": right}, rows.people)


def validation_figures(
    federation: Federation, plan: Plan, architecture: Architecture, weights: Arrays
) -> dict[str, float]:
    if not plan.holdout.validation:
        return {}
    sums = federation.sum(validation_sums(plan=plan, architecture=architecture, weights=weights), training=True)
    return validation_means(sums, classified=bool(plan.columns.target.classes))


def local_training(settings: TrainingSettings, plan: Plan, rows: int, pace: float = 1.0) -> LocalTraining:
    """The default decay is a fixed prior on the weights, without which a small table's model grows too sure."""
    return settings.local(_PRIOR[bool(plan.columns.target.classes)] / max(rows, 1), pace)


def train_on_tables(
    federation: Federation,
    plan: Plan,
    architecture: Architecture,
    start: Arrays,
    settings: TrainingSettings,
    aggregator: Aggregator,
    rows: int,
    reference: Array | None = None,
) -> Training:
    def train(state: Training) -> Means:
        local = local_training(settings, plan, rows, state.pace)
        return federation.average(
            weight_update(plan=plan, architecture=architecture, weights=state.weights, local=local, reference=reference)
        )

    def validate(state: Training) -> dict[str, float]:
        return validation_figures(federation, plan, architecture, state.weights)

    return fedavg(federation, start, train, validate, settings, aggregator)

"""FedAvg for a network on tables."""

from fedlens.arrays import Array, Arrays
from fedlens.data.holdout import TRAIN, VALIDATION
from fedlens.data.site_rows import Plan, site_part
from fedlens.federation.answers import Sum, Update
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.stages import stage
from fedlens.federation.steps import Call, step
from fedlens.learning.components import Components
from fedlens.learning.fedavg import BY_ROWS, Trained, TrainingSettings, fedavg, validation_means
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.networks import change_since
from fedlens.privacy.ring import WEIGHTS
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.models.model import TableModel
from fedlens.tables.models.network import Network
from fedlens.tables.models.shap_weighting import BY_IMPORTANCE, EXPLAINED_ROWS, importance_factors


@step("the change of the weights after training on this site's rows, times its number of rows", ring=WEIGHTS)
def weight_update(site: Site, *, plan: Plan, model: Network, local: LocalTraining, reference: Array | None) -> Update:
    """With `reference` rows, the change is also sent weighted by this site's importances against them."""
    predictor, rows = model.predictor_at(site, plan.columns), site_part(site, plan, TRAIN)
    steps = predictor.fit(rows, local, site.rng)
    weightings: dict[str, float | Arrays] = {BY_ROWS: len(rows)}
    if reference is not None:
        explained = rows.x[site.rng.permutation(len(rows))[:EXPLAINED_ROWS]]
        weightings[BY_IMPORTANCE] = importance_factors(predictor, explained, reference, len(rows), site.rng)
    return Update(change_since(predictor.network, model.weights), rows.people, weightings, steps)


@step("the loss and the number of right answers on validation rows", {"rows": "", "loss": "", "right": ""})
def validation_sums(site: Site, *, plan: Plan, model: TableModel) -> Sum:
    rows = site_part(site, plan, VALIDATION)
    margins = model.predictor_at(site, plan.columns).margin(rows.x)
    return Sum(plan.columns.target.validation_sums(margins, rows.y), rows.people)


def default_decay(agreement: Agreement) -> float:
    """It is a fixed prior on the weights, without which a small table's model grows too sure."""
    return agreement.plan.columns.target.prior / max(agreement.counts.rows["train"], 1)


@stage("training", [weight_update, validation_sums], title="Training")
def train_network(
    federation: Federation,
    components: Components,
    *,
    agreement: Agreement,
    start: Network,
    settings: TrainingSettings,
    reference: Array | None,
) -> Trained[Network]:
    plan = agreement.plan

    def update(model: Network, pace: float) -> Call:
        local = settings.local(default_decay(agreement), pace)
        return weight_update(plan=plan, model=model, local=local, reference=reference)

    def validate(model: Network, _kept: Arrays) -> dict[str, float]:
        if not plan.holdout.validation:
            return {}
        return validation_means(federation.sum(validation_sums(plan=plan, model=model), training=True))

    start = start.initialised(components.network, federation.seed)
    return fedavg(federation, start, settings, components.aggregator, update=update, validate=validate)

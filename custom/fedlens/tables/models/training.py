"""FedAvg for a network on tables."""

from dataclasses import dataclass, replace
from functools import partial

from fedlens.arrays import Array, Arrays
from fedlens.data import TRAIN, VALIDATION, Plan, site_part
from fedlens.federation import WEIGHTS, Call, Federation, Site, Sum, Update, stage, step
from fedlens.learning import BY_ROWS, Components, LocalTraining, Trained, TrainingSettings, as_update, drawn_rows
from fedlens.learning.fedavg import LEAST_LOSS, VALIDATION_CELLS, fedavg, validation_answer, validation_means
from fedlens.learning.lone_rows import watching
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.models.model import TableModel
from fedlens.tables.models.network import Network
from fedlens.tables.models.rare_rows import effort_on_rows, least_batch, people_by_input
from fedlens.tables.models.shap_weighting import BY_IMPORTANCE, EXPLAINED_ROWS, importance_factors

BEYOND_CHANCE = 2.5  # in the log-likelihood of all validation rows


@step("the change of the weights after training on this site's rows, times its number of rows", ring=WEIGHTS)
def weight_update(site: Site, *, plan: Plan, model: Network, local: LocalTraining, reference: Array | None) -> Update:
    """With `reference` rows, the change is also sent weighted by this site's importances against them."""
    predictor, rows = model.predictor_at(site, plan.columns), site_part(site, plan, TRAIN)
    if not local.epochs:
        local = local.model_copy(update={"batch_size": max(local.batch_size, least_batch(site, plan))})
    with watching(predictor.network, measure=local.optimiser == "sgd") as watch:
        steps = predictor.fit(rows, local, site.rng, watch.stepped)
    drawn = rows[drawn_rows(steps)]
    by_input = partial(people_by_input, drawn.x.__getitem__, drawn.persons)
    effort = effort_on_rows(watch, steps, drawn.people, local, by_input)
    weightings: dict[str, float | Arrays] = {BY_ROWS: len(rows)}
    if reference is not None:
        explained = rows.x[site.rng.permutation(len(rows))[:EXPLAINED_ROWS]]
        weightings[BY_IMPORTANCE] = importance_factors(predictor, explained, reference, len(rows), site.rng)
    return as_update(predictor.network, model.weights, effort, rows.people, weightings)


@step("the loss and the number of right answers on validation rows", VALIDATION_CELLS)
def validation_sums(site: Site, *, plan: Plan, model: TableModel) -> Sum:
    rows = site_part(site, plan, VALIDATION)
    margins = model.predictor_at(site, plan.columns).margin(rows.x)
    return validation_answer(plan.columns.target.validation_sums(margins, rows.y), rows.people)


@dataclass(frozen=True)
class TrainingTask:
    """What the training of a network reads."""

    agreement: Agreement
    start: Network  # without weights, unless the user gave some
    settings: TrainingSettings
    reference: Array | None = None  # rows against which sites weight their updates by their importances

    def lead(self, loss: float) -> float:
        """A network leaves the regression that it starts from only for more than chance gives in validation."""
        counts = self.agreement.counts
        if not self.start.architecture.starts_as_regression:
            return 0.0
        nats = BEYOND_CHANCE * counts.rows_each / max(counts.rows["validation"], 1)
        return nats if self.agreement.plan.columns.target.classes else 2 * loss * nats

    def local(self, pace: float) -> LocalTraining:
        """The default decay is a fixed prior on the weights, without which a small table's model grows too sure."""
        return self.settings.local(self.agreement.plan.columns.target.prior / self.agreement.counts.rows["train"], pace)


@stage("training", [weight_update, validation_sums], title="Training")
def train_network(federation: Federation, components: Components, *, task: TrainingTask) -> Trained[Network]:
    plan = task.agreement.plan
    start = task.start.initialised(components.network, federation.seed)

    def update(model: Network, pace: float) -> Call:
        return weight_update(plan=plan, model=model, local=task.local(pace), reference=task.reference)

    def validate(model: Network, _kept: Arrays) -> dict[str, float]:
        if not plan.holdout.validation:
            return {}
        return validation_means(federation.sum(validation_sums(plan=plan, model=model), training=True))

    settings = task.settings
    if plan.holdout.validation and not task.agreement.counts.rows["validation"]:
        federation.progress.note("No site has enough validation rows, so the rate falls and the last round is kept.")
        settings = settings.model_copy(update={"anneal": True})
    best_by, aggregator = replace(LEAST_LOSS, lead=task.lead), components.aggregator
    return fedavg(federation, start, settings, aggregator, update=update, validate=validate, best_by=best_by)

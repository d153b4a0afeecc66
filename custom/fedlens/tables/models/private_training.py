"""Training under differential privacy. The last round is kept, since choosing one would cost budget."""

import math
from itertools import pairwise

import numpy as np

from fedlens import hardware
from fedlens.arrays import Array, Arrays, seeded
from fedlens.data import TRAIN, Plan, person_shares, row_blocks, site_part
from fedlens.errors import FedlensError
from fedlens.federation import BY_RECORD, BY_SITE, WEIGHTS, Call, Federation, Site, Update, stage, step
from fedlens.federation.answers import Factors, Weightings
from fedlens.learning import BY_ROWS, Components, LocalTraining, Trained, change_since
from fedlens.learning.clipping import clipped_gradient_sum
from fedlens.learning.fedavg import fedavg
from fedlens.learning.networks import has_batch_norm
from fedlens.privacy.budget import TRAINING, PrivacySettings
from fedlens.tables.models.network import Network
from fedlens.tables.models.shap_weighting import BY_IMPORTANCE, importance_factors
from fedlens.tables.models.training import TrainingTask

_DRIFT = 0.15  # how far all rounds' noise together may move a weight; a third of that if the start is not random
_FASTEST = 1.5  # the longest step that is stable, with momentum's gain in it
_MOMENTUM_GAIN = 10  # 1 / (1 − 0.9)
_OUTPUT_GAIN = 6.0  # so that the first layer, which learns first, needs to move little


def linear_start(model: Network, seed: int) -> Network:
    """Give a perceptron weights with which it is a linear model near zero, as relu(z) − relu(−z) = z.

    A few noisy steps cannot both undo a random start and learn, so each unit is paired with its mirror image.
    """
    rng, architecture = seeded("linear start", seed), model.architecture
    start = {name: np.zeros_like(value) for name, value in model.weights.items()}
    sizes = [architecture.inputs, *(width // 2 for width in architecture.hidden), architecture.outputs]
    for number, (inputs, outputs) in enumerate(pairwise(sizes)):
        block = rng.normal(0, 0.01, (outputs, inputs))
        if number:
            left, _, right = np.linalg.svd(block, full_matrices=False)
            block = np.hstack([left @ right, -left @ right])
        block = _OUTPUT_GAIN * block if number == len(architecture.hidden) else np.vstack([block, -block])
        start[f"layers.{number}.weight"][: len(block), : block.shape[1]] = block
    return model.with_weights(start)


def _weightings_after_noise(site: Site, plan: Plan, model: Network, reference: Array | None) -> Weightings:
    """Sites count equally, as their sizes are private. Importances come from public rows and the noised model."""

    if reference is None:
        return {BY_ROWS: 1.0}

    def weightings(change: Arrays) -> Factors:
        noised = model.with_weights({name: value + change[name] for name, value in model.weights.items()})
        factors = importance_factors(noised.predictor_at(site, plan.columns), reference, reference, 1.0, site.rng)
        return {BY_ROWS: 1.0, BY_IMPORTANCE: factors}

    return weightings


@step(
    "the noised sum of each training row's clipped gradient",
    ring=WEIGHTS,
    under=BY_RECORD,
    sensitivity=lambda arguments: abs(arguments["rate"] * arguments["clip"]),
    reads="train",
)
def private_gradient(
    site: Site, *, plan: Plan, model: Network, clip: float, rate: float, reference: Array | None
) -> Update:
    rows, target, network = site_part(site, plan, TRAIN), plan.columns.target, model.network_at(site)
    change, shares = {name: np.zeros(value.shape) for name, value in model.weights.items()}, person_shares(rows.persons)
    for at in row_blocks(rows.x):
        block = hardware.tensor(rows.x[at]), target.tensor(rows.y[at]), hardware.tensor(shares[at]).float()
        for name, total in clipped_gradient_sum(network, target.losses, *block, clip).items():
            change[name] -= rate * total.cpu().numpy()
    return Update(change, rows.people, _weightings_after_noise(site, plan, model, reference))


@step(
    "this site's whole change of the weights, clipped and noised",
    ring=WEIGHTS,
    under=BY_SITE,
    sensitivity=lambda arguments: abs(arguments["clip"]),
)
def clipped_update(
    site: Site, *, plan: Plan, model: Network, local: LocalTraining, clip: float, reference: Array | None
) -> Update:
    predictor, rows = model.predictor_at(site, plan.columns), site_part(site, plan, TRAIN)
    steps = len(predictor.fit(rows, local, site.rng)) if len(rows) else 0
    change = change_since(predictor.network, model.weights)
    change = {name: np.nan_to_num(value).astype(np.float64) for name, value in change.items()}
    shrink = clip / max(math.sqrt(sum(np.square(value).sum() for value in change.values())), clip)
    clipped = {name: shrink * value for name, value in change.items()}
    return Update(clipped, rows.people, _weightings_after_noise(site, plan, model, reference), steps)


@stage("training", [private_gradient, clipped_update], title="Training", share=TRAINING)
def train_privately(
    federation: Federation, components: Components, *, task: TrainingTask, privacy: PrivacySettings, least_noise: float
) -> Trained[Network]:
    """Take full-batch steps of clipped gradients or, where whole sites are protected, clipped updates."""
    plan, people, settings, reference = task.agreement.plan, task.agreement.counts.people, task.settings, task.reference
    start, by_record = task.start.initialised(components.network, federation.seed), federation.allows(private_gradient)
    linear = start.architecture.kind == "mlp" and min(start.architecture.hidden, default=0) >= 2
    if has_batch_norm(start.weights):
        raise FedlensError("Batch normalisation mixes rows, which differential privacy forbids. Use LayerNorm instead.")
    if by_record and linear and not task.start.weights:
        start = linear_start(start, federation.seed)
    rounds = settings.rounds or 1
    noise = federation.allot(rounds, least_noise=least_noise) * math.sqrt(
        len(federation.invited) / (federation.trusted + 1)
    )
    gain = _MOMENTUM_GAIN * settings.rate_at_server if settings.server_optimiser == "momentum" else 1
    # The rate at which the noise of all rounds moves a weight as far as allowed, unless that is too fast to be stable.
    drift, allowed = noise * privacy.clip / max(people, 1) * math.sqrt(rounds), _DRIFT / 3 if linear else _DRIFT
    rate = privacy.learning_rate or min(allowed / drift, _FASTEST / privacy.clip) / gain

    def update(model: Network, _pace: float) -> Call:
        if by_record:
            each = rate * len(federation.invited) / people
            return private_gradient(plan=plan, model=model, clip=privacy.clip, rate=each, reference=reference)
        return clipped_update(plan=plan, model=model, local=settings.local(), clip=privacy.clip, reference=reference)

    return fedavg(federation, start, settings, components.aggregator, update=update, validate=lambda _model, _kept: {})

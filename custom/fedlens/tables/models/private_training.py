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
from fedlens.learning.networks import frozen_names, has_batch_norm
from fedlens.privacy.budget import TRAINING, PrivacySettings
from fedlens.tables.models.network import Architecture, Network
from fedlens.tables.models.shap_weighting import BY_IMPORTANCE, importance_factors
from fedlens.tables.models.training import TrainingTask

_DRIFT = 0.15  # how far all rounds' noise together may move a weight; a third of that if the start is not random
_FASTEST = 1.5  # the longest step that is stable, with momentum's gain in it
_MOMENTUM_GAIN = 10  # 1 / (1 − 0.9)
_OUTPUT_GAIN = 6.0  # so that the first layer, which learns first, needs to move little
# Where the rounds' mean noise on one unit's inputs is longer than this part of the clip, only the first layer is
# trained. On seven tables, training all layers began to pay between 0.01 and 0.02.
_LOUD = 0.02
_FIRST_LAYER = ["layers.0.weight", "layers.0.bias"]
_LOUD_GAIN = 2.0  # leaves the gradients of well-fitted rows unclipped, so that probabilities do not grow too sure
# A bias keeps both units of a pair active, so a row teaches both. A regression gains more from room to bend.
_LOUD_BIAS = {"binary": 1.0, "multiclass": 1.0, "regression": 0.25}


def linear_start(model: Network, seed: int, gain: float = _OUTPUT_GAIN, bias: float = 0.0) -> Network:
    """Give a perceptron weights with which it is a linear model near zero, as relu(z) − relu(−z) = z.

    A few noisy steps cannot both undo a random start and learn, so each unit is paired with its mirror image.
    A `bias` on the first layer cancels within each pair.
    """
    rng, architecture = seeded("linear start", seed), model.architecture
    start = {name: np.zeros_like(value) for name, value in model.weights.items()}
    sizes = [architecture.inputs, *(width // 2 for width in architecture.hidden), architecture.outputs]
    for number, (inputs, outputs) in enumerate(pairwise(sizes)):
        block = rng.normal(0, 0.01, (outputs, inputs))
        if number:
            left, _, right = np.linalg.svd(block, full_matrices=False)
            block = np.hstack([left @ right, -left @ right])
        block = gain * block if number == len(architecture.hidden) else np.vstack([block, -block])
        start[f"layers.{number}.weight"][: len(block), : block.shape[1]] = block
    start["layers.0.bias"] += bias
    return model.with_weights(start)


def _first_layer_suffices(architecture: Architecture, mean_noise: float) -> bool:
    """Whether upper layers would learn little but noise, and are wide enough to carry every output as they start."""
    return mean_noise * math.sqrt(architecture.inputs) > _LOUD and min(architecture.hidden) >= 2 * architecture.outputs


def _weightings_after_noise(site: Site, plan: Plan, model: Network, reference: Array | None) -> Weightings:
    """Sites count equally, as their sizes are private. Importances come from public rows and the noised model."""

    if reference is None:
        return {BY_ROWS: 1.0}

    def weightings(change: Arrays) -> Factors:
        noised = model.with_weights({name: value + change.get(name, 0) for name, value in model.weights.items()})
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
    site: Site, *, plan: Plan, model: Network, trained: list[str], clip: float, rate: float, reference: Array | None
) -> Update:
    """Only the `trained` weights count towards a row's norm, and only they are released."""
    rows = site_part(site, plan, TRAIN)
    target = plan.columns.target
    network = model.network_at(site)
    change = {name: np.zeros(model.weights[name].shape) for name in trained}
    shares = person_shares(rows.persons)
    for at in row_blocks(rows.x):
        block = hardware.tensor(rows.x[at]), target.tensor(rows.y[at]), hardware.tensor(shares[at]).float()
        for name, total in clipped_gradient_sum(network, target.losses, *block, clip, trained).items():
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
    plan = task.agreement.plan
    people = task.agreement.counts.people
    settings = task.settings
    reference = task.reference
    start = task.start.initialised(components.network, federation.seed)
    by_record = federation.allows(private_gradient)
    linear = start.architecture.kind == "mlp" and min(start.architecture.hidden, default=0) >= 2
    if has_batch_norm(start.weights):
        raise FedlensError("Batch normalisation mixes rows, which differential privacy forbids. Use LayerNorm instead.")
    rounds = settings.rounds or 1
    growth = math.sqrt(len(federation.invited) / (federation.trusted + 1))  # the same if a site is lost later
    noise = federation.allot(rounds, least_noise=least_noise) * growth
    frozen = frozen_names(start.network(components.network))
    trained = [name for name in start.weights if name not in frozen]
    allowed = _DRIFT / 3 if linear else _DRIFT
    if by_record and linear and not task.start.weights:
        if _first_layer_suffices(start.architecture, noise / math.sqrt(rounds) / max(people, 1)):
            start = linear_start(start, federation.seed, _LOUD_GAIN, _LOUD_BIAS[plan.columns.target.task])
            trained, allowed = _FIRST_LAYER, allowed * _OUTPUT_GAIN / _LOUD_GAIN
        else:
            start = linear_start(start, federation.seed)
    gain = _MOMENTUM_GAIN * settings.rate_at_server if settings.server_optimiser == "momentum" else 1
    # The rate at which the noise of all rounds moves a weight as far as allowed, unless that is too fast to be stable.
    drift = noise * privacy.clip / max(people, 1) * math.sqrt(rounds)
    rate = privacy.learning_rate or min(allowed / drift, _FASTEST / privacy.clip) / gain

    def update(model: Network, _pace: float) -> Call:
        if by_record:
            each = rate * len(federation.invited) / people
            return private_gradient(
                plan=plan, model=model, trained=trained, clip=privacy.clip, rate=each, reference=reference
            )
        return clipped_update(plan=plan, model=model, local=settings.local(), clip=privacy.clip, reference=reference)

    return fedavg(federation, start, settings, components.aggregator, update=update, validate=lambda _model, _kept: {})

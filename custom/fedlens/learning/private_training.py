"""Training under differential privacy. The last round is kept, since choosing one would cost budget."""

import math
from functools import partial
from itertools import pairwise

import numpy as np

from fedlens import hardware
from fedlens.arrays import Array, Arrays, seeded
from fedlens.data.encoded import row_blocks
from fedlens.data.holdout import TRAIN
from fedlens.data.site_rows import Plan, person_shares, site_part
from fedlens.errors import FedlensError
from fedlens.federation.answers import Factors, Update, Weightings
from fedlens.federation.federation import Federation
from fedlens.federation.protocols import Means
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.clipping import clipped_gradient_sum
from fedlens.learning.fedavg import BY_ROWS, Aggregator, Training, TrainingSettings, fedavg
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.model import loss, site_model, training_targets
from fedlens.learning.networks import Architecture, change_since, has_batch_norm
from fedlens.learning.shap_weighting import BY_IMPORTANCE, EXPLAINED_ROWS, importance_factors, site_importance
from fedlens.learning.table_training import fit
from fedlens.privacy.ring import WEIGHTS
from fedlens.privacy.spending import PrivacySettings, Spending, published_noise

_DRIFT = 0.15  # how far all rounds' noise together may move a weight; a third of that if the start is not random
_FASTEST = 0.15
_OUTPUT_GAIN = 6.0  # so that the first layer, which learns first, needs to move little


def _can_start_linear(architecture: Architecture) -> bool:
    return architecture.kind == "mlp" and min(architecture.hidden, default=0) >= 2


def linear_start(architecture: Architecture, weights: Arrays, seed: int) -> Arrays:
    """Weights with which a perceptron is a linear model near zero, as relu(z) − relu(−z) = z. Others keep theirs.

    A few noisy steps cannot both undo a random start and learn, so each unit is paired with its mirror image.
    """
    if not _can_start_linear(architecture):
        return weights
    rng, last = seeded("linear start", seed), len(architecture.hidden)
    start = {name: np.zeros_like(value) for name, value in weights.items()}
    sizes = [architecture.inputs, *(width // 2 for width in architecture.hidden), architecture.outputs]
    for number, (inputs, outputs) in enumerate(pairwise(sizes)):
        block = rng.normal(0, 0.01, (outputs, inputs))
        if number:
            left, _, right = np.linalg.svd(block, full_matrices=False)
            block = np.hstack([left @ right, -left @ right])
        block = _OUTPUT_GAIN * block if number == last else np.vstack([block, -block])
        start[f"layers.{number}.weight"][: len(block), : block.shape[1]] = block
    return start


def _after_noise(
    site: Site, plan: Plan, architecture: Architecture, weights: Arrays, reference: Array | None
) -> Weightings:
    """Sites count equally, as their sizes are private. Importances come from public rows and the noised model."""

    def weightings(change: Arrays) -> Factors:
        if reference is None:
            return {BY_ROWS: 1.0}
        model = site_model(site, plan.columns, architecture, {name: weights[name] + change[name] for name in weights})
        importance = site_importance(model, reference[:EXPLAINED_ROWS], reference, site.rng)
        return {BY_ROWS: 1.0, BY_IMPORTANCE: importance_factors(model, importance, 1.0)}

    return weightings


@step("the noised sum of each training row's clipped gradient", ring=WEIGHTS)
def private_gradient(
    site: Site,
    *,
    plan: Plan,
    architecture: Architecture,
    weights: Arrays,
    clip: float,
    rate: float,
    reference: Array | None,
) -> Update:
    rows, target = site_part(site, plan, TRAIN), plan.columns.target
    network, shares = site_model(site, plan.columns, architecture, weights).network, person_shares(rows.persons)
    change = {name: np.zeros(value.shape) for name, value in weights.items()}
    for at in row_blocks(rows.x):
        block = hardware.tensor(rows.x[at]), training_targets(target, rows.y[at]), hardware.tensor(shares[at]).float()
        for name, total in clipped_gradient_sum(network, partial(loss, target, reduction="none"), *block, clip).items():
            change[name] -= rate * total.cpu().numpy()
    weightings = _after_noise(site, plan, architecture, weights, reference)
    return Update(change, rows.people, weightings, sensitivity=abs(rate * clip))


@step("this site's whole change of the weights, clipped and noised", ring=WEIGHTS)
def clipped_update(
    site: Site,
    *,
    plan: Plan,
    architecture: Architecture,
    weights: Arrays,
    local: LocalTraining,
    clip: float,
    reference: Array | None,
) -> Update:
    model, rows = site_model(site, plan.columns, architecture, weights), site_part(site, plan, TRAIN)
    steps = fit(model, rows, local, site.rng)
    change = {
        name: np.nan_to_num(value).astype(np.float64) for name, value in change_since(model.network, weights).items()
    }
    shrink = clip / max(math.sqrt(sum(np.square(value).sum() for value in change.values())), clip)
    weightings = _after_noise(site, plan, architecture, weights, reference)
    clipped = {name: shrink * value for name, value in change.items()}
    return Update(clipped, rows.people, weightings, steps, sensitivity=abs(clip), whole_site=True)


def train_privately(
    federation: Federation,
    plan: Plan,
    architecture: Architecture,
    start: Arrays,
    settings: TrainingSettings,
    aggregator: Aggregator,
    privacy: PrivacySettings,
    spending: Spending,
    share: float,
    people: int,
    reference: Array | None,
    published: bool,
) -> Training:
    """Spend `share` of the budget: on full-batch steps of clipped gradients, or for whole sites on clipped updates."""
    rounds = settings.rounds or 0
    noise = spending.take("training", share, rounds) if rounds else 0.0
    if published and rounds and privacy.epsilon:
        noise = max(noise, published_noise(privacy.epsilon, privacy.delta, rounds))
    gain = 10 * settings.rate_at_server if settings.server_optimiser == "momentum" else 1
    # The rate at which the noise of all rounds moves a weight as far as allowed, unless that is too fast to be stable.
    drift = spending.in_total(noise, privacy.clip) / max(people, 1) * math.sqrt(rounds)
    allowed = _DRIFT / 3 if _can_start_linear(architecture) else _DRIFT
    rate = privacy.learning_rate or min(allowed / max(drift, 1e-12) / gain, _FASTEST * 10 / gain / privacy.clip)

    def train(state: Training) -> Means:
        weights = state.weights
        if spending.unit == "site":
            call = clipped_update(
                plan=plan,
                architecture=architecture,
                weights=weights,
                local=settings.local(),
                clip=privacy.clip,
                reference=reference,
            )
        else:
            each = rate * len(federation.invited) / people
            call = private_gradient(
                plan=plan, architecture=architecture, weights=weights, clip=privacy.clip, rate=each, reference=reference
            )
        return federation.average(call, noise=noise)

    if has_batch_norm(start):
        raise FedlensError("Batch normalisation mixes rows, which differential privacy forbids. Use LayerNorm instead.")
    return fedavg(federation, start, train, lambda _state: {}, settings, aggregator)

"""Training every network at every ratio, to compare them on validation rows."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.data.holdout import VALIDATION
from fedlens.data.site_rows import Plan
from fedlens.federation.federation import Federation
from fedlens.federation.protocols import Means
from fedlens.learning.decisions import log_loss
from fedlens.learning.fedavg import Training, fedavg
from fedlens.learning.metrics import ranking_metrics
from fedlens.learning.networks import Architecture, build_network, weights_of
from fedlens.learning.scoring import score
from fedlens.learning.table_training import local_training
from fedlens.methods.base import Parts
from fedlens.methods.fraud_fedavg.settings import TABLE_I, Network, Settings
from fedlens.methods.fraud_fedavg.training import Recipe, resampled_update
from fedlens.methods.tables.start import Start


@dataclass(frozen=True)
class Candidate:
    network: str
    ratio: float
    architecture: Architecture
    training: Training
    scores: Array  # (2, bins), on validation rows

    @property
    def auprc(self) -> float | None:
        area = float(ranking_metrics(self.scores[None])["auprc"])
        return area if math.isfinite(area) else None


def train_candidates(
    federation: Federation, settings: Settings, start: Start, parts: Parts, given: bool
) -> list[Candidate]:
    """With `given` weights or the user's own network there is one network, and `fraud.networks` does not apply."""
    own = given or parts.network is not None
    ratios = settings.resampling.ratios if settings.training.rounds else (0.0,)
    # Ratios come first, so that a site resamples once for all the networks.
    return [
        _train(federation, settings, start, parts, network, ratio)
        for ratio, network in product(dict.fromkeys(ratios), [None] if own else dict.fromkeys(settings.fraud.networks))
    ]


def _train(
    federation: Federation, settings: Settings, start: Start, parts: Parts, network: Network | None, ratio: float
) -> Candidate:
    plan, training, name = start.plan, settings.training, network or "given"
    federation.progress.stage(
        f"Training the {name} network " + (f"at a ratio of {ratio:g}" if ratio else "without resampling")
    )
    shape: dict[str, object] = {}
    if network == "fnn":
        shape = {"hidden": (64,), "dropout": 0.0}
    elif network not in (None, "dnn"):
        shape = {"kind": network}
    architecture = start.architecture.model_copy(update=shape | {"calibration": None})
    weights = weights_of(build_network(architecture, seed=settings.seed)) if network else start.weights
    if settings.preset and network in TABLE_I:
        factor, decay = TABLE_I[network]
        training = training.model_copy(update={"learning_rate": factor * training.learning_rate, "decay": decay})
    recipe = Recipe(ratio=ratio, resampling=settings.resampling, focus=settings.fraud.focus, seed=settings.seed)

    def train(state: Training) -> Means:
        local = local_training(training, plan, start.agreement.rows["train"], state.pace)
        call = resampled_update(plan=plan, architecture=architecture, weights=state.weights, local=local, recipe=recipe)
        return federation.average(call)

    def validate(state: Training) -> dict[str, float]:
        scores = validation_scores(federation, plan, architecture, state.weights)
        if not scores.sum(axis=1).all():
            return {}
        area = float(ranking_metrics(scores[None])["auprc"])
        return {"validation_loss": log_loss(scores) / scores.sum(), "validation_auprc": area}

    # With few validation frauds the best-looking round is often a lucky one, so an annealed run keeps its last.
    measure = "" if training.anneal else "-validation_auprc"
    found = fedavg(federation, weights, train, validate, training, parts.aggregator, f"{name}-{ratio}", measure)
    return Candidate(name, ratio, architecture, found, validation_scores(federation, plan, architecture, found.best))


def validation_scores(federation: Federation, plan: Plan, architecture: Architecture, weights: Arrays) -> Array:
    return np.asarray(score(federation, plan, architecture, weights, part=VALIDATION)[0]["scores"][0])

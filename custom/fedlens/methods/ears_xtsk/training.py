"""Training the towers, with figures, a checkpoint and a manifest for each round."""

from datetime import UTC, datetime
from typing import Any

import numpy as np
import safetensors.numpy

from fedlens.arrays import Array, Arrays
from fedlens.data.holdout import VALIDATION
from fedlens.federation.federation import Federation
from fedlens.federation.protocols import Means
from fedlens.learning.decisions import log_loss
from fedlens.learning.fedavg import Aggregator, Training, TrainingSettings, fedavg
from fedlens.learning.metrics import class_metrics
from fedlens.learning.ranking_metrics import ranking_group
from fedlens.learning.tower_training import TowerPlan, tower_scores, tower_update
from fedlens.storage.result_folder import to_json


def pair_metrics(sums: Arrays) -> dict[str, float]:
    if not sums["confusion"].sum(axis=1).all():
        return {}
    found = class_metrics(sums)
    return {
        "bce": log_loss(sums["scores"][0]) / sums["scores"].sum(),
        "auroc": float(found["auroc"]),
        "accuracy": float(found["accuracy"]),
    }


def _flat(weights: Arrays) -> Array:
    return np.concatenate([value.ravel() for value in weights.values()]).astype(np.float64)


def _archive(federation: Federation, number: int, weights: Arrays) -> None:
    now = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    shapes = [list(value.shape) for value in weights.values()]
    manifest = {"round_index": number, "timestamp_utc": now, "weights_shape": shapes, "source": "aggregated"}
    federation.archive(f"global_round_{number:04}.safetensors", safetensors.numpy.save(weights))
    federation.archive(f"global_round_{number:04}.json", to_json(manifest))


def train_towers(
    federation: Federation, plan: TowerPlan, start: Arrays, settings: TrainingSettings, aggregator: Aggregator
) -> tuple[Training, dict[str, Any]]:
    """The best round by NDCG is kept or, as published, the last. Also returns the weights' drift since round 1."""

    def train(state: Training) -> Means:
        return federation.average(tower_update(plan=plan, weights=state.weights, local=settings.local(pace=state.pace)))

    def validate(state: Training) -> dict[str, float]:
        _archive(federation, len(state.history) + 1, state.weights)
        sums = federation.sum(tower_scores(plan=plan, weights=state.weights, part=VALIDATION), training=True)
        ndcg = ranking_group(sums["ranking"])["metrics"].get("ndcg_at_10")
        figures = pair_metrics(sums) | ({} if ndcg is None else {"ndcg_at_10": ndcg})
        first = state.kept.setdefault("first", _flat(state.weights).astype(np.float32))
        drift = float(np.linalg.norm(_flat(state.weights) - first))
        return {f"validation_{name}": float(value) for name, value in figures.items()} | {"weight_drift": drift}

    measure = "" if plan.towers.published else "-validation_ndcg_at_10"
    training = fedavg(federation, start, train, validate, settings, aggregator, measure=measure)
    first, last = training.kept.get("first", _flat(start)), _flat(training.best)
    norms = [float(np.linalg.norm(part)) for part in (first, last, last - first)]
    drift = dict(zip(("first_norm", "kept_norm", "distance"), norms, strict=True))
    return training, drift | {
        "mean_change": float(np.abs(last - first).mean()),
        "cosine": float(first @ last / norms[0] / norms[1]),
    }

"""Training the towers, with figures, a checkpoint and a manifest for each round."""

from datetime import UTC, datetime

import numpy as np
import safetensors.numpy

from fedlens.arrays import Array, Arrays
from fedlens.data import TEST, VALIDATION
from fedlens.evaluation.decisions import log_loss
from fedlens.evaluation.intervals import GroupMetrics
from fedlens.evaluation.metrics import class_metrics
from fedlens.federation import Call, Federation, stage
from fedlens.learning.fedavg import Components, Criterion, Trained, TrainingSettings, fedavg
from fedlens.learning.networks import weights_of
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.ranking import ranking_group
from fedlens.recommender.site_training import TowerModel, popularity_scores, tower_figures, tower_scores, tower_update
from fedlens.recommender.site_users import Interactions
from fedlens.results.folder import to_json
from fedlens.results.summary import Scores


def pair_metrics(sums: Arrays) -> dict[str, float]:
    if not sums["confusion"].sum(axis=1).all():
        return {}
    found = class_metrics(sums)
    loss = log_loss(sums["scores"][0]) / sums["scores"].sum()
    return {"bce": loss, "auroc": float(found["auroc"]), "accuracy": float(found["accuracy"])}


def _as_vector(weights: Arrays) -> Array:
    return np.concatenate([value.ravel() for value in weights.values()]).astype(np.float64)


def _archive(federation: Federation, number: int, weights: Arrays) -> None:
    now = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    shapes = [list(value.shape) for value in weights.values()]
    manifest = {"round_index": number, "timestamp_utc": now, "weights_shape": shapes, "source": "aggregated"}
    federation.archive(f"global_round_{number:04}.safetensors", safetensors.numpy.save(weights))
    federation.archive(f"global_round_{number:04}.json", to_json(manifest))


@stage("training", [tower_update, tower_scores], title="Training")
def train_towers(
    federation: Federation,
    components: Components,
    *,
    start: TowerModel,
    items: Items,
    counts: Interactions,
    settings: TrainingSettings,
) -> tuple[Trained[TowerModel], dict[str, float]]:
    """The best round by NDCG is kept or, as published, the last. Also returns the weights' drift since round 1."""
    weights = weights_of(start.recommender(items).towers if start.weights else start.build(items, federation.seed))
    if "common" in weights and settings.rounds:
        weights["common"][counts.popularity > 0] = 1

    def update(model: TowerModel, pace: float) -> Call:
        return tower_update(model=model, local=settings.local(pace=pace))

    def validate(model: TowerModel, kept: Arrays) -> dict[str, float]:
        _archive(federation, federation.position.round, model.weights)
        sums = federation.sum(tower_scores(model=model, part=VALIDATION), training=True)
        ndcg = ranking_group(sums["ranking"])["metrics"].get("ndcg_at_10")
        figures = pair_metrics(sums) | ({} if ndcg is None else {"ndcg_at_10": ndcg})
        first = kept.setdefault("first", _as_vector(model.weights).astype(np.float32))
        drift = float(np.linalg.norm(_as_vector(model.weights) - first))
        return {f"validation_{name}": float(value) for name, value in figures.items()} | {"weight_drift": drift}

    best_by = None if start.towers.published else Criterion("validation_ndcg_at_10", greater_is_better=True)
    start = start.with_weights(weights)
    trained = fedavg(
        federation, start, settings, components.aggregator, update=update, validate=validate, best_by=best_by
    )
    first, last = trained.kept.get("first", _as_vector(weights)), _as_vector(trained.model.weights)
    drift = {
        "first_norm": np.linalg.norm(first),
        "kept_norm": np.linalg.norm(last),
        "distance": np.linalg.norm(last - first),
    }
    drift |= {
        "mean_change": np.abs(last - first).mean(),
        "cosine": first @ last / drift["first_norm"] / drift["kept_norm"],
    }
    return trained, {name: float(value) for name, value in drift.items()}


@stage("scores", [tower_scores, popularity_scores, tower_figures], title="Scoring")
def score_towers(federation: Federation, *, model: TowerModel, popularity: Array) -> tuple[Scores, GroupMetrics]:
    """Also score the offer of the most popular items to everyone."""
    sums = federation.sum(tower_scores(model=model, part=TEST))
    overall, popular = (
        ranking_group(sums["ranking"]),
        federation.sum(popularity_scores(plan=model.users, popularity=popularity)),
    )
    overall["metrics"] |= pair_metrics(sums)
    return Scores(sums, overall, federation.figures(tower_figures(model=model))), ranking_group(popular["ranking"])

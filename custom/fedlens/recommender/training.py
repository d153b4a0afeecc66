"""Training and scoring the towers. An update is dense and masked, so it does not tell which items were touched."""

from datetime import UTC, datetime

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from torch.nn import functional

from fedlens import hardware
from fedlens.arrays import Array, Arrays, Rng, seeded
from fedlens.data import TEST, TRAIN, VALIDATION
from fedlens.evaluation.decisions import log_loss
from fedlens.evaluation.intervals import GroupMetrics, flat_metrics
from fedlens.evaluation.metrics import Metrics, class_metrics
from fedlens.federation import WEIGHTS, Call, Federation, Figures, Site, Sum, Update, site_cache, stage, step
from fedlens.files import Files
from fedlens.learning import Components, Criterion, LocalTraining, Model, Trained, TrainingSettings, train_locally
from fedlens.learning.fedavg import BY_ROWS, fedavg
from fedlens.learning.networks import build_seeded, change_since, load_weights, weights_of
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.ranking import Recommender, held_out_sums, labelled_pairs, ranking_group, ranking_sums
from fedlens.recommender.site_users import Audience, Interactions, UserPlan, site_audience, site_items
from fedlens.recommender.towers import Towers, TowerSettings
from fedlens.results.delivery import DELIVERY, store_copy
from fedlens.results.folder import to_json
from fedlens.results.summary import Scores

_NEW_USERS = 0.2  # the share of users whose history is hidden in a step, so that new users are served too
_HISTORY_SHARE = 0.3, 0.9  # the least and the most of the other users' items that is shown as their history
_LINE_WEIGHT = 0.1
_NEW_ITEMS = 0.1  # likewise, of items that are judged by their content alone


class TowerModel(Model):
    family: str = "towers"
    users: UserPlan
    towers: TowerSettings

    def build(self, items: Items, seed: int = 0) -> Towers:
        sizes = len(self.users.inputs.names), items.vectors.shape[1], len(items)
        return build_seeded(lambda: Towers(self.towers, *sizes), seed)

    def recommender(self, items: Items) -> Recommender:
        return Recommender(load_weights(self.build(items), self.weights), items)

    def at(self, site: Site) -> tuple[Recommender, Audience]:
        (towers, vectors), items = _on_device(site, self.with_weights({})), site_items(site)
        return Recommender(load_weights(towers, self.weights), items, vectors), site_audience(site, self.users)


@site_cache
def _on_device(site: Site, model: TowerModel) -> tuple[Towers, Tensor]:
    return model.build(site_items(site)), hardware.tensor(site_items(site).vectors)


def _fit_pairs(recommender: Recommender, audience: Audience, local: LocalTraining, rng: Rng) -> tuple[int, int]:
    """Train on the paper's loss, the cross-entropy of pairs. Returns the numbers of steps and of pairs."""
    pairs = labelled_pairs(audience, TRAIN, recommender.towers.settings.negatives, rng)
    users, items, liked, x = map(hardware.tensor, (*pairs, audience.x))

    def loss(batch: Tensor) -> Tensor:
        nothing = recommender.own[items[batch]]
        predicted = recommender.towers(x[users[batch]], nothing, recommender.vectors[items[batch]], nothing)
        return functional.binary_cross_entropy(predicted, liked[batch].float())

    return train_locally(recommender.towers, loss, len(users), local, rng), len(users)


def _fit_rankings(recommender: Recommender, audience: Audience, local: LocalTraining, rng: Rng) -> tuple[int, int]:
    """Train on a softmax over the catalogue. Each step parts a user's items at random into history and targets."""
    towers, active = recommender.towers, audience.active(TRAIN)

    def loss(batch: Tensor) -> Tensor:
        users = active[batch.cpu().numpy()]
        liked = hardware.tensor(audience.liked[TRAIN][users].toarray())
        shown = torch.empty_like(liked[:, :1]).uniform_(*_HISTORY_SHARE) * (torch.rand_like(liked[:, :1]) > _NEW_USERS)
        history = liked * (torch.rand_like(liked) < shown)
        targets = functional.normalize(liked - history, p=1)
        own, echoes = towers.identities(recommender.vectors)
        # The echoes hold the content already, which spares a second pass over the catalogue.
        content = echoes - towers.echo * towers.common
        items = content + own * (torch.rand_like(own[:, :1]) > _NEW_ITEMS)
        vectors = towers.users(hardware.tensor(audience.x[users]), towers.summary(history, echoes))
        cosines = functional.normalize(vectors) @ functional.normalize(items).T
        ranking = -((cosines / towers.settings.temperature - 1e4 * history).log_softmax(1) * targets).sum(1)
        # This term only fits the line from a cosine to a probability.
        logits = towers.logits(cosines.detach())
        unmet = functional.normalize(1 - liked, p=1) * towers.settings.negatives
        line = (functional.softplus(-logits) * targets + functional.softplus(logits) * unmet).sum(1)
        return (ranking + _LINE_WEIGHT * line).mean()

    return train_locally(towers, loss, len(active), local, rng), len(active)


@step("the change of the towers' weights after training, times the number of users or of pairs", ring=WEIGHTS)
def tower_update(site: Site, *, model: TowerModel, local: LocalTraining) -> Update:
    recommender, audience = model.at(site)
    steps, size = (_fit_pairs if model.towers.published else _fit_rankings)(recommender, audience, local, site.rng)
    return Update(change_since(recommender.towers, model.weights), len(audience.active(TRAIN)), {BY_ROWS: size}, steps)


@step(
    "sums of NDCG and recall over users, and a histogram of the scores of held-out pairs",
    {"ranking": "2 3", "confusion": "2 2", "scores": "1 2 bins"},
)
def tower_scores(site: Site, *, model: TowerModel, part: int) -> Sum:
    recommender, audience = model.at(site)
    # The same negatives in every round, so that the curves compare like with like.
    return Sum(held_out_sums(recommender, audience, part, seeded("negatives", site.name)), len(audience.active(part)))


@step("sums of NDCG and recall over users, when all are offered the most popular items", {"ranking": "2 3"})
def popularity_scores(site: Site, *, plan: UserPlan, popularity: Array) -> Sum:
    audience, scores = site_audience(site, plan), hardware.tensor(popularity)
    ranking = ranking_sums(lambda users: scores.expand(len(users), -1), audience, TEST)
    return Sum({"ranking": ranking}, len(audience.active(TEST)))


def own_tower_metrics(site: Site, model: TowerModel) -> Metrics:
    recommender, audience = model.at(site)
    group = ranking_group(held_out_sums(recommender, audience, TEST, site.rng)["ranking"])
    return {"train_rows": len(audience.active(TRAIN)), "test_rows": group["rows"], **flat_metrics(group)}


@step("this site's own numbers of users and metrics, only if its policy has site_figures")
def tower_figures(site: Site, *, model: TowerModel) -> Figures:
    return Figures(own_tower_metrics(site, model), len(site_audience(site, model.users).active(TEST)))


@step(DELIVERY)
def keep_recommender(site: Site, *, model: TowerModel, files: Files) -> None:
    store_copy(site, files, own_tower_metrics(site, model))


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
    archived: bool,
) -> tuple[Trained[TowerModel], dict[str, float]]:
    """The best round by NDCG is kept or, as published, the last. Also returns the weights' drift since round 1.

    If `archived`, each round's weights stay on the server, as the paper has it.
    """
    weights = weights_of(start.recommender(items).towers if start.weights else start.build(items, federation.seed))
    if "common" in weights and settings.rounds:
        weights["common"][counts.popularity > 0] = 1

    def update(model: TowerModel, pace: float) -> Call:
        return tower_update(model=model, local=settings.local(pace=pace))

    def validate(model: TowerModel, kept: Arrays) -> dict[str, float]:
        if archived:
            _archive(federation, federation.position.round, model.weights)
        sums = federation.sum(tower_scores(model=model, part=VALIDATION), training=True)
        ndcg = ranking_group(sums["ranking"])["metrics"].get("ndcg_at_10")
        figures = pair_metrics(sums) | ({} if ndcg is None else {"ndcg_at_10": ndcg})
        first = kept.setdefault("first", _as_vector(model.weights).astype(np.float32))
        drift = float(np.linalg.norm(_as_vector(model.weights) - first))
        return {f"validation_{name}": float(value) for name, value in figures.items()} | {"weight_drift": drift}

    best_by = None if start.towers.published else Criterion("validation_ndcg_at_10", greater_is_better=True)
    start, aggregator = start.with_weights(weights), components.aggregator
    trained = fedavg(federation, start, settings, aggregator, update=update, validate=validate, best_by=best_by)
    first, last = trained.kept.get("first", _as_vector(weights)), _as_vector(trained.model.weights)
    first_norm, kept_norm, distance = np.linalg.norm([first, last, last - first], axis=1)
    drift = {"first_norm": first_norm, "kept_norm": kept_norm, "distance": distance}
    drift |= {"mean_change": np.abs(last - first).mean(), "cosine": first @ last / first_norm / kept_norm}
    return trained, {name: float(value) for name, value in drift.items()}


@stage("scores", [tower_scores, popularity_scores, tower_figures], title="Scoring")
def score_towers(federation: Federation, *, model: TowerModel, popularity: Array) -> tuple[Scores, GroupMetrics]:
    """Score the model, and beside it the offer of the most popular items to everyone."""
    sums = federation.sum(tower_scores(model=model, part=TEST))
    popular = federation.sum(popularity_scores(plan=model.users, popularity=popularity))
    overall = ranking_group(sums["ranking"])
    overall["metrics"] |= pair_metrics(sums)
    return Scores(sums, overall, federation.figures(tower_figures(model=model))), ranking_group(popular["ranking"])

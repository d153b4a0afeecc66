"""Training and scoring the towers. An update is dense and masked, so it does not tell which items were touched."""

from datetime import UTC, datetime
from functools import partial

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from torch.nn import functional

from fedlens import hardware
from fedlens.arrays import Array, Arrays, Rng, seeded
from fedlens.data import TEST, TRAIN, VALIDATION
from fedlens.data.score_cells import SCORE_CELLS, ScoredRows, score_cells
from fedlens.evaluation.decisions import log_loss
from fedlens.evaluation.held_out import EACH_ROUND, FINAL, gather_scores
from fedlens.evaluation.intervals import GroupMetrics, flat_metrics
from fedlens.evaluation.metrics import Metrics, class_metrics
from fedlens.federation import (
    WEIGHTS,
    Call,
    Federation,
    Figures,
    Site,
    Sum,
    Update,
    site_cache,
    stage,
    stage_cache,
    step,
)
from fedlens.files import Files
from fedlens.learning import (
    Components,
    Criterion,
    Effort,
    LocalTraining,
    Model,
    Trained,
    TrainingSettings,
    as_update,
    drawn_rows,
    train_locally,
)
from fedlens.learning.fedavg import BY_ROWS, fedavg
from fedlens.learning.networks import build_seeded, load_weights, weights_of
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.ranking import (
    RANKING_CELLS,
    Recommender,
    held_out_pairs,
    held_out_ranking,
    labelled_pairs,
    ranking_answer,
    ranking_group,
    ranking_sums,
    summed_ranking,
)
from fedlens.recommender.site_users import Audience, Interactions, UserPlan, site_audience, site_items
from fedlens.recommender.towers import Towers, TowerSettings
from fedlens.results.delivery import DELIVERY, store_copy
from fedlens.results.folder import to_json
from fedlens.results.summary import Scores

TERM = "term."  # begins the names of the weights that are not the towers'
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
        return self._recommender(self.build(items), items)

    def at(self, site: Site) -> tuple[Recommender, Audience]:
        (towers, vectors), items = _on_device(site, self.with_weights({})), site_items(site)
        return self._recommender(towers, items, vectors), site_audience(site, self.users)

    def _recommender(self, towers: Towers, items: Items, vectors: Tensor | None = None) -> Recommender:
        term = {name.removeprefix(TERM): value for name, value in self.weights.items() if name.startswith(TERM)}
        weights = {name: value for name, value in self.weights.items() if not name.startswith(TERM)}
        return Recommender(load_weights(towers, weights), items, vectors, term)


@site_cache
def _on_device(site: Site, model: TowerModel) -> tuple[Towers, Tensor]:
    return model.build(site_items(site)), hardware.tensor(site_items(site).vectors)


def _fit_pairs(recommender: Recommender, audience: Audience, local: LocalTraining, rng: Rng) -> tuple[int, Array, int]:
    """Train on the paper's loss, the cross-entropy of pairs. Returns the steps, their users, and how many pairs."""
    pairs = labelled_pairs(audience, TRAIN, recommender.towers.settings.negatives, rng)
    users, items, liked, x = map(hardware.tensor, (*pairs, audience.x))

    def loss(batch: Tensor) -> Tensor:
        nothing = recommender.own[items[batch]]
        predicted = recommender.towers(x[users[batch]], nothing, recommender.vectors[items[batch]], nothing)
        return functional.binary_cross_entropy(predicted, liked[batch].float())

    steps = train_locally(recommender.towers, loss, len(users), local, rng)
    return len(steps), np.unique(pairs[0][drawn_rows(steps)]), len(users)


def _fit_rankings(
    recommender: Recommender, audience: Audience, local: LocalTraining, rng: Rng
) -> tuple[int, Array, int]:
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

    steps = train_locally(towers, loss, len(active), local, rng)
    return len(steps), active[drawn_rows(steps)], len(active)


@step("the change of the towers' weights after training, times the number of users or of pairs", ring=WEIGHTS)
def tower_update(site: Site, *, model: TowerModel, local: LocalTraining) -> Update:
    recommender, audience = model.at(site)
    fit = _fit_pairs if model.towers.published else _fit_rankings
    steps, users, size = fit(recommender, audience, local, site.rng)
    # Only those who liked an item move its echo, and only those of a location move its input.
    by_input = np.full(model.weights["user.layers.0.weight"].shape[1], len(users))
    by_input[: audience.x.shape[1]] = np.count_nonzero(audience.x[users], axis=0)
    behind = {"user.layers.0.weight": by_input}
    common = model.weights.get("common", np.zeros(1))
    behind |= {"own": common * len(users), "echo": common * audience.liked[TRAIN][users].sum(axis=0)[:, None]}
    effort = Effort(steps, len(users), behind=behind)
    return as_update(recommender.towers, model.weights, effort, len(audience.active(TRAIN)), {BY_ROWS: size})


@step("sums of NDCG and recall over users", RANKING_CELLS)
def tower_rankings(site: Site, *, model: TowerModel, part: int) -> Sum:
    return ranking_answer(held_out_ranking(*model.at(site), part))


@stage_cache
def _scored_pairs(site: Site, model: TowerModel, part: int) -> tuple[ScoredRows, Array]:
    # The same negatives in every round, so that the curves compare like with like.
    logits, liked, users = held_out_pairs(*model.at(site), part, seeded("negatives", site.name))
    return ScoredRows.of_classes(logits, liked), users


@step("counts of outcomes on held-out pairs, and of the pairs above a few scores", SCORE_CELLS)
def tower_scores(site: Site, *, model: TowerModel, part: int, edges: Array | None) -> Sum:
    return score_cells(*_scored_pairs(site, model, part), edges)


def _held_out(federation: Federation, model: TowerModel, part: int, refinements: int) -> tuple[GroupMetrics, Arrays]:
    """Return the metrics of the rankings, and the metric sums of the pairs."""
    training, ask = part == VALIDATION, partial(tower_scores, model=model, part=part)
    ranking = summed_ranking(federation, federation.sum(tower_rankings(model=model, part=part), training=training))
    (pairs,) = gather_scores(federation, lambda edges: ask(edges=edges), refinements, training=training)
    return ranking_group(ranking), pairs.sums


@step("sums of NDCG and recall over users, when all are offered the most popular items", RANKING_CELLS)
def popularity_scores(site: Site, *, plan: UserPlan, popularity: Array) -> Sum:
    audience, scores = site_audience(site, plan), hardware.tensor(popularity)
    return ranking_answer(ranking_sums(lambda users: scores.expand(len(users), -1), audience, TEST))


def own_tower_metrics(site: Site, model: TowerModel) -> Metrics:
    recommender, audience = model.at(site)
    group = ranking_group(held_out_ranking(recommender, audience, TEST))
    return {"train_rows": len(audience.active(TRAIN)), "test_rows": group["rows"], **flat_metrics(group)}


@step("this site's own numbers of users and metrics, only if its policy has site_figures")
def tower_figures(site: Site, *, model: TowerModel) -> Figures:
    return Figures(own_tower_metrics(site, model), len(site_audience(site, model.users).active(TEST)))


@step(DELIVERY)
def keep_recommender(site: Site, *, model: TowerModel, files: Files) -> None:
    store_copy(site, files, own_tower_metrics(site, model))


def pair_metrics(sums: Arrays) -> dict[str, float]:
    if not (sums and sums["scores"].sum(axis=-1).all()):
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


@stage("training", [tower_update, tower_rankings, tower_scores], title="Training")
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
        ranking, sums = _held_out(federation, model, VALIDATION, EACH_ROUND)
        ndcg = ranking["metrics"].get("ndcg_at_10")
        figures = pair_metrics(sums) | ({} if ndcg is None else {"ndcg_at_10": ndcg})
        first = kept.setdefault("first", _as_vector(model.weights).astype(np.float32))
        drift = float(np.linalg.norm(_as_vector(model.weights) - first))
        return {f"validation_{name}": float(value) for name, value in figures.items()} | {"weight_drift": drift}

    best_by = None if start.towers.published else Criterion("validation_ndcg_at_10", greater_is_better=True)
    start, aggregator = start.with_weights(weights), components.aggregator
    trained = fedavg(federation, start, settings, aggregator, update=update, validate=validate, best_by=best_by)
    first = trained.kept.get("first", _as_vector(weights))
    last = _as_vector(trained.model.weights)
    first_norm, kept_norm, distance = np.linalg.norm([first, last, last - first], axis=1)
    drift = {"first_norm": first_norm, "kept_norm": kept_norm, "distance": distance}
    drift |= {"mean_change": np.abs(last - first).mean(), "cosine": first @ last / first_norm / kept_norm}
    return trained, {name: float(value) for name, value in drift.items()}


@stage("scores", [tower_rankings, tower_scores, popularity_scores, tower_figures], title="Scoring")
def score_towers(federation: Federation, *, model: TowerModel, popularity: Array) -> tuple[Scores, GroupMetrics]:
    """Score the model, and beside it the offer of the most popular items to everyone."""
    overall, sums = _held_out(federation, model, TEST, FINAL)
    popular = summed_ranking(federation, federation.sum(popularity_scores(plan=model.users, popularity=popularity)))
    overall["metrics"] |= pair_metrics(sums)
    return Scores(sums, overall, federation.figures(tower_figures(model=model))), ranking_group(popular)

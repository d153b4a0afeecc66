"""FedAvg's site steps for the towers. An update is dense and masked, so it does not tell which items were touched."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedlens import hardware
from fedlens.arrays import Array, seeded
from fedlens.data import TEST, TRAIN
from fedlens.evaluation.intervals import flat_metrics
from fedlens.evaluation.metrics import Metrics
from fedlens.federation import WEIGHTS, Figures, Site, Sum, Update, site_cache, step
from fedlens.files import Files
from fedlens.learning.fedavg import BY_ROWS
from fedlens.learning.local_training import LocalTraining, train_locally
from fedlens.learning.model import Model
from fedlens.learning.networks import build_seeded, change_since, load_weights
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.ranking import Recommender, held_out_sums, labelled_pairs, ranking_group, ranking_sums
from fedlens.recommender.site_users import Audience, UserPlan, site_audience, site_items
from fedlens.recommender.towers import Towers, TowerSettings
from fedlens.results.delivery import DELIVERY, store_copy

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
        towers, vectors = _on_device(site, self.with_weights({}))
        return Recommender(load_weights(towers, self.weights), site_items(site), vectors), site_audience(
            site, self.users
        )


@site_cache
def _on_device(site: Site, model: TowerModel) -> tuple[Towers, Tensor]:
    return model.build(site_items(site)), hardware.tensor(site_items(site).vectors)


def _fit_pairs(
    recommender: Recommender, audience: Audience, local: LocalTraining, rng: np.random.Generator
) -> tuple[int, int]:
    """The paper's loss: binary cross-entropy on pairs. Returns the numbers of steps and of pairs."""
    users, items, liked = map(
        hardware.tensor, labelled_pairs(audience, TRAIN, recommender.towers.settings.negatives, rng)
    )
    x = hardware.tensor(audience.x)

    def loss(batch: Tensor) -> Tensor:
        nothing = recommender.own[items[batch]]
        predicted = recommender.towers(x[users[batch]], nothing, recommender.vectors[items[batch]], nothing)
        return functional.binary_cross_entropy(predicted, liked[batch].float())

    return train_locally(recommender.towers, loss, len(users), local, rng), len(users)


def _fit_rankings(
    recommender: Recommender, audience: Audience, local: LocalTraining, rng: np.random.Generator
) -> tuple[int, int]:
    """A softmax over the catalogue. Each step parts a user's items at random into a history and the targets."""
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
        logits, unmet = (
            towers.logits(cosines.detach()),
            functional.normalize(1 - liked, p=1) * towers.settings.negatives,
        )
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

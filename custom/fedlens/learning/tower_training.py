"""FedAvg's site steps for the towers. An update is dense and masked, so it does not tell which items were touched."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedlens import hardware
from fedlens.arrays import Array, Arrays, seeded
from fedlens.config import Section
from fedlens.data.holdout import TEST, TRAIN
from fedlens.data.recsys.item_vectors import Items
from fedlens.data.recsys.site_users import Audience, UserPlan, site_audience, site_items
from fedlens.federation.answers import Figures, Sum, Update
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.fedavg import BY_ROWS
from fedlens.learning.figures import flat_figures
from fedlens.learning.local_training import LocalTraining, train_locally
from fedlens.learning.metrics import Metrics
from fedlens.learning.networks import change_since, drawn, load_weights
from fedlens.learning.ranking_metrics import held_out_sums, labelled_pairs, ranking_group, ranking_sums
from fedlens.learning.recommender import Recommender
from fedlens.learning.towers import Towers, TowerSettings
from fedlens.privacy.ring import WEIGHTS

_NEW_USERS = 0.2  # the share of users whose history is hidden in a step, so that new users are served too
_NEW_ITEMS = 0.1  # likewise, of items that are judged by their content alone


class TowerPlan(Section):
    users: UserPlan
    towers: TowerSettings

    def build(self, items: Items, seed: int = 0) -> Towers:
        return drawn(
            lambda: Towers(self.towers, len(self.users.inputs.names), items.vectors.shape[1], len(items)), seed
        )

    def at(self, site: Site, weights: Arrays) -> tuple[Recommender, Audience]:
        items = site_items(site)
        towers, vectors = site.cached("towers", self, lambda: (self.build(items), hardware.tensor(items.vectors)))
        return Recommender(load_weights(towers, weights), items, vectors), site_audience(site, self.users)


def _fit_pairs(
    model: Recommender, audience: Audience, local: LocalTraining, rng: np.random.Generator
) -> tuple[int, int]:
    """The paper's loss: binary cross-entropy on pairs. Returns the numbers of steps and of pairs."""
    users, items, liked = map(hardware.tensor, labelled_pairs(audience, TRAIN, model.towers.settings.negatives, rng))
    x = hardware.tensor(audience.x)

    def loss(batch: Tensor) -> Tensor:
        nothing = model.own[items[batch]]
        predicted = model.towers(x[users[batch]], nothing, model.vectors[items[batch]], nothing)
        return functional.binary_cross_entropy(predicted, liked[batch].float())

    return train_locally(model.towers, loss, len(users), local, rng), len(users)


def _fit_rankings(
    model: Recommender, audience: Audience, local: LocalTraining, rng: np.random.Generator
) -> tuple[int, int]:
    """A softmax over the catalogue. Each step parts a user's items at random into a history and the targets."""
    towers, active = model.towers, audience.active(TRAIN)

    def loss(batch: Tensor) -> Tensor:
        users = active[batch.cpu().numpy()]
        liked = hardware.tensor(audience.liked[TRAIN][users].toarray())
        shown = torch.empty_like(liked[:, :1]).uniform_(0.3, 0.9) * (torch.rand_like(liked[:, :1]) > _NEW_USERS)
        history = liked * (torch.rand_like(liked) < shown)
        targets = functional.normalize(liked - history, p=1)
        own, echoes = towers.identities(model.vectors)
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
        return (
            ranking + (functional.softplus(-logits) * targets + functional.softplus(logits) * unmet).sum(1) / 10
        ).mean()

    return train_locally(towers, loss, len(active), local, rng), len(active)


@step("the change of the towers' weights after training, times the number of users or of pairs", ring=WEIGHTS)
def tower_update(site: Site, *, plan: TowerPlan, weights: Arrays, local: LocalTraining) -> Update:
    model, audience = plan.at(site, weights)
    steps, size = (_fit_pairs if plan.towers.published else _fit_rankings)(model, audience, local, site.rng)
    return Update(change_since(model.towers, weights), len(audience.active(TRAIN)), {BY_ROWS: size}, steps)


@step(
    "sums of NDCG and recall over users, and a histogram of the scores of held-out pairs",
    {"ranking": "2 3", "confusion": "2 2", "scores": "1 2 bins"},
)
def tower_scores(site: Site, *, plan: TowerPlan, weights: Arrays, part: int) -> Sum:
    model, audience = plan.at(site, weights)
    # The same negatives in every round, so that the curves compare like with like.
    return Sum(held_out_sums(model, audience, part, seeded("negatives", site.name)), len(audience.active(part)))


@step("sums of NDCG and recall over users, when all are offered the most popular items", {"ranking": "2 3"})
def popularity_scores(site: Site, *, plan: UserPlan, popularity: Array) -> Sum:
    audience, scores = site_audience(site, plan), hardware.tensor(popularity)
    return Sum(
        {"ranking": ranking_sums(lambda users: scores.expand(len(users), -1), audience, TEST)},
        len(audience.active(TEST)),
    )


def own_tower_figures(site: Site, plan: TowerPlan, weights: Arrays) -> Metrics:
    model, audience = plan.at(site, weights)
    group = ranking_group(held_out_sums(model, audience, TEST, site.rng)["ranking"])
    return {"train_rows": len(audience.active(TRAIN)), "test_rows": group["rows"], **flat_figures(group)}


@step("this site's own numbers of users and metrics, only if its policy has site_figures")
def tower_figures(site: Site, *, plan: TowerPlan, weights: Arrays) -> Figures:
    return Figures(own_tower_figures(site, plan, weights), len(site_audience(site, plan.users).active(TEST)))

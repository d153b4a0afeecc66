"""Ranking a catalogue for users, and how well that ranks their held-out items, as sums over users."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlens import hardware
from fedlens.arrays import Array, Arrays, Rng
from fedlens.data import TRAIN
from fedlens.evaluation.intervals import GroupMetrics
from fedlens.federation import Blurred, Federation, Sum
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.site_users import Audience
from fedlens.recommender.towers import Towers

_CELLS = 4_000_000  # users × items at a time


class Recommender:
    """It holds what follows from the towers' weights, so it is made anew when they change."""

    def __init__(self, towers: Towers, items: Items, vectors: Tensor | None = None) -> None:
        self.towers, self.items = towers, items
        self.vectors = hardware.tensor(items.vectors) if vectors is None else vectors
        with torch.no_grad():
            self.own, self._echoes = towers.identities(self.vectors)

    @cached_property
    def _directions(self) -> Tensor:
        return normalize(self.towers.items(self.vectors, self.own))

    def summaries(self, histories: Any) -> Tensor:
        """Sum up what each user liked, from a sparse `(users, items)` matrix."""
        sizes = np.sqrt(np.maximum(histories.sum(axis=1), 1)).astype(np.float32)[:, None]
        return hardware.tensor(histories @ self._echoes.cpu().numpy() / sizes)

    @torch.no_grad()
    def cosines(self, x: Array, histories: Any) -> Tensor:
        """Return each user's cosine with each item, `(users, items)`."""
        return normalize(self.towers.users(hardware.tensor(x), self.summaries(histories))) @ self._directions.T

    @torch.no_grad()
    def pair_cosines(self, x: Array, histories: Any, users: Array, items: Array) -> Tensor:
        directions = normalize(self.towers.users(hardware.tensor(x), self.summaries(histories)))
        blocks = zip(hardware.tensor(users).split(65536), hardware.tensor(items).split(65536), strict=True)
        return torch.cat([(directions[some] * self._directions[others]).sum(1) for some, others in blocks])

    def best(self, x: Array, histories: Any, count: int) -> Array:
        """Return `(users, count)`: each user's top items outside their history, or -1 where there are no more."""
        return top_items(lambda users: self.cosines(x[users], histories[users]), np.arange(len(x)), histories, count)


def top_items(scores: Callable[[Array], Tensor], users: Array, seen: Any, count: int) -> Array:
    count = min(count, seen.shape[1])
    found = [np.zeros((0, count), int)]
    for some in np.array_split(users, len(users) * seen.shape[1] // _CELLS + 1) if len(users) else ():
        values, items = scores(some).masked_fill(hardware.tensor(seen[some].toarray() > 0), -torch.inf).topk(count)
        found.append(items.masked_fill(values == -torch.inf, -1).cpu().numpy())
    return np.concatenate(found)


TOP = 10
RANKING_CELLS = {"users": Blurred(), "ranking": Blurred("2 2")}


def ranking_sums(scores: Callable[[Array], Tensor], audience: Audience, part: int) -> Array:
    """Return `(2, 3)`: for NDCG and for recall, the number of users, the sum and the sum of squares.

    The whole catalogue is ranked, less the user's positives in earlier parts.
    """
    users, held = audience.active(part), audience.liked[part]
    if not len(users):
        return np.zeros((2, 3))
    top = top_items(scores, users, sum(audience.liked[1:part], audience.liked[TRAIN]), TOP)
    hits = held[np.repeat(users, top.shape[1]), top.ravel()].reshape(top.shape) * (top >= 0)
    wanted, discounts = np.diff(held.indptr)[users], 1 / np.log2(np.arange(TOP) + 2)
    ideal = discounts.cumsum()[np.minimum(wanted, TOP) - 1]
    figures = np.stack([hits @ discounts[: top.shape[1]] / ideal, hits.sum(axis=1) / wanted])
    return np.stack([(figures**power).sum(axis=1) for power in range(3)], axis=1)


def labelled_pairs(audience: Audience, part: int, negatives: int, rng: Rng) -> tuple[Array, Array, Array]:
    """Return users, items and outcomes. Where the site has no negatives, items that the user has not met stand in."""
    pairs = audience.pairs[audience.pairs["part"] == part]
    users, items, liked = (pairs[name].to_numpy() for name in ("user", "item", "liked"))
    if not len(users) or not audience.pairs["liked"].all():
        return users.copy(), items.copy(), liked.copy()
    others = np.repeat(users, negatives)
    sampled = rng.integers(audience.liked[part].shape[1], size=len(others))
    unmet = audience.liked[TRAIN][others, sampled] + audience.liked[part][others, sampled] == 0
    return np.append(users, others[unmet]), np.append(items, sampled[unmet]), np.pad(liked, (0, unmet.sum()))


def held_out_pairs(recommender: Recommender, audience: Audience, part: int, rng: Rng) -> tuple[Array, Array, Array]:
    """Return the logits, the outcomes and the users of a part's pairs. A user's history is their training positives."""
    users, items, liked = labelled_pairs(audience, part, recommender.towers.settings.negatives, rng)
    with torch.no_grad():
        logits = recommender.towers.logits(recommender.pair_cosines(audience.x, audience.liked[TRAIN], users, items))
    return logits.double().cpu().numpy()[:, None], liked, users


def held_out_ranking(recommender: Recommender, audience: Audience, part: int) -> Array:
    return ranking_sums(lambda some: recommender.cosines(audience.x[some], audience.liked[TRAIN][some]), audience, part)


def ranking_answer(ranking: Array) -> Sum:
    """One user adds 1 to a count, and to the sums about as much as the users who have a hit."""
    users, totals, squares = ranking.T
    typical = squares / np.maximum(totals, 1e-9) + (totals == 0) * 0.5
    values = {"users": users[0], "ranking": ranking[:, 1:]}
    return Sum(values, round(users[0]), {"ranking": np.stack([typical, typical**2], axis=1)})


def summed_ranking(federation: Federation, sums: Arrays) -> Array:
    """Undo `ranking_answer`."""
    users = float(sums["users"]) if federation.enough(sums["users"]) else 0.0
    return np.column_stack([np.full(2, users), np.clip(sums["ranking"], 0, users)])


def ranking_group(ranking: Array) -> GroupMetrics:
    """Return the metrics of summed rankings, with 95% intervals. Users count as independent."""
    users = round(ranking[0, 0])
    group = GroupMetrics(rows=users, metrics={}, intervals={})
    for name, (_, total, squares) in zip(("ndcg_at_10", "recall_at_10"), ranking.tolist(), strict=True):
        if users:
            mean = group["metrics"][name] = total / users
            half = 1.96 * max(squares / users - mean**2, 0) ** 0.5 / max(users - 1, 1) ** 0.5
            group["intervals"][name] = max(mean - half, 0.0), min(mean + half, 1.0)
    return group

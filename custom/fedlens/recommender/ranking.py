"""Ranking a catalogue for users, and how well that ranks their held-out items, as sums over users."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlens import hardware
from fedlens.arrays import Array, Arrays, Rng, slices
from fedlens.data import TRAIN, VALIDATION
from fedlens.evaluation.intervals import GroupMetrics
from fedlens.federation import Blurred, Federation, Sum
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.site_users import Audience
from fedlens.recommender.towers import Towers

_CELLS = 4_000_000  # users × items at a time


class Recommender:
    """It holds what follows from the towers' weights, so it is made anew when they change."""

    def __init__(self, towers: Towers, items: Items, vectors: Tensor | None = None, term: Arrays | None = None) -> None:
        """An item's score is its cosine plus the item-to-item `term`, which also has each item's popularity."""
        self.towers, self.items, self.term = towers, items, term or {}
        self.gains = term_matrix(self.term, len(items))
        known = self.term.get("popularity", np.zeros(0))
        self.popularity = np.pad(known, (0, len(items) - len(known)))
        self.vectors = hardware.tensor(items.vectors) if vectors is None else vectors
        with torch.no_grad():
            self.own, self.echoes = towers.identities(self.vectors)

    @cached_property
    def _directions(self) -> Tensor:
        return normalize(self.towers.items(self.vectors, self.own))

    def summaries(self, histories: Any) -> Tensor:
        """Sum up what each user liked, from a sparse `(users, items)` matrix."""
        sizes = np.sqrt(np.maximum(histories.sum(axis=1), 1)).astype(np.float32)[:, None]
        return hardware.tensor(histories @ self.echoes.cpu().numpy() / sizes)

    @torch.no_grad()
    def cosines(self, x: Array, histories: Any) -> Tensor:
        """Return each user's cosine with each item, `(users, items)`."""
        return normalize(self.towers.users(hardware.tensor(x), self.summaries(histories))) @ self._directions.T

    def scores(self, x: Array, histories: Any) -> Tensor:
        cosines = self.cosines(x, histories)
        return cosines + hardware.tensor((histories @ self.gains).toarray()) if self.gains.nnz else cosines

    def pair_gains(self, histories: Any, users: Array, items: Array) -> Array:
        """Return the item-to-item term of each pair."""
        gains = np.zeros(len(users))
        for some in slices(histories.shape[0], max(_CELLS // len(self.items), 1)) if self.gains.nnz else ():
            own = (users >= some.start) & (users < some.stop)
            gains[own] = (histories[some] @ self.gains).toarray()[users[own] - some.start, items[own]]
        return gains

    @torch.no_grad()
    def pair_cosines(self, x: Array, histories: Any, users: Array, items: Array) -> Tensor:
        directions = normalize(self.towers.users(hardware.tensor(x), self.summaries(histories)))
        blocks = zip(hardware.tensor(users).split(65536), hardware.tensor(items).split(65536), strict=True)
        return torch.cat([(directions[some] * self._directions[others]).sum(1) for some, others in blocks])

    def best(self, x: Array, histories: Any, count: int, met: Any = None) -> Array:
        """Return `(users, count)`: each user's top items outside their history and `met`; -1 if there are no more."""
        seen = histories if met is None else histories + met
        return top_items(lambda users: self.scores(x[users], histories[users]), np.arange(len(x)), seen, count)


def term_matrix(term: Arrays, items: int) -> Any:
    """Return sparse `(items, items)`: what liking the first adds to the score of the second."""
    from scipy.sparse import csr_array

    if "gain" not in term:
        return csr_array((items, items), dtype=np.float32)
    places = term["liked"].repeat(term["near"].shape[1]), term["near"].ravel()
    return csr_array((term["gain"].ravel(), places), (items, items))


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

    The whole catalogue is ranked, less what the user met in earlier parts.
    """
    users, held = audience.active(part), audience.liked[part]
    if not len(users):
        return np.zeros((2, 3))
    top = top_items(scores, users, audience.met(part), TOP)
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


def _known_history(recommender: Recommender, audience: Audience, part: int) -> Any:
    """The training positives, and those of validation once the item-to-item term has counted them."""
    return audience.history(part if "gain" in recommender.term else VALIDATION)


def held_out_pairs(recommender: Recommender, audience: Audience, part: int, rng: Rng) -> tuple[Array, Array, Array]:
    """Return the logits, the outcomes and the users of a part's pairs."""
    users, items, liked = labelled_pairs(audience, part, recommender.towers.settings.negatives, rng)
    histories = _known_history(recommender, audience, part)
    gains = hardware.tensor(recommender.pair_gains(histories, users, items)).float()
    with torch.no_grad():
        logits = recommender.towers.logits(recommender.pair_cosines(audience.x, histories, users, items) + gains)
    return logits.double().cpu().numpy()[:, None], liked, users


def held_out_ranking(recommender: Recommender, audience: Audience, part: int) -> Array:
    histories = _known_history(recommender, audience, part)
    return ranking_sums(lambda some: recommender.scores(audience.x[some], histories[some]), audience, part)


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

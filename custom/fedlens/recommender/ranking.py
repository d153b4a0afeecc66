"""Towers together with their catalogue: cosines, and each user's top items."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlens import hardware
from fedlens.arrays import Array
from fedlens.recommender.item_vectors import Items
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
        """From a sparse `(users, items)` matrix."""
        sizes = np.sqrt(np.maximum(histories.sum(axis=1), 1)).astype(np.float32)[:, None]
        return hardware.tensor(histories @ self._echoes.cpu().numpy() / sizes)

    @torch.no_grad()
    def cosines(self, x: Array, histories: Any) -> Tensor:
        """`(users, items)`."""
        return normalize(self.towers.users(hardware.tensor(x), self.summaries(histories))) @ self._directions.T

    @torch.no_grad()
    def pair_cosines(self, x: Array, histories: Any, users: Array, items: Array) -> Tensor:
        directions = normalize(self.towers.users(hardware.tensor(x), self.summaries(histories)))
        blocks = zip(hardware.tensor(users).split(65536), hardware.tensor(items).split(65536), strict=True)
        return torch.cat([(directions[some] * self._directions[others]).sum(1) for some, others in blocks])

    def best(self, x: Array, histories: Any, count: int) -> Array:
        """`(users, count)`: each user's top items outside their history, or -1 where there are no more."""
        return top_items(lambda users: self.cosines(x[users], histories[users]), np.arange(len(x)), histories, count)


def top_items(scores: Callable[[Array], Tensor], users: Array, seen: Any, count: int) -> Array:
    count = min(count, seen.shape[1])
    found = [np.zeros((0, count), int)]
    for some in np.array_split(users, len(users) * seen.shape[1] // _CELLS + 1) if len(users) else ():
        values, items = scores(some).masked_fill(hardware.tensor(seen[some].toarray() > 0), -torch.inf).topk(count)
        found.append(items.masked_fill(values == -torch.inf, -1).cpu().numpy())
    return np.concatenate(found)

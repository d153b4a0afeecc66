"""The cooperative game behind an explanation.

The worth of a coalition is the function's mean over the background, with the coalition's features taken from the
explained row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedlens import hardware
from fedlens.arrays import Array, slices
from fedlens.data.encoded import Encoded

Function = Callable[[Tensor], Tensor]
"""From `(rows, inputs)` to `(rows, outputs)`."""

BLOCK = 4096  # evaluations at a time: a hidden layer's activations then stay in the processor's cache
_POINTS = 256  # at a time, so that a block has several coalitions for each


@dataclass(frozen=True)
class Background:
    points: Array  # (points, inputs)
    weights: Array  # (points,), adding up to 1

    @classmethod
    def evenly(cls, points: Array) -> "Background":
        return cls(points, np.full(len(points), 1 / len(points)))

    @property
    def rows(self) -> Encoded | Array:
        return self.points


@dataclass(frozen=True)
class RealRows(Background):
    """A background whose rows keep their cells, for a model that reads more of them than the encoding holds."""

    encoded: Encoded

    @property
    def rows(self) -> Encoded:
        return self.encoded


@dataclass(frozen=True)
class Layered:
    """A function that begins by adding up one vector for each feature, as a network's first layer does.

    A hybrid row then costs the same however many inputs its features have.
    """

    whole: Function
    parts: Function  # from `(rows, inputs)` to `(rows, features, width)`
    rest: Function  # from the sum of the parts to the outputs
    log_odds: Function | None = None  # where the outputs are probabilities, from that sum to their log-odds

    def __call__(self, rows: Tensor) -> Tensor:
        return self.whole(rows)


class FeatureSums:
    """The `parts` of a linear layer with these `(inputs, width)` weights. Inputs that are zero cost nothing."""

    def __init__(self, weights: Tensor, owners: Tensor) -> None:
        self._owners, self._order = owners.sort(stable=True)
        self._weights, self._features = weights.detach()[self._order], int(owners.max()) + 1

    def __call__(self, rows: Tensor) -> Tensor:
        ordered = rows[:, self._order].to(self._weights.dtype)
        row, column = ordered.nonzero().T.contiguous()
        bags = torch.arange(len(rows) * self._features, device=rows.device)
        starts = torch.searchsorted(row * self._features + self._owners[column], bags)
        sums = functional.embedding_bag(
            column, self._weights, starts, mode="sum", per_sample_weights=ordered[row, column]
        )
        return sums.view(len(rows), self._features, self._weights.shape[1])


class Prepared(NamedTuple):
    """Rows as a game needs them."""

    parts: Tensor
    outputs: Tensor


class Game:
    """A hybrid is what is `taken` of the explained row for a coalition, plus what is taken of a point for the rest."""

    def __init__(self, function: Function, background: Background, owners: Array) -> None:
        hardware.reuse_freed_memory()
        self.function, self.rest, self.device = function, function, hardware.device()
        self.points = torch.tensor(background.points, device=self.device)
        self.weights = torch.tensor(background.weights, dtype=torch.float64, device=self.device)
        self.owners = torch.tensor(owners, device=self.device)
        self.features = int(owners.max()) + 1
        self.at_points = self.outputs(self.points)
        self.base = self.weights @ self.at_points

    def outputs(self, x: Tensor) -> Tensor:
        return torch.cat([self.function(block) for block in x.split(BLOCK)]).double()

    def parts(self, x: Tensor) -> Tensor:
        """Return the rows in the form from which they are `taken`."""
        return x

    def prepared(self, x: Tensor) -> Prepared:
        return Prepared(self.parts(x), self.outputs(x))

    def taken(self, parts: Tensor, coalitions: Tensor) -> Tensor:
        """Return `(rows, coalitions, width)`: what the members of each coalition bring to a hybrid."""
        return parts[:, None] * coalitions[:, self.owners].to(parts.dtype)

    def walked(
        self, ends: Tensor, rows: Tensor, starts: Tensor, points: Tensor, ranks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each walk's hybrids with the row's first feature, its first two and so on, and their complements.

        `ends` and `starts` are the parts among which `rows` and `points` choose.
        """
        firsts = ranks[:, None, self.owners] < torch.arange(1, self.features, device=self.device)[:, None]
        end, start = ends[rows, None], starts[points, None]
        return torch.where(firsts, end, start), torch.where(firsts, start, end)

    def scored(self, hybrids: Tensor) -> Tensor:
        return self.rest(hybrids.flatten(0, -2)).double().reshape(*hybrids.shape[:-1], -1)

    def worth(self, parts: Tensor, coalitions: Tensor, among: slice) -> Tensor:
        """Return `(rows, coalitions, outputs)`: the function's weighted sum over the background points `among`."""
        worth = torch.zeros(len(parts), len(coalitions), len(self.base), dtype=torch.float64, device=self.device)
        for points, weights in zip(self.points[among].split(_POINTS), self.weights[among].split(_POINTS), strict=True):
            own = self.parts(points)
            for some in slices(len(coalitions), BLOCK // len(points)):
                outside = self.taken(own, ~coalitions[some]).transpose(0, 1).contiguous()
                for rows in slices(len(parts), BLOCK // (len(outside) * len(points))):
                    hybrids = self.taken(parts[rows], coalitions[some])[:, :, None] + outside
                    worth[rows, some] += self.scored(hybrids).transpose(2, 3) @ weights
        return worth


class LayeredGame(Game):
    def __init__(self, function: Layered, background: Background, owners: Array) -> None:
        super().__init__(function, background, owners)
        self.layered, self.rest = function, function.rest

    def parts(self, x: Tensor) -> Tensor:
        return self.layered.parts(x)

    def taken(self, parts: Tensor, coalitions: Tensor) -> Tensor:
        members = coalitions.to(parts.dtype)
        if len(parts) == 1 and hardware.fuses(members):
            return hardware.fused_linear(members, parts[0].T.contiguous())[None]
        return members @ parts

    def walked(
        self, ends: Tensor, rows: Tensor, starts: Tensor, points: Tensor, ranks: Tensor
    ) -> tuple[Tensor, Tensor]:
        order = ranks.argsort()
        end, start = (
            functional.embedding(order + self.features * chosen[:, None], parts.flatten(0, 1))
            for parts, chosen in ((ends, rows), (starts, points))
        )
        first, steps = start.sum(1, keepdim=True), end.sub_(start).cumsum_(1)
        return first + steps[:, :-1], first + steps[:, -1:] - steps[:, :-1]


def quickest_game(function: Function, background: Background, owners: Array) -> Game:
    if isinstance(function, Layered):
        return LayeredGame(function, background, owners)
    return Game(function, background, owners)

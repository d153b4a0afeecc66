"""The cooperative game behind an explanation.

The worth of a coalition is the function's mean over the background, with the coalition's features taken from the
explained row.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, slices
from fedlens.data.encoded import Encoded

Function = Callable[[Tensor], Tensor]
"""From `(rows, inputs)` to `(rows, outputs)`."""

BLOCK = 4096  # evaluations at a time: a hidden layer's activations then stay in the processor's cache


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


class Game:
    def __init__(self, function: Function, background: Background, owners: Array) -> None:
        hardware.reuse_freed_memory()
        self.function, self.device = function, hardware.device()
        self.points = torch.tensor(background.points, device=self.device)
        self.weights = torch.tensor(background.weights, dtype=torch.float64, device=self.device)
        self.owners = torch.tensor(owners, device=self.device)
        self.features = int(owners.max()) + 1
        self.at_points = self.outputs(self.points)
        self.base = self.weights @ self.at_points

    def outputs(self, x: Tensor) -> Tensor:
        return torch.cat([self.function(block) for block in x.split(BLOCK)]).double()

    def worth(self, x: Tensor, coalitions: Tensor, among: slice) -> Tensor:
        """Return `(rows, coalitions, outputs)`: the function's weighted sum over the background points `among`."""
        worth = torch.zeros(len(x), len(coalitions), len(self.base), dtype=torch.float64, device=self.device)
        for points, weights in zip(self.points[among].split(BLOCK), self.weights[among].split(BLOCK), strict=True):
            for some in slices(len(coalitions), BLOCK // len(points)):
                inside = coalitions[some, None, self.owners].to(x.dtype)
                outside = points * (1 - inside)
                for rows in slices(len(x), BLOCK // (len(inside) * len(points))):
                    hybrids = torch.addcmul(outside, x[rows, None, None], inside)
                    outputs = self.function(hybrids.flatten(0, 2)).double().unflatten(0, hybrids.shape[:3])
                    worth[rows, some] += outputs.transpose(2, 3) @ weights
        return worth

    def pairwise(self, x: Tensor, coalitions: Tensor, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Return `(some rows, coalitions, outputs)`, where each coalition has a background point of its own."""
        inside = coalitions[:, self.owners].to(x.dtype)
        outside = points * (1 - inside)
        for rows in slices(len(x), max(BLOCK // len(inside), 1)):
            hybrids = torch.addcmul(outside, x[rows, None], inside)
            yield rows, self.function(hybrids.flatten(0, 1)).double().unflatten(0, hybrids.shape[:2])

"""Shapley values of any function, against a weighted background.

The value of a coalition is the function's mean over the background, with the coalition's features taken from the
explained row. Every row meets the same coalitions, so its values do not depend on the rest of its batch.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, seeded
from fedlens.config import Section

Function = Callable[[Tensor], Tensor]
"""From `(rows, inputs)` to `(rows, outputs)`."""

_BLOCK = 4096  # evaluations at a time: a hidden layer's activations then stay in the processor's cache
_ROWS = 256


class ShapleySettings(Section):
    exact_up_to: int = Field(12, ge=1, le=16, description="The most features for which all coalitions are evaluated.")
    evaluations: int = Field(100_000, ge=100, description="Model evaluations for each row, when sampling.")


@dataclass(frozen=True)
class Background:
    points: Array  # (points, inputs)
    weights: Array  # (points,), adding up to 1


@dataclass(frozen=True)
class Attribution:
    values: Array  # (rows, features, outputs)
    errors: Array  # their standard errors, zero where exact
    base: Array  # (outputs,)


class Explainer(Protocol):
    def __call__(
        self,
        function: Function,
        rows: Array,
        background: Background,
        owners: Array,
        settings: ShapleySettings,
        seed: int,
    ) -> Attribution:
        """`owners` gives the feature of each input: a feature's inputs join or leave a coalition together."""


@torch.inference_mode()
def shapley_values(
    function: Function, rows: Array, background: Background, owners: Array, settings: ShapleySettings, seed: int
) -> Attribution:
    game = _Game(function, background, owners)
    shape = (len(rows), game.features, len(game.base))
    values, errors = np.zeros(shape), np.zeros(shape)
    for start in range(0, len(rows), _ROWS):
        batch = slice(start, start + _ROWS)
        x = torch.tensor(rows[batch], device=game.device)
        if game.features <= max(settings.exact_up_to, 2):
            values[batch] = _exact(game, x).cpu().numpy()
        else:
            values[batch], errors[batch] = (
                part.cpu().numpy() for part in _sampled(game, x, settings.evaluations, seed)
            )
    return Attribution(values, errors, game.base.cpu().numpy())


class _Game:
    def __init__(self, function: Function, background: Background, owners: Array) -> None:
        self.function, self.device = function, hardware.device()
        self.points = torch.tensor(background.points, device=self.device)
        self.weights = torch.tensor(background.weights, dtype=torch.float64, device=self.device)
        self.owners = torch.tensor(owners, device=self.device)
        self.features = int(owners.max()) + 1
        self.at_points = self.outputs(self.points)
        self.base = self.weights @ self.at_points

    def outputs(self, x: Tensor) -> Tensor:
        return torch.cat([self.function(block) for block in x.split(_BLOCK)]).double()

    def mixed(self, x: Tensor, coalitions: Tensor, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The outputs `(some rows, evaluations, outputs)` of `x` inside `coalitions` and `points` outside them."""
        inside = coalitions[:, self.owners].to(x.dtype)
        outside = points * (1 - inside)
        together = max(_BLOCK // len(inside), 1)
        for start in range(0, len(x), together):
            rows = slice(start, start + together)
            hybrids = torch.addcmul(outside, x[rows, None], inside)
            yield rows, self.function(hybrids.flatten(0, 1)).double().unflatten(0, hybrids.shape[:2])


def _exact(game: _Game, x: Tensor) -> Tensor:
    features = game.features
    # The empty and the full coalition need no pass over the background.
    values = ((game.outputs(x) - game.base) / features)[:, None].repeat(1, features, 1)
    numbers = torch.arange(1, 2**features - 1, device=game.device)
    coalitions = (numbers[:, None] >> torch.arange(features, device=game.device) & 1).bool()
    # A coalition of s features counts for its members by (s−1)!(d−s)!/d!, and against the others by s!(d−s−1)!/d!.
    share = [1 / (features * math.comb(features - 1, size)) for size in range(features)]
    shares, sizes = torch.tensor(share, dtype=torch.float64, device=game.device), coalitions.sum(1, keepdim=True)
    coefficients = torch.where(coalitions, shares[sizes - 1], -shares[sizes])
    for points, weights in zip(game.points.split(_BLOCK), game.weights.split(_BLOCK), strict=True):
        per_block = _BLOCK // len(points)
        for start in range(0, len(coalitions), per_block):
            block = coalitions[start : start + per_block]
            worth = torch.empty(len(x), len(block), len(game.base), dtype=torch.float64, device=game.device)
            for rows, outputs in game.mixed(x, block.repeat_interleave(len(points), 0), points.repeat(len(block), 1)):
                worth[rows] = weights @ outputs.unflatten(1, (len(block), len(points)))
            values += coefficients[start : start + per_block].T @ worth
    return values


def _sampled(game: _Game, x: Tensor, evaluations: int, seed: int) -> tuple[Tensor, Tensor]:
    """Each background point gets its own random orders of the features, in proportion to its weight.

    An order is walked forwards and backwards, which is exact for interactions of two features. Independent orders
    let the points' errors cancel; KernelSHAP's shared coalitions do not.
    """
    features, device = game.features, game.device
    walk = 2 * (features - 1)
    spare = max(evaluations // walk - 2 * len(game.points), 0)
    orders = 2 + (spare * game.weights).long()  # two each, so that every point has a variance
    point_of = torch.arange(len(orders), device=device).repeat_interleave(orders)
    rng, at_rows = seeded("shapley", seed), game.outputs(x)
    shape = (len(x), features, len(game.base))
    values, variance = (torch.zeros(shape, dtype=torch.float64, device=device) for _ in range(2))
    for owner in point_of.split(max(_BLOCK // walk // 2, 1) * 2):
        draws = rng.permuted(np.tile(np.arange(features), (len(owner), 1)), axis=1)
        ranks = torch.from_numpy(draws).to(device)
        forwards = ranks[:, None] < torch.arange(1, features, device=device)[:, None]
        coalitions = torch.stack([forwards, ~forwards], dim=1).flatten(0, 2)
        weight = game.weights[owner] / orders[owner]
        # Successive orders of one point differ by sampling alone: half their squared difference is its variance.
        followed = owner[1:] == owner[:-1]
        neighbours = torch.bincount(owner[1:][followed], minlength=len(orders))[owner[1:]].clamp_min(1)
        present = torch.bincount(owner, minlength=len(orders))[owner[1:]]
        spread = followed * weight[1:] ** 2 * present / neighbours / 2
        for rows, outputs in game.mixed(x, coalitions, game.points[owner].repeat_interleave(walk, 0)):
            walks = outputs.unflatten(1, (len(owner), 2, features - 1))
            # f(S) − f(complement of S) rises from −gap to +gap; half of each rise is the two walks' mean gain.
            gap = (at_rows[rows, None] - game.at_points[owner])[:, :, None]
            gains = torch.cat([-gap, walks[:, :, 0] - walks[:, :, 1], gap], dim=2).diff(dim=2) / 2
            gains = gains.gather(2, ranks[None, :, :, None].expand_as(gains))
            values[rows] += torch.einsum("p,rpfo->rfo", weight, gains)
            variance[rows] += torch.einsum("p,rpfo->rfo", spread, gains.diff(dim=1).square())
    return values, variance.sqrt()

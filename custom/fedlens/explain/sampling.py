"""Shapley values from a fixed number of evaluations.

Each estimator returns the values `(rows, features, outputs)` and their variances.
"""

import numpy as np
import torch
from torch import Tensor

from fedlens.arrays import Array, Rng, seeded, slices
from fedlens.explain.game import BLOCK, Game
from fedlens.explain.orders import order_gains


def sampled(game: Game, x: Tensor, evaluations: int, seed: int) -> tuple[Tensor, Tensor]:
    """Regression is the more accurate where each background point can have many coalitions for each feature."""
    plenty = evaluations >= 16 * game.features * len(game.points)
    return (by_regression if plenty else by_orders)(game, x, evaluations, seed)


def by_regression(game: Game, x: Tensor, evaluations: int, seed: int) -> tuple[Tensor, Tensor]:
    """KernelSHAP's regression on paired coalitions, run apart for each background point.

    Shapley values are linear in the background, so the points' values add up. With coalitions of their own their
    errors cancel, which those of one shared sample do not.
    """
    features, rng = game.features, seeded("shapley", seed)
    at_rows, parts = game.outputs(x), game.parts(x)
    values = ((at_rows - game.base) / features)[:, None].repeat(1, features, 1)
    variance = torch.zeros_like(values)
    for among in slices(len(game.points), 1):
        weights = game.weights[among]
        pairs = max(int(evaluations * float(weights) / 2), 4 * features)
        coalitions, kernel = (torch.from_numpy(part).to(game.device) for part in _coalitions(features, pairs, rng))
        worth = game.worth(parts, torch.cat([coalitions, ~coalitions]), among)
        gap = weights * (at_rows - game.at_points[among])
        fraction = coalitions.double().mean(1, True)
        # What is left after an even split of the gap. Its values add up to zero, as the centred design enforces.
        surplus = (worth[:, :pairs] - worth[:, pairs:]) / 2 - (fraction - 0.5) * gap[:, None]
        design = coalitions.double() - fraction
        solver = torch.linalg.solve((design.T * kernel) @ design + 1, design.T * kernel)
        fitted = solver @ surplus
        values += fitted
        # The sandwich estimate, over the sampled coalitions and corrected for their leverage.
        residuals = (surplus - design @ fitted).square() / (1 - (design * solver.T).sum(1, keepdim=True))
        variance += solver[:, features:].square() @ residuals[:, features:]
    return values, variance


def kernel_masses(features: int) -> Array:
    """Return the Shapley kernel's weight of all pairs of coalitions whose smaller half has 1, 2 and more features."""
    sizes = np.arange(1, features // 2 + 1)
    return np.asarray(np.where(2 * sizes == features, 0.5, 1) / (sizes * (features - sizes)))


def _coalitions(features: int, pairs: int, rng: Rng) -> tuple[Array, Array]:
    """Return the smaller halves of `pairs` pairs with their Shapley kernel weights: single features, then a sample.

    Sizes are drawn systematically, and coalitions of one size are cut from shuffles, so features occur equally often.
    """
    sizes = np.arange(1, features // 2 + 1)
    mass = kernel_masses(features)
    sampled = pairs - features
    counts = np.diff(np.floor(np.cumsum([0, *mass[1:]]) / mass[1:].sum() * sampled + rng.uniform(0.001, 0.999)))
    blocks = [np.eye(features, dtype=bool)]
    for size, count in zip(sizes[1:], counts.astype(int), strict=True):
        cuts = features // size
        places = rng.random((-(-count // cuts), 1, features)).argsort(axis=2)
        blocks.append((places // size == np.arange(cuts)[:, None]).reshape(-1, features)[:count])
    kernel = np.repeat([mass[0] / features, mass[1:].sum() / sampled], [features, sampled])
    return np.concatenate(blocks), kernel / kernel.sum()


def by_orders(game: Game, x: Tensor, evaluations: int, seed: int) -> tuple[Tensor, Tensor]:
    """Each background point gets random orders in proportion to its weight. Unbiased however few it gets."""
    spare = max(evaluations // (2 * game.features - 2) - 2 * len(game.points), 0)
    orders = 2 + (spare * game.weights).long()  # two each, so that every point has a variance
    point_of = torch.arange(len(orders), device=game.device).repeat_interleave(orders)
    rng, shape = seeded("shapley", seed), (len(x), game.features, len(game.base))
    values, variance = (torch.zeros(shape, dtype=torch.float64, device=game.device) for _ in range(2))
    walkers = game.prepared(x)
    for points in point_of.split(max(BLOCK // (4 * game.features), 1) * 2):
        weight = game.weights[points] / orders[points]
        # Successive orders of one point differ by sampling alone: half their squared difference is its variance.
        followed, present = points[1:] == points[:-1], torch.bincount(points)[points[1:]]
        spread = followed * weight[1:] ** 2 * present / (present - 1).clamp_min(1) / 2
        ranks = torch.from_numpy(rng.random((len(points), game.features)).argsort(axis=1)).to(game.device)
        rows = torch.arange(len(x), device=game.device).repeat_interleave(len(points))
        gains = order_gains(game, walkers, rows, points.repeat(len(x)), ranks.repeat(len(x), 1)).unflatten(
            0, (len(x), -1)
        )
        values += torch.einsum("p,rpfo->rfo", weight, gains)
        variance += torch.einsum("p,rpfo->rfo", spread, gains.diff(dim=1).square())
    return values, variance

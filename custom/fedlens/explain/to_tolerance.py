"""Shapley values sampled until a row's own standard errors are small enough.

Each background point has its own paired coalitions and its own KernelSHAP regression. The coalitions come in levels,
which are the same for every row, and a row leaves at the first level that meets the tolerance.
"""

from dataclasses import dataclass
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from fedlens.arrays import Array, seeded, slices
from fedlens.explain.control import Control, additive_control
from fedlens.explain.game import BLOCK, Game, LayeredGame
from fedlens.explain.sampling import kernel_masses

_MOST_FEATURES = 200  # beyond which a regression for each point costs more than it saves
_GROWTH = 1.25  # from level to level, and between the numbers of pairs that points can have
_FEWEST_EVALUATIONS = 1000  # with fewer, a standard error is too rough to stop by
_LEAST_PAIRS = 3  # for each feature and point; with two, the regression is biased and its errors are understated
_OVERLAP = 0.02  # of the tolerance, within which a row gets some of two levels
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class _Regressions:
    """Those of the `points` that have equally many pairs of coalitions."""

    points: Tensor
    places: Tensor  # (points, pairs), among all pairs so far
    coalitions: Tensor  # (points, pairs, features)
    design: Tensor  # the same, centred, so that fitted values add up to zero
    solver: Tensor  # (points, features, pairs)
    spread: Tensor  # takes squared residuals to variances: the sandwich estimate, corrected for leverage


@dataclass(frozen=True)
class _Level:
    points: Tensor  # of the pairs that it adds
    coalitions: Tensor  # their smaller halves
    regressions: list[_Regressions]


class ToleranceSampler:
    def __init__(self, game: Game, evaluations: int, tolerance: float, seed: int) -> None:
        self._game, self._tolerance, self._rng = game, tolerance, seeded("levels", seed)
        self._point_parts = game.parts(game.points)
        self._pairs = _pairs_by_level(game.weights.cpu().numpy(), game.features, evaluations)
        self._mass = kernel_masses(game.features)
        self._offsets = self._rng.random(len(game.points))
        self._levels = list[_Level]()
        self._drawing = Lock()

    @staticmethod
    def suits(game: Game, evaluations: int) -> bool:
        return game.features <= _MOST_FEATURES and 2 * _LEAST_PAIRS * game.features * len(game.points) <= evaluations

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values `(rows, features, outputs)` and their variances."""
        game, control = self._game, None
        parts, gaps = game.parts(x), game.outputs(x)[:, None] - game.at_points
        if isinstance(game, LayeredGame) and game.layered.log_odds:
            control = additive_control(game, game.layered.log_odds, parts, self._point_parts)
            gaps -= (control.starts + control.terms.sum(2)).sigmoid() - control.starts.sigmoid()
        known = (game.weights @ gaps / game.features)[:, None].repeat(1, game.features, 1)
        known += control.values if control else 0
        values, variances = torch.zeros_like(known), torch.zeros_like(known)
        rows = torch.arange(len(x), device=game.device)
        left = torch.ones_like(known[:, :1, :1])
        odd = torch.zeros(0, len(x), len(game.base), device=game.device)
        for number in range(len(self._pairs)):
            with self._drawing:
                level = self._level(number)
            odd = torch.cat([odd, *self._odd_parts(parts[rows], level)])
            found, variance = self._regress(level, odd, gaps[rows], control, rows)
            found += known[rows]
            # Without the overlap, a last bit that differs between two machines could decide a whole level.
            error = (variance.sum((1, 2), True) / found.square().sum((1, 2), True).clamp_min(1e-60)).sqrt()
            onward = ((error / self._tolerance - 1) / _OVERLAP).clamp(0, 1) * (number + 1 < len(self._pairs))
            values[rows] += left * (1 - onward) * found
            variances[rows] += left * (1 - onward) * variance
            going = onward.flatten() > 0
            rows, left, odd = rows[going], (left * onward)[going], odd[:, going]
            if not len(rows):
                break
        return values, variances

    def _odd_parts(self, parts: Tensor, level: _Level) -> list[Tensor]:
        """Return blocks of `(new pairs, rows, outputs)`: half of each coalition's worth less its complement's."""
        game, blocks = self._game, []
        for points, halves in zip(level.points.split(BLOCK // 2), level.coalitions.split(BLOCK // 2), strict=True):
            coalitions = torch.stack([halves, ~halves], dim=1).flatten(0, 1)
            present, pairs = points.unique_consecutive(return_counts=True)
            others = zip(self._point_parts[present, None], (~coalitions).split((2 * pairs).tolist()), strict=True)
            outside = torch.cat([game.taken(point, own)[0] for point, own in others])
            worth = [
                game.scored(game.taken(parts[rows], coalitions).add_(outside))
                for rows in slices(len(parts), BLOCK // len(outside))
            ]
            inside, complement = torch.cat(worth).unflatten(1, (-1, 2)).unbind(2)
            blocks.append(((inside - complement) / 2).float().transpose(0, 1))
        return blocks

    def _regress(
        self, level: _Level, odd: Tensor, gaps: Tensor, control: Control | None, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Fit what is left of the `odd` parts after the control and an even split of the `gaps`."""
        values = gaps.new_zeros(len(rows), self._game.features, gaps.shape[2])
        variance = torch.zeros_like(values)
        for one in level.regressions:
            fraction = one.coalitions.mean(2)[:, :, None, None]
            weights = self._game.weights[one.points]
            surplus = odd[one.places].addcmul_(0.5 - fraction, gaps[:, one.points].transpose(0, 1)[:, None].float())
            if control:
                surplus -= control.odd_part(rows, one.points, one.coalitions)
            fitted = one.solver @ surplus.flatten(2)
            spread = one.spread @ surplus.flatten(2).baddbmm_(one.design, fitted, alpha=-1).square_()
            values += torch.einsum("p,pfro->rfo", weights, fitted.double().unflatten(2, (len(rows), -1)))
            variance += torch.einsum("p,pfro->rfo", weights.square(), spread.double().unflatten(2, (len(rows), -1)))
        return values - values.mean(1, keepdim=True), variance  # they add up to zero, but for rounding

    def _level(self, number: int) -> _Level:
        """Levels are drawn when the first row needs them, and always in the same order."""
        if number == len(self._levels):
            pairs, device = self._pairs[number], self._game.device
            before = self._pairs[number - 1] if number else np.zeros_like(pairs)
            points = np.repeat(np.arange(len(pairs)), pairs - before)
            turns = np.concatenate([np.arange(start, stop) for start, stop in zip(before, pairs, strict=True)])
            new = torch.tensor(points, device=device), torch.tensor(self._coalitions(points, turns), device=device)
            every_point = torch.cat([*(level.points for level in self._levels), new[0]])
            coalitions = torch.cat([*(level.coalitions for level in self._levels), new[1]])
            places = every_point.argsort(stable=True).split(pairs.tolist())
            alike = [np.flatnonzero(pairs == count) for count in np.unique(pairs)]
            regressions = [self._regressions(own, torch.stack([places[at] for at in own]), coalitions) for own in alike]
            self._levels.append(_Level(*new, regressions))
        return self._levels[number]

    def _coalitions(self, points: Array, turns: Array) -> Array:
        """A point's first turns are the single features. Its later ones have sizes as evenly spread as can be."""
        features, mass = self._game.features, self._mass[1:]
        sizes = 2 + (mass.cumsum()[:-1] / mass.sum()).searchsorted((self._offsets[points] + _GOLDEN * turns) % 1)
        drawn = self._rng.random((len(points), features)).argsort(axis=1) < sizes[:, None]
        return np.asarray(np.where(turns[:, None] < features, turns[:, None] == np.arange(features), drawn))

    def _regressions(self, points: Array, places: Tensor, coalitions: Tensor) -> _Regressions:
        features, own = self._game.features, coalitions[places]
        sampled = places.shape[1] - features
        design = own.double() - own.double().mean(2, keepdim=True)
        kernel = np.repeat([self._mass[0] / features, self._mass[1:].sum() / sampled], [features, sampled])
        weighted = design.mT * design.new_tensor(kernel / kernel.sum())
        solver = torch.linalg.inv(weighted @ design + 1) @ weighted
        spread = solver.square() / (1 - (design.mT * solver).sum(1, keepdim=True))
        spread[:, :, :features] = 0  # the single features are all there, and no sample
        return _Regressions(places.new_tensor(points), places, *(one.float() for one in (own, design, solver, spread)))


def _pairs_by_level(weights: Array, features: int, evaluations: int) -> list[Array]:
    """Points get pairs in proportion to their weights, up to a last level of about so many `evaluations`."""
    least, levels = _LEAST_PAIRS * features, list[Array]()
    budget = float(evaluations)
    while not levels or (budget >= _FEWEST_EVALUATIONS and levels[0].max() > least):
        rungs = np.round(np.log(np.maximum(budget * weights / 2 / least, 1)) / np.log(_GROWTH))
        pairs = np.round(least * _GROWTH**rungs).astype(int)
        if not levels or pairs.sum() * np.sqrt(_GROWTH) < levels[0].sum():
            levels.insert(0, pairs)
        elif pairs.max() == least:
            break
        budget /= _GROWTH
    return levels

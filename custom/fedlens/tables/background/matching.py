"""Finding weighted valid rows whose sketch matches the federation's. This runs on the server, on the total alone."""

import numpy as np
import torch
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array
from fedlens.data import Categorical, Numeric, Schema
from fedlens.explain.game import Background
from fedlens.learning.optimisers import Adam
from fedlens.tables.background.sketch import Sketch, frequencies

_STEPS = 400
_SWEEPS = 3
_MOST_STEPS = 30  # whole numbers in a range, beyond which rounding hardly moves a value


class Matcher:
    """Fits points to `sketch`, which was measured with `seed`. No weight falls below `floor`."""

    def __init__(self, schema: Schema, sketch: Sketch, seed: int, floor: float) -> None:
        hardware.reuse_freed_memory()
        self._schema, self._floor = schema, floor
        self._waves = torch.from_numpy(frequencies(schema, sketch.slopes, sketch.mean.shape[1], seed))
        self._sketch = torch.tensor(sketch.mean, dtype=torch.float32)
        self._low, self._high = (torch.tensor(edge, dtype=torch.float32) for edge in schema.box())
        self._discrete = [(feature, block) for feature, block in schema.blocks if _choices(feature) is not None]

    def fit(self, start: Background, *, rough: bool = False) -> Background:
        """Relax categories and whole numbers, round them, then alternate greedy swaps with refitting the rest."""
        everything = np.ones(self._schema.inputs, bool)
        fitted = self._descend(start, everything, _STEPS // 2 if rough else _STEPS, 0.1)
        if self._discrete:
            free = everything.copy()
            for feature, block in self._discrete:
                free[block.start + 1 if _keeps_free_value(feature) else block.start : block.stop] = False
            fitted = Background(self._schema.valid(fitted.points), fitted.weights)
            for _ in range(1 if rough else _SWEEPS):
                fitted = self._descend(self._swap(fitted), free, _STEPS // 4, 0.05)
        return self.reweigh(Background(self._schema.valid(fitted.points), fitted.weights))

    def reweigh(self, background: Background) -> Background:
        return self._descend(background, np.zeros(self._schema.inputs, bool), _STEPS // 4, 0.02)

    def _descend(self, start: Background, free: Array, steps: int, rate: float) -> Background:
        points = torch.tensor(start.points, dtype=torch.float32).contiguous()
        spare = max(1 - len(points) * self._floor, 0.0)
        logits = torch.tensor(np.log(np.maximum(start.weights - self._floor, 0.02 / len(points))), dtype=torch.float32)
        movable = self._movable(points, free)
        for_points, for_logits = Adam(points, (0.9, 0.99)), Adam(logits, (0.9, 0.99))
        for number in range(steps):
            shares = logits.softmax(0)
            weights, phases = self._floor + spare * shares, points @ self._waves
            cos, sin = phases.cos(), phases.sin()
            cos_error, sin_error = weights @ cos - self._sketch[0], weights @ sin - self._sketch[1]
            by_weight = cos @ cos_error + sin @ sin_error
            pace = rate * min(1.0, 2.5 * (1 - number / steps))
            for_logits.step(shares * (by_weight - shares @ by_weight), pace)
            if free.any():
                by_phase = cos.mul_(sin_error).addcmul_(sin, cos_error, value=-1)
                for_points.step(by_phase @ self._waves.T * weights[:, None] * movable, pace)
                self._confine(points, movable, relaxed=bool(free.all()))
        final = self._floor + spare * logits.double().softmax(0).numpy()
        return Background(points.numpy(), final / final.sum())

    def _movable(self, points: Tensor, free: Array) -> Tensor:
        movable = torch.from_numpy(free).repeat(len(points), 1)
        if not free.all():
            for feature, block in self._discrete:
                if isinstance(feature, Numeric) and feature.width > 1:
                    movable[:, block.start] &= (points[:, block.start + 1 : block.stop] == 0).all(dim=1)
        return movable

    def _confine(self, points: Tensor, movable: Tensor, relaxed: bool) -> None:
        points.copy_(torch.where(movable, points.clamp(self._low, self._high), points))
        for feature, block in self._discrete if relaxed else ():
            if isinstance(feature, Categorical):
                points[:, block] /= points[:, block].sum(1, keepdim=True).clamp_min(1e-6)

    def _swap(self, background: Background) -> Background:
        """Give each point, in turn, the best choice in each discrete column."""
        points = torch.tensor(background.points)
        weights = torch.tensor(background.weights, dtype=torch.float32)
        phases = points @ self._waves
        error = torch.stack([weights @ phases.cos(), weights @ phases.sin()]) - self._sketch
        for feature, block in self._discrete:
            involved = self._waves[block].abs().sum(0).nonzero()[:, 0]
            waves = self._waves[block][:, involved]
            choices = torch.tensor(_choices(feature), dtype=torch.float32)
            for point, phase, weight in zip(points, phases, weights, strict=True):
                options = torch.cat([point[None, block], choices])
                shifted = phase[involved] + (options - point[block]) @ waves
                terms = weight * torch.stack([shifted.cos(), shifted.sin()], dim=1)
                errors = error[:, involved] - terms[0] + terms
                best = int(errors.square().sum((1, 2)).argmin())
                point[block], phase[involved], error[:, involved] = options[best], shifted[best], errors[best]
        return Background(points.numpy(), background.weights)


def _is_stepped(feature: Numeric) -> bool:
    """Tell whether rounding to whole numbers moves a value noticeably."""
    return feature.whole and feature.high - feature.low <= _MOST_STEPS


def _keeps_free_value(feature: Numeric | Categorical) -> bool:
    return isinstance(feature, Numeric) and not _is_stepped(feature)


def _choices(feature: Numeric | Categorical) -> Array | None:
    """Return the encoded values `(choices, width)` that a discrete feature can take; None for a continuous one."""
    if isinstance(feature, Categorical):
        return np.eye(feature.width)
    if not _is_stepped(feature) and feature.width == 1:
        return None
    low, high = feature.low, feature.high
    values = np.arange(low, high + 1) if _is_stepped(feature) else np.linspace(low, high, 9)
    value, *flags = np.eye(feature.width)
    return np.vstack([np.outer(feature.standardise(values), value), *flags])

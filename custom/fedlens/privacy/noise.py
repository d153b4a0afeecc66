"""Gaussian noise from the operating system's entropy, and the accounting of it.

Every mechanism here is Gaussian without subsampling, so releases with noise multipliers σᵢ compose exactly into
one with 1/σ² = Σ 1/σᵢ². That sum is called the cost, and dp-accounting converts between it and (ε, δ).
"""

import math
import os
from functools import cache
from statistics import NormalDist

import numpy as np

from fedlens.arrays import Array

_GRID_STEPS = 1024  # to a deviation, at least


def gaussian(shape: tuple[int, ...], deviation: float) -> Array:
    """Apply Box and Muller's transform to `os.urandom`. No seed can repeat it."""
    count = math.prod(shape)
    bits = np.frombuffer(os.urandom(16 * count), np.uint64) >> np.uint64(12)
    radius, angle = ((bits + 0.5) / 2.0**52).reshape(2, count)
    noise: Array = deviation * np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
    return noise.reshape(shape)


def with_noise(value: Array, deviation: float) -> Array:
    """Add noise and round to a grid that depends on `deviation` alone.

    Which floating-point numbers a sum can be depends on `value`, so its low bits would tell (Mironov 2012).
    """
    grid = 2.0 ** math.floor(math.log2(deviation / _GRID_STEPS))
    return np.asarray(np.rint((value + gaussian(value.shape, deviation)) / grid) * grid + 0.0)


@cache
def affordable_cost(epsilon: float, delta: float) -> float:
    from dp_accounting import get_sigma_gaussian

    return float(get_sigma_gaussian(epsilon, delta) ** -2)


def epsilon_of(cost: float, delta: float) -> float:
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(cost**-0.5, delta)) if cost else 0.0


def naming_threshold(deviation: float, columns: int, risk: float) -> float:
    """Return the noised count above which a category may be named.

    A person can bring one new category to each column. The chance that any of them passes is at most `risk`.
    """
    return 1 - deviation * NormalDist().inv_cdf(risk / columns)

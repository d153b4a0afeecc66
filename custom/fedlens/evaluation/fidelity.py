"""How far a background's explanations are from those of pooled data."""

import math

import numpy as np

from fedlens.arrays import Array


def relative_error(values: Array, pooled: Array) -> float | None:
    """Estimate it from two independent estimates of each side. None if the pooled values are lost in their noise.

    It is never less than the audit can resolve: the standard error that their noise gives the product.
    """
    size, (first, second) = np.vdot(pooled[0], pooled[1]), np.asarray(values - pooled, np.float64)
    resolution = math.sqrt(np.sum((first - second) ** 4) / 12)
    return math.sqrt(max(np.vdot(first, second), resolution) / size) if size > 0 else None

"""95% intervals for metrics, by redrawing the summed statistics. Rows count as independent."""

import numpy as np

from fedlens.arrays import Array, Arrays, seeded
from fedlens.learning.metrics import decision_metrics, ranking_metrics, value_metrics

Intervals = dict[str, tuple[float, float]]
_DRAWS = 400


def intervals(sums: Arrays, scale: float = 1.0, noise: float = 0.0) -> Intervals:
    """`scale` is a regression target's. `noise` is the deviation of the privacy noise in each entry of `sums`."""
    rng = seeded("intervals")
    if "products" in sums:
        products = sums["products"]
        rows = max(products[0, 0], 1)
        means = products[0] / rows
        covariance = (
            (products / rows - np.outer(means, means)) / rows
            if not noise
            else np.eye(5) * ((noise / rows) ** 2 + 2 / rows)
        )
        drawn = value_metrics(
            rng.multivariate_normal(means, covariance, _DRAWS, check_valid="ignore", method="eigh"), scale
        )
    else:
        # The Bayesian bootstrap, with a right and a wrong row as its prior, so that a perfect score has an interval.
        confusion, classes = sums["confusion"], len(sums["confusion"])
        prior = np.where(np.eye(classes), 1, 1 / (classes - 1)) / classes
        drawn = decision_metrics(_redrawn(confusion, prior, noise, rng))
        scores = _merged(sums["scores"], 2_000_000 // _DRAWS // len(sums["scores"]) // 8)
        drawn |= ranking_metrics(_redrawn(scores, 1 / scores.size, noise, rng))
    finite = {name: values[np.isfinite(values)] for name, values in drawn.items()}
    return {
        name: (float(np.quantile(values, 0.025)), float(np.quantile(values, 0.975)))
        for name, values in finite.items()
        if len(values)
    }


def _redrawn(counts: Array, prior: Array | float, noise: float, rng: np.random.Generator) -> Array:
    return rng.gamma(np.maximum(counts + rng.normal(0, noise, (_DRAWS, *counts.shape)), 0) + prior)


def _merged(scores: Array, most: int) -> Array:
    """Fewer bins, each with about an equal share of the classes, or none to spare."""
    if scores.shape[-1] <= max(most, 32):
        return scores
    shares = scores / np.maximum(scores.sum(axis=-1, keepdims=True), 1)
    reached = np.floor((shares.mean(axis=(0, 1)).cumsum() - 1e-9) * max(most, 32))
    return np.add.reduceat(scores, np.flatnonzero(np.diff(reached, prepend=-2)), axis=-1)

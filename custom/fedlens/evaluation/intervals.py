"""95% intervals for metrics, by redrawing the summed statistics. Rows count as independent."""

import numpy as np

from fedlens.arrays import Array, Arrays, seeded
from fedlens.evaluation.metrics import decision_metrics, ranking_metrics, value_metrics

Intervals = dict[str, tuple[float, float]]
_DRAWS = 400
_BINS, _FEWEST_BINS = 625, 32  # of the redrawn histograms: over all outputs, and for each


def intervals(sums: Arrays, scale: float = 1.0, noise: float = 0.0) -> Intervals:
    """`scale` is a regression target's. `noise` is the deviation of the privacy noise in each entry of `sums`."""
    rng = seeded("intervals")
    if "products" in sums:
        products = sums["products"]
        rows = max(products[0, 0], 1)
        means = products[0] / rows
        covariance = (products / rows - np.outer(means, means)) / rows
        if noise:  # noised sums have no products, so each term is given the variance of a squared normal
            covariance = np.eye(5) * ((noise / rows) ** 2 + 2 / rows)
        other_means = rng.multivariate_normal(means, covariance, _DRAWS, check_valid="ignore", method="eigh")
        samples = value_metrics(other_means, scale)
    else:
        # The Bayesian bootstrap, with a right and a wrong row as its prior, so that a perfect score has an interval.
        confusion, classes = sums["confusion"], len(sums["confusion"])
        prior = np.where(np.eye(classes), 1, 1 / (classes - 1)) / classes
        samples = decision_metrics(_resampled(confusion, prior, noise, rng))
        scores = _fewer_bins(sums["scores"], max(_BINS // len(sums["scores"]), _FEWEST_BINS))
        samples |= ranking_metrics(_resampled(scores, 1 / scores.size, noise, rng))
    finite = {name: values[np.isfinite(values)] for name, values in samples.items()}
    return {
        name: (float(np.quantile(values, 0.025)), float(np.quantile(values, 0.975)))
        for name, values in finite.items()
        if len(values)
    }


def _resampled(counts: Array, prior: Array | float, noise: float, rng: np.random.Generator) -> Array:
    return rng.gamma(np.maximum(counts + rng.normal(0, noise, (_DRAWS, *counts.shape)), 0) + prior)


def _fewer_bins(scores: Array, most: int) -> Array:
    """Fewer bins, each with about an equal share of the classes, or none to spare."""
    if scores.shape[-1] <= most:
        return scores
    shares = scores / np.maximum(scores.sum(axis=-1, keepdims=True), 1)
    reached = np.floor((shares.mean(axis=(0, 1)).cumsum() - 1e-9) * most)
    return np.add.reduceat(scores, np.flatnonzero(np.diff(reached, prepend=-2)), axis=-1)

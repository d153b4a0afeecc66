"""Metrics with 95% intervals, by redrawing the summed statistics. Rows count as independent."""

import numpy as np
from typing_extensions import TypedDict

from fedlens.arrays import Array, Arrays, Rng, seeded
from fedlens.evaluation.metrics import Metrics, decision_metrics, metrics_from, ranking_metrics, rows_in, value_metrics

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
    return {name: tuple(np.quantile(values, [0.025, 0.975]).tolist()) for name, values in finite.items() if len(values)}


def _resampled(counts: Array, prior: Array | float, noise: float, rng: Rng) -> Array:
    return rng.gamma(np.maximum(counts + rng.normal(0, noise, (_DRAWS, *counts.shape)), 0) + prior)


def _fewer_bins(scores: Array, most: int) -> Array:
    """Return fewer bins, each with about an equal share of the classes, or none to spare."""
    if scores.shape[-1] <= most:
        return scores
    shares = scores / np.maximum(scores.sum(axis=-1, keepdims=True), 1)
    reached = np.floor((shares.mean(axis=(0, 1)).cumsum() - 1e-9) * most)
    return np.add.reduceat(scores, np.flatnonzero(np.diff(reached, prepend=-2)), axis=-1)


class GroupMetrics(TypedDict):
    rows: int | None  # None if there are too few to show
    metrics: Metrics
    intervals: Intervals


def group_metrics(sums: Arrays, unit: float = 1.0, noise: float = 0.0) -> GroupMetrics:
    if not rows_in(sums):
        return GroupMetrics(rows=None, metrics={}, intervals={})
    metrics = metrics_from(sums, unit)
    defined = {}
    for name, (low, high) in intervals(sums, unit, noise).items():
        if (value := metrics[name]) is not None:
            defined[name] = min(low, value), max(high, value)
    return GroupMetrics(rows=rows_in(sums), metrics=metrics, intervals=defined)


def flat_metrics(group: GroupMetrics, prefix: str = "") -> Metrics:
    """Return a site's form: each metric, and the ends of its interval as `…_low` and `…_high`."""
    flat = dict(group["metrics"])
    for name, (low, high) in group["intervals"].items():
        flat |= {f"{name}_low": low, f"{name}_high": high}
    return {prefix + name: value for name, value in flat.items()}

"""Metrics with 95% intervals, by redrawing the summed statistics and their noise. `repeats` widens them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from typing_extensions import TypedDict

from fedlens.arrays import Array, Arrays, Rng, seeded
from fedlens.data.score_sums import RESIDUAL_EDGES
from fedlens.evaluation.metrics import (
    Metrics,
    decision_metrics,
    metric_arrays,
    metrics_from,
    ranking_metrics,
    rows_in,
    term_means,
    value_metrics,
)

Intervals = dict[str, tuple[float, float]]
Z = 1.959964  # standard errors in half a 95% interval
_DRAWS = 800
_SIGNED = ("r2", "calibration_slope")
_ABOVE_ONE = ("rmse", "mae", "calibration_slope", "observed_expected", "brier")
_BINS, _FEWEST_BINS = 625, 32  # of the redrawn histograms: over all outputs, and for each


@dataclass(frozen=True)
class Noisy:
    """Cells with blur or privacy noise of this `deviation`, and how metric sums are estimated from such cells."""

    cells: Array
    deviation: Array | float
    estimate: Callable[[Array], Arrays]


def intervals(sums: Arrays, scale: float = 1.0, noisy: Noisy | None = None) -> Intervals:
    """`scale` is a regression target's. `noisy` is where the `sums` come from, unless they are exact."""
    rng = seeded("intervals")
    if "scores" in sums:
        sums = sums | {"scores": _fewer_bins(sums["scores"], max(_BINS // len(sums["scores"]), _FEWEST_BINS))}
    draws = {name: np.broadcast_to(value, (_DRAWS, *value.shape)) for name, value in sums.items()}
    if noisy:
        draws |= noisy.estimate(noisy.cells + noisy.deviation * rng.normal(size=(_DRAWS, *noisy.cells.shape)))
    samples = _resampled_values(sums, draws, scale, rng) if "products" in sums else _resampled_classes(draws, rng)
    gains = {}
    if noisy and "scores" in sums:  # about one row of each class may lie anywhere
        gains = _gain_from_order(sums["scores"])
        rows = np.maximum(sums["scores"].sum(axis=-1).min(axis=-1), 1)
        doubt = np.linalg.norm(1 / rows[rows > 1]) / len(rows)
        samples |= {name: samples[name] + rng.normal(0, doubt, _DRAWS) for name in ("auroc", "auprc")}
    tail = 0.02 if noisy else 0.025  # redrawing the noise is a little too sure where counts are near zero
    estimates, redrawn, found = metric_arrays(sums, scale), metric_arrays(draws, scale), {}
    for name, values in samples.items():
        if len(values := values[np.isfinite(values)]) and np.isfinite(estimates[name]):
            low, high = np.quantile(values, [tail, 1 - tail])
            # The noise moves the redrawn metrics as it has moved the estimate, so the truth may lie the other way.
            bias = np.nan_to_num(redrawn[name] - estimates[name]).mean()
            low, high = low - 2 * max(bias, 0), high - 2 * min(bias, 0)
            high += gains.get(name, 0) / 2
            found[name] = within_limits(name, low, high)
    return found


def wilson(share: Array | float, count: Array | float) -> tuple[Array, Array]:
    """Return the ends of Wilson's 95% interval for a `share` of so many."""
    middle = (share * count + Z**2 / 2) / (count + Z**2)
    half = Z * np.sqrt(np.maximum(count * share * (1 - share), 0) + Z**2 / 4) / (count + Z**2)
    return np.maximum(middle - half, 0), np.minimum(middle + half, 1)


def within_limits(name: str, low: float | Array, high: float | Array) -> tuple[float, float]:
    low, high = float(low), float(high)
    return low if name in _SIGNED else max(low, 0.0), high if name in _ABOVE_ONE else min(high, 1.0)


def _resampled_values(sums: Arrays, draws: Arrays, scale: float, rng: Rng) -> Arrays:
    products = sums["products"]
    rows = max(products[0, 0], 1)
    means = products[0] / rows
    covariance = (products / rows - np.outer(means, means)) / rows
    if not products[1:].any():
        covariance = _assumed_covariance(means, sums.get("residuals")) / rows
    spread = rng.multivariate_normal(np.zeros(5), covariance, _DRAWS, check_valid="ignore", method="eigh")
    return value_metrics(term_means(draws["products"]) + spread, scale)


def _assumed_covariance(means: Array, residuals: Array | None) -> Array:
    """Return the covariance of the terms where sites keep their products: tails as heavy as the errors', or normal."""
    kurtosis, middles = 3.0, (RESIDUAL_EDGES[1:] + RESIDUAL_EDGES[:-1]) / 2
    if residuals is not None and residuals.any():
        kurtosis = max(residuals.sum() * (residuals @ middles**4) / (residuals @ middles**2) ** 2, kurtosis)
    variance, error = max(means[2] - means[1] ** 2, 0), means[3]
    covariance = np.diag([0, variance, (kurtosis - 1) * variance**2, (kurtosis - 1) * error**2, error / 2])
    covariance[2, 3] = covariance[3, 2] = 2 * min(variance, error) ** 2
    return covariance


def _resampled_classes(draws: Arrays, rng: Rng) -> Arrays:
    """The Bayesian bootstrap, with a right and a wrong row as its prior, so that a perfect score has an interval."""
    classes, scores = draws["confusion"].shape[-1], draws["scores"]
    prior = np.where(np.eye(classes), 1, 1 / (classes - 1)) / classes
    return decision_metrics(rng.gamma(draws["confusion"] + prior)) | ranking_metrics(
        rng.gamma(scores + 1 / scores[0].size)
    )


def _gain_from_order(scores: Array) -> Arrays:
    """Rows in one bin count as ties. Return how much the areas would gain if those were in the best order."""
    apart = np.zeros((*scores.shape, 2))
    apart[:, 0, :, 0], apart[:, 1, :, 1] = scores[:, 0], scores[:, 1]
    best = ranking_metrics(apart.reshape(*scores.shape[:2], -1))
    tied = ranking_metrics(scores)
    return {name: best[name] - tied[name] for name in best}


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


def group_metrics(sums: Arrays, unit: float = 1.0, noisy: Noisy | None = None) -> GroupMetrics:
    if not rows_in(sums):
        return GroupMetrics(rows=None, metrics={}, intervals={})
    metrics = metrics_from(sums, unit)
    defined = {}
    for name, (low, high) in intervals(sums, unit, noisy).items():
        if (value := metrics[name]) is not None:
            defined[name] = min(low, value), max(high, value)
    return GroupMetrics(rows=rows_in(sums), metrics=metrics, intervals=defined)


def flat_metrics(group: GroupMetrics, prefix: str = "") -> Metrics:
    """Return a site's form: each metric, and the ends of its interval as `…_low` and `…_high`."""
    flat = dict(group["metrics"])
    for name, (low, high) in group["intervals"].items():
        flat |= {f"{name}_low": low, f"{name}_high": high}
    return {prefix + name: value for name, value in flat.items()}

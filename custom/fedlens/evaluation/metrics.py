"""Metrics from statistics that add up over sites."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fedlens.arrays import Array, Arrays

Metrics = dict[str, float | None]


def rows_in(sums: Arrays) -> int:
    if not sums:
        return 0
    return round(float(sums["products"][0, 0] if "products" in sums else sums["confusion"].sum()))


def metrics_from(sums: Arrays, unit: float = 1.0) -> Metrics:
    """A metric that these rows do not define is None. `unit` is that of the target."""
    if not rows_in(sums):
        return {}
    return {name: float(value) if np.isfinite(value) else None for name, value in metric_arrays(sums, unit).items()}


def metric_arrays(sums: Arrays, unit: float = 1.0) -> Arrays:
    """Leading axes of the sums are kept."""
    return value_metrics(term_means(sums["products"]), unit) if "products" in sums else class_metrics(sums)


def term_means(products: Array) -> Array:
    return ratio(products[..., 0, :], products[..., 0, :1])


def value_metrics(means: Array, scale: float) -> Arrays:
    """`means` is `(..., 5)`: the means of the terms in `value_sums`."""
    _, y, square, squared_error, absolute_error = np.moveaxis(means, -1, 0)
    variance = np.where(square - y**2 > 1e-12, square - y**2, 0)
    squared = np.maximum(squared_error, 0)
    return {"rmse": scale * np.sqrt(squared), "mae": scale * absolute_error, "r2": 1 - ratio(squared, variance)}


def class_metrics(sums: Arrays) -> Arrays:
    return decision_metrics(sums["confusion"]) | ranking_metrics(sums["scores"])


def decision_metrics(confusion: Array) -> Arrays:
    """Return the positive class's metrics, or means over several classes that occur. Leading axes are kept."""
    right = np.diagonal(confusion, axis1=-2, axis2=-1)
    true = confusion.sum(-1)
    predicted = confusion.sum(-2)
    rows = true.sum(-1, keepdims=True)
    totals = {"precision": predicted, "recall": true, "f1": (true + predicted) / 2}
    by_class = {name: ratio(right, total) for name, total in totals.items()}
    if confusion.shape[-1] == 2:
        metrics = {name: values[..., 1] for name, values in by_class.items()}
        metrics |= {"specificity": by_class["recall"][..., 0], "npv": by_class["precision"][..., 0]}
        metrics["flag_rate"] = ratio(predicted, rows)[..., 1]
    else:
        occurs, neither = true + predicted > 0, rows - true - predicted + right
        by_class |= {"specificity": ratio(neither, rows - true), "npv": ratio(neither, rows - predicted)}
        metrics = {name: ratio(np.nansum(values * occurs, -1), occurs.sum(-1)) for name, values in by_class.items()}
    return {"accuracy": ratio(right.sum(-1), true.sum(-1)), **metrics}


def ranking_metrics(scores: Array) -> Arrays:
    """Return areas under the ROC and precision-recall curves, as means over the outputs that define them."""
    others, members = scores[..., 0, ::-1], scores[..., 1, ::-1]
    false, true = others.cumsum(-1), members.cumsum(-1)
    pairs = false[..., -1] * true[..., -1]
    auroc = ratio((others * (true - members / 2)).sum(-1), pairs)
    auprc = ratio((members * np.nan_to_num(ratio(true, true + false))).sum(-1), true[..., -1] * (pairs > 0))
    defined = (pairs > 0).sum(-1)
    return {"auroc": ratio(np.nansum(auroc, -1), defined), "auprc": ratio(np.nansum(auprc, -1), defined)}


def ratio(top: ArrayLike, bottom: ArrayLike) -> Array:
    """Return NaN where `bottom` is zero."""
    return np.asarray(np.divide(top, np.where(np.equal(bottom, 0), np.nan, bottom)))


def relative_error(values: Array, pooled: Array) -> float | None:
    """Estimate it from two independent estimates of each side. None if the pooled values are lost in their noise.

    It is never less than the audit can resolve: the standard error that their noise gives the product.
    """
    size = np.vdot(pooled[0], pooled[1])
    first, second = np.asarray(values - pooled, np.float64)
    resolution = math.sqrt(np.sum((first - second) ** 4) / 12)
    return math.sqrt(max(np.vdot(first, second), resolution) / size) if size > 0 else None

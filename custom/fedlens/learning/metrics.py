"""Metrics from statistics that add up over sites."""

import numpy as np
from numpy.typing import ArrayLike

from fedlens.arrays import Array, Arrays
from fedlens.data.schema import Target

Metrics = dict[str, float | None]
LOGIT_LIMIT = 40.0
RESIDUAL_EDGES = np.linspace(-4, 4, 161)  # in standard deviations of the target


def score_bins(outputs: int) -> int:
    return 20_000 if outputs == 1 else 800


def bin_logits(bins: int) -> Array:
    """The log-odds in the middle of each bin of a score histogram."""
    return np.asarray(((np.arange(bins) + 0.5) * 2 / bins - 1) * LOGIT_LIMIT)


def logit(probability: float) -> float:
    return float(np.log(probability) - np.log1p(-probability))


def log_odds(logits: Array) -> Array:
    """Of each class against the rest, `(rows, outputs)`."""
    if logits.shape[1] == 1:
        return logits
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(np.log(odds + 1e-300) - np.log(odds.sum(axis=1, keepdims=True) - odds + 1e-300))


def class_sums(logits: Array, y: Array, threshold: float = 0.0) -> Arrays:
    """`confusion` is `(true, predicted)`; `scores` is `(outputs, 2, bins)`, counts of the rest and of the class."""
    outputs, truth = logits.shape[1], y.astype(int)
    classes, bins = max(outputs, 2), score_bins(outputs)
    predicted = (logits[:, 0] >= threshold).astype(int) if outputs == 1 else logits.argmax(axis=1)
    confusion = np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)
    position = np.clip((log_odds(logits) / LOGIT_LIMIT + 1) * bins / 2, 0, bins - 1).astype(int)
    belongs = truth[:, None] == np.arange(classes)[-outputs:]
    cells = (np.arange(outputs) * 2 + belongs) * bins + position
    scores = np.bincount(cells.ravel(), minlength=outputs * 2 * bins).reshape(outputs, 2, bins)
    return {"confusion": confusion, "scores": scores}


def value_sums(predicted: Array, y: Array) -> Arrays:
    """Of standardised values: the products of 1, y, y², the squared and the absolute error; and the errors' counts."""
    error = y - predicted
    terms = np.stack([np.ones_like(y), y, y**2, error**2, np.abs(error)])
    residuals = np.histogram(np.clip(error, RESIDUAL_EDGES[0], RESIDUAL_EDGES[-1]), RESIDUAL_EDGES)[0]
    return {"products": terms @ terms.T, "residuals": residuals}


def rows_in(sums: Arrays) -> int:
    return round(float(sums["products"][0, 0] if "products" in sums else sums["confusion"].sum()))


def metrics_from(target: Target, sums: Arrays) -> Metrics:
    """A metric that these rows do not define is None."""
    if not rows_in(sums):
        return {}
    if target.numeric:
        values = value_metrics(sums["products"][0] / sums["products"][0, 0], target.numeric.scale)
    else:
        values = class_metrics(sums)
    return {name: float(value) if np.isfinite(value) else None for name, value in values.items()}


def value_metrics(means: Array, scale: float) -> Arrays:
    """`means` is `(..., 5)`: the means of the terms in `value_sums`."""
    _, y, square, squared_error, absolute_error = np.moveaxis(means, -1, 0)
    variance = np.where(square - y**2 > 1e-12, square - y**2, 0)
    squared_error = np.maximum(squared_error, 0)
    return {
        "rmse": scale * np.sqrt(squared_error),
        "mae": scale * absolute_error,
        "r2": 1 - ratio(squared_error, variance),
    }


def class_metrics(sums: Arrays) -> Arrays:
    return decision_metrics(sums["confusion"]) | ranking_metrics(sums["scores"])


def decision_metrics(confusion: Array) -> Arrays:
    """Of the positive class if there are two, else means over the classes that occur. Leading axes are kept."""
    right, true, predicted = np.diagonal(confusion, axis1=-2, axis2=-1), confusion.sum(-1), confusion.sum(-2)
    by_class = {
        "precision": ratio(right, predicted),
        "recall": ratio(right, true),
        "f1": ratio(2 * right, true + predicted),
    }
    if confusion.shape[-1] == 2:
        figures = {name: values[..., 1] for name, values in by_class.items()}
    else:
        occurs = true + predicted > 0
        figures = {name: ratio(np.nan_to_num(values).sum(-1), occurs.sum(-1)) for name, values in by_class.items()}
    return {"accuracy": ratio(right.sum(-1), true.sum(-1)), **figures}


def ranking_metrics(scores: Array) -> Arrays:
    """Areas under the ROC and precision-recall curves, as means over the outputs that define them."""
    others, members = scores[..., 0, ::-1], scores[..., 1, ::-1]
    false, true = others.cumsum(-1), members.cumsum(-1)
    pairs = false[..., -1] * true[..., -1]
    auroc = ratio((others * (true - members / 2)).sum(-1), pairs)
    auprc = ratio((members * np.nan_to_num(ratio(true, true + false))).sum(-1), true[..., -1] * (pairs > 0))
    defined = (pairs > 0).sum(-1)
    return {"auroc": ratio(np.nansum(auroc, -1), defined), "auprc": ratio(np.nansum(auprc, -1), defined)}


def ratio(top: ArrayLike, bottom: ArrayLike) -> Array:
    """NaN where `bottom` is zero."""
    return np.asarray(np.divide(top, np.where(np.equal(bottom, 0), np.nan, bottom)))


def table_sums(target: Target, logits: Array, y: Array, *, clipped: bool = True) -> Arrays:
    """At a site a regression's values are `clipped` to the target's limits, so that no outlier shows in a sum."""
    if target.numeric is None:
        return class_sums(logits, y, logit(target.threshold))
    standard = target.numeric.standardise(y) if clipped else (y - target.numeric.centre) / target.numeric.scale
    return value_sums(logits[:, 0], standard)

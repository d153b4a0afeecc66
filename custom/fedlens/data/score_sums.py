"""Statistics of predictions against outcomes that add up over sites, and from which all metrics follow."""

import numpy as np

from fedlens.arrays import Array, Arrays

LOGIT_LIMIT = 40.0


RESIDUAL_EDGES = np.linspace(-4, 4, 161)  # in standard deviations of the target


def score_bins(outputs: int) -> int:
    return 20_000 if outputs == 1 else 800


def bin_logits(bins: int) -> Array:
    """Return the log-odds in the middle of each bin of a score histogram."""
    return np.asarray(((np.arange(bins) + 0.5) * 2 / bins - 1) * LOGIT_LIMIT)


def logit(probability: float) -> float:
    return float(np.log(probability) - np.log1p(-probability))


def log_odds(logits: Array) -> Array:
    """Return the log-odds of each class against the rest, `(rows, outputs)`."""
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
    """Sum the products of 1, y, y², the squared and the absolute error, and count errors. Values are standardised."""
    error = y - predicted
    terms = np.stack([np.ones_like(y), y, y**2, error**2, np.abs(error)])
    residuals = np.histogram(np.clip(error, RESIDUAL_EDGES[0], RESIDUAL_EDGES[-1]), RESIDUAL_EDGES)[0]
    return {"products": terms @ terms.T, "residuals": residuals}

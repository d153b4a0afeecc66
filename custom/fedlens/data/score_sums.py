"""Statistics of predictions against outcomes that add up over sites, and from which all metrics follow."""

from typing import Any

import numpy as np

from fedlens.arrays import Array, Arrays

LOGIT_LIMIT = 40.0


FINE_BINS = 20_000
RESIDUAL_EDGES = np.linspace(-4, 4, 161)  # in standard deviations of the target


def score_bins(outputs: int) -> int:
    return int(np.clip(4 * FINE_BINS // outputs, 800, FINE_BINS))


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


def bins_of(scores: Array, bins: int = FINE_BINS) -> Array:
    """Return each score's bin among so many, which cover the log-odds within their limits."""
    return np.asarray(np.clip(np.nan_to_num((scores / LOGIT_LIMIT + 1) * bins / 2), 0, bins - 1).astype(int))


def predicted_classes(logits: Array, threshold: float) -> Array:
    return np.asarray((logits[:, 0] >= threshold).astype(int) if logits.shape[1] == 1 else logits.argmax(axis=1))


def memberships(y: Array, outputs: int) -> Array:
    """Return `(rows, outputs)`: whether each row is of the class that each output scores."""
    return np.asarray(y.astype(int)[:, None] == np.arange(max(outputs, 2))[-outputs:])


def class_sums(logits: Array, y: Array, threshold: float = 0.0) -> Arrays:
    """`confusion` is `(true, predicted)`; `scores` is `(outputs, 2, bins)`, counts of the rest and of the class."""
    outputs, predicted = logits.shape[1], predicted_classes(logits, threshold)
    classes, bins = max(outputs, 2), score_bins(outputs)
    confusion = np.bincount(y.astype(int) * classes + predicted, minlength=classes**2).reshape(classes, classes)
    cells = (np.arange(outputs) * 2 + memberships(y, outputs)) * bins + bins_of(log_odds(logits), bins)
    scores = np.bincount(cells.ravel(), minlength=outputs * 2 * bins).reshape(outputs, 2, bins)
    return {"confusion": confusion, "scores": scores}


def outcome_terms(logits: Array, y: Array, threshold: float = 0.0) -> Any:
    """Return what each row adds to the counts of outcomes, as a sparse `(rows, cells)` matrix.

    Two classes have their confusion matrix. More would have too many cells for noise, so they have the right and the
    wrong rows, and then by class the hits, the missed rows and the mistaken ones. A row adds 1 to at most three.
    """
    from scipy.sparse import csr_array

    truth = y.astype(int)
    predicted = predicted_classes(logits, threshold)
    rows = np.arange(len(y))
    if (classes := logits.shape[1]) == 1:
        return csr_array((np.ones(len(y)), (rows, 2 * truth + predicted)), (len(y), 4))
    wrong = truth != predicted
    cells = np.concatenate([wrong, 2 + classes * wrong + truth, 2 + 2 * classes + predicted[wrong]])
    return csr_array(
        (np.ones(len(cells)), (np.concatenate([rows, rows, rows[wrong]]), cells)), (len(y), 2 + 3 * classes)
    )


def value_terms(predicted: Array, y: Array) -> Array:
    """Return `(rows, 5)`: 1, y, y², the squared and the absolute error. Values are standardised."""
    error = y - predicted
    return np.stack([np.ones_like(y), y, y**2, error**2, np.abs(error)], axis=1)


def value_sums(predicted: Array, y: Array) -> Arrays:
    """Sum the products of the `value_terms`, and count errors."""
    residuals = np.histogram(np.clip(y - predicted, RESIDUAL_EDGES[0], RESIDUAL_EDGES[-1]), RESIDUAL_EDGES)[0]
    return {"products": (terms := value_terms(predicted, y)).T @ terms, "residuals": residuals}

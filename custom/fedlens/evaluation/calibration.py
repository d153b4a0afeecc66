"""Whether probabilities mean what they say: the Brier score, the calibration slope, and observed over expected.

Blurred counts of scores hide the few rows that a model misses by far, on which all three depend. So the counts give
only a first line and the standard errors, and sums over the rows give the figures.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.data.score_sums import LOGIT_LIMIT, bin_logits
from fedlens.evaluation.intervals import GroupMetrics, Z


@dataclass(frozen=True)
class Line:
    """A logistic regression of the outcome on the log-odds, with the log-odds' weighted mean and deviation."""

    slope: float
    shift: float
    centre: float
    spread: float
    error: float  # the slope's standard error

    def terms(self, margins: Array, y: Array) -> Array:
        """Return `(rows, 2)`: each row's part in the gradient, with its log-odds standardised."""
        logits = np.clip(margins[:, 0], -LOGIT_LIMIT, LOGIT_LIMIT)
        missed = y - _expit(self.slope * logits + self.shift)
        return np.column_stack([missed * (logits - self.centre) / self.spread, missed])

    def stepped(self, scores: Array, totals: Array) -> "Line | None":
        """Take one of Newton's steps, from the sums of the `terms`."""
        slope, level = totals * self.error**2 * self.spread * np.array([1, self.spread])
        damping = max(abs(slope), abs(level), _LONGEST_STEP) / _LONGEST_STEP
        return _line(scores, self.slope + slope / damping, self.shift + (level - slope * self.centre) / damping)


_STEPS = 40
_SETTLED = 1e-6
_LONGEST_STEP = 2.0
_STEEPEST = 30.0


def _expit(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _line(scores: Array, slope: float, shift: float) -> Line | None:
    """Return None where the scores are all alike, or part the two classes."""
    filled = np.flatnonzero(scores.sum(axis=0))
    logits = bin_logits(scores.shape[1])[filled]
    fitted = _expit(slope * logits + shift)
    weights = scores[:, filled].sum(axis=0) * fitted * (1 - fitted)
    if abs(slope) > _STEEPEST or weights.sum() < _SETTLED:
        return None
    centre = float(np.average(logits, weights=weights))
    spread = math.sqrt(np.average((logits - centre) ** 2, weights=weights))
    if spread < _SETTLED:
        return None
    return Line(float(slope), float(shift), centre, spread, 1 / (spread * math.sqrt(weights.sum())))


def first_line(sums: Arrays) -> Line | None:
    """Fit the counts of scores. Several classes have no line."""
    if "scores" not in sums or len(sums["scores"]) > 1 or not (scores := sums["scores"][0]).sum(axis=1).all():
        return None
    classes, bins = np.nonzero(scores)
    margins = bin_logits(scores.shape[1])[bins, None]
    line = _line(scores, 0, np.log(scores[1].sum() / scores[0].sum()))
    for _ in range(_STEPS):
        before = line
        line = line and line.stepped(scores, scores[classes, bins] @ line.terms(margins, classes))
        if not (line and before) or abs(line.slope - before.slope) + abs(line.shift - before.shift) < _SETTLED:
            return line
    return None


def calibration_terms(probabilities: Array, y: Array) -> Array:
    """Return `(rows, 3)`, each up to 1: half the squared error, its square, and the last class's probability."""
    errors = np.square(probabilities - (y[:, None] == np.arange(probabilities.shape[1]))).sum(axis=1) / 2
    return np.column_stack([errors, errors**2, probabilities[:, -1]])


def _errors_by_counts(scores: Array) -> float:
    """Return the sum of the first of the `calibration_terms`, as far as the counts of scores show it."""
    probabilities = _expit(bin_logits(scores.shape[-1]))
    others, members = scores.sum(axis=0)
    return float(others @ probabilities**2 + members @ (1 - probabilities) ** 2) / min(len(scores), 2)


def with_calibration(group: GroupMetrics, sums: Arrays, line: Line | None, totals: Array, blur: float) -> GroupMetrics:
    """`totals` are the sums of the `calibration_terms`, and `blur` is the deviation of the noise in each."""
    rows = group["rows"] or 0
    errors, squares, expected = np.maximum(totals, 0)
    # The blur can take a small sum to zero, though the counts show rows that the model misses.
    errors = max(errors, min(_errors_by_counts(sums["scores"]), 2 * blur))
    classes = len(sums["confusion"])
    doubt = Z * math.sqrt(max(squares - errors**2 / rows, 0) + blur**2)
    whole = 1 if classes == 2 else 2
    found = {"brier": whole * np.array([errors, max(errors - doubt, 0), errors + doubt]) / rows}
    if classes == 2 and line:
        doubt = Z * line.error * math.hypot(1, blur * line.error * line.spread)
        found["calibration_slope"] = line.slope + np.array([0, -doubt, doubt])
    if classes == 2 and min(observed := sums["confusion"][1].sum(), expected) > 2 * blur:
        doubt = Z * math.sqrt((1 - observed / rows) / observed + (blur / observed) ** 2 + (blur / expected) ** 2)
        found["observed_expected"] = observed / expected * np.exp([0, -doubt, doubt])
    undefined = dict.fromkeys(["calibration_slope", "observed_expected"]) if classes == 2 else {}
    return GroupMetrics(
        rows=rows,
        metrics=group["metrics"] | undefined | {name: float(one[0]) for name, one in found.items()},
        intervals=group["intervals"] | {name: (float(one[1]), float(one[2])) for name, one in found.items()},
    )

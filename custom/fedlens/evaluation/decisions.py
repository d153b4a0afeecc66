"""Calibration and the decision threshold of a binary model, from a histogram of its validation scores.

`scores` is `(2, bins)`: the counts of negative and of positive rows in each bin of log-odds.
"""

import numpy as np
from pydantic import Field, PositiveFloat

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data.score_sums import bin_logits, logit
from fedlens.evaluation.metrics import ratio

_PRIOR = np.diag([4.0, 0.05])  # the pull towards slope 1 and shift 0, which decides where positives are few


class ThresholdSettings(Section):
    alerts: float | None = Field(None, gt=0, lt=1, description="The alert budget: flag at most this share of rows.")
    cost: PositiveFloat | None = Field(None, description="What a missed fraud costs, in false alerts.")


def log_loss(scores: Array, calibration: tuple[float, float] = (1, 0)) -> float:
    """Summed over the rows."""
    logits = calibration[0] * bin_logits(scores.shape[1]) + calibration[1]
    return float(scores[0] @ np.logaddexp(0, logits) + scores[1] @ np.logaddexp(0, -logits))


def platt(scores: Array) -> tuple[float, float]:
    """Return the slope and shift on the logit that fit the outcomes best (Platt 1999)."""
    from scipy.optimize import minimize

    def objective(line: Array) -> float:
        away = line - [1, 0]
        return log_loss(scores, (line[0], line[1])) + float(away @ _PRIOR @ away) / 2

    slope, shift = minimize(objective, [1.0, 0.0], bounds=[(0.05, None), (None, None)]).x
    return float(slope), float(shift)


def line_at(scores: Array, slope: float) -> tuple[float, float]:
    """Return this `slope`, with the shift at which the probabilities add up to the positive rows."""
    from scipy.optimize import minimize_scalar

    return slope, float(minimize_scalar(lambda shift: log_loss(scores, (slope, shift))).x)


def shift_for(rate: float, true_rate: float | None) -> float:
    """Return what to add to a logit that is calibrated for positives at `rate`."""
    return logit(true_rate) - logit(rate) if true_rate else 0.0


def choose_threshold(scores: Array, settings: ThresholdSettings, shift: float = 0.0) -> float:
    """Return a probability: within the alert budget if there is one, the least cost if given, else the best F1.

    `shift` is that of a downsampled file, each of whose negative rows stands for exp(−shift) real ones.
    """
    filled = np.flatnonzero(scores.sum(axis=0))[::-1]
    false, true = scores[0, filled].cumsum() * np.exp(-shift), scores[1, filled].cumsum()
    flagged = (false + true) / (false[-1] + true[-1])
    if settings.cost:
        merit = settings.cost * true - false
    else:
        merit = flagged if settings.alerts else np.nan_to_num(ratio(2 * true, true + false + true[-1]))
    merit = np.where(flagged <= (settings.alerts or 1), merit, -np.inf)
    logits = bin_logits(scores.shape[1])[filled]
    # Half-way between the last flagged score and the next. Before the first, nothing is flagged.
    edges = (np.append(logits[0] + 2, logits) + np.append(logits, logits[-1] - 2)) / 2
    return float(1 / (1 + np.exp(-edges[np.argmax([0, *merit])])))

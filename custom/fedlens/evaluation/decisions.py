"""Calibration and the decision threshold of a binary model, from a histogram of its validation scores.

`scores` is `(2, bins)`: the counts of negative and of positive rows in each bin of log-odds.
"""

from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data.score_sums import bin_logits, logit
from fedlens.evaluation.metrics import ratio

_PRIOR = np.diag([4.0, 0.05])  # the pull towards slope 1 and shift 0, which decides where positives are few


class ThresholdSettings(Section):
    alerts: float | None = Field(None, gt=0, lt=1, description="The alert budget: flag at most this share of rows.")
    cost: PositiveFloat | None = Field(None, description="What a missed positive row costs, in false alerts.")
    sensitivity: float | None = Field(None, gt=0, lt=1, description="Flag at least this share of the positive rows.")
    value: float | None = Field(None, gt=0, lt=1, description="Flag from this probability on, in place of any rule.")

    @model_validator(mode="after")
    def _one_aim(self) -> Self:
        if self.sensitivity and (self.alerts or self.cost):
            raise ValueError("threshold.sensitivity decides alone. Leave out threshold.alerts and threshold.cost")
        return self

    @property
    def rule(self) -> str | None:
        """What the threshold is chosen for, in words."""
        aims = {
            f"a sensitivity of at least {100 * (self.sensitivity or 0):g}%": self.sensitivity,
            f"the least cost, with a missed case at {self.cost or 0:g} false alerts": self.cost,
            f"alerts on at most {100 * (self.alerts or 0):g}% of rows": self.alerts,
        }
        return None if self.value else ", and ".join(words for words, wanted in aims.items() if wanted) or None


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
    """Return a probability: by the rule of the `settings` or, without one, for the best F1.

    `shift` is that of a downsampled file, each of whose negative rows stands for exp(−shift) real ones.
    """
    filled = np.flatnonzero(scores.sum(axis=0))[::-1]
    false, true = scores[0, filled].cumsum() * np.exp(-shift), scores[1, filled].cumsum()
    flagged = (false + true) / (false[-1] + true[-1])
    if settings.sensitivity:
        merit = np.where(true >= settings.sensitivity * true[-1], 2 - flagged, 0)
    elif settings.cost:
        merit = settings.cost * true - false
    else:
        merit = flagged if settings.alerts else np.nan_to_num(ratio(2 * true, true + false + true[-1]))
    merit = np.where(flagged <= (settings.alerts or 1), merit, -np.inf)
    logits = bin_logits(scores.shape[1])[filled]
    # Half-way between the last flagged score and the next. Before the first, nothing is flagged.
    edges = (np.append(logits[0] + 2, logits) + np.append(logits, logits[-1] - 2)) / 2
    return float(1 / (1 + np.exp(-edges[np.argmax([0, *merit])])))


def net_benefit(scores: Array, thresholds: Array) -> Array:
    """Return the true less the weighted false positives, for each row, at each threshold (Vickers and Elkin 2006)."""
    first = bin_logits(scores.shape[1]).searchsorted(np.log(thresholds / (1 - thresholds)))
    false, true = np.pad(scores[:, ::-1].cumsum(axis=1)[:, ::-1], ((0, 0), (0, 1)))[:, first]
    return np.asarray((true - false * thresholds / (1 - thresholds)) / scores.sum())

"""Intervals where a person has several rows, whose errors are alike.

A metric's error is about the mean of its rows' influences. Its design effect is the variance of that mean with each
person's influences added up, over that with every row on its own (Kish 1965).
"""

import math

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data import Target
from fedlens.data.score_sums import logit, predicted_classes
from fedlens.data.targets import Regression
from fedlens.evaluation.intervals import GroupMetrics, within_limits

EFFECTS = (
    *("accuracy", "precision", "recall", "specificity", "npv", "flag_rate", "auroc"),
    *("brier", "calibration_slope", "observed_expected", "rmse", "mae", "r2"),
)
_LIKE = {"f1": ("precision", "recall"), "auprc": ("precision", "recall", "auroc")}  # they take the greatest of these


def _influence(top: Array, bottom: Array | float = 1.0) -> Array:
    """Return each row's influence on the ratio of two sums."""
    bottom = np.broadcast_to(bottom, top.shape).astype(float)
    return np.asarray((top - bottom * top.sum() / (bottom.sum() or 1)) / (bottom.sum() or 1))


def _influences(target: Target, margins: Array, y: Array, threshold: float) -> dict[str, Array]:
    if isinstance(target, Regression):
        errors = (values := target.numeric.standardise(y)) - margins[:, 0]
        r2 = _influence(errors**2, (values - values.mean()) ** 2)
        return {"rmse": _influence(errors**2), "mae": _influence(np.abs(errors)), "r2": r2}
    predicted = predicted_classes(margins, logit(threshold))
    right = (predicted == y) * 1.0
    if target.outputs > 1:
        return dict.fromkeys(EFFECTS, _influence(right))
    scores, probability = pd.Series(margins[:, 0]), target.predictions(margins)[:, 1]
    others_below = (scores.rank() - scores.groupby(y).rank()).to_numpy()  # of the other class
    among = {
        "precision": predicted,
        "npv": 1 - predicted,
        "recall": y,
        "specificity": 1 - y,
        "accuracy": np.ones(len(y)),
    }
    placed = _influence(others_below * y, y) / max(np.sum(1 - y), 1)
    placed -= _influence(others_below * (1 - y), 1 - y) / max(y.sum(), 1)
    return {name: _influence(right * rows, rows) for name, rows in among.items()} | {
        "flag_rate": _influence(predicted * 1.0),
        "auroc": placed,
        "brier": _influence((y - probability) ** 2),
        "calibration_slope": _influence((y - probability) * (margins[:, 0] - margins[:, 0].mean())),
        "observed_expected": _influence(y, probability),
    }


def design_effects(target: Target, margins: Array, y: Array, persons: Array, threshold: float) -> Array:
    """Return one for each of `EFFECTS`. Where no row has any influence, as at a perfect score, a person counts once."""
    if not len(y):
        return np.ones(len(EFFECTS))
    owners = pd.factorize(persons)[0]
    influences = _influences(target, margins, y, threshold)
    effects = []
    for name in EFFECTS:
        own = influences.get(name, np.zeros(len(y)))
        own = own if np.abs(own).max() > 1e-12 else np.ones(len(y))
        effects.append(np.square(np.bincount(owners, own)).sum() / np.square(own).sum())
    return np.array(effects)


def widened(group: GroupMetrics, effects: Array) -> GroupMetrics:
    """No interval gets narrower."""
    by_name, intervals = dict(zip(EFFECTS, effects, strict=True)), {}
    for name, (low, high) in group["intervals"].items():
        value = group["metrics"][name] or 0.0
        factor = math.sqrt(max(1, *(by_name[like] for like in _LIKE.get(name, [name]))))
        intervals[name] = within_limits(name, value - factor * (value - low), value + factor * (high - value))
    return GroupMetrics(rows=group["rows"], metrics=group["metrics"], intervals=intervals)

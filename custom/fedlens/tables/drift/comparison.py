"""What has moved between the reference and new rows. A change counts if it is both large and beyond chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlens.arrays import Array
from fedlens.data import Schema
from fedlens.tables.drift.reference import Reference
from fedlens.tables.evidence.importance import Importance

LARGE_PSI, _LARGE_MISSING = 0.1, 0.05
_LARGE_SHIFT = 0.3  # deviations of a feature's Shapley values, about a PSI of 0.1
_NOTICEABLE = 0.05  # of the greatest importance
_FALSE_ALARMS = 0.01  # the chance of any in one comparison
_FEWEST = 5  # rows that a bin needs on both sides for the test, were there no drift

Drift = dict[str, Any]


@dataclass(frozen=True)
class NewRows:
    columns: Sequence[Array]
    predictions: Array
    rows_each: float
    attributions: Importance | None


def _joined(before: Array, now: Array, *, ordered: bool) -> Array:
    """Return both counts in bins that are large enough to test. Small ones join their neighbours, or each other."""
    both = np.stack([before, now])
    least = _FEWEST * both.sum() / both.sum(axis=1).min()
    order = np.arange(len(before)) if ordered else np.argsort(-both.sum(axis=0), kind="stable")
    starts, held = [0], 0.0
    for place, rows in enumerate(both.sum(axis=0)[order], 1):
        if (held := held + rows) >= least:
            starts, held = [*starts, place], 0.0
    return np.add.reduceat(both[:, order], starts[:-1] or [0], axis=1)


def psi_and_chance(before: Array, now: Array, *, ordered: bool = True) -> tuple[float, float]:
    """Return the population stability index of two counts of people, and the p-value of Pearson's test."""
    from scipy.stats import chi2_contingency

    if min(before.sum(), now.sum()) < 1 or (both := _joined(before, now, ordered=ordered)).shape[1] < 2:
        return 0.0, 1.0
    first, second = (both + 0.5) / (both + 0.5).sum(axis=1, keepdims=True)
    return float((second - first) @ np.log(second / first)), float(chi2_contingency(both).pvalue)


def _missing_chance(before: Array, now: Array) -> float:
    from scipy.stats import fisher_exact

    return float(fisher_exact(np.round([[one[-1], one[:-1].sum()] for one in (before, now)]).astype(int)).pvalue)


def compare(schema: Schema, reference: Reference, new: NewRows) -> Drift:
    """Return the figures by feature and for the predictions, and in `moved` a sentence for each change."""
    level, features, moved = _FALSE_ALARMS / (3 * len(schema.features) + 1), {}, []
    for at, feature in enumerate(schema.features):
        before = np.array(reference.columns[at]) / reference.rows_each
        now = new.columns[at] / new.rows_each
        psi, chance = psi_and_chance(before[:-1], now[:-1], ordered=feature.kind == "numeric")
        was, missing = (float(one[-1] / max(one.sum(), 1e-9)) for one in (before, now))
        changes = []
        if psi >= LARGE_PSI and chance < level:
            changes.append(f"The values of '{feature.name}' have moved, with a PSI of {psi:.2f}.")
        if abs(missing - was) >= _LARGE_MISSING and _missing_chance(before, now) < level:
            changes.append(f"'{feature.name}' is missing in {missing:.0%} of the rows, against {was:.0%} in training.")
        features[feature.name] = {"psi": psi, "missing": missing, "missing_in_training": was, "drifted": bool(changes)}
        moved += changes
    before = np.array(reference.predictions) / reference.rows_each
    now = new.predictions / new.rows_each
    psi, chance = psi_and_chance(before, now, ordered=schema.target.outputs == 1)
    predictions = {"psi": psi, "drifted": psi >= LARGE_PSI and chance < level}
    if predictions["drifted"]:
        moved.append(f"The predictions have moved, with a PSI of {psi:.2f}.")
    attributions = _attributions(schema, reference, new.attributions, level) if new.attributions else {}
    moved += [
        f"The mean Shapley value of '{name}' is {one['mean']:+.3g}, against {one['mean_in_training']:+.3g} in training."
        for name, one in attributions.items()
        if one["drifted"]
    ]
    figures = {"features": features, "predictions": predictions, "attributions": attributions}
    return {"rows": round(float(new.predictions.sum())), "drifted": bool(moved), "moved": moved, **figures}


def _attributions(schema: Schema, reference: Reference, new: Importance, level: float) -> dict[str, dict[str, Any]]:
    from scipy.stats import t

    found = {}
    unit = schema.target.unit
    noticeable = _NOTICEABLE * max(reference.attributions[0])
    for name, before, now in zip(schema.names, np.transpose(reference.attributions), new.means.T, strict=True):
        usual, present = (max(square - mean**2, 0) for _, mean, square in (before, now))
        doubt = math.sqrt(max(usual, present) * (1 / reference.explained + 1 / new.people))
        least = max(_LARGE_SHIFT * math.sqrt(usual), noticeable, t.isf(level / 2, max(new.people - 1, 1)) * doubt)
        figures = {
            "importance": now[0],
            "importance_in_training": before[0],
            "mean": now[1],
            "mean_in_training": before[1],
        }
        found[name] = {key: float(value * unit) for key, value in figures.items()}
        found[name]["drifted"] = bool(abs(now[1] - before[1]) > least)
    return found

"""Metrics with their intervals, in the forms that results store."""

from typing import Any

from fedlens.arrays import Arrays
from fedlens.data.schema import Target
from fedlens.learning.intervals import intervals
from fedlens.learning.metrics import Metrics, metrics_from, rows_in


def described(target: Target, sums: Arrays, noise: float = 0.0) -> dict[str, Any]:
    """The `rows`, `metrics` and `intervals` of a group, which are empty if it has no rows."""
    if not sums or not rows_in(sums):
        return {"rows": None, "metrics": {}, "intervals": {}}
    metrics, spans = metrics_from(target, sums), intervals(sums, target.unit, noise)
    defined = {
        name: (min(low, value), max(high, value))
        for name, (low, high) in spans.items()
        if (value := metrics[name]) is not None
    }
    return {"rows": rows_in(sums), "metrics": metrics, "intervals": defined}


def with_intervals(target: Target, sums: Arrays) -> Metrics:
    return flat_figures(described(target, sums))


def flat_figures(group: dict[str, Any]) -> Metrics:
    """Each metric, and the ends of its interval as `…_low` and `…_high`."""
    ends = {
        f"{name}_{end}": value
        for name, span in group["intervals"].items()
        for end, value in zip(("low", "high"), span, strict=True)
    }
    return {**group["metrics"], **ends}

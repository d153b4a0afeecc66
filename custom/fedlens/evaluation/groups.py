"""The metrics of a group of rows with their intervals, in the forms that results store."""

from typing_extensions import TypedDict

from fedlens.arrays import Arrays
from fedlens.evaluation.intervals import Intervals, intervals
from fedlens.evaluation.metrics import Metrics, metrics_from, rows_in


class GroupMetrics(TypedDict):
    rows: int | None  # None if there are too few to show
    metrics: Metrics
    intervals: Intervals


def group_metrics(sums: Arrays, unit: float = 1.0, noise: float = 0.0) -> GroupMetrics:
    if not rows_in(sums):
        return GroupMetrics(rows=None, metrics={}, intervals={})
    metrics = metrics_from(sums, unit)
    defined = {
        name: (min(low, value), max(high, value))
        for name, (low, high) in intervals(sums, unit, noise).items()
        if (value := metrics[name]) is not None
    }
    return GroupMetrics(rows=rows_in(sums), metrics=metrics, intervals=defined)


def flat_metrics(group: GroupMetrics, prefix: str = "") -> Metrics:
    """Return a site's form: each metric, and the ends of its interval as `…_low` and `…_high`."""
    flat = dict(group["metrics"])
    for name, (low, high) in group["intervals"].items():
        flat |= {f"{name}_low": low, f"{name}_high": high}
    return {prefix + name: value for name, value in flat.items()}

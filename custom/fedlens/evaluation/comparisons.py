"""Metrics side by side: the gaps between groups, and the variation between sites."""

import math
from collections.abc import Mapping

import numpy as np
from typing_extensions import TypedDict

from fedlens.arrays import Array
from fedlens.evaluation.intervals import GroupMetrics, Z

_COMPARED = ("flag_rate", "recall", "specificity", "precision", "accuracy", "auroc", "observed_expected", "rmse", "mae")
_POOLED = ("auroc", "observed_expected", "rmse")
_NEAR_END = 1e-4  # keeps a perfect AUROC's logit finite


class Gap(TypedDict):
    highest: str
    lowest: str
    gap: float
    interval: tuple[float, float]


def _defined(groups: Mapping[str, GroupMetrics], metric: str) -> dict[str, tuple[float, float, float]]:
    return {
        name: (value, *group["intervals"][metric])
        for name, group in groups.items()
        if (value := group["metrics"].get(metric)) is not None and metric in group["intervals"]
    }


def gaps(groups: Mapping[str, GroupMetrics]) -> dict[str, Gap]:
    """Return the widest gap in each metric. Its interval joins those of the two groups (Newcombe 1998)."""
    found = {}
    for metric in _COMPARED:
        if len(values := _defined(groups, metric)) > 1:
            lowest, *_, highest = sorted(values, key=values.__getitem__)
            top, top_low, top_high = values[highest]
            bottom, bottom_low, bottom_high = values[lowest]
            below = math.hypot(top - top_low, bottom_high - bottom)
            above = math.hypot(top_high - top, bottom - bottom_low)
            gap = top - bottom
            found[metric] = Gap(highest=highest, lowest=lowest, gap=gap, interval=(gap - below, gap + above))
    return found


class Pooled(TypedDict):
    """A random-effects summary. `tau` is on the scale of the pooling: the logit for AUROC, and else the logarithm."""

    sites: int
    mean: float
    interval: tuple[float, float]
    new_site: tuple[float, float] | None  # where 95% of other sites would lie; it takes three sites
    tau: float
    i2: float


def random_effects(values: Array, variances: Array) -> tuple[float, float, float, float]:
    """Return the mean, its variance, the variance between sites and I², after DerSimonian and Laird (1986)."""
    weights = 1 / variances
    scatter = weights @ (values - np.average(values, weights=weights)) ** 2
    excess = max(scatter - (len(values) - 1), 0)
    between = excess / (weights.sum() - (weights**2).sum() / weights.sum())
    weights = 1 / (variances + between)
    return float(np.average(values, weights=weights)), 1 / weights.sum(), between, excess / scatter if excess else 0.0


def pooled(sites: Mapping[str, GroupMetrics]) -> dict[str, Pooled]:
    from scipy import special, stats

    found = {}
    for metric in _POOLED:
        figures = np.array([one for one in _defined(sites, metric).values() if 0 < one[1] < one[2]])
        if (count := len(figures)) < 2:
            continue
        back = special.expit if metric == "auroc" else np.exp
        value, low, high = (special.logit(figures.clip(max=1 - _NEAR_END)) if metric == "auroc" else np.log(figures)).T
        mean, variance, between, i2 = random_effects(value, np.maximum((high - low) / (2 * Z), _NEAR_END) ** 2)
        reach = Z * math.sqrt(variance), stats.t.ppf(0.975, max(count - 2, 1)) * math.sqrt(variance + between)
        near, far = ((float(back(mean - half)), float(back(mean + half))) for half in reach)
        found[metric] = Pooled(
            sites=count,
            mean=float(back(mean)),
            interval=near,
            new_site=far if count > 2 else None,
            tau=math.sqrt(between),
            i2=float(i2),
        )
    return found

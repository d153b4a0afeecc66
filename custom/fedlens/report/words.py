"""Figures and names as a reader should see them."""

import math
from collections.abc import Sequence

METRICS = {"accuracy": "Accuracy", "auroc": "AUROC", "auprc": "AUPRC", "precision": "Precision", "recall": "Recall"}
METRICS |= {"specificity": "Specificity", "npv": "NPV", "flag_rate": "Flagged", "brier": "Brier score"}
METRICS |= {"calibration_slope": "Calibration slope", "observed_expected": "Observed / expected"}
METRICS |= {"f1": "F1", "r2": "R²", "rmse": "RMSE", "mae": "MAE", "ndcg_at_10": "NDCG@10", "recall_at_10": "Recall@10"}


def spelled(name: str) -> str:
    """Return a figure's key in words: validation_auprc is validation AUPRC."""
    stage, _, rest = name.partition("_")
    known = {**METRICS, "bce": "BCE", "accuracy": "accuracy"}
    return f"{stage} {known.get(rest, rest.replace('_', ' '))}".strip().replace("frechet", "Fréchet")


def shown(cell: object) -> str:
    """Write a cell in the user's units."""
    if not isinstance(cell, float):
        return str(cell)
    if math.isnan(cell):
        return "missing"
    return f"{cell:.6g}" if abs(cell) < 1e6 else f"{cell:.0f}"


def figure(value: float | None) -> str:
    if value is None:
        return "–"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.01 <= abs(value) < 10 or not value else f"{value:.3g}"


def percent(share: float) -> str:
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.1%}"


def span(interval: Sequence[float] | None, *, brief: bool = False) -> str:
    if interval and brief and interval[0] >= 0 and max(interval) < 10 and interval[1] - interval[0] >= 0.02:
        return f"{interval[0]:.2f}–{interval[1]:.2f}"
    return (
        f"{figure(interval[0])}{'–' if brief and interval[0] >= 0 else ' to '}{figure(interval[1])}" if interval else ""
    )


def listed(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def counted(number: float, noun: str, *, about: bool = False) -> str:
    words = f"{number:,.0f} {noun}" if number == 1 else f"{number:,.0f} {noun}s"
    return f"about {words}" if about else words

"""Reading results of format 1. They are migrated in memory, and their folders stay as they are."""

from typing import Any


def from_format_1(summary: dict[str, Any], card: dict[str, Any]) -> None:
    """Change results.json and model.json in place: every job gets every key, and the model becomes a tagged value."""
    absent: dict[str, Any] = {"target": None, "classes": [], "scored_unit": "row", "set_aside": {}, "warnings": []}
    absent |= {"noised_metrics": False, "subgroup": None, "subgroups": {}, "absent": [], "devices": {}}
    summary |= {key: value for key, value in absent.items() if key not in summary}
    summary["privacy"].setdefault("budget", {})
    if summary.get("gan") == {}:
        del summary["gan"]
    if "classifier" in card:
        card["model"] = {"family": "image classifier", **card.pop("classifier")}
    elif "towers" in card:
        card["model"] = {"family": "towers", "users": card.pop("users"), "towers": card.pop("towers")}
    else:
        architecture, target = card.pop("architecture"), card["plan"]["columns"]["target"]
        decision = {"calibration": architecture.pop("calibration"), "threshold": target.pop("threshold")}
        card["model"] = {"family": "network", "architecture": architecture, **decision}
        card["shapley"]["tolerance"] = 0  # it always spent all its evaluations
        for key, task in (("positive", "binary"), ("numeric", "regression")):
            if target["task"] != task:
                del target[key]

"""The chapters on how good a model is: its metrics, its calibration, its decisions and its subgroups."""

from collections.abc import Mapping, Sequence

from fedlens.arrays import Arrays
from fedlens.data import Target
from fedlens.evaluation.intervals import GroupMetrics
from fedlens.reading import find
from fedlens.report import performance_plots
from fedlens.report.page import Block, Chapter, Grid
from fedlens.report.words import METRICS, figure, span
from fedlens.results import chapters
from fedlens.results.summary import Summary
from fedlens.tables.wording import Wording

BY_GROUP = {
    "binary": ("auroc", "flag_rate", "recall", "specificity", "precision", "observed_expected", "calibration_slope"),
    "multiclass": ("auroc", "accuracy", "recall", "precision", "brier"),
    "regression": ("r2", "rmse", "mae"),
}
_AT_THRESHOLD = ("flag_rate", "recall", "specificity", "precision", "npv", "accuracy", "f1")
_MEANINGS = {
    "auroc": "The chance that a case scores above another row; 0.5 is guessing",
    "auprc": "The mean precision over all thresholds; guessing gives the share of cases",
    "brier": "The mean squared error of the probabilities; lower is better",
    "calibration_slope": "1 is right; below 1, the probabilities are too extreme",
    "observed_expected": "The cases that occurred over those predicted; 1 is right",
    "flag_rate": "The share of all rows that is flagged",
    "recall": "The share of cases that is flagged: the sensitivity",
    "specificity": "The share of the other rows that is not flagged",
    "precision": "The share of flagged rows that are cases: the positive predictive value",
    "npv": "The share of unflagged rows that are no cases",
    "accuracy": "The share of rows that is classed rightly",
    "f1": "The harmonic mean of precision and recall",
    "r2": "The share of the variance that is explained",
    "rmse": "The root of the mean squared error, in the target's unit",
    "mae": "The mean absolute error, in the target's unit",
}


def _by_metric(summary: Summary, names: Sequence[str]) -> Grid:
    baselines, rows = summary.get("baselines", {}), []
    for name in (name for name in names if name in summary["metrics"]):
        own = f"{figure(summary['metrics'][name])}\n{span(summary['intervals'].get(name))}".strip()
        rows.append(
            [f"{METRICS[name]}\n{_MEANINGS[name]}", own, *(figure(one.get(name)) for one in baselines.values())]
        )
    return Grid(["Metric", "This model", *map(str.title, baselines)], rows, notes=True)


def _scored_rows(summary: Summary) -> str:
    if folds := summary.get("folds"):
        return (
            f"The metrics come from cross-validation: each row was scored by the one of {folds} models that had not "
            "seen it. The result's own model was trained in the same way, with no rows held out for testing."
        )
    if not summary["rows"].get("test") and summary["job"] == "validate_model":
        return "The metrics are of all rows of every site. If any of those trained the model, they flatter it."
    return "The metrics are of rows that neither trained the model nor chose its round."


def quality_chapter(summary: Summary, target: Target, wording: Wording, sums: Arrays) -> Chapter:
    if not summary["metrics"]:
        return Chapter("How good the model is")
    names = [name for name in _MEANINGS if target.task != "binary" or name not in _AT_THRESHOLD]
    least = summary["privacy"]["min_group"]
    text = f"{_scored_rows(summary)} Each has its 95% interval"
    text += ", which allows for one person's several rows." if summary["settings"]["data"]["group"] else "."
    text += " With several classes, most are means over the classes." if target.outputs > 1 else ""
    blocks: list[Block] = [text, _by_metric(summary, names)]
    if summary["noised_metrics"]:
        blocks.append("These figures carry privacy noise, which the intervals include.")
    elif "residuals" in sums:
        blocks.append(
            performance_plots.residual_plot(sums["residuals"], target.unit, wording.heading(target.name), least)
        )
    else:
        ranking = performance_plots.ranking_plots(sums["scores"], wording.classes, least)
        blocks.append(ranking + performance_plots.calibration_plot(sums["scores"], least))
    return Chapter("How good the model is", *blocks)


def decision_chapter(summary: Summary, wording: Wording, sums: Arrays) -> Chapter:
    if not (decision := summary.get("decision")):
        return Chapter("The threshold")
    other, case = wording.classes
    blocks: list[Block] = [
        f"A row is flagged as “{case}” from a probability of {decision['threshold']:.3g}. {decision['rule']} Each site "
        "can set another with --threshold."
    ]
    if confusion := decision.get("confusion"):
        rows = [
            [f"Truly “{name}”", f"{row[1]:,}", f"{row[0]:,}"]
            for name, row in ((case, confusion[1]), (other, confusion[0]))
        ]
        blocks += [Grid(["Rows", "Flagged", "Not flagged"], rows), _by_metric(summary, _AT_THRESHOLD)]
        if not summary["noised_metrics"]:
            blocks.append(
                performance_plots.decision_curve(
                    sums["scores"][0], decision["threshold"], summary["privacy"]["min_group"]
                )
            )
    return Chapter("The threshold", *blocks)


def subgroup_names(wording: Wording, column: str, groups: Mapping[str, GroupMetrics]) -> dict[str, str]:
    column = find(column, list(wording.entries)) or column
    return {name: f"{wording.heading(column)}: {wording.cell(column, name)}" for name in groups}


def subgroups_chapter(summary: Summary, wording: Wording) -> Chapter:
    blocks: list[Block] = []
    shown, gaps = BY_GROUP[summary["task"]], []
    for column, breakdown in summary.get("by_subgroup", {}).items():
        names = subgroup_names(wording, column, breakdown["groups"])
        groups = {names[name]: group for name, group in breakdown["groups"].items()}
        blocks.append(chapters.metrics_grid("Group", groups, shown))
        gaps += [
            [
                METRICS[metric],
                names[gap["highest"]],
                names[gap["lowest"]],
                f"{figure(gap['gap'])}\n{span(gap['interval'])}",
            ]
            for metric in shown
            if (gap := breakdown["gaps"].get(metric))
        ]
    if not blocks or not summary["metrics"]:
        return Chapter("Subgroups")
    if summary["task"] == "binary":
        blocks.insert(
            0, "One less the recall is the rate of missed cases, and one less the specificity that of false alerts."
        )
    if gaps:
        caution = "The widest gap among many groups is partly chance, so an interval that just misses 0 says little."
        blocks += [
            caution,
            Grid(["Gap in", "Highest", "Lowest", "Gap"], gaps, numeric_from=3, folded="The widest gap in each metric"),
        ]
    return Chapter("Subgroups", *blocks)

"""What a reviewer should worry about, from a result's figures. Each is a sentence for the top of the report."""

from collections.abc import Iterator

from fedlens.report.words import METRICS, figure, percent, span
from fedlens.results.summary import Summary
from fedlens.tables.report.performance import subgroup_names
from fedlens.tables.wording import Wording

_WIDE = {"auroc": 0.1, "r2": 0.15}  # intervals that say little
_FEW_FOUND = 0.25  # of the cases
_MISCALIBRATED = 0.8, 1.25
_UNEQUAL = {"auroc": 0.05, "recall": 0.1, "specificity": 0.1, "observed_expected": 0.25}
_VARIED = 0.5  # I²
_FAR_OFF = 0.02  # of relative error, beyond its target


def worries(summary: Summary, wording: Wording) -> list[str]:
    found = [*_of_the_figures(summary), *_of_the_threshold(summary), *_of_the_groups(summary, wording)]
    error = summary["fidelity"]["relative_error"]
    target = summary["settings"]["background"]["tolerance"]
    if error is not None and error > target + _FAR_OFF:
        found.append(
            f"The explanations miss their target: they are {error:.1%} from those of pooled data, and should be within "
            f"{target:.1%}. Do not rely on small differences between features."
        )
    if summary.get("drift", {}).get("drifted"):
        found.append("These rows have drifted from those that trained the model. The chapter on drift says how.")
    return found


def _of_the_figures(summary: Summary) -> Iterator[str]:
    metrics = summary["metrics"]
    intervals = summary["intervals"]
    settings = summary["settings"]
    for name in (name for name in _WIDE if name in intervals and intervals[name][1] - intervals[name][0] > _WIDE[name]):
        may_fold = summary["history"] and not (
            "folds" in summary or summary["privacy"]["epsilon"] or settings["data"]["time"]
        )
        remedy = " Set report.folds=5 to score every row by cross-validation." if may_fold else ""
        yield f"The scored rows say little: the {METRICS[name]} may be anywhere from {span(intervals[name])}.{remedy}"
    faults = {
        "calibration_slope": ("too extreme", "too cautious"),
        "observed_expected": ("too high on the whole", "too low on the whole"),
    }
    for name, (below, above) in faults.items():
        value, (low, high) = metrics.get(name), intervals.get(name, (1, 1))
        if value is not None and not low <= 1 <= high and not _MISCALIBRATED[0] <= value <= _MISCALIBRATED[1]:
            found = f"{METRICS[name].lower()} is {figure(value)} ({span((low, high))})"
            yield f"The probabilities are {below if value < 1 else above}: {found}, and should be 1."


def _of_the_threshold(summary: Summary) -> Iterator[str]:
    decision, recall = summary.get("decision"), summary["metrics"].get("recall")
    if decision and (confusion := decision.get("confusion")) and recall is not None and recall < _FEW_FOUND:
        always_no = sum(confusion[0]) / max(sum(map(sum, confusion)), 1)
        rule = (
            "--threshold"
            if summary["privacy"]["epsilon"]
            else "threshold.sensitivity, threshold.cost or threshold.alerts"
        )
        yield (
            f"At its threshold of {decision['threshold']:.3g} the model finds only {percent(recall)} of the cases. Its "
            f"accuracy is {figure(summary['metrics']['accuracy'])}, where flagging no one has {figure(always_no)}. "
            f"Another threshold can be chosen with {rule}."
        )


def _of_the_groups(summary: Summary, wording: Wording) -> Iterator[str]:
    for column, breakdown in summary.get("by_subgroup", {}).items():
        names, sentences = subgroup_names(wording, column, breakdown["groups"]), []
        for name, least in _UNEQUAL.items():
            gap = breakdown["gaps"].get(name)
            if gap and gap["interval"][0] > 0 and gap["gap"] >= least:
                highest, lowest = names[gap["highest"]], names[gap["lowest"]]
                sentences.append(f"{METRICS[name]} is {figure(gap['gap'])} higher for “{highest}” than for “{lowest}”.")
        if sentences:
            yield " ".join(sentences)
    between = summary["left_out"]["pooled"] if "left_out" in summary else summary.get("between_sites", {})
    for name, pooled in between.items():
        if pooled["i2"] > _VARIED and pooled["new_site"]:
            yield f"{METRICS[name]} varies by site: at a new one it may be anywhere from {span(pooled['new_site'])}."

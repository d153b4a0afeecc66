"""Plots of how well a model does. Each point or bar stands for at least the smallest group."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from fedlens.arrays import Array
from fedlens.data.score_sums import RESIDUAL_EDGES, bin_logits
from fedlens.evaluation.comparisons import Pooled
from fedlens.evaluation.decisions import net_benefit
from fedlens.evaluation.intervals import GroupMetrics, wilson
from fedlens.report.drawing import AMBER, BLUE, GREY, RED, drawing, short
from fedlens.report.page import Plot
from fedlens.report.words import METRICS, spelled

_FEW_ROUNDS = 15  # below which each gets a marker


def cuts(counts: Array, least: float) -> Array:
    """Find where to cut `counts` into runs of at least `least` each, for `np.add.reduceat`."""
    starts, before = [0], np.cumsum([0, *counts])
    while (start := int(before.searchsorted(before[starts[-1]] + least))) < len(counts):
        if before[-1] - before[start] < least:
            break
        starts.append(start)
    return np.array(starts)


def history_plots(history: Sequence[Mapping[str, float]], best: int | None) -> list[Plot]:
    plots = []
    for name in dict.fromkeys(name for entry in history for name in entry if name not in ("round", "sites")):
        words = spelled(name)
        values = {entry["round"]: entry[name] for entry in history if name in entry}
        if len(values) < 2:
            continue
        caption = f"{words[0].upper()}{words[1:]} by round."
        with drawing(3.9, 2.7) as canvas:
            canvas.axes.plot(list(values), list(values.values()), marker="." if len(history) < _FEW_ROUNDS else "")
            if best:
                canvas.axes.axvline(best, color=GREY, linestyle=":")
                caption += " The dotted line is the round kept."
            canvas.axes.set(xlabel="round", ylabel=words)
            canvas.axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        plots.append(Plot(canvas.svg, caption))
    return plots


def ranking_plots(scores: Array, classes: Sequence[str], min_group: int) -> list[Plot]:
    """`scores` is `(outputs, 2, bins)`. Up to six classes are drawn, each against the rest."""
    curves = {}
    for name, counts in list(zip(classes[-len(scores) :], scores[:, :, ::-1], strict=True))[:6]:
        if counts.sum(axis=1).min() >= min_group:
            merged = np.add.reduceat(counts, cuts(counts.sum(axis=0), min_group), axis=1).cumsum(axis=1)
            curves[short(name)] = merged[:, np.unique(np.geomspace(1, merged.shape[1], 400).round().astype(int) - 1)]
    if not curves:
        return []
    with drawing() as roc:
        lines = [roc.axes.plot([0, *false / false[-1]], [0, *true / true[-1]])[0] for false, true in curves.values()]
        roc.axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
        roc.axes.set(xlabel="false positive rate", ylabel="recall")
        if len(scores) > 1:
            roc.axes.legend(lines, list(curves))
    with drawing() as precision:
        for false, true in curves.values():
            share = true / (true + false)
            precision.axes.plot([0, *true / true[-1]], [share[0], *share])
        precision.axes.set(xlabel="recall", ylabel="precision", ylim=(0, 1.04))
    return [
        Plot(roc.svg, "ROC curve. The dotted line is guessing."),
        Plot(precision.svg, "Precision against recall, as the threshold falls."),
    ]


def calibration_plot(scores: Array, min_group: int) -> list[Plot]:
    """Each point has about as many rows of the rarer side, so that a rare class's upper range is not lost in one."""
    others, members = scores.sum(axis=0)
    rows, predicted = others + members, 1 / (1 + np.exp(-bin_logits(scores.shape[-1])))
    weights = rows * predicted * (1 - predicted)
    least = 2 * min_group * len(scores)
    starts = cuts(weights, weights.sum() / np.clip(min(others.sum(), members.sum()) // 10, 3, 10) * 0.98 + 1e-12)
    starts = starts[cuts(np.add.reduceat(rows, starts), least)]
    if len(starts) < 2:
        return []
    total, expected, observed = (np.add.reduceat(counts, starts) for counts in (rows, rows * predicted, members))
    low, high = wilson(observed / total, total)
    with drawing() as canvas:
        end = min(1.05 * max(high.max(), (expected / total).max()), 1)
        canvas.axes.plot([0, end], [0, end], color=GREY, linestyle=":")
        canvas.axes.vlines(expected / total, low, high, linewidth=1)
        canvas.axes.plot(expected / total, observed / total, "o-", color=BLUE, markersize=4)
        canvas.axes.set(xlabel="predicted probability", ylabel="observed share")
    return [Plot(canvas.svg, "Calibration, with 95% intervals. On the dotted line, probabilities mean what they say.")]


def decision_curve(scores: Array, threshold: float, min_group: int) -> list[Plot]:
    """It ends where only a tenth of the cases, or fewer than the smallest group, would be found."""
    if scores.sum(axis=1).min() < min_group:
        return []
    highest = bin_logits(scores.shape[1])[::-1][
        scores[1, ::-1].cumsum().searchsorted(max(min_group - 0.5, scores[1].sum() / 10))
    ]
    thresholds = np.linspace(0, min(1 / (1 + np.exp(-highest)), 0.95), 80)[1:]
    rate = scores[1].sum() / scores.sum()
    with drawing(8, 3) as canvas:
        canvas.axes.plot(thresholds, net_benefit(scores, thresholds), label="flag by the model")
        canvas.axes.plot(
            thresholds, rate - (1 - rate) * thresholds / (1 - thresholds), color=AMBER, label="flag everyone"
        )
        canvas.axes.axhline(0, color=GREY, label="flag no one")
        canvas.axes.axvline(threshold, color=GREY, linestyle=":")
        canvas.axes.set(xlabel="threshold", ylabel="net benefit", ylim=(-0.15 * rate, 1.1 * rate))
        canvas.axes.figure.legend(loc="outside upper center", ncols=3)
    caption = (
        "Decision curve. Net benefit is the cases found less the false alerts, for each row, with an alert weighed by "
        "the threshold's odds. The model is of use where its line is highest. The dotted line is the threshold."
    )
    return [Plot(canvas.svg, caption, wide=True)]


def forest_plot(sites: Mapping[str, GroupMetrics], metric: str, pooled: Pooled) -> Plot:
    rows = {
        short(site, 18): (one["metrics"][metric], one["intervals"][metric])
        for site, one in sites.items()
        if metric in one["intervals"]
    }
    values, ends = zip(*rows.values(), strict=True)
    with drawing(3.9, 1.2 + 0.22 * len(rows)) as canvas:
        canvas.axes.hlines(range(len(rows)), *np.transpose(ends), linewidth=1)
        canvas.axes.plot(values, range(len(rows)), "s", markersize=4)
        canvas.axes.hlines(len(rows), *pooled["interval"], color=RED, linewidth=2.5)
        canvas.axes.plot(pooled["mean"], len(rows), "D", color=RED)
        canvas.axes.axvline(1 if metric == "observed_expected" else pooled["mean"], color=GREY, linestyle=":", zorder=0)
        canvas.axes.set_yticks(range(len(rows) + 1), [*rows, "mean over sites"])
        canvas.axes.set(xlabel=METRICS[metric], ylim=(len(rows) + 0.6, -0.6))
    return Plot(canvas.svg, f"{METRICS[metric]} by site, with 95% intervals.")


def residual_plot(counts: Array, scale: float, target: str, min_group: int) -> list[Plot]:
    starts = cuts(counts, max(min_group, counts.sum() / 40))
    if len(starts) < 4:
        return []
    # The outermost runs reach to the histogram's ends; drawn, they would say little and could tell an extreme.
    edges = RESIDUAL_EDGES[starts[1:]] * scale
    heights = np.add.reduceat(counts, starts)[1:-1] / counts.sum()
    with drawing() as canvas:
        canvas.axes.stairs(heights / np.diff(edges), edges, fill=True, color=BLUE, alpha=0.85)
        canvas.axes.axvline(0, color=GREY, linestyle=":")
        canvas.axes.set(xlabel=f"actual less predicted {short(target)}", ylabel="density")
    return [Plot(canvas.svg, f"Residuals, without the outermost {1 - heights.sum():.0%} of rows.")]


def comparison_plot(sites: Mapping[str, tuple[float, float]], metric: str) -> Plot:
    with drawing(8, 1.1 + 0.3 * len(sites)) as canvas:
        places, (together, alone) = np.arange(len(sites)), np.array(list(sites.values())).T
        canvas.axes.hlines(places, alone, together, color=GREY, linewidth=1)
        canvas.axes.plot(together, places, "o", label="federated model")
        canvas.axes.plot(alone, places, "o", color=GREY, fillstyle="none", markersize=9, label="the site's own model")
        canvas.axes.set_yticks(places, map(short, sites))
        canvas.axes.set(xlabel=metric, ylim=(len(sites) - 0.5, -0.5))
        canvas.axes.figure.legend(loc="outside upper right", ncols=2)
    return Plot(canvas.svg, f"{metric} on each site's own test rows.", wide=True)

"""The chapters that compare sites: their own figures, the model without each of them, and their drift."""

from collections.abc import Mapping

from fedlens.evaluation.comparisons import Pooled
from fedlens.evaluation.metrics import Metrics
from fedlens.report import performance_plots
from fedlens.report.page import Block, Chapter, Grid
from fedlens.report.words import METRICS, figure, listed, percent, span
from fedlens.results import chapters
from fedlens.results.summary import Summary
from fedlens.tables.report.performance import BY_GROUP
from fedlens.tables.wording import Wording

_DRIFT_ROWS = 15


def _variation(sites: Mapping[str, Metrics], pooled: Mapping[str, Pooled]) -> list[Block]:
    if not pooled:
        return []
    groups = {site: chapters.site_group(figures) for site, figures in chapters.in_order(sites).items()}
    rows = [
        [
            METRICS[name],
            f"{figure(one['mean'])}\n{span(one['interval'])}",
            span(one["new_site"]) or "–",
            percent(one["i2"]),
        ]
        for name, one in pooled.items()
    ]
    return [
        [performance_plots.forest_plot(groups, name, one) for name, one in pooled.items()],
        "The mean over sites allows for real differences between them. I² is the share of their scatter that is beyond "
        "chance. The range for a new site is where 95% of sites like these would lie. With few sites it is wide "
        "even if they agree, since they say little about others.",
        Grid(["Metric", "Mean over sites", "Range for a new site", "I²"], rows),
    ]


def sites_chapter(summary: Summary) -> Chapter:
    if not summary["metrics"]:
        return Chapter("By site")
    # R² depends on a site's own variance, and accuracy on its mix of classes.
    name = "rmse" if summary["task"] == "regression" else "auroc"
    blocks = _variation(summary["sites"], summary.get("between_sites", {}))
    pairs = {
        site: (together, alone)
        for site, metrics in chapters.in_order(summary["sites"]).items()
        if (together := metrics.get(name)) is not None and (alone := metrics.get(f"alone_{name}")) is not None
    }
    if pairs:
        caution = (
            "Each site also trained the same network alone. A site's own model is scored on its own rows only, so it "
            "can lead there and still fail on anyone else's."
        )
        blocks += [caution, [performance_plots.comparison_plot(pairs, METRICS[name])]]
    return chapters.sites_chapter(summary, BY_GROUP[summary["task"]], blocks)


def left_out_chapter(summary: Summary) -> Chapter:
    if not (left_out := summary.get("left_out")):
        return Chapter("At a site that took no part")
    groups = {site: chapters.site_group(figures) for site, figures in chapters.in_order(left_out["sites"]).items()}
    return Chapter(
        "At a site that took no part",
        "The model was trained again without each site in turn, and scored on all of that site's rows. This is the "
        "best guide to how it would do at a new one.",
        chapters.metrics_grid("Site left out", groups, BY_GROUP[summary["task"]]),
        *_variation(left_out["sites"], left_out["pooled"]),
    )


def drift_chapter(summary: Summary, wording: Wording) -> Chapter:
    if not (drift := summary.get("drift")):
        return Chapter("Drift since training")
    ranked = sorted(drift["features"].items(), key=lambda item: (not item[1]["drifted"], -item[1]["psi"]))
    rows = [
        [
            wording.label(name),
            "yes" if one["drifted"] else "no",
            figure(one["psi"]),
            percent(one["missing"]),
            percent(one["missing_in_training"]),
        ]
        for name, one in ranked[:_DRIFT_ROWS]
    ]
    blocks: list[Block] = [
        "The population stability index, PSI, compares these rows with those that trained the model. A column has "
        "drifted if its PSI is at least 0.1, or its missing share has moved by five points, beyond chance.",
        *(
            map(wording.glossed, drift["moved"])
            if drift["moved"]
            else ["Over all sites together, nothing has drifted."]
        ),
        Grid(["Column", "Drifted", "PSI", "Missing", "Missing in training"], rows),
    ]
    by_site = []
    for site, own in chapters.in_order(drift["sites"]).items():
        moved = [*map(wording.label, own["features"]), *(["the predictions"] if own["predictions"] else [])]
        by_site.append([site, listed(moved) if moved else "nothing"])
    return Chapter(
        "Drift since training", *blocks, *([Grid(["Site", "What has drifted there"], by_site, None)] if by_site else [])
    )

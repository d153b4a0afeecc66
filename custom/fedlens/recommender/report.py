"""The recommender's report."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fedlens.explain.tsk import FIXED_RULES, RuleBase, fixed_memberships
from fedlens.recommender.facts import MEANINGS
from fedlens.recommender.pairs import Pairs
from fedlens.report.drawing import BLUE, GREY, RED, drawing, short
from fedlens.report.explanation_plots import importance_plot
from fedlens.report.page import Block, Chapter, Grid, Page, Plot
from fedlens.report.performance_plots import history_plots
from fedlens.report.words import counted, figure, listed
from fedlens.results import chapters
from fedlens.results.summary import Summary

_HEADLINE = ("ndcg_at_10", "recall_at_10")
_USERS_SHOWN = 12
_SHARES = (
    "A contribution is a share of the score. The item's groups and “liked together” add up to it, and the user's "
    "groups tell what the towers' part of it rests on."
)
_JUDGED = {
    "rules": "These rules",
    "popularity alone": "Rules that know only the popularity",
    "random weights": "Rules for a model with random weights",
}


def recommender_page(summary: Summary, rules: RuleBase, pairs: Pairs, personas: Sequence[str]) -> Page:
    fidelity = summary["fidelity"]
    popular = summary["popularity"]["metrics"].get("ndcg_at_10")
    verb = chapters.trained_on(summary)
    baseline = ""
    if popular is not None:
        baseline = f" Offering everyone the most popular items reaches NDCG@10 {figure(popular)}."
    if "ease" in summary and (ease := summary["ease"]["metrics"].get("ndcg_at_10")) is not None:
        baseline += f" EASE, the item-to-item term alone, reaches {figure(ease)}."
    opening = [
        f"A two-tower recommender for {counted(summary['items'], 'item')} {verb} "
        f"{counted(summary['rows']['train'], 'interaction')} of {counted(summary['users'], 'user')} at "
        f"{counted(len(summary['participation']), 'site')}. {chapters.quality_sentence(summary, _HEADLINE)}{baseline}",
        f"Its recommendations depend most on {listed(list(summary['importance'])[:3])}. "
        f"On real users, {counted(len(rules.rules), 'fuzzy rule')} over facts that anyone can check imitate it with R² "
        f"{figure(fidelity['rules_r2_users'])}, where popularity alone has "
        f"{figure(fidelity['rules_on_users']['popularity alone']['r2'])}. The server explained personas only.",
    ]
    titles = [pairs.recommender.items.name(item) for item in pairs.items]
    shown = zip(titles, personas, pairs.sentences(rules), strict=True)
    captions = [f"{title}, for the persona {who}. {why}" for title, who, why in shown]
    drivers: list[Block] = [
        f"{_SHARES} Importance is its mean size in real users' top items, which reached the server as a masked sum.",
        [importance_plot(summary["importance"], "mean absolute contribution")],
        "These personas are synthetic, and have no history.",
        [
            _contribution_plot({name: values[row] for name, values in pairs.contributions.items()}, captions[row])
            for row in range(0, len(personas), max(len(personas) // 3 - 1, 1))[:3]
        ],
    ]
    by_site = chapters.sites_chapter(summary, _HEADLINE)
    own = [_performance(summary), by_site, Chapter("What drives it", *drivers), _rules(summary, rules)]
    return chapters.whole_page(summary, "A federated recommender", opening, _HEADLINE, own)


def users_page(summary: Summary, table: pd.DataFrame) -> Page:
    """Return the page that `fedlens explain --report` draws of a site's own users."""
    groups = table.filter(like="contribution:").rename(columns=lambda name: name.partition(":")[2])
    sizes = groups.abs().mean().sort_values(ascending=False)
    plots = []
    for place in np.flatnonzero(table["rank"] == 1)[:_USERS_SHOWN]:
        row = table.iloc[place]
        values = dict(zip(groups.columns, groups.iloc[place], strict=True))
        title = row["title"] or f"Item {row['item_id']}"
        plots.append(_contribution_plot(values, f"{title}, for user {row['user_id']}. {row['reason']}"))
    overall = importance_plot(dict(zip(sizes.index, sizes, strict=True)), "mean absolute contribution")
    return Page(
        "Why these items",
        chapters.subtitle(summary),
        [f"This page explains {len(table):,} recommendations. {_SHARES}"],
        [Chapter("Explanations", [overall], plots)],
        warnings=["It shows real users. Keep it wherever their files may be kept."],
    )


def _performance(summary: Summary) -> Chapter:
    groups = {"This model": chapters.overall_group(summary), "Most popular items": summary["popularity"]}
    if "ease" in summary:
        groups["EASE alone"] = summary["ease"]
    drift = summary["weight_drift"]
    return Chapter(
        "How good the model is",
        "Each user's held-out items are ranked against the whole catalogue. AUROC and accuracy tell held-out "
        "positives from negatives, which are drawn at random where the data has none.",
        chapters.metrics_grid("Ranking", groups, [*_HEADLINE, "auroc", "accuracy"], "user"),
        history_plots(summary["history"], summary["best_round"]),
        f"Between the first round and the one kept, the weights' norm went from {drift['first_norm']:.1f} to "
        f"{drift['kept_norm']:.1f}, and their cosine is {drift['cosine']:.2f}.",
    )


def _rules(summary: Summary, rules: RuleBase) -> Chapter:
    cosines = np.linspace(-1, 1, 201)
    with drawing(3.9, 2.7) as fixed:
        fixed.axes.plot((cosines + 1) / 2, fixed_memberships(cosines))
        labels = [f"{name}: {output}" for name, (_, output) in FIXED_RULES.items()]
        fixed.axes.figure.legend(labels, loc="outside upper center", ncols=3)
        fixed.axes.set(xlabel="similarity", ylabel="membership")
    plots = [Plot(fixed.svg, "The paper's three rules, with their outputs. They restate the similarity.")]
    for name in dict.fromkeys(name for rule in rules.rules for name in rule.conditions):
        low, high = rules.ramps[name]
        with drawing(3.9, 2.7) as canvas:
            margin = (high - low) / 5
            canvas.axes.plot([low - margin, low, high, high + margin], [[1, 0], [1, 0], [0, 1], [0, 1]])
            canvas.axes.figure.legend(["low", "high"], loc="outside upper center", ncols=2)
            canvas.axes.set(xlabel=name, ylabel="membership")
            canvas.axes.locator_params(nbins=5)
        plots.append(Plot(canvas.svg, f"{name.capitalize()}. {MEANINGS[name]}"))
    judged = [
        [_JUDGED[name], figure(found["r2"]), figure(found["agreement"])]
        for name, found in summary["fidelity"]["rules_on_users"].items()
    ]
    ordered = sorted(rules.rules, key=lambda rule: -rule.output)
    return Chapter(
        "The rules",
        "The rules know only facts that can be checked without the model. Their outputs, weighted by how well each "
        "rule fits, imitate the similarity, by which items are ranked. They were fitted on synthetic users. Each "
        "sampled real user judged them on four items from their top 50 and four from anywhere. The agreement is the "
        "share of pairs of those items that the rules put in the model's order, and guessing has 0.5.",
        Grid(["On real users", "R²", "Agreement"], judged),
        Grid(["Rule"], [[str(rule)] for rule in ordered], None),
        plots,
    )


def _contribution_plot(values: Mapping[str, float], caption: str) -> Plot:
    with drawing(3.9, 0.7 + 0.24 * len(values)) as canvas:
        sizes = np.array(list(values.values()))
        canvas.axes.barh(range(len(sizes)), sizes, 0.68, color=np.where(sizes > 0, RED, BLUE))
        canvas.axes.axvline(0, color=GREY, linewidth=0.8)
        canvas.axes.set_yticks(range(len(sizes)), map(short, values))
        canvas.axes.set(xlabel="contribution", ylim=(len(sizes) - 0.4, -0.6))
    return Plot(canvas.svg, caption)

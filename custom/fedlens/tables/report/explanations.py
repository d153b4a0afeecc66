"""The chapters on what drives a model, and on how faithful its explanations are."""

from typing import cast

import pandas as pd

from fedlens.arrays import Array
from fedlens.data import Output, Schema
from fedlens.explain.shapley import Attribution
from fedlens.report.explanation_plots import Explained, explanation_plots, importance_plot
from fedlens.report.page import Block, Chapter, Grid, Page
from fedlens.report.words import counted
from fedlens.results import chapters
from fedlens.results.summary import Summary, TriedSize
from fedlens.tables.wording import Wording


def leading_output(shapley: Attribution) -> int:
    """Of several classes, the one whose values vary most is drawn."""
    return int(abs(shapley.values).mean(axis=(0, 1)).argmax())


def plotted_output(schema: Schema, output: Output, rows: pd.DataFrame, shapley: Attribution, kind: str) -> Explained:
    which, wording = leading_output(shapley), Wording(schema)

    def words(position: int, cell: object) -> str:
        return wording.cell(schema.names[position], cell)

    labelled = rows.set_axis(wording.headings(schema.names), axis=1)
    base = float(shapley.base[which])
    labels = list(map(wording.label, schema.names))
    return Explained(labelled, shapley.values[..., which], base, wording.output(output, which), kind, labels, words)


def drivers_chapter(summary: Summary, wording: Wording, examples: Explained) -> Chapter:
    over = "the synthetic background rows" if summary["privacy"]["epsilon"] else "a sample of every site's rows"
    sizes = summary["importance"]
    importance = dict(zip(wording.headings(list(sizes)), sizes.values(), strict=True))
    return Chapter(
        "What drives it",
        "A Shapley value is a feature's share of the gap between one prediction and the average one. "
        f"Importance is its mean size over {over}. It describes the model, and shows no cause.",
        [importance_plot(importance, "mean absolute Shapley value")],
        "The plots below show synthetic rows, which are no one's data. A site draws them for its own rows with "
        "fedlens explain --report.",
        explanation_plots(examples),
    )


def audit_chapter(summary: Summary) -> Chapter:
    return _counted_audit(summary) if "background_error" in summary["fidelity"] else _audit(summary)


def rows_page(summary: Summary, rows: Explained, mean_sizes: Array, count: int) -> Page:
    """Return the page that `fedlens explain --report` draws of so many of a site's rows, from a sample of them."""
    sizes = pd.Series(mean_sizes, rows.rows.columns).sort_values(ascending=False)
    plots = [
        importance_plot(dict(zip(sizes.index, sizes, strict=True)), "mean absolute Shapley value"),
        *explanation_plots(rows),
    ]
    return Page(
        f"What drives the {rows.output}",
        chapters.subtitle(summary),
        [f"This page explains {count:,} {rows.kind}. {chapters.fidelity_sentence(summary)}"],
        [Chapter("Explanations", plots)],
        warnings=["It shows real rows. Keep it wherever their file may be kept."],
    )


def _counted_audit(summary: Summary) -> Chapter:
    fidelity, least = summary["fidelity"], summary["privacy"]["min_group"]
    blocks = [
        "Explanations are measured against the real rows of all sites. For each leaf, the sites counted how many of "
        f"their rows meet which of its conditions. No published count stands for fewer than {least} people."
    ]
    if (error := fidelity["relative_error"]) is not None:
        blocks.append(
            f"For the audit, each site explained {fidelity['probes']} synthetic probes against its own rows. The "
            f"masked sum is the answer that pooled data would give, and the counts' answer is {error:.2%} from it."
        )
    background = f"A background of {counted(fidelity['background_size'], 'weighted synthetic row')} serves for"
    away = "" if (error := fidelity["background_error"]) is None else f" In the same audit it is {error:.1%} away."
    return Chapter("How faithful the explanations are", *blocks, f"{background} other outputs and other models.{away}")


def _attempt(tried: TriedSize) -> str:
    how = "fitted to other probes" if tried.get("fitted") else "built from sums of the rows"
    return f"{how}, and kept" if tried.get("kept") else how


def _audit(summary: Summary) -> Chapter:
    fidelity = summary["fidelity"]
    size = counted(summary["fidelity"]["background_size"], "weighted synthetic row")
    blocks: list[Block] = [
        f"Explanations are measured against one shared background of {size}, so they are the same at every site."
    ]
    if fidelity["relative_error"] is not None:
        tolerance = summary["settings"]["background"]["tolerance"]
        met = "within" if fidelity["relative_error"] <= tolerance else "above"
        sizes = [
            [_attempt(one), str(one["size"]), f"{one['relative_error']:.2%}"]
            for one in cast(list[TriedSize], fidelity["tried"])
        ]
        blocks += [
            f"For the audit, each site explained {fidelity['probes']} synthetic probes against its own rows. The "
            f"masked sum is the answer that pooled data would give. The background's distance from it is {met} the "
            f"target of {tolerance:.1%}.",
            Grid(["Background", "Rows", "Relative error"], sizes),
        ]
    return Chapter("How faithful the explanations are", *blocks)

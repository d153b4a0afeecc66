"""The report of a job on tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import pandas as pd

from fedlens.arrays import Arrays
from fedlens.data import Output, Schema
from fedlens.evaluation.intervals import GroupMetrics
from fedlens.explain.shapley import Attribution
from fedlens.reading import find
from fedlens.reading.dictionary_file import dictionary_table
from fedlens.report import performance_plots
from fedlens.report.drawing import short
from fedlens.report.explanation_plots import Explained, explanation_plots, importance_plot
from fedlens.report.page import Block, Chapter, Grid, Page
from fedlens.report.words import METRICS, counted, listed
from fedlens.results import chapters
from fedlens.results.summary import Summary, TriedSize
from fedlens.tables.wording import Wording


def plotted_output(schema: Schema, output: Output, rows: pd.DataFrame, shapley: Attribution, kind: str) -> Explained:
    """Of several classes, the one whose values vary most is drawn."""
    which, wording = int(abs(shapley.values).mean(axis=(0, 1)).argmax()), Wording(schema)

    def fact(position: int, cell: object) -> str:
        name = schema.names[position]
        return f"{short(wording.label(name))} = {short(wording.cell(name, cell))}"

    labelled, base = rows.set_axis(wording.headings(schema.names), axis=1), float(shapley.base[which])
    return Explained(labelled, shapley.values[..., which], base, wording.output(output, which), kind, fact)


@dataclass(frozen=True)
class TableReport:
    schema: Schema
    sums: Arrays
    examples: Explained
    headline: Sequence[str]  # the metrics that the page opens with
    model: str  # in words
    extra: Sequence[Chapter] = ()
    verdict: str | None = None  # that the model is no better than a baseline

    def page(self, summary: Summary) -> Page:
        words = self._wording
        leading = [f"“{words.label(name)}”" for name in list(summary["importance"])[:3]]
        opening = [
            f"{self._model_sentence(summary)} {chapters.quality_sentence(summary, self.headline)}",
            *filter(None, [self.verdict]),
            f"Its predictions depend most on {listed(leading)}. {chapters.fidelity_sentence(summary)}",
        ]
        own = [self._performance(summary), *self.extra, self._sites(summary), self._drivers(summary), _audit(summary)]
        title = f"A federated model of {words.label(self.schema.target.name)}"
        return chapters.whole_page(summary, title, opening, self.headline, [*own, self._dictionary()])

    @cached_property
    def _wording(self) -> Wording:
        return Wording(self.schema)

    def _dictionary(self) -> Chapter:
        if not self.schema.reading.dictionary:
            return Chapter("The columns")
        table = dictionary_table(self.schema.reading.dictionary)
        table = table.loc[:, table.ne("").any()]
        grid = Grid([name.title() for name in table.columns], table.to_numpy().tolist(), None, folded="Data dictionary")
        return Chapter("The columns", grid)

    @property
    def _order(self) -> list[str]:
        return list(dict.fromkeys([*self.headline, *METRICS]))

    def _model_sentence(self, summary: Summary) -> str:
        data, privacy = counted(len(summary["participation"]), "site"), summary["privacy"]
        if trained := summary["rows"].get("train"):
            unit = "person" if privacy["unit"] == "person" else "row"
            data = f"{counted(trained, unit, about=bool(privacy['epsilon']))} at {data}"
        else:
            data = f"the rows of {data}"
        goal = f"{self._wording.goal} from {counted(len(self.schema.features), 'feature')}"
        return f"{self.model} {chapters.trained_on(summary)} {data}. It predicts {goal}."

    def _performance(self, summary: Summary) -> Chapter:
        target, least = self.schema.target, summary["privacy"]["min_group"]
        words, column = self._wording, summary["subgroup"] or ""
        column = find(column, list(words.entries)) or column
        blocks: list[Block] = []
        if summary["metrics"]:
            everyone = chapters.overall_group(summary)
            groups = {"Everyone": everyone} | {
                f"{words.heading(column)}: {words.cell(column, name)}": group
                for name, group in summary["subgroups"].items()
            }
            blocks = ["Metrics with 95% intervals, on rows that neither trained the model nor chose its round."]
            blocks.append(chapters.metrics_grid("Group", groups, self._order))
            if baselines := summary.get("baselines"):
                models = {"This model": everyone["metrics"]} | {name.title(): one for name, one in baselines.items()}
                bare = {
                    name: GroupMetrics(rows=everyone["rows"], metrics=one, intervals={}) for name, one in models.items()
                }
                blocks += [
                    "Beside simpler models, on the same rows.",
                    chapters.metrics_grid("Model", bare, self._order),
                ]
            if summary["subgroups"]:
                blocks.append(f"A site leaves out of a subgroup's figures any group of fewer than {least} test rows.")
        curves = performance_plots.history_plots(summary["history"], summary["best_round"])
        if summary["noised_metrics"]:
            blocks.append("These figures carry privacy noise, which the intervals include.")
        elif "residuals" in self.sums:
            name = words.heading(target.name)
            curves = performance_plots.residual_plot(self.sums["residuals"], target.unit, name, least) + curves
        elif self.sums:
            blocks.append(
                performance_plots.ranking_plots(self.sums["scores"], words.classes, least)
                + performance_plots.calibration_plot(self.sums["scores"], least)
            )
        if curves:
            blocks.append(curves)
        return Chapter("How good the model is", *blocks)

    def _sites(self, summary: Summary) -> Chapter:
        # R² depends on a site's own variance, and accuracy on its mix of classes.
        name = {"r2": "rmse", "accuracy": "auroc"}.get(self.headline[0], self.headline[0])
        sites = chapters.in_order(summary["sites"])
        pairs = {
            site: (together, alone)
            for site, metrics in sites.items()
            if (together := metrics.get(name)) is not None and (alone := metrics.get(f"alone_{name}")) is not None
        }
        if not pairs:
            return chapters.sites_chapter(summary, self._order)
        caution = (
            "Each site also trained the same network alone. A site's own model is scored on its own rows only, so it "
            "can lead there and still fail on anyone else's."
        )
        return chapters.sites_chapter(
            summary, self._order, [caution, [performance_plots.comparison_plot(pairs, METRICS[name])]]
        )

    def _drivers(self, summary: Summary) -> Chapter:
        over = "the synthetic background rows" if summary["privacy"]["epsilon"] else "a sample of every site's rows"
        sizes = summary["importance"]
        importance = dict(zip(self._wording.headings(list(sizes)), sizes.values(), strict=True))
        return Chapter(
            "What drives it",
            "A Shapley value is a feature's share of the gap between one prediction and the average one. "
            f"Importance is its mean size over {over}. It describes the model, and shows no cause.",
            [importance_plot(importance, "mean absolute Shapley value")],
            "The plots below show synthetic rows, which are no one's data. A site draws them for its own rows with "
            "fedlens explain --report.",
            explanation_plots(self.examples),
        )


def rows_page(summary: Summary, rows: Explained) -> Page:
    """Return the page that `fedlens explain --report` draws of a site's own rows."""
    sizes = pd.Series(abs(rows.values).mean(axis=0), rows.rows.columns).sort_values(ascending=False)
    plots = [
        importance_plot(dict(zip(sizes.index, sizes, strict=True)), "mean absolute Shapley value"),
        *explanation_plots(rows),
    ]
    return Page(
        f"What drives the {rows.output}",
        chapters.subtitle(summary),
        [f"This page explains {len(rows.rows):,} {rows.kind}. {chapters.fidelity_sentence(summary)}"],
        [Chapter("Explanations", plots)],
        warnings=["It shows real rows. Keep it wherever their file may be kept."],
    )


def _audit(summary: Summary) -> Chapter:
    fidelity, size = summary["fidelity"], counted(summary["fidelity"]["background_size"], "weighted synthetic row")
    blocks: list[Block] = [
        f"Explanations are measured against one shared background of {size}, so they are the same at every site."
    ]
    if fidelity["relative_error"] is not None:
        tolerance = summary["settings"]["background"]["tolerance"]
        met = "within" if fidelity["relative_error"] <= tolerance else "above"
        sizes = [[str(one["size"]), f"{one['relative_error']:.2%}"] for one in cast(list[TriedSize], fidelity["tried"])]
        blocks += [
            f"For the audit, each site explained {fidelity['probes']} synthetic probes against its own rows. The "
            f"masked sum is the answer that pooled data would give. The background's distance from it is {met} the "
            f"target of {tolerance:.1%}.",
            Grid(["Background rows", "Relative error"], sizes, numeric_from=0),
        ]
    return Chapter("How faithful the explanations are", *blocks)

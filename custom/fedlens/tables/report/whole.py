"""The page of a job on tables: its opening, and its chapters in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedlens.arrays import Arrays
from fedlens.data import Schema
from fedlens.reading.dictionary_file import dictionary_table
from fedlens.report.explanation_plots import Explained
from fedlens.report.page import Chapter, Grid, Page
from fedlens.report.performance_plots import history_plots
from fedlens.report.words import counted, figure, listed, percent
from fedlens.results import chapters
from fedlens.results.summary import Summary
from fedlens.tables.report import explanations, performance, sites
from fedlens.tables.report.cohort import cohort_chapter
from fedlens.tables.report.worries import worries
from fedlens.tables.trees.report import effects_chapter
from fedlens.tables.wording import Wording

_BASELINES = {"constant": "a constant prediction", "regression": "a plain regression"}


@dataclass(frozen=True)
class TableReport:
    schema: Schema
    summary: Summary
    sums: Arrays
    examples: Explained
    headline: Sequence[str]  # the metrics that the page opens with
    model: str  # in words
    extra: Sequence[Chapter] = ()
    verdict: str | None = None  # that the model is no better than a baseline

    def page(self) -> Page:
        summary, words, target = self.summary, self._wording, self.schema.target
        leading = [f"“{words.label(name)}”" for name in list(summary["importance"])[:3]]
        opening = [
            self._model_sentences(),
            f"{chapters.quality_sentence(summary, self.headline[:1])} {self._baselines_sentence()}".strip(),
            f"Its predictions depend most on {listed(leading)}. {chapters.fidelity_sentence(summary)}",
        ]
        own = [
            cohort_chapter(summary, words),
            performance.quality_chapter(summary, target, words, self.sums),
            performance.decision_chapter(summary, words, self.sums),
            performance.subgroups_chapter(summary, words),
            sites.sites_chapter(summary),
            sites.left_out_chapter(summary),
            sites.drift_chapter(summary, words),
            *self.extra,
            explanations.drivers_chapter(summary, words, self.examples),
        ]
        if "interactions" in summary:
            own.append(
                effects_chapter(self.schema, list(summary["importance"]), summary["interactions"], self.examples)
            )
        own += [explanations.audit_chapter(summary), self._training(), self._dictionary()]
        title = f"A federated model of {words.label(target.name)}"
        if summary["job"] == "validate_model":
            title = (
                f"Validation of a model of {words.label(target.name)}" if summary["target"] else "A model, explained"
            )
        concerns = [*filter(None, [self.verdict]), *worries(summary, words)]
        return chapters.whole_page(summary, title, opening, self.headline, own, concerns)

    @cached_property
    def _wording(self) -> Wording:
        return Wording(self.schema)

    def _model_sentences(self) -> str:
        summary, target = self.summary, self.schema.target
        data, privacy = counted(len(summary["participation"]), "site"), summary["privacy"]
        if trained := summary["rows"].get("train"):
            unit = "person" if privacy["unit"] == "person" else "row"
            data = f"{counted(trained, unit, about=bool(privacy['epsilon']))} at {data}"
        else:
            data = f"the rows of {data}"
        features = counted(len(self.schema.features), "feature")
        goal = f"predicts {self._wording.goal} from" if summary["target"] else "reads"
        text = f"{self.model} {chapters.trained_on(summary)} {data}. It {goal} {features}."
        if (
            target.task == "binary"
            and (cohort := summary.get("cohort"))
            and (cases := cohort["outcomes"].get(target.classes[1]))
        ):
            text += f" The outcome is “{self._wording.classes[1]}” in {percent(cases / cohort['rows'])} of the rows."
        return text

    def _baselines_sentence(self) -> str:
        name, baselines = self.headline[0], self.summary.get("baselines", {})
        others = [
            f"{_BASELINES[one]} has {figure(baselines[one][name])}"
            for one in baselines
            if baselines[one].get(name) is not None
        ]
        return f"On the same rows, {listed(others)}." if others else ""

    def _training(self) -> Chapter:
        """A curve of accuracy says no more than that of the loss, and a regression's steps say nothing."""
        said = ("round", "validation_loss", "validation_auprc")
        history = [{name: entry[name] for name in said if name in entry} for entry in self.summary["history"]]
        return Chapter("How training went", history_plots(history, self.summary["best_round"]))

    def _dictionary(self) -> Chapter:
        if not self.schema.reading.dictionary:
            return Chapter("The columns")
        table = dictionary_table(self.schema.reading.dictionary)
        table = table.loc[:, table.ne("").any()]
        grid = Grid([name.title() for name in table.columns], table.to_numpy().tolist(), None, folded="Data dictionary")
        return Chapter("The columns", "This is how the study describes its columns.", grid)

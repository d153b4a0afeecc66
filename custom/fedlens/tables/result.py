"""The result of a job on tables: all that a newcomer needs to predict and explain."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import pandas as pd

from fedlens.arrays import Array, slices
from fedlens.config import Section, assignment, merged, validated
from fedlens.data import Encoded, Numeric, Output, Plan, Schema
from fedlens.data.targets import Binary
from fedlens.errors import FedlensError, quoted
from fedlens.explain.any_model import Predict, explain_function, explanation, shap_background, shares_of
from fedlens.explain.game import Background, RealRows
from fedlens.explain.shapley import Attribution, ShapleySettings
from fedlens.files import Files
from fedlens.learning import OwnNetwork
from fedlens.progress import Advance, unwatched
from fedlens.reading import Reading, Table, positions, read_table
from fedlens.reading.cells import typed_labels
from fedlens.report.page import Page
from fedlens.report.words import counted
from fedlens.results.folder import to_json
from fedlens.results.result import Card, EvaluatedFile, ExplainedFile, Options
from fedlens.results.summary import Summary
from fedlens.tables.checks.novelty import novelties, refuse_empty_columns, unknown_classes
from fedlens.tables.drift.comparison import Drift
from fedlens.tables.drift.reference import REFERENCE, Reference
from fedlens.tables.evaluating import Evaluation, drift, evaluate
from fedlens.tables.explained_rows import Gathered
from fedlens.tables.frames import table_from
from fedlens.tables.models.model import TableModel
from fedlens.tables.reasons import (
    barred_cells,
    barred_warnings,
    other_columns,
    prediction_columns,
    reasons_table,
    with_other_columns,
)
from fedlens.tables.trees.export import XGBOOST_FILE, xgboost_json, xgboost_rows
from fedlens.tables.trees.model import Trees
from fedlens.tables.wording import Wording

if TYPE_CHECKING:
    import shap

BACKGROUND = "background.json"
BLOCK_CELLS = 1 << 18  # of a file, that are explained and written at a time
Rows = pd.DataFrame | Table


class _FileSettings(Section):
    data: Reading
    explain: ShapleySettings


class TableCard(Card):
    """model.json: how rows become inputs, the model that reads them, and how they are explained."""

    plan: Plan
    model: TableModel
    shapley: ShapleySettings
    output: Output
    seed: int


def table_files(card: TableCard, background: Background) -> Files:
    rows = card.plan.columns.decode(background.points)
    records = rows.astype(object).mask(rows.isna(), None).to_dict("records")
    files = card.files() | {BACKGROUND: to_json({"rows": records, "weights": background.weights.tolist()})}
    if type(card.model) is Trees:
        files[XGBOOST_FILE] = xgboost_json(card.plan.columns, card.model)
    return files


def _within(advance: Advance, start: int, rows: int, done: int, _block: int) -> None:
    advance(start + done, rows)


class TableResult:
    """`summary` is results.json. `background` holds synthetic rows in the user's units, with `background_weights`."""

    def __init__(self, summary: Summary, files: Files, network: OwnNetwork | None = None) -> None:
        self.summary = summary
        self.card = TableCard.read(files)
        stored = json.loads(files[BACKGROUND])
        self.schema: Schema = self.card.plan.columns
        self.predictor = self.card.model.predictor(self.schema, network)
        self.background = self.readable(self.schema.table(pd.DataFrame(stored["rows"])))
        self.background_weights = np.array(stored["weights"])
        self._shapley = self.card.shapley
        self.reference = Reference.model_validate_json(files[REFERENCE]) if REFERENCE in files else None

    @property
    def stored_background(self) -> Background:
        return Background(self.schema.encode(self.schema.table(self.background)), self.background_weights)

    @property
    def threshold(self) -> float:
        """The probability from which a row is flagged. Set it to flag by a site's own."""
        return self.predictor.model.threshold

    @threshold.setter
    def threshold(self, probability: float) -> None:
        self._need_two_classes()
        if not 0 < probability < 1:
            raise FedlensError(f"A threshold is a probability between 0 and 1, and this one is {probability:g}.")
        self.predictor = replace(self.predictor, model=self.card.model.model_copy(update={"threshold": probability}))

    @property
    def features(self) -> list[str]:
        return self.schema.names

    @property
    def classes(self) -> list[str] | list[int] | None:
        """The labels in the order of `predict`'s columns, the positive one last; None for a regression."""
        return typed_labels(self.schema.target.classes) or None

    def predict(self, rows: Rows) -> Array:
        """Return `(rows, classes)` probabilities, or `(rows,)` values in the target's units."""
        return self.predictor.predict(self.schema.encode_compactly(self._table(rows)))

    def flag(self, rows: Rows) -> Array:
        self._need_two_classes()
        return np.asarray(self.predict(rows)[:, 1] >= self.threshold)

    def evaluate(self, rows: Rows, subgroups: Sequence[str] | None = None) -> Evaluation:
        """By default the metrics are broken down by those of the job's subgroup columns that `rows` have."""
        table = self._table(rows)
        usual = self.summary.get("by_subgroup") or filter(None, [self.summary["subgroup"]])
        columns = [column for column in usual if column in table] if subgroups is None else subgroups
        return evaluate(self.card.plan, self.predictor, table, columns)

    def drift(self, rows: Rows) -> Drift:
        """Compare `rows` with those that trained the model. `moved` has a sentence for each change."""
        if not self.reference:
            raise FedlensError(
                "This result keeps no distribution of its training rows, as it is private or from version 0.2.0. The "
                "result of validate_model on those rows has one."
            )
        table, background = self._table(rows), self.stored_background
        return drift(self.card.plan, self.predictor, table, self.reference, background, self.card.output)

    def warnings(self, rows: Rows) -> list[str]:
        """Tell where `rows` have categories, blanks or numbers that are unlike those that trained the model."""
        found = novelties(self.schema, self._table(rows), from_outside=self.card.model.from_outside)
        return list(map(Wording(self.schema).glossed, found))

    def attribute(
        self,
        rows: Rows,
        background: Rows | None = None,
        weights: Array | None = None,
        output: Output | None = None,
    ) -> Attribution:
        """Return Shapley values as plain arrays, which spares importing shap."""
        return self._explainer(background, weights, output)(self.schema.encode_compactly(self._table(rows)), unwatched)

    def with_settings(self, **settings: float) -> Self:
        """Return a copy that explains with another `tolerance`, `exact_up_to` or number of `evaluations`."""
        other = copy.copy(self)
        other._shapley = validated(ShapleySettings, self._shapley.model_dump() | settings)
        return other

    def _explainer(
        self, background: Rows | None, weights: Array | None, output: Output | None
    ) -> Callable[[Encoded, Advance], Attribution]:
        explain = self.predictor.explain if background is None and weights is None else self.predictor.shapley
        if background is None or background is self.background:
            background = self.schema.table(self.background)
            weights = self.background_weights if weights is None else weights
        points = self.schema.encode_compactly(self._table(background))
        against = RealRows(points[:], shares_of(weights, len(points)), points)
        return lambda x, advance: explain(
            x, against, output or self.card.output, self._shapley, self.card.seed, advance
        )

    def explain(
        self, rows: Rows, background: Rows | None = None, *, weights: Array | None = None, output: Output | None = None
    ) -> shap.Explanation:
        """Return one value for each of `features`; with the base value they add up to the prediction.

        `error_std` holds their standard errors. Another `background` may come with `weights` for its rows.
        """
        attribution = self.attribute(rows, background, weights, output)
        several = self.schema.target.outputs > 1
        return explanation(attribution, self.readable(rows), list(self.schema.target.classes) if several else None)

    def shap_background(self) -> Any:
        """Return the background with its weights for shap's KernelExplainer. Its others need `repeated_background`."""
        return shap_background(self.background, self.background_weights)

    def repeated_background(self, rows: int = 1000) -> pd.DataFrame:
        """Return the background with rows repeated in proportion to their weights, for explainers without weights."""
        ends = np.round(np.cumsum(self.background_weights) * rows).astype(int)
        return self.background.iloc[np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))].reset_index(drop=True)

    def explain_model(self, predict: Predict, rows: Rows) -> shap.Explanation:
        """Explain any other model against this background. `predict` takes a DataFrame of `features`."""
        table, weights = self.readable(rows), self.background_weights
        return explain_function(predict, table, self.background, weights, self._shapley, self.card.seed)

    def xgboost_rows(self, rows: Rows) -> pd.DataFrame:
        """Return `rows` as the xgboost.json of boosted trees takes them: numbers, and categories that it knows."""
        return xgboost_rows(self.schema, self._table(rows))

    def readable(self, rows: Rows) -> pd.DataFrame:
        """Return the features of `rows` as they were read: numbers, or labels."""
        table, columns = self._table(rows), {}
        for feature in self.schema.features:
            if isinstance(feature, Numeric):
                columns[feature.name] = feature.values(table)
            else:
                labels, known = table.labels(feature.name), feature.categories
                found = zip(labels.names, positions(known, labels.names), strict=True)
                names = [label if at < 0 else known[at] for label, at in found]
                columns[feature.name] = labels.mapped(np.array(names, object), np.nan)
        return pd.DataFrame(columns)

    def explain_file(self, path: Path, options: Options, advance: Advance) -> ExplainedFile:
        options.allow(self.summary["job"], "output", "threshold", "top", "set")
        table = self._read(path, options)
        output = cast(Output, options.output or self.card.output)
        own = self._for(options)
        x = self.schema.encode_compactly(table)
        rows = self.readable(table)
        explain = own._explainer(None, None, output)
        gathered = Gathered(len(x))
        barred = list[str]()
        others, warnings = other_columns(table, self.features), self.warnings(table)

        def blocks() -> Iterator[pd.DataFrame]:
            for some in self._blocks(len(x)):
                found = explain(x.among(some), partial(_within, advance, some.start, len(x)))
                predicted = self.predictor.predict(x.among(some))
                reasons = reasons_table(
                    self.schema, rows[some], predicted, found, output, threshold=own.threshold, top=options.top
                )
                gathered.add(some.start, found)
                barred.extend(barred_cells(reasons))
                yield with_other_columns(others.iloc[some], reasons)

        page = partial(self._page, rows, gathered, output, f"rows of {path.name}")
        done = f"Explained {counted(len(x), 'row')}"
        return ExplainedFile(blocks(), done, page, warnings=lambda: warnings + barred_warnings(barred, len(x)))

    def predict_file(self, path: Path, options: Options) -> tuple[pd.DataFrame, list[str]]:
        """Return the predictions beside the file's other columns, and the warnings."""
        table, threshold = self._read(path, options), self._for(options).threshold
        answers = pd.DataFrame(prediction_columns(self.schema, self.predict(table), threshold))
        return with_other_columns(other_columns(table, self.features), answers), self.warnings(table)

    def drift_file(self, path: Path, options: Options) -> Drift:
        return self.drift(self._read(path, options, allow_empty=True))

    def evaluate_file(self, path: Path, options: Options) -> EvaluatedFile:
        options.allow(self.summary["job"], "threshold", "subgroup", "set")
        table, deciding = self._read(path, options), self._for(options)
        listed = ([text] if text in table else text.split(",") for text in options.subgroup or ())
        found = deciding.evaluate(table, [column for columns in listed for column in columns] or None)
        figures: dict[str, Any] = {"rows": found.rows, "without_target": found.without_target, **found.metrics}
        figures |= {"threshold": deciding.threshold} if isinstance(self.schema.target, Binary) else {}
        figures |= {"intervals": found.intervals} | ({"by_subgroup": found.by_subgroup} if found.by_subgroup else {})
        return EvaluatedFile(figures, [*unknown_classes(self.schema.target, table), *self.warnings(table)])

    def _for(self, options: Options) -> Self:
        """Return a copy that flags and explains as one command asks."""
        other = self.with_settings(**self._file_settings(options).explain.model_dump())
        if options.threshold is not None:
            other.threshold = options.threshold
        return other

    def _blocks(self, rows: int) -> Iterator[slice]:
        return slices(rows, max(BLOCK_CELLS // (len(self.features) * self.schema.target.outputs), 1))

    def _need_two_classes(self) -> None:
        if not isinstance(self.schema.target, Binary):
            raise FedlensError(f"A threshold needs two classes, and this model's task is {self.schema.target.task}.")

    def _page(self, rows: pd.DataFrame, gathered: Gathered, output: Output, kind: str) -> Page:
        from fedlens.tables.report.explanations import leading_output, plotted_output, rows_page

        positions, sample = gathered.sample()
        plotted = plotted_output(self.schema, output, rows.iloc[positions], sample, kind)
        return rows_page(self.summary, plotted, gathered.mean_sizes[:, leading_output(sample)], len(rows))

    def _file_settings(self, options: Options) -> _FileSettings:
        values = {"data": self.schema.reading.model_dump(), "explain": self._shapley.model_dump()}
        values["data"]["types"] |= {one.name: "numeric" for one in self.schema.features if isinstance(one, Numeric)}
        for text in options.set or ():
            values = merged(values, assignment(_FileSettings, text))
        return validated(_FileSettings, values)

    def _read(self, path: Path, options: Options, *, allow_empty: bool = False) -> Table:
        target, reading = self.schema.target.name, self._file_settings(options).data
        table = read_table(path, reading, [*self.features, target], optional=target, verbatim=True)
        if not allow_empty:
            refuse_empty_columns(self.schema, table)
        return table

    def _table(self, rows: Rows) -> Table:
        if not isinstance(rows, Rows):
            raise FedlensError(f"Rows must be a DataFrame with the columns {quoted(self.features)}.")
        return rows if isinstance(rows, Table) else table_from(self.schema, rows)

"""The fraud job's result: a table result with LIME beside Shapley values."""

from pathlib import Path
from typing import cast

import pandas as pd

from fedlens.arrays import slices
from fedlens.data import Output
from fedlens.errors import FedlensError
from fedlens.explain.local_fit import LocalFit, lime_weights
from fedlens.files import Files
from fedlens.learning import OwnNetwork
from fedlens.progress import Advance
from fedlens.reading.cells import typed_labels
from fedlens.report.page import Page
from fedlens.report.words import counted
from fedlens.results.result import ExplainedFile, Options
from fedlens.results.summary import Summary
from fedlens.tables.explained_rows import Gathered
from fedlens.tables.fraud.lime_columns import Lime, lime_by_feature
from fedlens.tables.reasons import barred_cells, barred_warnings, other_columns, top_reasons, with_other_columns
from fedlens.tables.result import Rows, TableResult
from fedlens.tables.wording import Wording

LIME = "lime.json"
_ROWS = 256  # explained at a time


class FraudResult(TableResult):
    """`explain_file` gives reasons to the flagged rows alone."""

    def __init__(self, summary: Summary, files: Files, network: OwnNetwork | None = None) -> None:
        super().__init__(summary, files, network)
        self._lime = Lime.model_validate_json(files[LIME])

    def lime(self, rows: Rows, output: Output = "log_odds") -> LocalFit:
        """`values` has each feature's effect in each row, and `fit` the R² of each row's local model."""
        self.schema.target.check_output(output)
        x = self.schema.encode(self._table(rows))
        return lime_by_feature(self.predictor, x, self._lime, self.card.seed, output, lime_weights)

    def explain_file(self, path: Path, options: Options, advance: Advance) -> ExplainedFile:
        """Every row is scored, and the flagged ones get reasons, ranked by how much they raise the score."""
        options.allow(self.summary["job"], "output", "method", "threshold", "top", "set")
        usual = "lime" if self.summary["settings"]["preset"] else "shap"
        method = options.method or usual
        output = cast(Output, options.output or self.card.output)
        if method not in ("lime", "shap"):
            raise FedlensError(f"--method is lime or shap, not '{method}'.")
        own = self._for(options)
        table = self._read(path, options)
        legitimate, fraud = typed_labels(self.schema.target.classes)
        probability = self.predict(table)[:, 1]
        flagged = probability >= own.threshold
        rows, others = self.readable(table)[flagged], other_columns(table, self.features)
        scores = pd.DataFrame(
            {
                "prediction": [fraud if flag else legitimate for flag in flagged],
                f"probability:{fraud}": probability,
                "flagged": flagged,
                "rank": pd.Series(probability).rank(method="first", ascending=False).astype(int),
            }
        )
        found = []
        for some in slices(max(len(rows), 1), _ROWS):
            advance(some.start, len(rows))
            found.append(own._reasons(rows.iloc[some], method, output, options.top))
        reasons = pd.concat(found)
        blocks = (
            with_other_columns(others.iloc[some], scores[some].join(reasons)) for some in self._blocks(len(table))
        )

        def page() -> Page:
            if rows.empty:
                raise FedlensError("No row is flagged, so there is nothing to draw. The scores were written.")
            gathered = Gathered(len(some := rows.head(200)))
            gathered.add(0, own.attribute(self.schema.table(some), output=output))
            return self._page(some, gathered, output, f"flagged rows of {path.name}")

        scored = counted(len(table), "row")
        done = f"Scored {scored} and flagged {flagged.sum():,}, from a probability of {own.threshold:.3g}"
        warnings = self.warnings(table) + barred_warnings(barred_cells(reasons), len(table))
        return ExplainedFile(blocks, done, page, warnings=lambda: warnings)

    def _reasons(self, rows: pd.DataFrame, method: str, output: Output, top: int | None) -> pd.DataFrame:
        table = self.schema.table(rows)
        found = self.lime(table, output) if method == "lime" else self.attribute(table, output=output)
        values = found.values.reshape(len(rows), len(self.features))
        wording = Wording(self.schema)
        words = top_reasons(wording, rows, values, [f"the {wording.output(output, 0)}"] * len(rows), 1, top)
        quality = {"local_fit": found.fit} if isinstance(found, LocalFit) else {"base_value": found.base[0]}
        by_feature = {f"{method}:{name}": values[:, index] for index, name in enumerate(self.features)}
        return pd.DataFrame({**words, **quality, **by_feature}, index=rows.index)

"""Explanations as a table: for each row its prediction, its attributions and its top reasons in words."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data import Output, Schema
from fedlens.explain.shapley import Attribution
from fedlens.reading import Table, name_key
from fedlens.reading.cells import typed_labels
from fedlens.reading.table import is_unnamed
from fedlens.tables.wording import Wording

TOP_REASONS = 3


def reasons_table(
    schema: Schema, rows: pd.DataFrame, predicted: Array, attribution: Attribution, output: Output
) -> pd.DataFrame:
    """Where a model has several outputs, a row explains its predicted class."""
    target, wording = schema.target, Wording(schema)
    every, which = np.arange(len(rows)), predicted.argmax(axis=1) if target.outputs > 1 else np.zeros(len(rows), int)
    values, errors = attribution.values[every, :, which], attribution.errors[every, :, which]
    columns: dict[str, Any] = {"prediction": predicted}
    subjects = [wording.output(output, index) for index in range(target.outputs)]
    if classes := typed_labels(target.classes):
        columns = {"prediction": np.array(classes, object)[predicted.argmax(axis=1)].tolist()}
        columns |= {f"probability:{name}": predicted[:, index] for index, name in enumerate(classes)}
        subjects = [f"the {subject}" for subject in subjects]
    columns |= top_reasons(wording, rows, values, [subjects[index] for index in which])
    columns |= {"base_value": attribution.base[which]}
    columns |= {f"shap:{name}": values[:, index] for index, name in enumerate(rows.columns)}
    return pd.DataFrame(columns | ({"standard_error": errors.max(axis=1)} if errors.any() else {}))


def top_reasons(
    wording: Wording, rows: pd.DataFrame, values: Array, subjects: Sequence[str], by: Array | None = None
) -> dict[str, list[str]]:
    """Return the columns `reason_1` and on: the features that are greatest `by` some measure, by default their size.

    Where the dictionary has reasons for customers, those are in `reason_code_1` and on.
    """
    cells, order = rows.to_numpy(object), np.argsort(-(np.abs(values) if by is None else by), axis=1, kind="stable")
    names, sentences, stated = list(rows.columns), {}, {}
    codes = [wording.entries[name].reason for name in names]
    for rank, features in enumerate(order.T[:TOP_REASONS], 1):
        sentences[f"reason_{rank}"] = [
            _reason(wording, names[at], cells[row, at], values[row, at], subjects[row])
            for row, at in enumerate(features)
        ]
        stated[f"reason_code_{rank}"] = [codes[at] if values[row, at] else "" for row, at in enumerate(features)]
    return sentences | stated if any(codes) else sentences


def _reason(wording: Wording, feature: str, cell: object, value: float, what: str) -> str:
    if not value:
        return ""
    size = np.format_float_positional(abs(value), precision=3, unique=False, fractional=False, trim="-")
    fact = f"{wording.label(feature)} is {wording.cell(feature, cell)}"
    return f"{fact}, which {'raises' if value > 0 else 'lowers'} {what} by {size}"


def with_other_columns(table: Table, features: Sequence[str], answers: pd.DataFrame) -> pd.DataFrame:
    """`answers`, after each row's number and the columns that are no features, such as identifiers."""
    known, taken = set(map(name_key, features)), {"row", *answers.columns}
    others = table.frame[[name for name in table.names if name_key(name) not in known]]
    others = others.drop(columns=[name for name in others.columns if is_unnamed(name) and others[name].eq("").all()])
    others = others.rename(columns=lambda name: f"input:{name}" if name in taken else name).reset_index(drop=True)
    return pd.concat([pd.DataFrame({"row": np.arange(1, len(table) + 1)}), others, answers], axis=1)

"""Explanations as a table: for each row its prediction, its attributions and its top reasons in words."""

import numpy as np
import pandas as pd

from fedlens.data.cells import name_key
from fedlens.data.table import Table, is_unnamed
from fedlens.explain.shapley import Attribution
from fedlens.learning.model import Output
from fedlens.methods.tables.result import TableResult
from fedlens.report.words import shown

TOP_REASONS = 3


def reasons_table(result: TableResult, table: Table, attribution: Attribution, output: Output) -> pd.DataFrame:
    """Other columns, such as identifiers, pass through. A multiclass row explains its predicted class."""
    target, predicted = result.schema.target, result.predict(table)
    every = np.arange(len(table))
    which = predicted.argmax(axis=1) if target.task == "multiclass" else np.zeros(len(table), int)
    values, errors = attribution.values[every, :, which], attribution.errors[every, :, which]
    if target.classes:
        classes = np.array(target.classes, object)
        explained = classes[which] if target.task == "multiclass" else classes[which + 1]
        columns = {"prediction": np.array(result.classes, object)[predicted.argmax(axis=1)].tolist()}
        columns |= {f"probability:{name}": predicted[:, index] for index, name in enumerate(target.classes)}
        subjects = [f"the {output.replace('_', '-')} of {name}" for name in explained]
    else:
        columns, subjects = {"prediction": predicted.tolist()}, [target.name] * len(table)
    cells, order = result.readable(table).to_numpy(object), np.argsort(-np.abs(values), axis=1, kind="stable")
    for rank, features in enumerate(order.T[:TOP_REASONS], 1):
        columns[f"reason_{rank}"] = [
            _reason(result.features[feature], cells[row, feature], values[row, feature], subjects[row])
            for row, feature in enumerate(features)
        ]
    columns["base_value"] = attribution.base[which].tolist()
    columns |= {f"shap:{name}": values[:, index] for index, name in enumerate(result.features)}
    if errors.any():
        columns["standard_error"] = errors.max(axis=1)
    return pd.concat([_passed_through(result, table, set(columns)), pd.DataFrame(columns)], axis=1)


def _reason(feature: str, cell: object, value: float, subject: str) -> str:
    if not value:
        return ""
    size = np.format_float_positional(abs(value), precision=3, unique=False, fractional=False, trim="-")
    return f"{feature} is {shown(cell)}, which {'raises' if value > 0 else 'lowers'} {subject} by {size}"


def _passed_through(result: TableResult, table: Table, taken: set[str]) -> pd.DataFrame:
    features = set(map(name_key, result.features))
    others = table.frame[[name for name in table.names if name_key(name) not in features]]
    blank = [name for name in others.columns if is_unnamed(name) and others[name].eq("").all()]
    return (
        others.drop(columns=blank)
        .rename(columns=lambda name: f"input:{name}" if name in taken | {"row"} else name)
        .pipe(_numbered)
    )


def _numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([pd.DataFrame({"row": np.arange(1, len(frame) + 1)}), frame.reset_index(drop=True)], axis=1)

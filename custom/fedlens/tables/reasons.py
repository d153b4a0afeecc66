"""Predictions and explanations as a table: for each row its prediction, its attributions and its top reasons."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from fedlens.arrays import Array
from fedlens.data import Output, Schema
from fedlens.data.targets import Binary
from fedlens.errors import FedlensError, quoted
from fedlens.explain.shapley import Attribution
from fedlens.reading import Table, name_key
from fedlens.reading.cells import typed_labels
from fedlens.reading.table import is_unnamed
from fedlens.report.words import listed
from fedlens.tables.wording import Wording

MOST_REASONS = 4
BARRED = "barred_reasons"
_WITHHELD = "(barred)"


def _decided_classes(schema: Schema, predicted: Array, threshold: float) -> Array:
    return (predicted[:, 1] >= threshold) * 1 if isinstance(schema.target, Binary) else predicted.argmax(axis=1)


def prediction_columns(schema: Schema, predicted: Array, threshold: float) -> dict[str, Any]:
    if not (classes := typed_labels(schema.target.classes)):
        return {"prediction": predicted}
    chosen = np.array(classes, object)[_decided_classes(schema, predicted, threshold)].tolist()
    return {"prediction": chosen} | {f"probability:{name}": predicted[:, at] for at, name in enumerate(classes)}


def reasons_table(
    schema: Schema,
    rows: pd.DataFrame,
    predicted: Array,
    attribution: Attribution,
    output: Output,
    *,
    threshold: float,
    top: int | None,
) -> pd.DataFrame:
    """Where a model has several outputs, a row explains its predicted class.

    A customer is owed the reasons for the decision. So with the dictionary's, features rank by how they support it.
    """
    target, wording = schema.target, Wording(schema)
    every = np.arange(len(rows))
    which = predicted.argmax(axis=1) if target.outputs > 1 else np.zeros(len(rows), int)
    values = attribution.values[every, :, which]
    errors = attribution.errors[every, :, which]
    subjects = [wording.output(output, index) for index in range(target.outputs)]
    towards = None
    if target.classes:
        subjects = [f"the {subject}" for subject in subjects]
        if any(wording.entries[name].reason for name in schema.names):
            towards = np.where(target.outputs > 1, 1, 2 * _decided_classes(schema, predicted, threshold) - 1)
    columns = prediction_columns(schema, predicted, threshold)
    columns |= top_reasons(wording, rows, values, [subjects[index] for index in which], towards, top)
    columns |= {"base_value": attribution.base[which]}
    columns |= {f"shap:{name}": values[:, index] for index, name in enumerate(rows.columns)}
    return pd.DataFrame(columns | ({"standard_error": errors.max(axis=1)} if attribution.sampled else {}))


def top_reasons(
    wording: Wording,
    rows: pd.DataFrame,
    values: Array,
    subjects: Sequence[str],
    towards: Array | int | None = None,
    top: int | None = None,
) -> dict[str, list[str]]:
    """Return the columns `reason_1` and on: those that push a row most `towards` 1 or -1, or by default the largest.

    Features with the same reason in the dictionary count as one. That reason is in `reason_code_1` and on, unless it
    speaks against the decision. One that is barred keeps its place, marked, and its features are in `barred_reasons`.
    """
    if (top or 0) > MOST_REASONS:
        raise FedlensError(f"A row gets at most {MOST_REASONS} reasons. Its other features are in the further columns.")
    entries = [wording.entries[name] for name in rows.columns]
    groups = dict[object, list[int]]()
    for at, entry in enumerate(entries):
        groups.setdefault(entry.reason or at, []).append(at)
    members, cells = list(groups.values()), rows.to_numpy(object)
    sums = np.column_stack([values[:, own].sum(axis=1) for own in members])
    pushes = np.abs(sums) if towards is None else sums * np.reshape(towards, (-1, 1))
    barred = [[entries[at].name for at in own if "barred" in entries[at].roles] for own in members]
    sentences, codes, withheld = {}, {}, [list[str]() for _ in cells]
    for rank, chosen in enumerate(np.argsort(-pushes, axis=1, kind="stable").T[: top or MOST_REASONS], 1):
        sentences[f"reason_{rank}"], codes[f"reason_code_{rank}"] = words, stated = list[str](), list[str]()
        for row, group in enumerate(chosen):
            facts = [(entries[at].name, cells[row, at]) for at in members[group]]
            words.append(_reason(wording, facts, sums[row, group], subjects[row]))
            code = _WITHHELD if barred[group] else entries[members[group][0]].reason or wording.label(facts[0][0])
            stated.append(code if pushes[row, group] > 0 else "")
            withheld[row] += barred[group] if pushes[row, group] > 0 else []
    if any(barred):
        return sentences | codes | {BARRED: ["; ".join(names) for names in withheld]}
    return sentences | codes if any(entry.reason for entry in entries) else sentences


def _reason(wording: Wording, cells: Sequence[tuple[str, object]], value: float, what: str) -> str:
    if not value:
        return ""
    size = np.format_float_positional(abs(value), precision=3, unique=False, fractional=False, trim="-")
    facts = listed([f"{wording.label(name)} is {wording.cell(name, cell)}" for name, cell in cells])
    return f"{facts}, which {'raises' if value > 0 else 'lowers'} {what} by {size}"


def barred_cells(answers: pd.DataFrame) -> list[str]:
    return [names for names in answers[BARRED].fillna("") if names] if BARRED in answers else []


def barred_warnings(found: Sequence[str], rows: int) -> list[str]:
    """`found` are the `barred_cells` of so many rows."""
    if not found:
        return []
    names = quoted(dict.fromkeys(name for names in found for name in names.split("; ")))
    return [
        f"In {len(found):,} of {rows:,} rows, a leading reason is barred from customers: {names}. Its code is "
        f"{_WITHHELD}, and no other reason takes its place. The column {BARRED} names it."
    ]


def other_columns(table: Table, features: Sequence[str]) -> pd.DataFrame:
    """Return the columns that are no features, such as identifiers, indexed by the rows' numbers from 1."""
    known = set(map(name_key, features))
    others = table.frame[[name for name in table.names if name_key(name) not in known]]
    others = others.drop(columns=[name for name in others.columns if is_unnamed(name) and others[name].eq("").all()])
    for name in [name for name in others.columns if others[name].dtype == object]:
        with suppress(pyarrow.ArrowException):  # one type for all blocks, also for one in which the column is blank
            others[name] = pd.arrays.ArrowExtensionArray(pyarrow.array(others[name], from_pandas=True))
    return others.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def with_other_columns(others: pd.DataFrame, answers: pd.DataFrame) -> pd.DataFrame:
    taken = {"row", *answers.columns}
    others = others.rename(columns=lambda name: f"input:{name}" if name in taken else name).reset_index()
    return pd.concat([others, answers.reset_index(drop=True)], axis=1)

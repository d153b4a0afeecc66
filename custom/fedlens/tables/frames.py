"""A user's DataFrame as rows for a model. pandas has already guessed at its cells, and some guesses lose a category."""

import warnings

import pandas as pd

from fedlens.data import Categorical, Schema
from fedlens.errors import FedlensError, quoted
from fedlens.reading import Table
from fedlens.reading.cells import twins
from fedlens.reading.dictionary import FileFacts

_LOST = ("None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan")  # what read_csv turns into NaN
_REMEDY = "Read the file with dtype=str and keep_default_na=False."


def table_from(schema: Schema, rows: pd.DataFrame) -> Table:
    """Give back the category that became NaN, where training had no blanks that NaN could stand for."""
    table, notes = schema.table(rows), []
    for feature in schema.features:
        if not isinstance(feature, Categorical) or feature.name not in table:
            continue
        column = table.column(feature.name)
        if (codes := twins(feature.categories)) and pd.api.types.is_numeric_dtype(column) and column.notna().any():
            raise FedlensError(f"Column '{feature.name}' has numbers, which cannot tell {quoted(codes[:2])}. {_REMEDY}")
        lost = [category for category in feature.categories if category in _LOST]
        if lost and column.isna().any() and not column.isin(lost).any():
            if feature.missing or len(lost) > 1:
                notes.append(f"NaN in '{feature.name}' counts as blank, but may have been {quoted(lost)}. {_REMEDY}")
                warnings.warn(notes[-1], stacklevel=4)
            else:
                table.frame[column.name] = column.astype(object).fillna(lost[0])
    return Table(table.frame, schema.reading, FileFacts(notes=tuple(notes)))

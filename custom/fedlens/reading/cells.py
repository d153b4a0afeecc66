"""What a cell means: a number, a label, or nothing. Cells may be text, or typed as in Parquet and DataFrames."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.reading.words import MISSING, NO, NO_NUMBER, YES

_TRUTH = dict.fromkeys(YES, True) | dict.fromkeys(NO, False)
_NUMBER = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_EXACT_NUMBER = r"-?[0-9]{1,15}(\.[0-9]+)?"  # a longer one may be an identifier, which a float would round
_WHOLE = re.compile(r"[-+]?[0-9]+")
DATE = r"(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{2,4}|[A-Za-z]{3,9} \d+, \d{4}).*"


def key(text: object) -> str:
    """Return the form in which names and labels are compared: letter case and spacing do not count."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split())


def name_key(name: object) -> str:
    return key(str(name).replace("_", " "))


def spelling(cell: object) -> str:
    """Return a label as it is shown. Numbers have one spelling, so that 1, 1.0 and 01 are one label."""
    text = " ".join(unicodedata.normalize("NFC", str(cell)).split())
    if _WHOLE.fullmatch(text) and len(text) < 100:
        return str(int(text))
    return f"{float(text) + 0.0:.15g}" if re.fullmatch(_NUMBER, text) else text


def label_key(cell: object) -> str:
    return key(spelling(cell))


def truth(label: object) -> bool | None:
    """Return what a label such as 1, True or no says; None for any other."""
    return _TRUTH.get(label_key(label))


def meaning_keys(among: Collection[str], labels: Sequence[str]) -> list[str]:
    """Return keys to compare `labels` by. If all that they are compared `among` say yes or no, only that counts."""
    flags = all(truth(label) is not None for label in among)
    return [str(said) if flags and (said := truth(label)) is not None else label_key(label) for label in labels]


def positions(known: Sequence[str], labels: Sequence[str]) -> Array:
    """Return each label's position among the `known` ones, by its spelling or else its meaning; -1 if it has none."""
    by_spelling = {label_key(label): index for index, label in enumerate(known)}
    by_meaning = {meaning: index for index, meaning in enumerate(meaning_keys(known, known))}
    pairs = zip(map(label_key, labels), meaning_keys(known, labels), strict=True)
    return np.array([by_spelling.get(key, by_meaning.get(meaning, -1)) for key, meaning in pairs], int)


def flattened(cell: object) -> object:
    """Write a list as text with | between its entries, and bytes as their text with escapes."""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "|".join(map(str, cell)) if isinstance(cell, list | tuple | dict | np.ndarray) else cell


def typed_labels(labels: Collection[str]) -> list[str] | list[int]:
    """Return the labels as numbers, if all are whole ones."""
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in labels)
    return [int(label) for label in labels] if whole else list(labels)


@dataclass(frozen=True)
class NumberColumn:
    values: Array  # float64, NaN where a cell is missing or is text
    text: Array  # True where a cell is text that is no number and no code for a missing one


def numbers(column: pd.Series, missing: Collection[str] = ()) -> NumberColumn:
    codes = [label_key(code) for code in missing]
    text = np.zeros(len(column), bool)
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(np.float64, na_value=np.nan, copy=True)
    else:
        cells = column.astype("str").fillna("").str.strip()
        values = _plain_numbers(cells)
        if (rest := np.isnan(values)).any():
            which, distinct = pd.factorize(cells[rest])
            formatted = _formatted_numbers(pd.Series(distinct))
            values[rest] = formatted[which]
            text[rest] = (np.isnan(formatted) & ~distinct.str.lower().isin([*NO_NUMBER, *codes]))[which]
    numeric_codes = [float(code) for code in codes if re.fullmatch(_NUMBER, code)]
    values[np.isinf(values) | np.isin(values, numeric_codes)] = np.nan
    return NumberColumn(values, text)


def compacted(column: pd.Series) -> pd.Series:
    """Turn text that is all plain numbers or missing into floats, which take half the room and no more parsing."""
    if pd.api.types.is_string_dtype(column):
        rest = column[~column.str.fullmatch(_EXACT_NUMBER, na=True)]
        if len(rest) < len(column) and pd.Series(rest.unique(), dtype="str").str.lower().isin(MISSING).all():
            return pd.Series(_plain_numbers(column.fillna("")), column.index)
    return column


def _plain_numbers(cells: pd.Series) -> Array:
    parsed = cells.where(cells.str.fullmatch(_NUMBER)).str.removeprefix("+").astype("float64[pyarrow]")
    return parsed.to_numpy(np.float64, na_value=np.nan, copy=True)


def _formatted_numbers(cells: pd.Series) -> Array:
    """Read numbers as spreadsheets show them: $12, 12 €, 12%, −12 and (12)."""
    bare = cells.str.normalize("NFKC").str.replace("[$€£¥%]", "", regex=True).str.replace("−", "-").str.strip()
    bare = bare.str.replace(r"^\(([0-9.]+)\)$", r"-\1", regex=True)
    return np.asarray(_plain_numbers(bare) / np.where(cells.str.endswith("%"), 100, 1))


@dataclass(frozen=True)
class LabelColumn:
    codes: Array  # each row's position in `names`, or -1 where the cell is missing
    names: list[str]

    def mapped(self, by_name: Array, if_missing: float) -> Array:
        """Spread one value for each name over the rows."""
        spread: Array = np.append(by_name, np.asarray(if_missing, by_name.dtype))[self.codes]
        return spread


def labels(column: pd.Series, missing: Collection[str] = ()) -> LabelColumn:
    absent = {*MISSING, *map(label_key, missing)}
    codes, cells = pd.factorize(column)
    spelled = pd.Series([None if label_key(cell) in absent else spelling(cell) for cell in cells], dtype=object)
    merged, names = pd.factorize(spelled)
    return LabelColumn(np.append(merged, -1)[codes], list(names))

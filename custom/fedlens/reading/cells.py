"""What a cell means: a number, a label, or nothing. Cells may be text, or typed as in Parquet and DataFrames."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.reading.dictionary import Entry
from fedlens.reading.words import MISSING, NO, NO_NUMBER, SPSS_MISSING, YES

_TRUTH = dict.fromkeys(YES, True) | dict.fromkeys(NO, False)
_NUMBER = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
CODE = r"-?0[0-9]+(\.[0-9]+)?|-?[0-9]{16,}"
"""A numeral that a number cannot stand for: it has a leading zero, or more digits than a float holds."""
_EXACT_NUMBER = r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?"
_WHOLE = re.compile(r"[-+]?[0-9]+")


def key(text: object) -> str:
    """Return the form in which names and labels are compared: letter case and spacing do not count."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split())


def name_key(name: object) -> str:
    """An underscore is a space, but the fourth in a row is a minus sign, as in REDCap's race____1."""
    return key(str(name).replace("____", " -").replace("_", " "))


def find(name: str, names: Sequence[str]) -> str | None:
    """Return the one of `names` that `name` means: the same but for case and spacing, or a position from 1."""
    match = _by_key(tuple(names)).get(name_key(name))
    if match is None and name.isdecimal() and 1 <= int(name) <= len(names):
        return names[int(name) - 1]
    return match


@lru_cache(maxsize=8)
def _by_key(names: tuple[str, ...]) -> dict[str, str]:
    return {name_key(name): name for name in reversed(names)}


def spelling(cell: object, *, as_code: bool = False) -> str:
    """Return a label as it is shown. Numbers have one spelling, so that 1, 1.0 and 01 are one, unless `as_code`."""
    text = " ".join(unicodedata.normalize("NFC", str(cell)).split())
    if as_code and isinstance(cell, str):
        return text
    if _WHOLE.fullmatch(text) and len(text) < 100:
        return str(int(text))
    return f"{float(text) + 0.0:.15g}" if re.fullmatch(_NUMBER, text) else text


def is_number(label: str) -> bool:
    return bool(re.fullmatch(_NUMBER, label))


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
    """Return each label's position among the `known` ones, or -1.

    It is found by its spelling, or else by its meaning: 2139 is 02139, unless another known label is that number too.
    """
    by_spelling = {key(label): index for index, label in enumerate(known)}
    by_number = {label_key(label): index for index, label in enumerate(known)}
    by_number |= dict.fromkeys(map(label_key, twins(known)), -1)
    by_meaning = {meaning: index for index, meaning in enumerate(meaning_keys(known, known))}
    found = [
        by_spelling.get(key(label), by_number.get(label_key(label), by_meaning.get(meaning, -1)))
        for label, meaning in zip(labels, meaning_keys(known, labels), strict=True)
    ]
    return np.array(found, int)


def twins(labels: Collection[str]) -> list[str]:
    """Return the labels that differ from another only as codes, like 250.0 and 250.00."""
    spellings = Counter(map(label_key, set(map(key, labels))))
    return [label for label in labels if spellings[label_key(label)] > 1]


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
    if pd.api.types.is_timedelta64_dtype(column):
        column = days(column)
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


def days(durations: pd.Series) -> pd.Series:
    return pd.to_timedelta(durations) / pd.Timedelta(days=1)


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


def labels(column: pd.Series, declared: Entry | None = None) -> LabelColumn:
    """A declared code is never missing by its spelling alone, and its label in a cell stands for it."""
    declared = declared or Entry(name="")
    codes, cells = pd.factorize(column)
    texts = [spelling(cell, as_code=declared.keeps_spelling) for cell in cells]
    absent = {*MISSING, SPSS_MISSING} if declared.keeps_spelling else set(MISSING)
    if declared.kind == "categorical" and (listed := list(declared.values)):
        by_label = {key(label): code for code, label in declared.values.items() if label}
        exact = {key(code): code for code in listed}
        texts = [exact.get(key(text)) or by_label.get(key(text), text) for text in texts]
        texts = [text if at < 0 else listed[at] for text, at in zip(texts, positions(listed, texts), strict=True)]
        absent -= exact.keys()
    absent |= set(map(label_key, declared.missing))
    merged, names = pd.factorize(
        pd.Series([None if label_key(text) in absent else text for text in texts], dtype=object)
    )
    return LabelColumn(np.append(merged, -1)[codes], list(names))

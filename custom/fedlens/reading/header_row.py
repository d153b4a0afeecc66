"""Which row of a file is its header. Column names leave the site, so a row of data must never pass for it."""

import re
from collections.abc import Collection, Sequence
from itertools import zip_longest

import numpy as np
import pandas as pd

from fedlens.errors import Refusal, suggestion
from fedlens.reading import cells
from fedlens.reading.settings import Reading
from fedlens.reading.table import is_unnamed
from fedlens.reading.words import DASHES, NO_OUTCOME

_NO_NAMES = (*NO_OUTCOME, "refused")  # above a column of numbers, these are someone's answer
_MEASUREMENT = re.compile(r"[<>≤≥~]=? ?\d|\d+(\.\d+)? ?[a-z]+$")  # as are <5 and 70 kg
_MOST_LABEL_ROWS = 2


def header_row(rows: Sequence[Sequence[str]], reading: Reading, expected: Collection[str]) -> int | None:
    """Find the header among the first `rows`: the one with the `expected` names, or else words above numbers."""
    wanted = {cells.name_key(name) for name in [*expected, *reading.names] if not name.isdigit()}
    keys = [[cells.name_key(cell) for cell in row] for row in rows]
    filled = [sum(map(bool, row)) for row in keys]
    full = [number for number, count in enumerate(filled) if count > 0.5 * np.median(filled)]
    hits = {number: len(wanted.intersection(keys[number])) for number in full}
    if hits and max(hits.values()) > len(reading.names) / 2:
        best = max(hits, key=lambda number: hits[number])
        amid_data = best != full[0] and np.isfinite(cells.numbers(pd.Series(keys[best])).values).any()
        if not amid_data and (not _recurs(keys, best) or _heads_numbers(rows[best], rows[best + 1 :])):
            return best
    if full and not reading.names and _heads_numbers(rows[full[0]], rows[full[0] + 1 :]) and not _recurs(keys, full[0]):
        return full[0]
    if wanted and not reading.names and not all(map(is_unnamed, wanted)):
        name = next(iter(expected))
        hint = suggestion(name, rows[full[0]]) if full else ""
        detail = f"There is no header with '{name}'.{hint} For a file without a header, list its columns in data.names"
        raise Refusal("no_target", name, f"{detail}, or train with the target's position.")
    return None


def label_rows(body: Sequence[Sequence[str]], reading: Reading) -> int:
    """Count the rows of labels or units that come between a header and its data. Surveys' exports have two."""
    count = 0
    while count < _MOST_LABEL_ROWS and len(body) > count + 2 and _labels_the_rest(body[count:], reading):
        count += 1
    return count


def _labels_the_rest(rows: Sequence[Sequence[str]], reading: Reading) -> bool:
    """Such a row has words above the numbers, and none of the categories below it.

    One word alone may be someone's stray answer, so then the row must show a second sign.
    """
    missing = [*_NO_NAMES, *(code for codes in reading.missing.values() for code in codes)]
    missing += [code for entry in reading.dictionary for code in entry.missing]
    numeric = 0
    worded = 0
    dashed = 0
    strange = 0
    own = 0
    for column in _columns(rows):
        parsed = cells.numbers(column.str.replace(",", ""), missing)
        keys = column.map(cells.key)
        first, rest = keys.iloc[0], keys.iloc[1:]
        if np.isfinite(parsed.values[1:]).sum() > parsed.text[1:].sum():
            if np.isfinite(parsed.values[0]) or _MEASUREMENT.match(first):
                return False
            numeric += 1
            worded += parsed.text[0]
            dashed += first in DASHES
        elif parsed.text[0] and rest.eq(first).any():
            return False
        elif parsed.text[0]:
            own += 1
            strange += 2 * rest.nunique() <= len(rest)
    if dashed and not worded:
        return not own
    return 2 * (worded + dashed) >= numeric > 0 and (worded + strange > 1 or not own)


def _columns(rows: Sequence[Sequence[str]]) -> list[pd.Series]:
    return [pd.Series(column, dtype="str") for column in zip_longest(*rows, fillvalue="")]


def _recurs(keys: Sequence[Sequence[str]], number: int) -> bool:
    """Tell whether a quarter or more of the row's words come again down their columns, as labels do."""
    words = [(position, word) for position, word in enumerate(keys[number]) if any(map(str.isalpha, word))]
    others = [row for row in keys if row != keys[number]]
    again = sum(any(row[position : position + 1] == [word] for row in others) for position, word in words)
    return 4 * again >= len(words) > 0


def _heads_numbers(first: Sequence[str], rest: Sequence[Sequence[str]]) -> bool:
    """Tell whether `first` has a word above the columns of numbers, of which there is at least one."""
    parsed = [cells.numbers(column.str.replace(",", ""), _NO_NAMES) for column in _columns([first, *rest])]
    numeric = [column for column in parsed if np.isfinite(column.values[1:]).sum() > column.text[1:].sum()]
    worded = sum(bool(column.text[0]) for column in numeric)
    return 2 * worded >= len(numeric) > 0 and not any(np.isfinite(column.values[0]) for column in numeric)

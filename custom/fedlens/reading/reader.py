"""The one reader of tables, whatever their format."""

import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow

from fedlens.errors import FedlensError, Refusal
from fedlens.reading import cells, typed_files
from fedlens.reading.decimal_marks import lists_choices, rewrite_marks
from fedlens.reading.dictionary import Entry, FileFacts
from fedlens.reading.grids import Grid, Wanted, named, read_grid
from fedlens.reading.settings import Reading
from fedlens.reading.table import Table

_TOTAL = r"(grand )?(totals?|sum|summe|gesamt):?"


def read_table(
    path: Path,
    reading: Reading,
    expected: Collection[str] = (),
    optional: str | None = None,
    *,
    verbatim: bool = False,
    private: bool = False,
) -> Table:
    """Read `path`. The header is the row that holds the `expected` names; `optional` may be absent from data.names.

    `verbatim` keeps all but the `expected` columns as they were, for a file whose identifiers are passed on. If
    `private`, data.decimal binds, so that no row decides how the others read.
    """
    with _named_errors(path):
        wanted = Wanted(reading, expected, optional, as_text=verbatim)
        grid = _read(path, wanted)
        if grid.finished:
            return Table(grid.frame, reading, grid.facts)
        frame = _without_repeats(_data_rows(grid.frame), wanted)
        _refuse_total(frame)
        table = Table(frame, reading, grid.facts)
        keys = set(map(cells.name_key, expected))
        names = [name for name in table.names if not verbatim or cells.name_key(name) in keys]
        return _converted(table, names, grid.separator, verbatim=verbatim, private=private)


def read_text(path: Path, expected: Collection[str]) -> Table:
    """Read a table of words, such as a data dictionary, in which no cell is converted and every row counts."""
    with _named_errors(path):
        grid = _read(path, Wanted(Reading(), expected, as_text=True, every_row=True))
        return Table(_data_rows(grid.frame))


@contextmanager
def _named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(refusal.code, refusal.subject, f"{path}: {refusal}") from None
    except (FileNotFoundError, PermissionError) as error:
        raise Refusal("no_file", detail=f"Cannot open {path}: {error.strerror}.") from None
    except (FedlensError, ValueError, OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise Refusal("unreadable", detail=f"Cannot read {path} as a table: {str(error).rstrip('.')}.") from None


def _read(path: Path, wanted: Wanted) -> Grid:
    if path.is_dir() or path.suffix.lower() in typed_files.PARQUET:
        frame, facts, finished = typed_files.read_parquet(path)
    elif path.suffix.lower() in typed_files.PACKAGES:
        (frame, facts), finished = typed_files.read_package_file(path, wanted.reading), False
    else:
        return read_grid(path, wanted)
    columns = {" ".join(name.split()): entry for name, entry in facts.columns.items()}
    facts = facts.model_copy(update={"columns": columns})
    return Grid(named(frame, [str(name) for name in frame.columns]), facts, finished=finished)


def _converted(table: Table, names: list[str], separator: str, *, verbatim: bool, private: bool) -> Table:
    """Read the numbers in the columns `names`. What is declared, or marked as text by the file, comes first."""
    frame = table.frame
    reading = table.reading
    described = dict(table.facts.columns)
    numeric = []
    may_guess = not verbatim and not (private and reading.decimal)
    for name in names:
        declared = table.declared(name)
        if declared.keeps_spelling:
            continue
        if declared.missing and pd.api.types.is_string_dtype(frame[name]):
            frame[name] = frame[name].mask(frame[name].isin(declared.missing), "")
        if may_guess and not declared.kind and lists_choices(frame[name]):
            described[name] = Entry(name=name, type="text")
        elif declared.kind or table.described(name).type != "text":
            numeric.append(name)
    rewrite_marks(frame, numeric, reading.decimal, separator, binding=private)
    for name in () if verbatim else numeric:
        frame[name] = cells.compacted(frame[name])
        pyarrow.default_memory_pool().release_unused()
    facts: FileFacts = table.facts.model_copy(update={"columns": described})
    return Table(frame, reading, facts)


def _data_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Remove blank rows, and spaces around cells."""
    blank = np.ones(len(frame), bool)
    for position in range(frame.shape[1]):
        if pd.api.types.is_string_dtype(column := frame.iloc[:, position]):
            column = column.str.strip()
            frame.isetitem(position, column.array)
            blank &= (column.isna() | column.eq("")).to_numpy(bool)
        else:
            blank &= column.isna().to_numpy()
    frame = (frame[~blank] if blank.any() else frame).reset_index(drop=True)
    if frame.empty:
        raise FedlensError("it has no rows")
    return frame


def _refuse_total(frame: pd.DataFrame) -> None:
    for _, column in frame.items():
        last = str(column.iloc[-1])
        if re.fullmatch(_TOTAL, last, re.IGNORECASE) and len(frame) > 1 and column.eq(last).sum() == 1:
            raise FedlensError(f"its last row is marked '{last}', and would count as data. Remove it")


def _without_repeats(frame: pd.DataFrame, wanted: Wanted) -> pd.DataFrame:
    """A name may come twice if nothing reads it. A column that is passed on gets a number, and a dropped one goes."""
    keys = pd.Series([cells.name_key(name) for name in frame.columns])
    repeats = keys.groupby(keys).cumcount()
    if not repeats.any():
        return frame
    if wanted.as_text:
        renamed = (repeats > 0) & ~keys.isin(list(map(cells.name_key, wanted.expected)))
        names = pd.Series(frame.columns)
        return frame.set_axis(list(names.mask(renamed, names + " (" + (repeats + 1).astype("str") + ")")), axis=1)
    entries = wanted.reading.entries(list(frame.columns))
    dropped = [cells.name_key(name) for name, entry in entries.items() if "drop" in entry.roles]
    return frame.loc[:, ~((repeats > 0) & keys.isin(dropped)).to_numpy()]

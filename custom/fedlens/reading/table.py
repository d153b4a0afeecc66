"""A table whose columns are found by name, whatever their order, letter case or spacing, and its limits."""

import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
import pandas as pd

from fedlens.arrays import Array, fingerprint
from fedlens.errors import FedlensError, Refusal, suggestion
from fedlens.reading import cells
from fedlens.reading.dictionary import Entry, FileFacts
from fedlens.reading.settings import Reading


def unnamed(position: int) -> str:
    return f"column {position + 1}"


def is_unnamed(name: str) -> bool:
    return bool(re.fullmatch(r"column \d+", name))


class Table:
    """`reading` says what is declared of the columns, and `facts` what their file says of itself."""

    def __init__(self, frame: pd.DataFrame, reading: Reading | None = None, facts: FileFacts | None = None) -> None:
        self.frame = frame.set_axis([str(name) for name in frame.columns], axis=1)
        self.names: list[str] = list(self.frame.columns)
        self.reading, self.facts = reading or Reading(), facts or FileFacts()
        self._by_key: dict[str, str] = {}
        for name in self.names:
            if earlier := self._by_key.get(cells.name_key(name)):
                raise Refusal("repeated_column", detail=_repeated_name(earlier, name))
            self._by_key[cells.name_key(name)] = name
        self._declared = self.reading.entries(self.names)

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, name: str) -> bool:
        return cells.name_key(name) in self._by_key

    def with_rows(self, frame: pd.DataFrame) -> "Table":
        return Table(frame.reset_index(drop=True), self.reading, self.facts)

    def resolve(self, name: str) -> str:
        """Return the table's own name for a column given by name or position."""
        return cells.find(name, self.names) or str(self.column(name).name)

    def column(self, name: str) -> pd.Series:
        if name not in self:
            raise Refusal("no_column", name, f"There is no column '{name}'.{suggestion(name, self.names)}")
        return self.frame[self._by_key[cells.name_key(name)]]

    def declared(self, name: str) -> Entry:
        return self._declared[str(self.column(name).name)]

    def described(self, name: str) -> Entry:
        """Return what the file itself says of a column."""
        return self.facts.columns.get(str(self.column(name).name)) or Entry(name=name)

    @property
    def digest(self) -> str:
        return fingerprint(self.names, self.row_hashes())

    def row_hashes(self) -> Array:
        """Return hashes that are equal for rows that are equal in every column."""
        return np.asarray(pd.util.hash_pandas_object(self.frame, index=False))

    def labels(self, name: str) -> cells.LabelColumn:
        return cells.labels(self.column(name), self.declared(name))

    def parse(self, name: str) -> cells.NumberColumn:
        return cells.numbers(self.column(name), self.declared(name).missing)

    def code_cells(self, name: str) -> Array:
        """Tell which cells are numerals that stand for no quantity, by their spelling or by their type in the file."""
        column = self.column(name)
        if self.described(name).type == "text":
            marked = np.ones(len(column), bool)
        elif pd.api.types.is_integer_dtype(column):
            marked = np.abs(column.to_numpy(np.float64, na_value=0)) >= 1e15
        elif pd.api.types.is_string_dtype(column):
            marked = column.str.fullmatch(cells.CODE, na=False).to_numpy(bool)
        else:
            return np.zeros(len(column), bool)
        return np.asarray(marked & (self.labels(name).codes >= 0)) if marked.any() else marked

    def numbers(self, name: str, *, lenient: bool = False, flag: bool = False) -> Array:
        """Return a numeric column, NaN where missing. Text in it is an error, or if `lenient` counts as missing.

        In a `flag`, yes and no are 1 and 0.
        """
        parsed = self.parse(name)
        values = parsed.values
        if flag and parsed.text.any():
            labels = self.labels(name)
            said = labels.mapped(np.array(list(map(cells.truth, labels.names)), float), np.nan)
            values = np.where(parsed.text, said, values)
        if not lenient and (stray := parsed.text & np.isnan(values)).any():
            row = int(stray.argmax())
            detail = _stray_text(name, cell := str(self.column(name).iloc[row]), row)
            if cell in self.described(name).values.values():
                detail = f"Column '{name}' is read as its labels. For its numbers, set data.types.{name}=numeric."
            raise Refusal("not_numeric", name, detail)
        return values


def _repeated_name(earlier: str, name: str) -> str:
    problem = f"Two columns are called '{name}'"
    if earlier != name:
        problem = f"The columns '{earlier}' and '{name}' differ only in letter case, spaces or underscores"
    return f"{problem}. Rename one of them, or leave both out with {shlex.quote(f'data.drop={name}')}."


def _stray_text(name: str, cell: str, row: int) -> str:
    if cells.name_key(cell) == cells.name_key(name):
        return f"The header comes again in row {row + 1} of the data, as where files were joined. Remove that row."
    missing, categorical = map(shlex.quote, (f"data.missing.{name}={cell}", f"data.types.{name}=categorical"))
    return (
        f"The numeric column '{name}' has '{cell}' in row {row + 1} of the data. Correct it, or set {missing} if it "
        f"means a missing value, or {categorical} if the numbers are codes."
    )


MAX_COLUMNS = 2000
SAMPLE_ROWS = 60
_BATCH_CELLS = 1 << 17


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise FedlensError(f"it has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def filled(row: Sequence[str]) -> bool:
    return any(map(str.strip, row))


def as_frame(rows: Iterable[Sequence[str]], width: int) -> pd.DataFrame:
    """Put together in batches, since a cell takes four times the room as a Python string."""
    remaining, size = iter(rows), max(_BATCH_CELLS // width, 500)
    batches = [pd.DataFrame(batch, dtype="str") for batch in iter(lambda: list(islice(remaining, size)), [])]
    return pd.concat(batches, ignore_index=True)

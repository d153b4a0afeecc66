"""A table whose columns are found by name, whatever their order, letter case or spacing, and its limits."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np
import pandas as pd

from fedlens.arrays import Array, fingerprint
from fedlens.errors import FedlensError, Refusal, suggestion
from fedlens.reading import cells


def unnamed(position: int) -> str:
    return f"column {position + 1}"


def is_unnamed(name: str) -> bool:
    return bool(re.fullmatch(r"column \d+", name))


def find(name: str, names: Sequence[str]) -> str | None:
    """Return the one of `names` that `name` means: the same but for case and spacing, or a position from 1."""
    wanted = cells.name_key(name)
    match = next((candidate for candidate in names if cells.name_key(candidate) == wanted), None)
    if match is None and name.isdecimal() and 1 <= int(name) <= len(names):
        return names[int(name) - 1]
    return match


class Table:
    def __init__(self, frame: pd.DataFrame, missing: Mapping[str, Sequence[str]]) -> None:
        self.frame = frame.set_axis([str(name) for name in frame.columns], axis=1)
        self.names: list[str] = list(self.frame.columns)
        self._by_key: dict[str, str] = {}
        for name in self.names:
            if cells.name_key(name) in self._by_key:
                raise FedlensError(f"Two columns are called '{name}'. Rename one of them.")
            self._by_key[cells.name_key(name)] = name
        self._missing = {find(name, self.names): [*missing.get("*", ()), *codes] for name, codes in missing.items()}
        self._missing_anywhere = missing.get("*", ())

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, name: str) -> bool:
        return cells.name_key(name) in self._by_key

    def resolve(self, name: str) -> str:
        """Return the table's own name for a column given by name or position."""
        return find(name, self.names) or str(self.column(name).name)

    def column(self, name: str) -> pd.Series:
        if name not in self:
            raise Refusal("no_column", name, f"There is no column '{name}'.{suggestion(name, self.names)}")
        return self.frame[self._by_key[cells.name_key(name)]]

    @property
    def digest(self) -> str:
        return fingerprint(self.names, self.row_hashes())

    def row_hashes(self) -> Array:
        """Return hashes that are equal for rows that are equal in every column."""
        return np.asarray(pd.util.hash_pandas_object(self.frame, index=False))

    def labels(self, name: str) -> cells.LabelColumn:
        column = self.column(name)
        return cells.labels(column, self._missing.get(str(column.name), self._missing_anywhere))

    def parse(self, name: str) -> cells.NumberColumn:
        column = self.column(name)
        return cells.numbers(column, self._missing.get(str(column.name), self._missing_anywhere))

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
            raise Refusal("not_numeric", name, _stray_text(name, str(self.column(name).iloc[row]), row))
        return values

    def times(self, name: str) -> Array:
        """Return a column of numbers as it is, or one of ISO 8601 dates as seconds since 1970. NaN where missing."""
        parsed = self.parse(name)
        if not parsed.text.any():
            return parsed.values
        moments = pd.to_datetime(self.column(name).astype("str"), format="ISO8601", utc=True, errors="coerce")
        if (unread := moments.isna().to_numpy() & (parsed.text | np.isfinite(parsed.values))).any():
            cell = self.column(name).iloc[int(unread.argmax())]
            raise Refusal("not_time", name, f"The time column '{name}' has '{cell}'. Write dates as 2024-12-31.")
        return (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()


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

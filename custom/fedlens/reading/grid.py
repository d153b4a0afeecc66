"""A file's cells as they stand, before any row is taken for the header."""

from collections.abc import Iterable, Sequence
from itertools import islice

import pandas as pd

from fedlens.errors import FedlensError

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

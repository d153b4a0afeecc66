"""Writing a table for a user, block by block: as CSV, Parquet or JSON."""

import codecs
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow
import pyarrow.parquet

from fedlens.errors import FedlensError
from fedlens.files import writing

_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise FedlensError(f"Cannot tell a format from {path}. End it in .csv, .parquet or .json.")


def inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


def write_table(frame: pd.DataFrame, path: Path) -> None:
    write_blocks([frame], path)


def write_blocks(blocks: Iterable[pd.DataFrame], path: Path) -> None:
    """There is at least one block, and all have the same columns and types. The file appears only when it is whole."""
    check_suffix(path)
    with writing(path, visible=True) as file:
        _WRITERS[path.suffix.lower()](blocks, file)


def _write_csv(blocks: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    file.write(codecs.BOM_UTF8)  # it is what makes Excel read the file as UTF-8
    for number, block in enumerate(blocks):
        safe = block.apply(lambda column: column if pd.api.types.is_numeric_dtype(column) else column.map(inert))
        file.write(safe.rename(columns=inert).to_csv(index=False, header=not number).encode())


def _write_parquet(blocks: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    tables = (pyarrow.Table.from_pandas(block, preserve_index=False) for block in blocks)
    with pyarrow.parquet.ParquetWriter(file, (first := next(tables)).schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))


def _write_json(blocks: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    file.write(b"[")
    for number, block in enumerate(blocks):
        records = block.to_json(orient="records", force_ascii=False, double_precision=15, date_format="iso", indent=1)
        file.write((("," if number else "") + records[1:-1].rstrip()).encode())
    file.write(b"\n]")


_WRITERS: dict[str, Callable[[Iterable[pd.DataFrame], BinaryIO], None]] = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".json": _write_json,
}

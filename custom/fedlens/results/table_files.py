"""Writing a table for a user: as CSV, Parquet or JSON."""

import re
from pathlib import Path

import pandas as pd

from fedlens.errors import FedlensError
from fedlens.files import write_file

_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet", ".json"):
        raise FedlensError(f"Cannot tell a format from {path}. End it in .csv, .parquet or .json.")


def inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


def write_table(frame: pd.DataFrame, path: Path) -> None:
    check_suffix(path)
    match path.suffix.lower():
        case ".parquet":
            content = frame.to_parquet(index=False)
        case ".json":
            content = frame.to_json(
                orient="records", force_ascii=False, double_precision=15, date_format="iso", indent=1
            ).encode()
        case _:
            safe = frame.apply(lambda column: column if pd.api.types.is_numeric_dtype(column) else column.map(inert))
            # The byte order mark is what makes Excel read the file as UTF-8.
            content = safe.rename(columns=inert).to_csv(index=False).encode("utf-8-sig")
    write_file(path, content)

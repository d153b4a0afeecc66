"""The sheet of an Excel or OpenDocument workbook that holds the table, as text."""

from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import pandas as pd
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fedlens.errors import FedlensError, quoted
from fedlens.reading.cells import name_key
from fedlens.reading.table import SAMPLE_ROWS, as_frame, check_width, filled

SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}


def read_sheet(path: Path, expected: Collection[str]) -> pd.DataFrame:
    """Return the one sheet with an `expected` name among its first rows, or else the only one that is not empty.

    A hidden sheet yields to one that shows.
    """
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            visible = {sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible}
            sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    except CalamineError as error:
        raise FedlensError(f"it is no workbook, or has cells too far apart ({error})") from None
    wanted = set(map(name_key, expected))
    sheets = [sheet for sheet in sheets if any(_rows(sheet))]
    if not sheets:
        raise FedlensError("it has no rows")
    best = max(ranks := [(_rank(sheet, wanted), sheet.name in visible) for sheet in sheets])
    sheet, *others = (sheet for sheet, rank in zip(sheets, ranks, strict=True) if rank == best)
    if others:
        listed = quoted(one.name for one in (sheet, *others))
        raise FedlensError(f"each of the sheets {listed} could be the table. Save the right one by itself")
    check_width(_width(sheet))
    return as_frame(_rows(sheet), _width(sheet))


def _rank(sheet: CalamineSheet, wanted: set[str]) -> int:
    """Return 2 if a `wanted` name is in the first full row, 1 if it is further down, as in a codebook, else 0."""
    rows = [set(map(name_key, row)) - {""} for row in islice(_rows(sheet), SAMPLE_ROWS)]
    first = next(row for row in rows if 2 * len(row) > max(map(len, rows)))
    return bool(wanted & first) + any(wanted & row for row in rows) if _width(sheet) > 1 else 0


def _width(sheet: CalamineSheet) -> int:
    return sheet.end[1] + 1 if sheet.end else 0


def _rows(sheet: CalamineSheet) -> Iterator[list[str]]:
    """Empty columns on the left are kept, so that a column's position is the one that Excel shows."""
    margin = [""] * (_width(sheet) - sheet.width)
    return filter(filled, (margin + list(map(_text, row)) for row in sheet.iter_rows()))


def _text(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

"""The sheet of an Excel or OpenDocument workbook that holds the table, as text."""

from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

import pandas as pd
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from fedlens.data.cells import name_key
from fedlens.data.grid import SAMPLE_ROWS, as_frame, check_width, filled
from fedlens.errors import FedlensError

SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}


def read_sheet(path: Path, expected: Collection[str]) -> pd.DataFrame:
    """The one sheet that has an `expected` name among its first rows, or else the only one with anything in it."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    except CalamineError as error:
        raise FedlensError(f"it is no workbook, or has cells too far apart ({error})") from None
    wanted, sheets = set(map(name_key, expected)), [sheet for sheet in sheets if any(_rows(sheet))]
    if not sheets:
        raise FedlensError("it has no rows")
    matching = [
        sheet
        for sheet in sheets
        if _width(sheet) > 1 and wanted.intersection(map(name_key, chain(*islice(_rows(sheet), SAMPLE_ROWS))))
    ]
    sheet, *others = matching or sheets
    if others:
        raise FedlensError(f"{1 + len(others)} of its sheets could be the table. Save that sheet by itself")
    check_width(_width(sheet))
    return as_frame(_rows(sheet), _width(sheet))


def _width(sheet: CalamineSheet) -> int:
    return sheet.end[1] + 1 if sheet.end else 0


def _rows(sheet: CalamineSheet) -> Iterator[list[str]]:
    """Empty columns on the left are kept, so that a column's position is the one that Excel shows."""
    margin = [""] * (_width(sheet) - sheet.width)
    return filter(filled, (margin + list(map(_text, row)) for row in sheet.iter_rows()))


def _text(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

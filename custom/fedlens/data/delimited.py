"""Delimited text as a grid of cells: its separator, and the marks in its numbers."""

import csv
import io
from collections import Counter
from itertools import islice

import pandas as pd
import pyarrow
import pyarrow.csv

from fedlens.errors import FedlensError, Refusal

SAMPLE_ROWS = 60
_SEPARATORS = "\t;|, "
_SIGNS = r"[-+−$€£¥( ]*"
_UNITS = r"([eE][-+]?\d+)?[ %€£)]*"
_GROUPING = "[ '’\u00a0\u202f]"


def _filled(row: list[str]) -> bool:
    return any(cell.strip() for cell in row)


def sample(text: str) -> tuple[str, list[tuple[list[str], int]]]:
    """The separator that cuts the first rows most evenly, and those rows, each with the offset at which it ends."""
    best: tuple[tuple[bool, int], str, list[tuple[list[str], int]]] | None = None
    for separator in _SEPARATORS:
        stream = io.StringIO(text[:5_000_000], newline="")
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=separator != "\t")
        try:
            rows = [(row, stream.tell()) for row in islice(filter(_filled, reader), SAMPLE_ROWS)]
        except csv.Error:
            continue
        width, count = Counter(len(row) for row, _ in rows).most_common(1)[0] if rows else (0, 0)
        # A later separator must do clearly better: decimal commas and spaces also cut rows evenly.
        score = (width > 1, count)
        if best is None or score[0] > best[0][0] or (score[0] and count > 2 * best[0][1]):
            best = score, separator, rows
    if best is None:
        raise FedlensError("a quotation mark is never closed")
    return best[1], best[2]


def grid(text: str, separator: str, width: int, lines_before: int) -> pd.DataFrame:
    """All rows of `text`, as text. A row with another number of cells is an error, unless it is blank."""
    ragged = []

    def skip_blank(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(separator + ' \t"\x1a'):
            return "skip"
        ragged.append(row)
        return "error"

    names = [str(position) for position in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_blank),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.large_string())),
        )
    except pyarrow.ArrowInvalid:
        if not ragged:
            raise
        row = ragged[0]
        raise FedlensError(
            f"the row near line {lines_before + row.number} has {row.actual_columns} cells and the others have "
            f"{width}. Complete or remove it, and put quotation marks around any cell that holds the separator"
        ) from None
    frame: pd.DataFrame = table.to_pandas()
    return frame


def _pattern(grouping: str, decimal: str) -> str:
    whole = rf"([1-9]\d{{0,2}}(({grouping}|{_GROUPING})\d{{3}})+|\d*)"
    return rf"{_SIGNS}{whole}({decimal}\d*)?{_UNITS}"


def with_plain_numbers(frame: pd.DataFrame, decimal: str | None, separator: str) -> pd.DataFrame:
    """Rewrite decimal commas and thousands marks. The whole file is evidence for how 1,234 reads."""
    readings = {}
    for name, column in frame.items():
        if not pd.api.types.is_string_dtype(column):
            continue
        marked = column.str.contains(rf"\d[.,]|[.,]\d|\d{_GROUPING}\d", na=False)
        if marked.any():
            point = marked & column.str.fullmatch(_pattern(",", r"\."), na=False)
            comma = marked & column.str.fullmatch(_pattern(r"\.", ","), na=False)
            if (point | comma).sum() >= 0.5 * marked.sum():
                readings[name] = point, comma
    if decimal is None:
        only_point = sum(int((point & ~comma).sum()) for point, comma in readings.values())
        only_comma = sum(int((comma & ~point).sum()) for point, comma in readings.values())
        decimal = "comma" if only_comma > only_point else "point"
        for name, (point, comma) in readings.items():
            # Without evidence, 1.234 has a decimal point unless the file is separated as decimal-comma files are.
            unclear = frame[name][point & comma & frame[name].str.contains("[.,]" if separator == ";" else ",")]
            if len(unclear) and not only_point and not only_comma:
                detail = f"Column '{name}' has {unclear.iloc[0]}, which reads two ways. "
                raise Refusal("ambiguous_numbers", detail=detail + "Set data.decimal to point or comma.")
    for name, (point, comma) in readings.items():
        cells, fits = frame[name], comma if decimal == "comma" else point
        grouping = f"{_GROUPING}|" + (r"\." if decimal == "comma" else ",")
        if (fits := fits & cells.str.contains(f",|{grouping}", na=False)).any():
            frame[name] = cells.mask(fits, cells.str.replace(grouping, "", regex=True).str.replace(",", "."))
    return frame

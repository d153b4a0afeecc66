"""Delimited text as a grid of cells: its separator, and the marks in its numbers."""

import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import pandas as pd
import pyarrow
import pyarrow.csv

from fedlens.data.cells import name_key
from fedlens.errors import FedlensError, Refusal

SAMPLE_ROWS = 60
_SEPARATORS = "\t;|, "
_NO_NUMBER = ["", "?", "NA", "N/A", "NaN", "nan", "NULL", "null"]
_POINT_ONLY = re.compile(r"\.([0-9]{1,2}|[0-9]{4,})($|[eE])|^-?0\.")
_SIGNS = r"[-+−$€£¥( ]*"
_UNITS = r"([eE][-+]?\d+)?[ %€£)]*"
_GROUPING = "[ '’\u00a0\u202f]"


def _filled(row: list[str]) -> bool:
    return any(cell.strip() for cell in row)


def sample(text: str, expected: Collection[str]) -> tuple[str, list[tuple[list[str], int]]]:
    """The separator that cuts the first rows best, and those rows, each with the offset at which it ends.

    The best one cuts them evenly, and a header with an `expected` name into as many cells.
    """
    best: tuple[tuple[bool, bool], int, str, list[tuple[list[str], int]]] | None = None
    wanted = {name_key(name) for name in expected if not name.isdecimal()}
    for separator in _SEPARATORS:
        stream = io.StringIO(text, newline="")
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=separator != "\t")
        try:
            rows = [(row, stream.tell()) for row in islice(filter(_filled, reader), SAMPLE_ROWS)]
        except csv.Error:
            continue
        width, count = Counter(len(row) for row, _ in rows).most_common(1)[0] if rows else (0, 0)
        named = any(len(row) >= width > 1 and wanted.intersection(map(name_key, row)) for row, _ in rows[:10])
        # A later separator must do clearly better: decimal commas and spaces also cut rows evenly.
        if best is None or ((named, width > 1), count) > (best[0], 1.25 * best[1]):
            best = (named, width > 1), count, separator, rows
    if best is None:
        raise FedlensError("a quotation mark is never closed")
    return best[2], best[3]


@dataclass(frozen=True)
class Body:
    """The rows of a file, after the `skipped` lines that end with its header."""

    open: Callable[[], BinaryIO | gzip.GzipFile]
    encoding: str
    separator: str
    width: int
    skipped: int

    def read(self, types: Mapping[int, Any]) -> pd.DataFrame:
        """Text, but for the columns in `types`. A row with another number of cells is an error, unless it is blank."""
        ragged = []

        def skip_blank(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.strip(self.separator + ' \t"\x1a'):
                return "skip"
            ragged.append(row)
            return "error"

        names = [str(position) for position in range(self.width)]
        kinds = {name: types.get(position, pyarrow.large_string()) for position, name in enumerate(names)}
        reading = {"column_names": names, "skip_rows": self.skipped, "encoding": self.encoding, "block_size": 1 << 23}
        try:
            with self.open() as file:
                table = pyarrow.csv.read_csv(
                    file,
                    pyarrow.csv.ReadOptions(use_threads=False, **reading),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.separator, newlines_in_values=True, invalid_row_handler=skip_blank
                    ),
                    pyarrow.csv.ConvertOptions(column_types=kinds, null_values=_NO_NUMBER),
                )
        except pyarrow.ArrowInvalid as error:
            if ragged:
                raise FedlensError(
                    f"the row near line {ragged[0].number} has {ragged[0].actual_columns} cells and the others have "
                    f"{self.width}. Complete or remove it, and put quotation marks around any cell that holds the "
                    f"separator"
                ) from None
            if "UTF8" in str(error):
                raise FedlensError("it starts as UTF-8 and goes on in another encoding. Set data.encoding") from None
            if not types:
                raise
            return self.read({})  # a column that starts with plain numbers does not go on so
        frame: pd.DataFrame = table.to_pandas(split_blocks=True, self_destruct=True)
        pyarrow.default_memory_pool().release_unused()
        return frame


def plain_columns(rows: Sequence[Sequence[str]], decimal: str | None) -> dict[int, Any]:
    """Types for the columns whose first `rows` are numbers that read one way only. Text takes thrice the room."""
    types = {}
    for position, column in enumerate(zip(*rows, strict=True)):
        filled = [cell for cell in column if cell not in _NO_NUMBER]
        if filled and all(re.fullmatch(r"-?(0|[1-9][0-9]{0,14})", cell) for cell in filled):
            types[position] = pyarrow.int64()
        elif decimal != "comma" and all(
            re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?([eE][-+]?[0-9]+)?", cell) for cell in filled
        ):
            types |= {position: pyarrow.float64()} if any(map(_POINT_ONLY.search, filled)) else {}
    return types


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
        only_point += sum(int((column % 1 > 0).sum()) for _, column in frame.items() if column.dtype == float)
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

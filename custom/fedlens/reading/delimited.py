"""Delimited text as a grid of cells."""

import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import pandas as pd
import pyarrow
import pyarrow.compute
import pyarrow.csv

from fedlens.errors import FedlensError
from fedlens.reading.cells import name_key
from fedlens.reading.table import SAMPLE_ROWS, as_frame, filled
from fedlens.reading.words import MISSING

_SEPARATORS = "\t;|, "
_BLOCK_BYTES = 1 << 23  # each column of a block is converted by itself, so small blocks make a wide file slow
_NULLS = [spelling for word in MISSING for spelling in (word, word.upper())] + ["NaN"]  # pyarrow minds the case
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CODE_START = r"^-?(0[0-9]|[0-9]{16})"
_POINT_ONLY = re.compile(r"\.([0-9]{1,2}|[0-9]{4,})($|[eE])|^-?0\.")
_LINE = re.compile(r"[^\r\n]*(\r\n|[\r\n])|[^\r\n]+")


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in _LINE.finditer(text))


def sample(text: str, expected: Collection[str]) -> tuple[str, list[tuple[list[str], int]]]:
    """Return the separator that cuts the first rows best, and those rows, each with the line on which it ends.

    The best one cuts them evenly, and a header with an `expected` name into as many cells. csv.Sniffer often errs on
    titles and decimal commas, and CleverCSV, which does not, takes a quarter of a minute on 2,000 columns.
    """
    best: tuple[tuple[bool, bool], int, str, list[tuple[list[str], int]]] | None = None
    wanted = {name_key(name) for name in expected if not name.isdecimal()}
    for separator in _SEPARATORS:
        reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=separator != "\t")
        try:
            rows = [(row, reader.line_num) for row in islice(filter(filled, reader), SAMPLE_ROWS)]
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


def is_padded(text: str, lines: int, separator: str) -> bool:
    """Tell whether the first `lines` have spaces that matter to the parser."""
    before_quote = any(re.search(f'[{separator}] +"[^"]', line) for line in islice(_lines(text), lines))
    return separator == " " or (separator != "\t" and before_quote)


def has_row_names(text: str, header: Sequence[str], skipped: int, body: Sequence[Sequence[str]]) -> bool:
    """R's write.table starts each row with its name in quotation marks, and has no cell for that in the header."""
    quoted = all(line.startswith('"') for line in islice(_lines(text), skipped - 1, skipped + 1))
    return quoted and len({row[0] for row in body}) == len(body) and any(any(row[len(header) :]) for row in body)


@dataclass(frozen=True)
class Body:
    """The rows of a file, after the `skipped` lines that end with its header."""

    open: Callable[[], BinaryIO | gzip.GzipFile]
    encoding: str
    separator: str
    width: int
    skipped: int
    padded: bool

    def read(self, types: Mapping[int, Any]) -> pd.DataFrame:
        """Return text, but for the columns in `types`. A row of another length is an error, unless it is blank."""
        frame = as_frame(self._padded_rows(), self.width) if self.padded else self._read(types)
        for _, column in frame.items():
            for row, cell in column[column.str.contains("\n")].items() if pd.api.types.is_string_dtype(column) else ():
                if cell.count(self.separator) == cell.rstrip("\r\n").count("\n") * (self.width - 1) > 1:
                    raise FedlensError(
                        f"a lone quotation mark in row {int(str(row)) + 1} swallows the rows after it. Remove it"
                    )
        return frame

    def _padded_rows(self) -> Iterator[list[str]]:
        """pyarrow takes a space before a quotation mark for text, and each of several spaces for a separator."""
        with self.open() as file:
            lines = islice(io.TextIOWrapper(file, self.encoding, newline=""), self.skipped, None)
            unmarked = (line.lstrip("\ufeff") for line in lines)
            reader = csv.reader(unmarked, delimiter=self.separator, skipinitialspace=True)
            for row in filter(filled, reader):
                if len(row) != self.width:
                    raise self._ragged(self.skipped + reader.line_num, len(row))
                yield row

    def _ragged(self, line: int, cells: int) -> FedlensError:
        return FedlensError(
            f"the row near line {line} has {cells} cells and the others have {self.width}. Complete or remove it, and "
            "put quotation marks around any cell that holds the separator"
        )

    def _read(self, types: Mapping[int, Any]) -> pd.DataFrame:
        """Convert block by block. Where a column starts with plain numbers and does not go on so, read again."""
        blocks, not_plain = [], set[int]()
        for block in self._blocks():
            columns = block.columns
            for position in types.keys() - not_plain:
                columns[position] = _as_numbers(columns[position], types[position])
                if columns[position] is None:
                    not_plain.add(position)
            if not not_plain:
                blocks.append(pyarrow.record_batch(columns, names=block.schema.names))
        if not_plain:
            blocks.clear()
            return self._read({position: kind for position, kind in types.items() if position not in not_plain})
        table, blocks = pyarrow.Table.from_batches(blocks), []
        frame: pd.DataFrame = table.to_pandas(split_blocks=True, self_destruct=True)
        return frame

    def _blocks(self) -> Iterator[pyarrow.RecordBatch]:
        ragged = []

        def skip(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.strip(self.separator + ' \t"\x1a'):
                return "skip"
            ragged.append(row)
            return "error"

        names = [str(position) for position in range(self.width)]
        reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, encoding=self.encoding)
        reading.column_names, reading.skip_rows = names, self.skipped
        parsing = pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True, invalid_row_handler=skip)
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.large_string()))
        try:
            with self.open() as file:
                yield from pyarrow.csv.open_csv(file, reading, parsing, converting)
        except pyarrow.ArrowInvalid as error:
            if ragged:
                raise self._ragged(ragged[0].number, ragged[0].actual_columns) from None
            if "UTF8" in str(error):
                raise FedlensError("it starts as UTF-8 and goes on in another encoding. Save it as UTF-8") from None
            raise


def _as_numbers(cells: pyarrow.Array, kind: pyarrow.DataType) -> pyarrow.Array | None:
    """Return None if a cell is no plain number, or is a code."""
    if pyarrow.compute.any(pyarrow.compute.match_substring_regex(cells, _CODE_START)).as_py():
        return None
    missing = pyarrow.compute.is_in(cells, pyarrow.array(_NULLS, cells.type))
    try:
        return (pyarrow.compute.if_else(missing, None, cells) if missing.true_count else cells).cast(kind)
    except pyarrow.ArrowInvalid:
        return None


def plain_columns(rows: Sequence[Sequence[str]], decimal: str | None) -> dict[int, Any]:
    """Return types for the columns whose first `rows` are unambiguous numbers. Text takes three times the room."""
    types = {}
    for position, column in enumerate(zip(*rows, strict=True)):
        cells = [cell for cell in column if cell not in _NULLS]
        if cells and all(re.fullmatch(r"-?(0|[1-9][0-9]{0,14})", cell) for cell in cells):
            types[position] = pyarrow.int64()
        elif decimal != "comma" and all(map(_DECIMAL.fullmatch, cells)) and any(map(_POINT_ONLY.search, cells)):
            types[position] = pyarrow.float64()
    return types

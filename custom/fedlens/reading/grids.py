"""Files that are a grid of text, in which the header has to be found: delimited text, its gzip, and workbooks."""

import codecs
import gzip
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import charset_normalizer
import pandas as pd

from fedlens.errors import FedlensError, Refusal, quoted
from fedlens.reading import delimited, workbooks
from fedlens.reading.dictionary import FileFacts
from fedlens.reading.header_row import header_row, label_rows
from fedlens.reading.settings import Reading
from fedlens.reading.table import SAMPLE_ROWS, check_width, unnamed

_FIRST_BYTES = 1 << 23
_UNICODE, _LEGACY = ["utf_8", "utf_16"], "cp1252"

Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Wanted:
    reading: Reading
    expected: Collection[str]  # the names by which the header is known
    optional: str | None = None  # one of data.names that the file may lack
    as_text: bool = False  # no column is converted while it is read
    every_row: bool = False  # no row below the header is taken for a second header


@dataclass(frozen=True)
class Grid:
    frame: pd.DataFrame
    facts: FileFacts
    separator: str = ""
    finished: bool = False  # its cells were converted before it was stored


def read_grid(path: Path, wanted: Wanted) -> Grid:
    if path.suffix.lower() not in workbooks.SUFFIXES:
        return _read_delimited(path, wanted)
    frame = workbooks.read_sheet(path, wanted.expected)
    rows = frame.head(SAMPLE_ROWS).to_numpy().tolist()
    header, first = _layout(rows, wanted)
    frame = frame.iloc[first:]
    names = _given_names(frame, wanted) if header is None else rows[header]
    return Grid(named(frame, names), FileFacts(notes=_skipped_rows(rows, header, first)))


def _read_delimited(path: Path, wanted: Wanted) -> Grid:
    def opened() -> BinaryIO | gzip.GzipFile:
        return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")

    reading = wanted.reading
    with opened() as file:
        text, encoding = _first_text(file.read(_FIRST_BYTES), reading)
    separator, sampled = delimited.sample(text, wanted.expected)
    if not (rows := [row for row, _ in sampled]):
        raise FedlensError("it has no rows")
    check_width(max(map(len, rows)))
    header, first = _layout(rows, wanted)
    if not (body := rows[first:]):
        raise FedlensError("it has no rows")
    width = Counter(map(len, body)).most_common(1)[0][0]
    one_short = header is not None and width == len(rows[header]) + 1
    if header is not None and one_short and delimited.has_row_names(text, rows[header], sampled[header][1], body):
        rows[header].insert(0, "")
    types = {}
    if not wanted.as_text:
        names = _tidied([*(reading.names if header is None else rows[header]), *[""] * width][:width])
        declared = reading.entries(names)
        plain = delimited.plain_columns([row for row in body if len(row) == width], reading.decimal)
        types = {position: kind for position, kind in plain.items() if not declared[names[position]].keeps_spelling}
    skipped = sampled[first - 1][1] if first else 0
    padded = delimited.is_padded(text, sampled[-1][1], separator)
    frame = delimited.Body(opened, encoding, separator, width, skipped, padded).read(types)
    facts = FileFacts(
        notes=_skipped_rows(rows, header, first), assumed_encoding=encoding == _LEGACY and not reading.encoding
    )
    return Grid(named(frame, _given_names(frame, wanted) if header is None else rows[header]), facts, separator)


def _layout(rows: Rows, wanted: Wanted) -> tuple[int | None, int]:
    """Return the header's row, if there is one, and the first row of data."""
    header = header_row(rows, wanted.reading, wanted.expected)
    if header is None:
        return None, 0
    return header, header + 1 + (0 if wanted.every_row else label_rows(rows[header + 1 :], wanted.reading))


def _skipped_rows(rows: Rows, header: int | None, first: int) -> tuple[str, ...]:
    skipped = [] if header is None else rows[header + 1 : first]
    examples = (quoted([cell for cell in row if cell.strip()][:3]) for row in skipped)
    return tuple(f"The row with {cells} is read as part of the header, and not as data." for cells in examples)


def _first_text(content: bytes, reading: Reading) -> tuple[str, str]:
    """Return the start of a file as text, and its encoding. The setting is for all sites, so Unicode comes first."""
    if len(content) == _FIRST_BYTES:  # end at a line's end, and so not inside a character
        big_endian = content.startswith(codecs.BOM_UTF16_BE) or reading.encoding == "utf-16-be"
        content = content[: content.rfind(b"\n") - big_endian]
    encodings = [*_UNICODE, reading.encoding or _LEGACY]
    if reading.encoding and b"\0" in content:
        encodings = [reading.encoding]
    readings = charset_normalizer.from_bytes(content, cp_isolation=encodings, threshold=1.0)
    decoded = min(readings, key=lambda one: one.encoding not in _UNICODE, default=None)
    if decoded is None or "\0" in (text := str(decoded)):
        raise FedlensError(
            "it is not text in a known encoding. Save it as CSV in UTF-8, or set data.encoding, such as cp1251 or, for "
            "UTF-16 without a byte order mark, utf-16-le"
        )
    return text, decoded.encoding


def _given_names(frame: pd.DataFrame, wanted: Wanted) -> Sequence[str]:
    names = list(wanted.reading.names)
    used = max((index + 1 for index, (_, column) in enumerate(frame.items()) if column.ne("").any()), default=0)
    if wanted.optional in names and frame.shape[1] == len(names) - 1:
        return [name for name in names if name != wanted.optional]
    if names and not used <= len(names) <= frame.shape[1]:
        raise Refusal("wrong_names", detail=f"The file has {used} columns and data.names has {len(names)}.")
    return names or [""] * frame.shape[1]


def named(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    check_width(len(names))
    width = frame.shape[1]
    surplus_cells = frame.iloc[:, len(names) :].ne("").any(axis=None)
    if surplus_cells or any(name.strip() for name in names[width:]):
        raise FedlensError(f"its header has {len(names)} cells and its rows have {width}")
    if width != len(names):
        frame = frame.set_axis(range(width), axis=1).reindex(columns=range(len(names)), fill_value="")
    return frame.set_axis(_tidied(names), axis=1)


def _tidied(names: Sequence[str]) -> list[str]:
    return [" ".join(name.split()) or unnamed(index) for index, name in enumerate(names)]

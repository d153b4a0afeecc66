"""The one reader of tables: CSV and other delimited text, gzip, workbooks and Parquet."""

import codecs
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow.parquet

from fedlens.errors import FedlensError, Refusal
from fedlens.reading import cells, delimited, workbooks
from fedlens.reading.decimal_marks import rewrite_marks
from fedlens.reading.header_row import header_row
from fedlens.reading.settings import Reading
from fedlens.reading.table import SAMPLE_ROWS, Table, check_width, unnamed

_FIRST_BYTES = 1 << 23
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# One missing cell would otherwise turn them into floats, which merges long identifiers.
_LONG_INTEGERS = {pyarrow.int64(): pd.Int64Dtype(), pyarrow.uint64(): pd.UInt64Dtype()}
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)


def read_table(
    path: Path,
    reading: Reading,
    expected: Collection[str] = (),
    optional: str | None = None,
    *,
    verbatim: bool = False,
    private: bool = False,
) -> Table:
    """Read `path`. The header is the row that holds the `expected` names; `optional` may be absent from data.names.

    `verbatim` keeps all but the `expected` columns as they were, for a file whose identifiers are passed on. If
    `private`, data.decimal binds, so that no row decides how the others read.
    """
    try:
        frame, separator = _read(path, reading, expected, optional, verbatim)
        frame, wanted = Table(_data_rows(frame), {}).frame, set(map(cells.name_key, expected))
        names = [name for name in frame.columns if not verbatim or cells.name_key(name) in wanted]
        rewrite_marks(frame, names, reading.decimal, separator, binding=private)
        for name in () if verbatim else names:
            frame[name] = cells.compacted(frame[name])
            pyarrow.default_memory_pool().release_unused()
        return Table(frame, reading.missing)
    except Refusal as refusal:
        raise Refusal(refusal.code, refusal.subject, f"{path}: {refusal}") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise Refusal("no_file", detail=f"Cannot open {path}: {error.strerror}.") from None
    except (FedlensError, ValueError, OSError, EOFError, zlib.error) as error:
        raise Refusal("unreadable", detail=f"Cannot read {path} as a table: {str(error).rstrip('.')}.") from None


def _data_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Remove blank rows, and spaces around cells."""
    blank = np.ones(len(frame), bool)
    for position in range(frame.shape[1]):
        if pd.api.types.is_string_dtype(column := frame.iloc[:, position]):
            column = column.str.strip()
            frame.isetitem(position, column.array)
            blank &= (column.isna() | column.eq("")).to_numpy(bool)
        else:
            blank &= column.isna().to_numpy()
    frame = (frame[~blank] if blank.any() else frame).reset_index(drop=True)
    if frame.empty:
        raise FedlensError("it has no rows")
    for _, column in frame.items():
        if _TOTAL.fullmatch(last := str(column.iloc[-1])) and len(frame) > 1 and column.eq(last).sum() == 1:
            raise FedlensError(f"its last row is marked '{last}', and would count as data. Remove it")
    return frame


def _read(
    path: Path, reading: Reading, expected: Collection[str], optional: str | None, verbatim: bool
) -> tuple[pd.DataFrame, str]:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        frame = _parquet(path)
        frame = frame.reset_index() if any(frame.index.names) else frame
        return _named(frame, [str(name) for name in frame.columns]), ""
    if suffix in workbooks.SUFFIXES:
        frame, separator = workbooks.read_sheet(path, expected), ""
        rows = frame.head(SAMPLE_ROWS).to_numpy().tolist()
        header = header_row(rows, reading, expected)
        frame = frame.iloc[0 if header is None else header + 1 :]
    else:

        def opened() -> BinaryIO | gzip.GzipFile:
            return gzip.open(path) if suffix == ".gz" else path.open("rb")

        with opened() as file:
            text, encoding = _first_text(file.read(_FIRST_BYTES), reading)
        separator, sampled = delimited.sample(text, expected)
        if not (rows := [row for row, _ in sampled]):
            raise FedlensError("it has no rows")
        check_width(max(map(len, rows)))
        header = header_row(rows, reading, expected)
        skipped, body = (0, rows) if header is None else (sampled[header][1], rows[header + 1 :])
        if not body:
            raise FedlensError("it has no rows")
        width = Counter(map(len, body)).most_common(1)[0][0]
        one_short = header is not None and width == len(rows[header]) + 1
        if header is not None and one_short and delimited.has_row_names(text, rows[header], skipped, body):
            rows[header].insert(0, "")
        types = {} if verbatim else delimited.plain_columns([row for row in body if len(row) == width], reading.decimal)
        padded = delimited.is_padded(text, sampled[-1][1], separator)
        frame = delimited.Body(opened, encoding, separator, width, skipped, padded).read(types)
    names = _given_names(frame, reading, optional) if header is None else rows[header]
    return _named(frame, names), separator


def _first_text(content: bytes, reading: Reading) -> tuple[str, str]:
    """Return the start of a file as text, and its encoding."""
    if len(content) == _FIRST_BYTES:  # end at a line's end, and so not inside a character
        content = content[: content.rfind(b"\n") - content.startswith(codecs.BOM_UTF16_BE)]
    encodings = [reading.encoding] if reading.encoding else _ENCODINGS
    decoded = charset_normalizer.from_bytes(content, cp_isolation=encodings, threshold=1.0).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise FedlensError("it is not text in a known encoding. Save it as CSV in UTF-8, or set data.encoding")
    return text, decoded.encoding


def _parquet(path: Path) -> pd.DataFrame:
    with path.open("rb") as content:
        file = pyarrow.parquet.ParquetFile(content)
        check_width(len(file.schema_arrow))
        options = {"split_blocks": True, "self_destruct": True, "types_mapper": _LONG_INTEGERS.get}
        frame: pd.DataFrame = file.read(use_threads=False).to_pandas(**options)
    for name in [name for name, kind in frame.dtypes.items() if pd.api.types.is_object_dtype(kind)]:
        frame[name] = frame[name].map(cells.flattened)
    return frame


def _given_names(frame: pd.DataFrame, reading: Reading, optional: str | None) -> Sequence[str]:
    names = list(reading.names)
    used = max((index + 1 for index, (_, column) in enumerate(frame.items()) if column.ne("").any()), default=0)
    if optional in names and frame.shape[1] == len(names) - 1:
        return [name for name in names if name != optional]
    if names and not used <= len(names) <= frame.shape[1]:
        raise Refusal("wrong_names", detail=f"The file has {used} columns and data.names has {len(names)}.")
    return names or [""] * frame.shape[1]


def _named(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    check_width(len(names))
    width = frame.shape[1]
    surplus_cells = frame.iloc[:, len(names) :].ne("").any(axis=None)
    if surplus_cells or any(name.strip() for name in names[width:]):
        raise FedlensError(f"its header has {len(names)} cells and its rows have {width}")
    if width != len(names):
        frame = frame.set_axis(range(width), axis=1).reindex(columns=range(len(names)), fill_value="")
    return frame.set_axis([" ".join(name.split()) or unnamed(index) for index, name in enumerate(names)], axis=1)

"""Files whose columns have types: Parquet, and those of SPSS, Stata and SAS."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.dataset
import pyarrow.parquet

from fedlens.errors import FedlensError
from fedlens.reading import cells
from fedlens.reading.dictionary import Entry, FileFacts
from fedlens.reading.settings import Reading
from fedlens.reading.table import Table, check_width
from fedlens.reading.words import MISSING

PARQUET = (".parquet", ".pq")
PACKAGES = {".sav": "sav", ".zsav": "sav", ".por": "por", ".dta": "dta", ".sas7bdat": "sas7bdat", ".xpt": "xport"}

_FACTS = b"fedlens.facts"
# One missing cell would otherwise turn them into floats, which merges long identifiers.
_INTEGERS = {pyarrow.int32(): pd.Int32Dtype(), pyarrow.int64(): pd.Int64Dtype(), pyarrow.uint64(): pd.UInt64Dtype()}
_NUMERAL = r"\s*(-?[0-9]+(\.[0-9]+)?)?\s*"


def store_rows(table: Table, path: Path) -> None:
    """Write rows that have been read, so that they are not judged anew as a file of their own."""
    stored = pyarrow.Table.from_pandas(table.frame, preserve_index=False)
    metadata = stored.schema.metadata | {_FACTS: table.facts.model_dump_json().encode()}
    pyarrow.parquet.write_table(stored.replace_schema_metadata(metadata), path)


def read_parquet(path: Path) -> tuple[pd.DataFrame, FileFacts, bool]:
    """Return the cells, the file's facts, and whether `store_rows` wrote it. A folder is read as its partitions."""
    keys: list[str] = []
    if path.is_dir():
        stored, keys = _partitions(path)
    else:
        with path.open("rb") as content:
            file = pyarrow.parquet.ParquetFile(content)
            check_width(len(file.schema_arrow))
            stored = file.read(use_threads=False)
    while any(pyarrow.types.is_struct(field.type) for field in stored.schema):
        stored = stored.flatten()
    schema = stored.schema
    frame = stored.to_pandas(split_blocks=True, self_destruct=True, types_mapper=_INTEGERS.get)
    if own := (schema.metadata or {}).get(_FACTS):
        return frame, FileFacts.model_validate_json(own), True
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    frame, described = frame.reset_index(drop=True), {}
    for position, (name, column) in enumerate(frame.items()):
        if pd.api.types.is_timedelta64_dtype(column):
            frame.isetitem(position, cells.days(column).array)
            described[str(name)] = Entry(name=str(name), unit="days")
        elif pd.api.types.is_object_dtype(column):
            frame.isetitem(position, column.map(cells.flattened).array)
        elif isinstance(column.dtype, pd.CategoricalDtype) and pd.api.types.is_string_dtype(column.cat.categories):
            frame.isetitem(position, column.astype("str").array)
    texts = [field.name for field in schema if _is_text(field.type) and field.name not in keys]
    described |= _numerals_as_text(frame, texts, typed=len(texts) < len(schema) - len(keys))
    lists = [field.name for field in schema if pyarrow.types.is_nested(field.type)]
    return frame, FileFacts(columns=described | {name: Entry(name=name, type="list") for name in lists}), False


def _partitions(folder: Path) -> tuple[pyarrow.Table, list[str]]:
    """Return all files' rows, and the columns that come from folders such as ward=north. Those are read as text."""
    found = pyarrow.dataset.dataset(folder, format="parquet", partitioning="hive")
    if not found.files:
        raise FedlensError("it is a folder without Parquet files")
    schemas = [fragment.physical_schema for fragment in found.get_fragments()]
    schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
    keys = pyarrow.schema([(name, pyarrow.string()) for name in found.schema.names if name not in schema.names])
    check_width(len(schema) + len(keys))
    partitioning = pyarrow.dataset.partitioning(keys, flavor="hive")
    whole = pyarrow.dataset.dataset(folder, pyarrow.unify_schemas([schema, keys]), "parquet", partitioning=partitioning)
    return whole.to_table(), keys.names


def _is_text(kind: pyarrow.DataType) -> bool:
    kind = kind.value_type if pyarrow.types.is_dictionary(kind) else kind
    return kind in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())


def _numerals_as_text(frame: pd.DataFrame, texts: list[str], *, typed: bool) -> dict[str, Entry]:
    """Text that could have been stored as numbers is codes, unless the file is not `typed` and has nothing but text."""
    codes = {}
    for name, column in frame.items():
        if typed and name in texts and pd.api.types.is_string_dtype(column):
            others = column[~column.str.fullmatch(_NUMERAL, na=True)]
            if others.empty and not column.dropna().str.strip().isin(MISSING).all():
                codes[str(name)] = Entry(name=str(name), type="text")
    return codes


def read_package_file(path: Path, reading: Reading) -> tuple[pd.DataFrame, FileFacts]:
    """The file's own missing values are missing. A labelled column gets its labels, since files number them freely."""
    import pyreadstat

    read = getattr(pyreadstat, f"read_{PACKAGES[path.suffix.lower()]}")
    catalogue = path.with_suffix(".sas7bcat")
    options = {"catalog_file": catalogue, "formats_as_category": False} if catalogue.exists() else {}
    path.open("rb").close()  # so that an absent file is reported as others are
    try:
        check_width(read(path, metadataonly=True)[1].number_columns)
        frame, about = read(path, **(options if read is pyreadstat.read_sas7bdat else {}))
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise FedlensError(str(error)) from None
    texts = [name for name, kind in about.readstat_variable_types.items() if kind == "string"]
    frame = frame.infer_objects()
    codes = _numerals_as_text(frame, texts, typed=len(texts) < frame.shape[1])
    declared = reading.entries(list(frame))
    described = {}
    for name in frame.columns:
        labels = about.variable_value_labels.get(name, {})
        values = {cells.spelling(code, as_code=True): str(label) for code, label in labels.items()}
        described[name] = Entry(name=name, label=about.column_names_to_labels.get(name) or "", values=values)
        kind = declared[name].kind
        labelled = kind == "categorical" or (not kind and _labels_a_category(labels, frame[name]))
        if labels and labelled and not declared[name].values:
            frame[name] = _labelled(frame[name], values, declared[name])
        if name in codes or (labels and labelled):
            described[name] = described[name].model_copy(update={"type": "text"})
    return frame, FileFacts(columns=described)


def _labels_a_category(labels: Mapping[Any, str], column: pd.Series) -> bool:
    """Tell the labels of categories, such as 1 and 2, from those of a quantity's special values, such as 98 and 99."""
    counts_up = (0 in labels or 2 in labels) and 1 in labels
    labelled = column.dropna().isin([*labels, ""])
    return bool((counts_up and 2 * labelled.sum() >= len(labelled)) or (column.nunique() > 1 and labelled.all()))


def _labelled(column: pd.Series, values: Mapping[str, str], declared: Entry) -> pd.Series:
    codes = cells.labels(column, Entry(name="", type="categorical", missing=declared.missing))
    names = pd.Series([values.get(code) or code for code in codes.names], dtype=object).to_numpy()
    return pd.Series(codes.mapped(names, float("nan")), dtype="str")

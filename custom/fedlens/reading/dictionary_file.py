"""The data dictionary as a table: one row for each column that it describes."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

import pandas as pd

from fedlens.errors import FedlensError, Refusal, quoted, suggestion
from fedlens.reading.cells import key, name_key, spelling
from fedlens.reading.dictionary import Entry, Role
from fedlens.reading.reader import read_text

HEADINGS = ("name", "label", "unit", "type", "values", "missing", "range", "role", "reason")
_SYNONYMS = {
    "numeric": "numeric number integer int float real decimal continuous count",
    "categorical": "categorical category code factor nominal ordinal binary boolean",
    "text": "text string",
    "date": "date datetime",
    "identifier": "identifier id",
}
_TYPES = {word: kind for kind, words in _SYNONYMS.items() for word in words.split()}
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"[\[(]?\s*({_NUMBER})\s*(?:to|\.\.\.?|[-–,;:|])\s*({_NUMBER})\s*[\])]?")
_EQUALS = re.compile(r"(.*?[^<>!=\s])\s*=\s*(.*)")  # but <=50K is a code
_COMMA = re.compile(r"(-?[\w.]+)[,:]\s+(.*)")  # as REDCap writes them
_NO_NAMES = "The dictionary {} has no heading 'name'. Give that heading to the column with the columns' names."
_MOST_MISSING = 100
_ONE_COLUMN = ("target", "group", "time")


def read_dictionary(path: Path) -> tuple[Entry, ...]:
    try:
        table = read_text(path, ["name"])
    except Refusal as refusal:
        raise FedlensError(_NO_NAMES.format(path) if refusal.code == "no_target" else str(refusal)) from None
    for heading in table.names:
        near = get_close_matches(name_key(heading), [known for known in HEADINGS if known not in table], 1, 0.8)
        if near:
            raise FedlensError(f"The dictionary {path} has a column '{heading}'. Call it '{near[0]}'.")
    columns = {heading: table.column(heading).map(_text) for heading in HEADINGS if heading in table}
    if "name" not in columns:
        raise FedlensError(_NO_NAMES.format(path))
    entries = []
    for row in pd.DataFrame(columns).reindex(columns=HEADINGS, fill_value="").to_dict("records"):
        try:
            entries.append(_entry({str(heading): cell for heading, cell in row.items()}))
        except ValueError as error:
            where = f"'{row['name']}'" if row["name"] else "a row"
            raise FedlensError(f"In the dictionary {path}, {where} {error}.") from None
    rows = Counter(name_key(entry.name) for entry in entries)
    if repeated := [entry.name for entry in entries if rows[name_key(entry.name)] > 1]:
        raise FedlensError(f"The dictionary {path} has several rows for '{repeated[0]}'. Keep one for each column.")
    for role in _ONE_COLUMN:
        if len(holders := [entry.name for entry in entries if role in entry.roles]) > 1:
            raise FedlensError(f"The dictionary {path} gives the role {role} to {quoted(holders)}. Choose one.")
    return tuple(entries)


def _text(cell: object) -> str:
    """An apostrophe that keeps a spreadsheet from running a cell is no part of it."""
    if isinstance(cell, str):
        return re.sub(r"^'(?=[-+=@])", "", cell)
    return "" if cell is None or cell is pd.NA or cell != cell else spelling(cell)


def _entry(row: Mapping[str, str]) -> Entry:
    if not row["name"]:
        raise ValueError("has no name")
    if row["type"] and key(row["type"]) not in _TYPES:
        raise ValueError(f"has the type '{row['type']}'. Use one of {quoted(_SYNONYMS)}")
    roles = re.findall(r"\w+", key(row["role"]))
    for role in roles:
        if role not in get_args(Role):
            hint = suggestion(role, get_args(Role)).rstrip("?") or f" Use one of {quoted(get_args(Role))}"
            raise ValueError(f"has the role '{role}'.{hint}")
    if len(roles) > 1 and not set(roles) <= {"feature", "subgroup", "barred"}:
        raise ValueError(f"has the roles {quoted(roles)}. Only feature, subgroup and barred go together")
    words = {heading: " ".join(row[heading].split()) for heading in ("name", "label", "unit", "reason")}
    values = _codes(row["values"])
    ends = _range(row["range"])
    kind = _TYPES.get(key(row["type"]))
    # Codebooks call a coded answer an integer, as that is how it is stored.
    counts_up = "1" in values and ("0" in values or "2" in values) and (not ends or spelling(ends[1]) in values)
    if counts_up and key(row["type"]) in ("integer", "int"):
        kind = "categorical"
    rest = {"type": kind, "values": values, "missing": _missing(row["missing"]), "range": ends, "roles": roles}
    return Entry.model_validate(words | rest)


def _missing(text: str) -> list[str]:
    """A stretch such as 97-99 stands for its whole numbers."""
    codes = []
    for code in _codes(text):
        if not (ends := re.fullmatch(r"(-?\d+)\s*(?:to|\.\.|[-–])\s*(-?\d+)", code)):
            codes.append(code)
            continue
        low, high = sorted(map(int, ends.groups()))
        if high - low >= _MOST_MISSING:
            raise ValueError(f"has '{code}' as missing, and the limit for a stretch is {_MOST_MISSING} codes")
        codes += map(str, range(low, high + 1))
    return codes


def _range(text: str) -> tuple[float, float] | None:
    if not text:
        return None
    ends = _RANGE.fullmatch(text.replace("−", "-"))
    if not ends or float(ends[1]) >= float(ends[2]):
        raise ValueError(f"has the range '{text}'. Write it as 0 to 120, with a point for decimals")
    return float(ends[1]), float(ends[2])


def _codes(text: str) -> dict[str, str]:
    """Read codes with or without labels, such as `1=male; 2=female`, or the same as a JSON object or list."""
    if re.match(r'\{\s*"|\[.*\]$', text, re.DOTALL):
        try:
            listed = json.loads(text, parse_int=str, parse_float=str)
        except ValueError as error:
            raise ValueError(f"has codes that are not valid JSON: {error}") from None
        pairs = list(listed.items()) if isinstance(listed, dict) else [(code, "") for code in listed]
    else:
        separator = next((mark for mark in "\n|;" if mark in text), ",")
        items = [item.strip(" \r;|") for item in text.split(separator) if item.strip(" \r;|")]
        form = _COMMA if all(map(_COMMA.fullmatch, items)) else _EQUALS
        pairs = [(pair[1], pair[2]) if (pair := form.fullmatch(item)) else (item, "") for item in items]
    codes = {" ".join(str(code).split()): str(label) for code, label in pairs}
    if len(set(map(key, codes))) < len(pairs):
        raise ValueError(f"has a code twice in '{text}'")
    return codes


def dictionary_table(entries: Sequence[Entry]) -> pd.DataFrame:
    """Return the table that `read_dictionary` reads as these entries."""
    rows = [
        entry.model_dump(include={"name", "label", "unit", "reason"})
        | {
            "type": entry.type or "",
            "values": _written_codes(entry.values),
            "missing": _written_codes(dict.fromkeys(entry.missing, "")),
            "range": " to ".join(map(spelling, entry.range or ())),
            "role": ", ".join(entry.roles),
        }
        for entry in entries
    ]
    return pd.DataFrame(rows, columns=HEADINGS)


def _written_codes(codes: Mapping[str, str]) -> str:
    text = "; ".join(f"{code}={label}" if label else code for code, label in codes.items())
    with suppress(ValueError):
        if _codes(text) == codes:
            return text
    return json.dumps(codes, ensure_ascii=False)

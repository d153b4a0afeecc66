"""Which cells are dates, and the moments that they stand for."""

import re

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.errors import Refusal
from fedlens.reading.table import Table

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY_AND_MONTH = r"^(\d{1,2})[-/. ](\d{1,2})[-/. ](\d{4}|\d{2})(\D.*|)$"
_DATE = "(?i)" + "|".join(
    [
        r"(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/. ](\d{1,2}|[a-z]{3,9})[-/. ]\d{2,4}|[a-z]{3,9} \d+, \d{4}).*",
        rf"\d{{1,2}}{_MONTH}(\d{{4}}|\d{{2}})([: ].*)?|\d{{8}}T\d.*",  # 01JAN2023, and ISO 8601 without dashes
        r"(19|20)\d\d[-/](0[1-9]|1[0-2])|(0?[1-9]|1[0-2])/(19|20)\d\d",
        rf"{_MONTH}[-/ ](\d{{4}}|\d{{2}})|\d{{4}}[-/ ]{_MONTH}",
    ]
)
_EVENTS = "birth|death|admit|admission|discharge|visit|event|chart|start|end"
_DATE_NAME = re.compile(rf"(?<!to )\b(({_EVENTS})?date|datetime|dt|dob|dod|fecha)\b|datum\b")
_SERIALS = 1, 73_051  # a workbook's days, from 1900 to 2100
_RECENT_SERIALS = 36_526, 49_310  # from 2000 to 2035
_SERIAL_OF_1970, _DAY = 25_569, 86_400
_NEARLY_ALL = 0.9
_MANY_DAYS = 30


def date_cells(table: Table, name: str) -> Array:
    """Tell which cells are dates. No cell decides for another, so the counts can take privacy noise."""
    parsed = table.parse(name)
    dates = (_compact_dates(parsed.values) > 0) | (_year_last(parsed.values) > 0)
    if _named_as_date(table, name):
        dates |= (parsed.values >= _RECENT_SERIALS[0] / 4) & (parsed.values < _SERIALS[1])
    if parsed.text.any():
        labels = table.labels(name)
        dates |= labels.mapped(pd.Series(labels.names, dtype="str").str.fullmatch(_DATE).to_numpy(bool), False)
    return np.asarray(dates)


def holds_dates(table: Table, name: str) -> bool:
    """Numbers are dates only if nearly all of them can be. Without a telling name, serials must all be recent days."""
    parsed, dates = table.parse(name), date_cells(table, name)
    numbers = parsed.values[np.isfinite(parsed.values)]
    if len(numbers) <= parsed.text.sum():
        return bool(dates.sum() > parsed.text.sum() / 2)
    recent = _RECENT_SERIALS[0] <= numbers.min() and numbers.max() <= _RECENT_SERIALS[1] and not np.any(numbers % 1)
    return bool(dates.sum() >= _NEARLY_ALL * len(numbers) or (recent and len(np.unique(numbers)) >= _MANY_DAYS))


def times(table: Table, name: str, *, numbers_as_dates: bool = True) -> tuple[Array, bool]:
    """Return dates as seconds since 1970 and other numbers as they are, NaN where missing; and whether it has dates."""
    parsed = table.parse(name)
    values, filled = parsed.values, np.isfinite(parsed.values)
    dated = table.declared(name).type == "date" or date_cells(table, name).sum() >= _NEARLY_ALL * max(filled.sum(), 1)
    if not parsed.text.any() and not (numbers_as_dates and dated):
        return values, False
    which, cells = pd.factorize(_as_text(table, name))
    seconds = np.append(_written_dates(pd.Series(cells, dtype="str"), name, table.reading.date_order), np.nan)[which]
    compact = _compact_dates(values)
    seconds[compact > 0] = _seconds(pd.Series(compact[compact > 0]).astype("str"), "%Y%m%d")
    serials = np.isnan(seconds) & (values >= _SERIALS[0]) & (values < _SERIALS[1])
    if parsed.text.any() and not _named_as_date(table, name):
        serials &= values >= _RECENT_SERIALS[0]
    seconds[serials] = (values[serials] - _SERIAL_OF_1970) * _DAY
    if (unread := np.isnan(seconds) & (parsed.text | filled)).any():
        cell = table.column(name).iloc[int(unread.argmax())]
        advice = f"Write dates as 2024-12-31, or list it in data.missing.{name}."
        raise Refusal("not_time", name, f"The time column '{name}' has '{cell}'. {advice}")
    return seconds, True


def _named_as_date(table: Table, name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).lower()
    return table.declared(name).type == "date" or bool(_DATE_NAME.search(words))


def _year_last(values: Array) -> Array:
    """Return 28082022 as it is, 8.2022 as 8082022, and 0 for any other number."""
    possible = ((values > 1) & (values < 13)) | ((values > 1e6) & (values < 32e6))
    numbers = values[possible]
    digits = np.where(numbers < 13, np.floor(numbers) * 1_000_000 + numbers * 10_000, numbers)
    whole = np.where(np.abs(digits - digits.round()) < 1e-4, digits.round(), 0).astype(int)
    first, second, year = whole // 1_000_000, whole // 10_000 % 100, whole % 10_000
    is_day = (np.minimum(first, second) >= 1) & (np.minimum(first, second) <= 12) & (np.maximum(first, second) <= 31)
    dates = np.zeros(len(values), int)
    dates[possible] = np.where(is_day & (year >= 1900) & (year <= 2100), whole, 0)
    return dates


def _as_text(table: Table, name: str) -> pd.Series:
    """Return the cells that are text, and the numbers that end in their year written with slashes."""
    parsed = table.parse(name)
    cells = table.column(name).astype("str").where(parsed.text)
    last = _year_last(parsed.values)
    digits = pd.Series(last[last > 0], cells.index[last > 0]).astype("str").str.zfill(8)
    written = digits.str[:2] + "/" + digits.str[2:4] + "/" + digits.str[4:]
    return cells.mask(last > 0, written.mask(parsed.values[last > 0] < 13, written.str[3:]))


def _compact_dates(values: Array) -> Array:
    """Return 20241231 as it is, 202412 as its first day, and 0 for any other number."""
    days = np.where((values >= 190_001) & (values <= 210_012), 100 * values + 1, values)
    within = (days >= 19_000_101) & (days <= 21_001_231)
    if not within.any():
        return np.zeros(len(values), int)
    whole = np.where(within & (values % 1 == 0), days, 0).astype(int)
    return np.where(np.isin(whole // 100 % 100, range(1, 13)) & np.isin(whole % 100, range(1, 32)), whole, 0)


def _written_dates(cells: pd.Series, name: str, order: str | None) -> Array:
    cells = cells.where(cells.str.fullmatch(_DATE))
    parts = cells.str.extract(_DAY_AND_MONTH).dropna()
    if len(parts):
        day, month = (0, 1) if _day_first(parts, cells, name, order) else (1, 0)
        year = parts[2].mask(parts[2].str.len() == 2, np.where(parts[2] < "69", "20", "19") + parts[2])
        cells[parts.index] = year + "-" + parts[month].str.zfill(2) + "-" + parts[day].str.zfill(2) + parts[3]
    cells = cells.str.replace(rf"(?i)^(\d{{1,2}}{_MONTH}\d+):", r"\1 ", regex=True)  # SAS's date and time
    cells = cells.str.replace(rf"(?i)^({_MONTH})[-/ ](\d\d)$", r"01-\1-\2", regex=True)  # Excel's month and year
    seconds = _seconds(cells, "ISO8601")
    seconds[np.isnan(seconds)] = _seconds(cells[np.isnan(seconds)], "mixed")
    return seconds


def _day_first(parts: pd.DataFrame, cells: pd.Series, name: str, order: str | None) -> bool:
    """The setting is one for all sites' files, so it yields to what a file shows."""
    first, second, cells = parts[0].astype(int), parts[1].astype(int), cells[parts.index]
    days_first, months_first = bool((first > 12).any()), bool((second > 12).any())
    if days_first and months_first:
        examples = f"'{cells[first > 12].iloc[0]}' and '{cells[second > 12].iloc[0]}'"
        raise Refusal("not_time", name, f"The time column '{name}' has both {examples}. Write dates as 2024-12-31.")
    if not (days_first or months_first or order) and (first != second).any():
        problem = f"The time column '{name}' has '{cells[first != second].iloc[0]}', which reads two ways."
        raise Refusal("ambiguous_dates", name, f"{problem} Set data.date_order to dmy or mdy.")
    return days_first or (not months_first and order == "dmy")


def _seconds(cells: pd.Series, form: str) -> Array:
    moments = pd.to_datetime(cells, format=form, utc=True, errors="coerce")
    return np.array((moments - pd.Timestamp(0, tz="UTC").as_unit("s")).dt.total_seconds(), np.float64)

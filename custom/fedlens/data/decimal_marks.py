"""Decimal commas and thousands marks. Every column of a file is evidence for how its 1,234 reads."""

from collections import Counter
from collections.abc import Collection, Mapping

import pandas as pd

from fedlens.errors import Refusal

_SIGNS = r"[-+−$€£¥( ]*"
_UNITS = r"([eE][-+]?\d+)?[ %€£)]*"
_GROUPING = "[ '’\u00a0\u202f]"
_OTHER = {"point": "comma", "comma": "point"}

_Fits = Mapping[str, pd.Series]
"""By decimal mark: which cells of a column are numbers when read with it."""


def rewrite_marks(frame: pd.DataFrame, names: Collection[str], decimal: str | None, separator: str) -> None:
    """Rewrite the columns `names`, in place, with a decimal point and no thousands mark.

    Without a `separator` the file had real numbers, written with a point here, so only text with a comma is read.
    """
    fits = {name: found for name in names if (found := _fits(frame[name], separator))}
    evidence = _evidence(frame, fits, names if separator else ())
    for name, fit in fits.items():
        mark = _mark_of(frame[name], fit, evidence, decimal, separator)
        frame[name] = _rewritten(frame[name], fit[mark], mark)


def _pattern(grouping: str, decimal: str) -> str:
    whole = rf"([1-9]\d{{0,2}}(({grouping}|{_GROUPING})\d{{3}})+|\d*)"
    return rf"{_SIGNS}{whole}({decimal}\d*)?{_UNITS}"


def _fits(cells: pd.Series, separator: str) -> _Fits | None:
    """None unless the column has marks among digits, and most such cells are numbers."""
    if not pd.api.types.is_string_dtype(cells):
        return None
    marked = cells.str.contains(rf"\d[.,]|[.,]\d|\d{_GROUPING}\d" if separator else r"\d,\d", na=False)
    if not marked.any():
        return None
    point = marked & cells.str.fullmatch(_pattern(",", r"\."), na=False)
    comma = marked & cells.str.fullmatch(_pattern(r"\.", ","), na=False)
    return {"point": point, "comma": comma} if (point | comma).sum() >= 0.5 * marked.sum() else None


def _evidence(frame: pd.DataFrame, fits: Mapping[str, _Fits], parsed: Collection[str]) -> Counter[str]:
    """By mark: the cells that read with it alone. Those of the columns `parsed` may have become floats already."""
    evidence = Counter(point=sum(int((frame[name] % 1 > 0).sum()) for name in parsed if frame[name].dtype == float))
    for name, fit in fits.items():
        evidence["point"] += int((fit["point"] & ~fit["comma"]).sum())
        evidence["comma"] += int((fit["comma"] & ~fit["point"] & frame[name].str.contains(",")).sum())
    return evidence


def _mark_of(cells: pd.Series, fit: _Fits, evidence: Counter[str], decimal: str | None, separator: str) -> str:
    """The column's own cells decide, then the file's, and last `decimal`, which is one setting for all sites' files."""
    own = {mark: int((fit[mark] & ~fit[other]).sum()) for mark, other in _OTHER.items()}
    unclear = cells[fit["point"] & fit["comma"] & cells.str.contains("[.,]", na=False)]
    if unclear.empty:
        return max(own, key=own.__getitem__)
    written = {mark for mark, sign in (("point", "."), ("comma", ",")) if unclear.str.contains(sign, regex=False).any()}
    best = max(_OTHER, key=evidence.__getitem__)
    if written == {"point"} and best == "point" and (separator == "," or (separator != ";" and decimal != "comma")):
        return "point"
    # Real numbers with three decimals are common, so one stray comma must not make thousands of them.
    shown = (
        evidence[best] > (len(unclear) / 5 if best == "comma" else 0) and 5 * evidence[_OTHER[best]] <= evidence[best]
    )
    mark = best if shown and not (separator == "," and best == "comma" and "point" in written) else decimal
    doubt = f"Column '{cells.name}' has {unclear.iloc[0]}, which reads two ways"
    if mark is None:
        raise Refusal("ambiguous_numbers", detail=f"{doubt}. Set data.decimal to this file's mark: point or comma.")
    if (decimal != mark and decimal in written) or own[_OTHER[mark]] > len(unclear) / 5:
        detail = f"{doubt}, and the file's other numbers contradict {'data.decimal' if decimal else 'each other'}."
        raise Refusal("unreadable", detail=f"{detail} Save it with one decimal mark and no thousands mark.")
    return mark


def _rewritten(cells: pd.Series, numbers: pd.Series, mark: str) -> pd.Series:
    grouping = f"{_GROUPING}|" + (r"\." if mark == "comma" else ",")
    marked = numbers & cells.str.contains(f",|{grouping}", na=False)
    return (
        cells.mask(marked, cells.str.replace(grouping, "", regex=True).str.replace(",", ".")) if marked.any() else cells
    )

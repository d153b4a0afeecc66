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
    mark = decimal or max(_OTHER, key=evidence.__getitem__)
    for name, fit in fits.items():
        _refuse_if_unclear(frame[name], fit, mark, None if decimal else evidence, separator)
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


def _refuse_if_unclear(cells: pd.Series, fit: _Fits, mark: str, evidence: Counter[str] | None, separator: str) -> None:
    """There is no `evidence` to doubt where the user has set the mark."""
    # 1.234 has a decimal point, unless the file has decimal commas or is separated as such files are.
    doubted, other = "[.,]" if mark == "comma" or separator == ";" else ",", _OTHER[mark]
    unclear = cells[fit["point"] & fit["comma"] & cells.str.contains(doubted, na=False)]
    # Real numbers with three decimals are common, so one stray comma must not make thousands of them.
    needed = len(unclear) / 5 if mark == "comma" else 0
    weak = evidence is not None and (evidence[mark] <= needed or 5 * evidence[other] > evidence[mark])
    if len(unclear) and (weak or (fit[other] & ~fit[mark]).sum() > len(unclear) / 5):
        detail = f"Column '{cells.name}' has {unclear.iloc[0]}, which reads two ways. "
        raise Refusal("ambiguous_numbers", detail=detail + "Set data.decimal to this file's mark: point or comma.")


def _rewritten(cells: pd.Series, numbers: pd.Series, mark: str) -> pd.Series:
    grouping = f"{_GROUPING}|" + (r"\." if mark == "comma" else ",")
    marked = numbers & cells.str.contains(f",|{grouping}", na=False)
    return (
        cells.mask(marked, cells.str.replace(grouping, "", regex=True).str.replace(",", ".")) if marked.any() else cells
    )

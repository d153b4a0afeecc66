"""Decimal commas and thousands marks. Every column of a file is evidence for how its 1,234 reads."""

from collections import Counter
from collections.abc import Collection, Mapping

import pandas as pd

from fedlens.errors import Refusal

_SIGNS = r"[-+−$€£¥( ]*"
_UNITS = r"([eE][-+]?\d+)?[ %€£)]*"
_GROUPING = "[ '’\u00a0\u202f]"
_SIGN = {"point": ".", "comma": ","}
_CLEARLY = 5  # times as many cells must show one mark as show the other
_THOUSANDS = rf"{_SIGNS}[1-9]\d{{0,2}}(\.\d{{3}})+[ €£)]*"
_FEWEST_CELLS = 30  # in which a pattern is unlikely to be chance
_FEWEST_BARE = 3  # different numbers without a point; one or two may be codes for missing
_OTHER = {"point": "comma", "comma": "point"}

_Readable = Mapping[str, pd.Series]
"""By decimal mark: which cells of a column are numbers when read with it."""


def rewrite_marks(
    frame: pd.DataFrame, names: Collection[str], decimal: str | None, separator: str, *, binding: bool = False
) -> None:
    """Rewrite the columns `names`, in place, with a decimal point and no thousands mark.

    `decimal` is one setting for the files of all sites, so it yields to what a file shows, unless it is `binding`.
    Without a `separator` the file had real numbers, written with a point here, so only text with a comma is read.
    """
    fits = {name: found for name in names if (found := _readable_cells(frame[name], separator))}
    grouped = [] if binding and decimal else [name for name in names if _has_thousands_points(frame[name])]
    fits = {name: fit for name, fit in fits.items() if name not in grouped}
    evidence = _evidence(frame, fits, names if separator else ())
    if decimal and binding:
        mark, doubted = decimal, ""
    else:
        unclear = {
            sign: max([0, *(len(_ambiguous_cells(frame[name], fits[name], sign)) for name in fits)]) for sign in ".,"
        }
        mark, doubted = _choose_mark(evidence, unclear, decimal, separator)
    for name, fit in fits.items():
        _refuse_ambiguity(frame[name], fit, mark, doubted, decimal)
        frame[name] = _rewritten(frame[name], fit[mark], mark)
    for name in grouped:
        if not decimal and evidence["point"] > evidence["comma"]:
            example = frame[name][frame[name].str.contains(".", regex=False, na=False)].iloc[0]
            detail = f"Column '{name}' has {example}, which reads two ways. Set data.decimal to comma if its points "
            raise Refusal("ambiguous_numbers", detail=detail + "mark thousands, or else to point.")
        if decimal != "point" or evidence["comma"] > evidence["point"]:
            frame[name] = _rewritten(frame[name], frame[name].str.fullmatch(_THOUSANDS, na=False), "comma")


def lists_choices(cells: pd.Series) -> bool:
    """Tell whether a column's 1,3 is two answers to one question and no decimal.

    The answers after a comma are then those that also come first, and no cell has an answer twice.
    """
    if not pd.api.types.is_string_dtype(cells) or not cells.str.contains(",", regex=False, na=False).any():
        return False
    distinct = pd.Series(cells.dropna().unique(), dtype="str")
    distinct = distinct[distinct.str.fullmatch(r"[0-9, ]+")]
    if distinct.empty or not distinct.str.fullmatch(r"[1-9]?[0-9](, ?[1-9][0-9]?)*").all():
        return False
    answers = [[int(answer) for answer in cell.split(",")] for cell in distinct]
    first = {cell[0] for cell in answers}
    later = {answer for cell in answers for answer in cell[1:]}
    if any(len(set(cell)) < len(cell) for cell in answers) or later <= {5, 25, 75}:  # halves and quarters
        return False
    return max(map(len, answers)) > 2 or (len(later & first) > len(later) / 2 and len(cells) >= _FEWEST_CELLS)


def _has_thousands_points(cells: pd.Series) -> bool:
    """Tell whether a column shows it by itself: it has 1.234.567, or only the numbers from 1.000 on have a point.

    Decimals are either all written to three places, and then 12 is 12.000, or else some have fewer.
    """
    if not pd.api.types.is_string_dtype(cells):
        return False
    pointed = cells[cells.str.contains(".", regex=False, na=False)]
    pointed = pointed[pointed.str.contains(r"\d")]
    if pointed.empty or not pointed.str.fullmatch(_THOUSANDS).all():
        return False
    padded = len(pointed) >= _FEWEST_CELLS or pointed.str.contains(r"\.\d\d0").any()
    bare = cells[cells.str.fullmatch(r"-?[1-9]\d{0,2}", na=False)]
    return bool((pointed.str.count(r"\.") > 1).any() or (padded and bare.nunique() >= _FEWEST_BARE))


def _choose_mark(
    evidence: Counter[str], unclear: Mapping[str, int], decimal: str | None, separator: str
) -> tuple[str, str]:
    """Return the file's mark, and the signs that are still in doubt where a number such as 1.234 has them.

    `unclear` is, by sign, the most such numbers in one column.
    """
    no_commas = not evidence["comma"] and not unclear[","]
    if separator == "," and (no_commas or (decimal == "point" and unclear["."])):
        return "point", ""
    if decimal:
        shown = _mark_shown(evidence, max(sum(unclear.values()), _CLEARLY))
        return (shown, _SIGN[decimal]) if shown and shown != decimal else (decimal, "")
    if evidence["comma"] > evidence["point"]:
        if not _mark_shown(evidence, sum(unclear.values())):
            return "comma", ".,"
        return "comma", "." if separator == "," else ""
    if _mark_shown(evidence, 0):
        return "point", ""
    # 1.234 has a decimal point, unless the file is separated as those with decimal commas are.
    return "point", ".," if separator == ";" else ","


def _pattern(grouping: str, decimal: str) -> str:
    whole = rf"([1-9]\d{{0,2}}(({grouping}|{_GROUPING})\d{{3}})+|\d*)"
    return rf"{_SIGNS}{whole}({decimal}\d*)?{_UNITS}"


def _readable_cells(cells: pd.Series, separator: str) -> _Readable | None:
    """Return None unless the column has marks among digits, and most such cells are numbers."""
    if not pd.api.types.is_string_dtype(cells):
        return None
    marked = cells.str.contains(rf"\d[.,]|[.,]\d|\d{_GROUPING}\d" if separator else r"\d,\d", na=False)
    if not marked.any():
        return None
    point = marked & cells.str.fullmatch(_pattern(",", r"\."), na=False)
    comma = marked & cells.str.fullmatch(_pattern(r"\.", ","), na=False)
    return {"point": point, "comma": comma} if (point | comma).sum() >= 0.5 * marked.sum() else None


def _evidence(frame: pd.DataFrame, fits: Mapping[str, _Readable], parsed: Collection[str]) -> Counter[str]:
    """Count, by mark, the cells that read with it alone. Those of the columns `parsed` may be floats already."""
    fractions = sum(int((frame[name] % 1 > 0).sum()) for name in parsed if frame[name].dtype == float)
    evidence = Counter(point=fractions, comma=0)
    for name, fit in fits.items():
        evidence["point"] += int((fit["point"] & ~fit["comma"]).sum())
        evidence["comma"] += int((fit["comma"] & ~fit["point"] & frame[name].str.contains(",")).sum())
    return evidence


def _ambiguous_cells(cells: pd.Series, fit: _Readable, signs: str) -> pd.Series:
    either = cells[fit["point"] & fit["comma"]]
    return either[either.str.contains(f"[{signs}]", na=False)]


def _mark_shown(evidence: Counter[str], unclear: int) -> str | None:
    """Numbers with three decimals are common, so a stray cell must not make thousands of the `unclear` ones."""
    (mark, most), (_, fewest) = evidence.most_common()
    return mark if most > unclear / _CLEARLY and most >= _CLEARLY * fewest else None


def _refuse_ambiguity(cells: pd.Series, fit: _Readable, mark: str, doubted: str, decimal: str | None) -> None:
    """Refuse a number that reads two ways, if its sign is among the `doubted` or the column contradicts `mark`."""
    unclear = _ambiguous_cells(cells, fit, ".,")
    contrary = (fit[_OTHER[mark]] & ~fit[mark]).sum()
    doubtful = _ambiguous_cells(cells, fit, doubted) if doubted else unclear[:0]
    if len(doubtful) and not decimal:
        detail = f"Column '{cells.name}' has {doubtful.iloc[0]}, which reads two ways. "
        raise Refusal("ambiguous_numbers", detail=detail + "Set data.decimal to this file's mark: point or comma.")
    if len(doubtful) or (len(unclear) and contrary > len(unclear) / _CLEARLY):
        detail = f"Column '{cells.name}' has {unclear.iloc[0]}, which reads two ways, and other numbers contradict "
        against = "data.decimal" if decimal else "each other"
        raise Refusal("unreadable", detail=f"{detail}{against}. Save the file with one mark, and none for thousands.")


def _rewritten(cells: pd.Series, numbers: pd.Series, mark: str) -> pd.Series:
    grouping = f"{_GROUPING}|" + (r"\." if mark == "comma" else ",")
    marked = numbers & cells.str.contains(f",|{grouping}", na=False)
    if not marked.any():
        return cells
    return cells.mask(marked, cells.str.replace(grouping, "", regex=True).str.replace(",", "."))

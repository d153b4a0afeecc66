"""Table 1: who is in the data."""

import math

from fedlens.report.page import Chapter, Grid
from fedlens.report.words import counted, percent
from fedlens.results.summary import CohortCell, Summary
from fedlens.tables.wording import Wording

_LEVELS, _OPEN_ROWS = 8, 45  # the most categories of a feature, and the longest table that starts open


def _mean(cell: CohortCell, spread: float) -> str:
    """Two or three digits of the `spread` decide the decimals."""
    decimals = max(-math.floor(math.log10(spread / 30 or 1)), 0)
    return f"{cell['mean']:,.{decimals}f} ({cell['sd']:,.{decimals}f})" if "mean" in cell else "–"


def _share(share: float) -> str:
    return percent(share) if share else "–"


def cohort_chapter(summary: Summary, wording: Wording) -> Chapter:
    if not (cohort := summary.get("cohort")):
        return Chapter("Who is in the data")
    target, sizes = summary["target"] or "", [cohort["rows"], *cohort["outcomes"].values()]
    classes = dict(zip(summary["classes"], wording.classes, strict=True))
    headings = [
        "Feature",
        "Everyone",
        *(f"{wording.label(target)}: {classes.get(name, name)}" for name in cohort["outcomes"]),
    ]
    rows = [["Rows", f"{sizes[0]:,}", *(f"{size:,} ({percent(size / sizes[0])})" for size in sizes[1:])]]
    for name, feature in cohort["features"].items():
        cells = [feature["overall"], *feature["by_outcome"].values()]
        shares = feature["overall"].get("shares", {})
        if not shares:
            rows.append([wording.heading(name), *(_mean(cell, cells[0].get("sd", 0)) for cell in cells)])
        for level in sorted(filter(shares.get, shares), key=shares.__getitem__, reverse=True)[:_LEVELS]:
            label = f"{wording.label(name)}: {wording.cell(name, level)}"
            rows.append([label, *(_share(cell["shares"][level]) for cell in cells)])
        if feature["overall"]["missing"]:
            rows.append([f"{wording.label(name)}: missing", *(_share(cell["missing"]) for cell in cells)])
    text = (
        f"Table 1 describes all {counted(cohort['rows'], 'row')}{' that have an outcome' if target else ''}. A number "
        "has its mean and its standard deviation, with values far outside its range drawn in. A category has its share "
        f"of the rows, and a feature shows its {_LEVELS} commonest at most. A dash is none or too few to show."
    )
    return Chapter("Who is in the data", text, Grid(headings, rows, folded="Table 1" if len(rows) > _OPEN_ROWS else ""))

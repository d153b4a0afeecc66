"""The chapter on a regression's coefficients, with its forest plot."""

import math
from collections.abc import Sequence

import numpy as np

from fedlens.data import Categorical, Numeric, Schema
from fedlens.report.drawing import BLUE, GREY, drawing, short
from fedlens.report.page import Chapter, Grid, Plot
from fedlens.report.words import figure, span
from fedlens.results.summary import Coefficient
from fedlens.tables.regression.coefficients import INTERCEPT
from fedlens.tables.wording import Wording

_DRAWN = 30
_LARGEST_EXPONENT = 30.0  # an odds ratio for a unit that is far larger than its column's range says nothing


def coefficients_chapter(schema: Schema, table: Sequence[Coefficient], *, grouped: bool) -> Chapter:
    wording, ratios = Wording(schema), bool(schema.target.classes)
    rows = []
    for one in table:
        cells = [_term(schema, wording, one, 1.0), figure(one["estimate"]), span((one["low"], one["high"]))]
        if ratios:
            shown = one["feature"] != INTERCEPT and max(-one["low"], one["high"]) < _LARGEST_EXPONENT
            ends = (math.exp(one["low"]), math.exp(one["high"])) if shown else None
            cells += [figure(math.exp(one["estimate"]) if shown else None), span(ends)]
        rows.append(cells)
    headings = ["Term", "Coefficient", "95% interval", *(["Odds ratio", "95% interval"] if ratios else [])]
    scale = "log-odds" if ratios else f"“{wording.heading(schema.target.name)}”"
    text = (
        f"Each coefficient is the change in {scale} for one unit of its column, or against the reference category, "
        "with the other columns held fixed. A missing number is compared with the column's mean."
    )
    if grouped:
        text += " The intervals allow for one person's several rows."
    folded = "All coefficients" if len(rows) > _DRAWN else ""
    return Chapter("Coefficients", text, [_forest(schema, wording, table)], Grid(headings, rows, folded=folded))


def _term(schema: Schema, wording: Wording, one: Coefficient, step: float) -> str:
    name, category = one["feature"], one["category"]
    feature = next((feature for feature in schema.features if feature.name == name), None)
    if feature is None:
        words = "Intercept"
    elif category is None:
        words = f"{wording.label(name)}, per {wording.amount(name, step)}"
    else:
        words = f"{wording.label(name)}: {wording.cell(name, category)}"
        words += f" against {wording.cell(name, feature.categories[0])}" if isinstance(feature, Categorical) else ""
    return f"{wording.cell(schema.target.name, one['outcome'])} · {words}" if "outcome" in one else words


def _forest(schema: Schema, wording: Wording, table: Sequence[Coefficient]) -> Plot:
    """A number is drawn for a round step near its standard deviation, so that all terms share one axis."""
    steps = {one.name: _round_step(one) for one in schema.features if isinstance(one, Numeric)}
    terms = [one for one in table if one["feature"] != INTERCEPT]
    surest = np.argsort([-abs(one["estimate"]) / max(one["high"] - one["low"], 1e-300) for one in terms])[:_DRAWN]
    drawn = [
        (one, steps[one["feature"]] if one["category"] is None else 1.0)
        for one in map(terms.__getitem__, sorted(surest))
    ]
    low, estimate, high = np.array([[one["low"], one["estimate"], one["high"]] for one, _ in drawn]).T * [
        step for _, step in drawn
    ]
    if ratios := bool(schema.target.classes):
        low, estimate, high = np.exp(np.clip([low, estimate, high], -_LARGEST_EXPONENT, _LARGEST_EXPONENT))
    with drawing(8, 0.8 + 0.28 * len(drawn)) as canvas:
        canvas.axes.errorbar(estimate, range(len(drawn)), xerr=[estimate - low, high - estimate], fmt="o", color=BLUE)
        canvas.axes.axvline(int(ratios), color=GREY, linewidth=0.8, zorder=0)
        canvas.axes.set_yticks(range(len(drawn)), [short(_term(schema, wording, *term), 52) for term in drawn])
        change = f"change in {short(wording.heading(schema.target.name))}"
        canvas.axes.set(xlabel="odds ratio" if ratios else change, ylim=(len(drawn) - 0.4, -0.6))
        if ratios:
            canvas.axes.set_xscale("log", base=2)
            canvas.axes.xaxis.set_major_formatter("{x:.3g}")
    rest = f" These are the {_DRAWN} clearest of {len(terms)} terms." if len(terms) > _DRAWN else ""
    return Plot(canvas.svg, f"Forest plot, with 95% intervals.{rest}", wide=True)


def _round_step(feature: Numeric) -> float:
    return max(10.0 ** round(math.log10(feature.scale)), float(feature.whole))

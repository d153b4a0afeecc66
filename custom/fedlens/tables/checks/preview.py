"""How the columns are read, in words: for a run's progress, and for `fedlens check`."""

import numpy as np

from fedlens.data import Categorical, Numeric
from fedlens.errors import quoted
from fedlens.progress import Progress
from fedlens.reading import Table
from fedlens.reading.cells import spelling
from fedlens.tables.columns.agreement import Agreement

_SHOWN_CATEGORIES = 12


def announce(progress: Progress, agreement: Agreement) -> None:
    schema, target = agreement.plan.columns, agreement.plan.columns.target
    detail = {
        "binary": f"; the positive class is {quoted(target.classes[-1:])}",
        "multiclass": f"; the classes are {quoted(target.classes)}",
    }.get(target.task, "")
    progress.say(f"The task is {target.task}: '{target.name}' from {len(schema.features)} features{detail}.")
    for name, reason in agreement.set_aside.items():
        progress.say(f"Set aside: '{name}' {reason}.")
    if left_out := agreement.counts.rows.get("without_target"):
        declared = schema.reading.entries([target.name])[target.name].keeps_spelling
        numerals = target.classes and all(map(str.isdecimal, target.classes)) and not declared
        hint = " If it is a count, set task=regression." if numerals else ""
        why = "missing, unclear or a class too rare to name" if target.classes else "missing"
        progress.note(f"Left out: {left_out:,} rows whose '{target.name}' is {why}.{hint}")


def column_readings(agreement: Agreement, table: Table) -> list[dict[str, str]]:
    schema, rows = agreement.plan.columns, []
    readings = {name: f"set aside: it {why}" for name, why in agreement.set_aside.items()}
    readings |= {feature.name: _reading(feature) for feature in schema.features} | {schema.target.name: "the target"}
    for name in table.names:
        numeric = name in agreement.plan.holdout.numeric
        missing = np.isnan(table.numbers(name, lenient=True)) if numeric else table.labels(name).codes < 0
        if name == schema.target.name:  # with the few rows that a run leaves out without a count
            missing = np.isnan(schema.target.values(table, lenient=True))
        rows.append({"Column": name, "Read as": readings[name], "Missing": f"{missing.sum():,}"})
    return rows


def _reading(feature: Numeric | Categorical) -> str:
    if isinstance(feature, Numeric):
        low = 0 if abs(feature.low) < 1e-6 * feature.high else feature.low  # a noised range has no edge at 0
        piles = f", and {' and '.join(map(spelling, feature.piles))} apart" if feature.piles else ""
        return f"{'whole numbers' if feature.whole else 'numbers'}, mostly {low:g} to {feature.high:g}{piles}"
    words = f"categories {quoted(feature.categories[:_SHOWN_CATEGORIES])}"
    more = len(feature.categories) - _SHOWN_CATEGORIES
    return f"{words} and {more} more" if more > 0 else words

"""What in new rows is unlike the rows that a model was trained on."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data import Categorical, Numeric, Schema, Target
from fedlens.data.targets import Binary
from fedlens.errors import FedlensError, quoted
from fedlens.reading import NO_OUTCOME, Table, label_key

_MOST = 0.8  # of the rows; where fewer lie outside a range, only those far outside are named
_FEWEST = 10  # rows, of which most may lie outside a range by chance
_MANY = 20  # rows, which do not all lack a value by chance


def novelties(schema: Schema, table: Table, *, from_outside: bool) -> list[str]:
    """Of a model `from_outside`, only the rows that validated it are known, and it reads cells in its own way."""
    found = list[str | None](table.facts.notes)
    for feature in schema.features:
        if isinstance(feature, Numeric):
            found.append(_range_warning(feature, table))
        else:
            found.append(_unseen_warning(feature, table, from_outside))
        found.append(_blank_warning(feature, table, from_outside))
    return [warning for warning in found if warning]


def refuse_empty_columns(schema: Schema, table: Table) -> None:
    """Many rows that all lack what training always had come from a faulty export."""
    for feature in schema.features if len(table) >= _MANY else ():
        if not feature.missing and _blanks(feature, table).all():
            raise FedlensError(
                f"Column '{feature.name}' is empty in all {len(table):,} rows, and the model was trained on rows that "
                "have it. Fill it in, or train a model without it, with data.drop."
            )


def _blanks(feature: Numeric | Categorical, table: Table) -> Array:
    return np.isnan(feature.values(table)) if isinstance(feature, Numeric) else table.labels(feature.name).codes < 0


def _blank_warning(feature: Numeric | Categorical, table: Table, from_outside: bool) -> str | None:
    if feature.missing or not (rows := _blanks(feature, table).sum()):
        return None
    blank = f"In {rows:,} of {len(table):,} rows, '{feature.name}' is blank, which it was seldom or never"
    if from_outside:
        return f"{blank} in validation."
    taken_for = "an average value" if isinstance(feature, Numeric) else "none of its categories"
    return f"{blank} in training. The model takes it for {taken_for}."


def unknown_classes(target: Target, table: Table) -> list[str]:
    if not target.classes:
        return []
    y, labels = target.values(table), table.labels(target.name)
    labelled = labels.mapped(np.array([label_key(name) not in NO_OUTCOME for name in labels.names], bool), False)
    if (unknown := labelled & np.isnan(y)).any():
        what = "a class that the model does not know"
        return [f"{_rows_sentence(target.name, what, table, unknown)} They are not scored."]
    if isinstance(target, Binary) and target.positive and not np.any(y == 1):
        return [f"No row's '{target.name}' is {quoted(target.positive)}, so all count as negative."]
    return []


def _unseen_warning(feature: Categorical, table: Table, from_outside: bool) -> str | None:
    rows = feature.codes(table) == len(feature.categories)
    if not rows.any():
        return None
    if from_outside:
        return _rows_sentence(feature.name, "a category that was rare or absent in validation", table, rows)
    what = "a category that the model does not know"
    return f"{_rows_sentence(feature.name, what, table, rows)} It counts as a rare one."


def _range_warning(feature: Numeric, table: Table) -> str | None:
    values, (least, most) = feature.measured(feature.values(table)), feature.limits
    rows = (values < feature.low) | (values > feature.high)
    if rows.sum() < max(np.isfinite(values).sum() * _MOST, _FEWEST):
        rows = (values < least) | (values > most)
    what = f"a value well outside the usual {feature.low:g} to {feature.high:g}"
    return f"{_rows_sentence(feature.name, what, table, rows)} Check its unit and decimal mark." if rows.any() else None


def _rows_sentence(name: str, what: str, table: Table, rows: Array) -> str:
    example = table.column(name).iloc[int(rows.argmax())]
    return f"In {rows.sum():,} of {len(table):,} rows, '{name}' has {what}, such as {str(example)!r}."

"""A first data dictionary, from one site's file. It will be public, so it has only what the gate would let pass."""

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data.holdout import count_people, people_by_code
from fedlens.data.labels import united
from fedlens.reading import Entry, Table, cells, find
from fedlens.reading.cells import spelling
from fedlens.reading.dictionary import Role
from fedlens.tables.columns.header import DataSettings
from fedlens.tables.columns.labels import people_in
from fedlens.tables.columns.piles import far_values
from fedlens.tables.columns.profile import names_person, profile
from fedlens.tables.columns.scaling import roundest

_MARGIN = 0.5  # standard deviations by which a range may be wider, since other sites have other extremes


def draft_dictionary(table: Table, data: DataSettings, min_group: int) -> list[Entry]:
    """What is already declared stays. Repeating identifiers of people get the role of the group."""
    distinct_rows = ~pd.Series(table.row_hashes()).duplicated().to_numpy()
    facts = {name: profile(table, name, distinct_rows)[0].facts(name) for name in table.names}
    repeating = (name for name, one in facts.items() if one.identifier and one.repeats and names_person(name))
    group = data.group or next(repeating, None)
    given: dict[Role, str | None] = {"target": data.target, "group": group, "time": data.time}
    roles = {find(name, table.names): (role,) for role, name in given.items() if name}
    persons, entries = people_in(table, group and table.resolve(group)), []
    for name, column in facts.items():
        declared, own = table.declared(name), table.described(name)
        found: dict[str, object] = {"label": declared.label or own.label, "unit": declared.unit or own.unit}
        found["roles"] = roles.get(name, declared.roles)
        is_class = found["roles"] == ("target",) and not column.many_valued
        if is_class and column.numeric and not (column.two_valued or declared.kind):
            pass  # a count or classes: the job decides that from all sites' rows
        elif column.dates and not declared.kind:
            found["type"] = "date"
        elif found["roles"] == ("group",) or (column.identifier and not declared.kind):
            found["type"] = "identifier"
        elif declared.kind == "numeric" or (column.numeric and not (declared.kind or column.few_ids or is_class)):
            found |= _numbers(table, name, persons, min_group)
        elif column.filled and not declared.values and (declared.kind == "categorical" or not column.free_text):
            found |= _categories(table, name, persons, min_group)
        entries.append(declared.model_copy(update=found))
    return entries


def _numbers(table: Table, name: str, persons: Array, min_group: int) -> dict[str, object]:
    """A pile other than zero is taken for a code for missing."""
    values, declared = table.numbers(name, lenient=True), table.declared(name)
    far = far_values(values)
    piles = [spelling(value) for value in far if value and count_people(persons[values == value]) >= min_group]
    kept = np.isfinite(values) & ~np.isin(values, far[far != 0])
    by_person = pd.Series(values[kept]).groupby(persons[kept])
    found: dict[str, object] = {"missing": (*declared.missing, *piles)}
    if by_person.ngroups < 3 * min_group:
        return found
    low = np.sort(by_person.min())[min_group - 1]
    high = np.sort(by_person.max())[-min_group]
    if low == high:
        return found
    margin = _MARGIN * np.clip(values[kept], low, high).std()
    ends = roundest(low - margin, low), roundest(high, high + margin)
    return found | {"type": "numeric", "range": declared.range or ends}


def _categories(table: Table, name: str, persons: Array, min_group: int) -> dict[str, object]:
    labels = cells.labels(table.column(name), table.declared(name).model_copy(update={"type": "categorical"}))
    people = people_by_code(labels.codes + 1, persons, len(labels.names) + 1)[1:]
    common = [label for label, count in zip(labels.names, people, strict=True) if count >= min_group]
    if len(common) < 2 or people[people >= min_group].sum() < people.sum() / 2:
        return {}
    codes = {label: code for code, label in table.described(name).values.items()}
    values = {codes.get(label, label): label if label in codes else "" for label in united({"": {name: common}}, name)}
    return {"type": "categorical", "values": values}

"""Each column's type, or the reason to set it aside, from what is declared and what the evidence shows."""

from collections.abc import Mapping

from fedlens.data.labels import united
from fedlens.errors import FedlensError
from fedlens.reading import truth
from fedlens.tables.columns.evidence import Evidence, Facts
from fedlens.tables.columns.header import DATES, Declared


def agree_on_kinds(
    evidence: Evidence, declared: Declared, facts: Mapping[str, Facts]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return each feature's type, and the reason to set each other column aside."""
    kinds, set_aside, source = {}, dict(declared.set_aside), declared.source
    for name in declared.candidates:
        column, entry = facts[name], declared.entries[name]
        identifier = column.identifier or entry.type == "identifier"
        if name in declared.types:
            kinds[name] = declared.types[name]
        elif not column.filled:
            set_aside[name] = evidence.too_sparse
        elif column.dates and not entry.type:
            set_aside[name] = DATES
        elif identifier and column.repeats and not source.group:
            raise FedlensError(
                f"Column '{name}' looks like an identifier and repeats, so one person's rows could both train and "
                f"score the model. Set data.group={name} to keep them together, or data.drop={name} to ignore it."
            )
        elif identifier:
            set_aside[name] = "is an identifier"
        elif column.free_text and not source.group:
            set_aside[name] = too_varied(name, column, declared)
        else:
            kinds[name] = "numeric" if column.numeric and not (column.few_ids or entry.type) else "categorical"
    if mixed := [name for name in kinds if facts[name].mixed_flag and name not in declared.types]:
        named = evidence.labels(source, mixed)
        kinds |= {name: "categorical" for name in mixed if None not in map(truth, united(named, name))}
    return kinds, set_aside


def kinds_of_a_model(
    wanted: Mapping[str, str], names: list[str], facts: Mapping[str, Facts]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the types that a model wants, and set all else aside. Yes and no stay labels, and count as 1 and 0."""
    kinds = dict(wanted)
    for name, column in ((name, facts[name]) for name in wanted):
        if column.mixed_flag or (column.filled and column.two_valued and not column.numeric):
            kinds[name] = "categorical"
    return kinds, {name: "is not read by the model" for name in names if name not in kinds}


def too_varied(name: str, facts: Facts, declared: Declared) -> str:
    """Return why a column is set aside whose labels are nearly all rare."""
    if name in declared.lists:
        return "holds lists; give their entries columns of their own to use them"
    if facts.coded:
        return (
            "holds numerals with leading zeros or stored as text, which are codes, and most are too rare to name; "
            "data.types makes it numeric, or keeps the common codes as categorical"
        )
    reason = "is an identifier, free text or sparse: most of its values are too rare to name"
    if facts.repeats and not declared.source.group:
        reason += "; some repeat, so set data.group to it if they name people, or else declare it in data.types"
    return reason

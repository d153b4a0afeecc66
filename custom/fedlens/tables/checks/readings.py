"""Warnings about how the columns were read: where that took a guess, or where they belie the dictionary."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from fedlens.data import Categorical, Numeric, Schema
from fedlens.data.labels import Named, united
from fedlens.data.targets import Multiclass
from fedlens.errors import quoted
from fedlens.reading import Entry, positions
from fedlens.reading.cells import numbers, spelling
from fedlens.tables.checks.vocabularies import coding_warnings
from fedlens.tables.columns.evidence import Facts
from fedlens.tables.columns.header import Declared

_EXACT = 1e-6  # a pile's relative width
_SHOWN = 4  # labels in one message


def reading_warnings(
    schema: Schema, declared: Declared, facts: Mapping[str, Facts], named: Named, *, compare_classes: bool
) -> list[str]:
    found, compared, target = list(declared.warnings), [], schema.target
    for feature in schema.features:
        entry = declared.entries[feature.name]
        if isinstance(feature, Numeric):
            found += _number_warnings(feature, entry)
        elif entry.categories:
            found += _unlisted_labels(entry, named)
        else:
            compared.append(feature.name)
            found += _guessed_type(feature, facts[feature.name], named) if not entry.kind else []
            found += _guessed_cells(feature.name, feature.categories, facts[feature.name], gaps=feature.missing)
    if target.classes and target.name in facts:
        found += _guessed_cells(target.name, target.classes, facts[target.name], gaps=True)
    if isinstance(target, Multiclass) and compare_classes:
        compared.append(target.name)
    return [*coding_warnings(named, compared, [name for name in compared if facts[name].two_valued]), *found]


def _number_warnings(feature: Numeric, entry: Entry) -> Iterator[str]:
    name = feature.name
    if feature.piles:
        values, exact = list(map(spelling, feature.piles)), feature.pile_width < _EXACT
        remedy = f"set data.missing.{name}={','.join(values)}" if exact else f"list it in data.missing.{name}"
        yield (
            f"'{name}' is {'exactly' if exact else 'roughly'} {' or '.join(values)} in many rows, far from its other "
            f"values. The model takes that for a state of its own, and no quantity. If it means missing, {remedy}."
        )
    if entry.range:
        (low, high), slack = entry.range, feature.scale / 2  # by which the agreed range may be rounded outwards
        if feature.low < low - slack or feature.high > high + slack:
            yield (
                f"'{name}' runs from {feature.low:g} to {feature.high:g}, beyond the dictionary's {low:g} to {high:g}. "
                "Check its unit and its codes for missing at every site."
            )


def _unlisted_labels(entry: Entry, named: Named) -> Iterator[str]:
    unlisted = {
        site: [label for label in answer[entry.name] if positions(entry.categories, [label])[0] < 0]
        for site, answer in named.items()
    }
    if sites := [site for site, labels in unlisted.items() if labels]:
        labels = sorted({label for labels in unlisted.values() for label in labels})
        where = f" at site {quoted(sites)}" if len(named) > 1 else ""
        yield (
            f"'{entry.name}' has values{where} that are not declared, such as {quoted(labels[:_SHOWN])}. They count as "
            "one rare category. Code it alike at every site, or declare them."
        )


def _guessed_type(feature: Categorical, facts: Facts, named: Named) -> Iterator[str]:
    name, labels = feature.name, pd.Series(united(named, feature.name), dtype="str")
    text = labels[~np.isfinite(numbers(labels).values)]
    if facts.coded:
        yield (
            f"'{name}' is read as codes, such as {quoted(labels[:_SHOWN])}, by how they are written or stored. If they "
            f"are quantities, set data.types.{name}=numeric."
        )
    elif 0 < 2 * len(text) < len(labels) - len(text):
        yield (
            f"'{name}' has numbers and text, such as '{text.iloc[0]}', and is read as categories. If the text means a "
            f"missing value, list it in data.missing.{name}."
        )


def _guessed_cells(name: str, labels: tuple[str, ...], facts: Facts, *, gaps: bool) -> Iterator[str]:
    if facts.assumed_encoding:
        accented = [label for label in labels if not label.isascii()][:_SHOWN]
        example = f", which gives {quoted(accented)}" if accented else ""
        yield (
            f"A file is not in UTF-8, and '{name}' was read as Windows-1252{example}. If that is misspelt, save the "
            "file as UTF-8 or set data.encoding; data.encoding=cp1252 confirms it."
        )
    if gaps and len(labels) > 2 and "NA" not in labels and all(re.fullmatch("[A-Z]{2}", label) for label in labels):
        yield (
            f"'{name}' has codes of two letters, and any NA among them is read as missing. If NA is one of its codes, "
            f"set data.values.{name}={','.join([*labels[:_SHOWN], 'NA'])} with all the others."
        )

"""Uniting the labels that the sites name. A site names only those that enough of its people share."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedlens.arrays import Array
from fedlens.reading import label_key
from fedlens.reading.cells import LabelColumn, meaning_keys
from fedlens.reading.words import NO, YES

MAX_CATEGORIES = 1000
MAX_CLASSES = 100

Named = Mapping[str, Mapping[str, Sequence[str]]]
"""By site and column: the labels that the site named."""

_PREFERENCE = {word: rank for words in (YES, NO) for rank, word in enumerate(words)}


def label_counts(column: LabelColumn, among: Array | slice = np.s_[:]) -> dict[str, float]:
    codes = column.codes[among]
    counts = np.bincount(codes[codes >= 0], minlength=len(column.names))
    return {name: float(count) for name, count in zip(column.names, counts, strict=True) if count}


def united(named: Named, column: str) -> tuple[str, ...]:
    """Return the labels that any site named, once each, with numbers in numeric order."""
    labels = sorted(label for answer in named.values() for label in answer[column])
    labels.sort(key=lambda label: _PREFERENCE.get(label_key(label), len(YES)))
    # Yes and 1 are one label, unless a site has both.
    by_site = [answer[column] for answer in named.values()]
    apart = any(len(set(meaning_keys(labels, own))) < len(set(map(label_key, own))) for own in by_site)
    spellings: dict[str, str] = {}
    for label, key in zip(labels, map(label_key, labels) if apart else meaning_keys(labels, labels), strict=True):
        spellings.setdefault(key, label)
    ordered = sorted(spellings.values(), key=label_key)
    try:
        return tuple(sorted(ordered, key=float))
    except ValueError:
        return tuple(ordered)

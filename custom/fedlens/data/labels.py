"""Uniting the labels that the sites name. A site names only those that enough of its people share."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from fedlens.arrays import Array
from fedlens.reading import label_key
from fedlens.reading.cells import LabelColumn, key, meaning_keys, spelling, twins
from fedlens.reading.words import NO, YES

MAX_CATEGORIES = 1000
MAX_CLASSES = 100
_LONG_WORD = 5  # letters; shorter words are often one letter from another

Named = Mapping[str, Mapping[str, Sequence[str]]]
"""By site and column: the labels that the site named."""

_PREFERENCE = {word: rank for words in (YES, NO) for rank, word in enumerate(words)}


def label_counts(column: LabelColumn, among: Array | slice = np.s_[:]) -> dict[str, float]:
    codes = column.codes[among]
    counts = np.bincount(codes[codes >= 0], minlength=len(column.names))
    return {name: float(count) for name, count in zip(column.names, counts, strict=True) if count}


def united(named: Named, column: str) -> tuple[str, ...]:
    """Return the labels that any site named, once each, with numbers in numeric order."""
    by_site = _as_written([answer[column] for answer in named.values()])
    labels = sorted(label for own in by_site for label in own)
    labels.sort(key=lambda label: (_PREFERENCE.get(label_key(label), len(YES)), not _has_leading_zero(label)))
    # Yes and 1 are one label, unless a site has both. So are 2139 and 02139, unless a site that keeps zeros has 2139.
    keeping_zeros = [label for own in by_site if any(map(_has_leading_zero, own)) for label in own]
    if any(map(twins, [*by_site, keeping_zeros])):
        keys = list(map(key, labels))
    elif any(len(set(meaning_keys(labels, own))) < len(set(map(label_key, own))) for own in by_site):
        keys = list(map(label_key, labels))
    else:
        keys = meaning_keys(labels, labels)
    spellings: dict[str, str] = {}
    for label, same in zip(labels, keys, strict=True):
        spellings.setdefault(same, label)
    ordered = sorted(spellings.values(), key=label_key)
    try:
        return tuple(sorted(ordered, key=float))
    except ValueError:
        return tuple(ordered)


def _as_written(by_site: list[Sequence[str]]) -> list[Sequence[str]]:
    """Where all numerals are plain whole numbers, 1.0 is how a program wrote 1."""
    numerals = [label for own in by_site for label in own if re.fullmatch(r"-?[0-9]+(\.[0-9]*)?", label)]
    if all(re.fullmatch(r"-?(0|[1-9][0-9]*)(\.0)?", label) for label in numerals):
        return [list(map(spelling, own)) for own in by_site]
    return by_site


def _has_leading_zero(label: str) -> bool:
    return bool(re.match("0[0-9]", label))


def nearly_equal(first: str, second: str) -> bool:
    """Tell whether two labels differ only by punctuation, accents, or one slip of the finger in a long word.

    Signs, digits and short words carry meaning, as in <30 and >30, or type I and type II.
    """
    one, other = _bare_words(first), _bare_words(second)
    if not one or label_key(first) == label_key(second):
        return False
    if "".join(one) == "".join(other):
        return True
    differing = [pair for pair in zip(one, other, strict=False) if pair[0] != pair[1]]
    return len(one) == len(other) and len(differing) == 1 and _one_slip_apart(*differing[0])


def _bare_words(label: str) -> list[str]:
    plain = "".join(letter for letter in unicodedata.normalize("NFKD", key(label)) if not unicodedata.combining(letter))
    return re.split(r"(?<=[a-z])[-_](?=[a-z])| ", plain.strip(" .,;:!?*'\"")) if plain.strip(" .,;:!?*'\"") else []


def _one_slip_apart(first: str, second: str) -> bool:
    """Another first or last letter is no slip, since it often has a meaning: atypical, or groupA and groupB."""
    if first[:-1] == second[:-1]:
        return False
    if max(len(first), len(second)) < _LONG_WORD or first[:1] != second[:1] or not (first + second).isalpha():
        return False
    shorter = [{word, *(word[:at] + word[at + 1 :] for at in range(len(word)))} for word in (first, second)]
    return bool(shorter[0] & shorter[1])

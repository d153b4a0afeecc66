"""Whether equal rows are copies of one record, which must be held out together, or people who happen to be alike.

Copies on both sides of a hold-out flatter a model. People held out as a block distort the parts' sizes, and leave the
model with the opposite outcome for just those rows.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from fedlens.arrays import Array

Columns = Callable[[], Iterator[Array]]
"""Yields a hash of each cell, one column at a time."""

_CHANCE = 0.02  # the equals that a row can expect by chance, from which on its equals are other people
_MOST_COPIES = 25  # or the root of the number of rows, if that is more: a block so large would outweigh chance
_OVERSAMPLED = 10  # so many such blocks are no defaults, but rows that were copied on purpose
_RICH = 24  # bits, as in seven digits: among a million rows, few share so much by chance
_STABLE_COPIES = 4  # a row of filled-in means looks rich too, and must not become a large block


def mixed(hashes: Array, values: Array) -> Array:
    return pd.util.hash_array(hashes + pd.util.hash_array(values.astype(np.uint64) + np.uint64(1)))


def look_alike(columns: Columns, rows: int) -> Array:
    """Tell which rows are such that other people could equal them by chance.

    That shows in near misses: rows that differ in one cell only, where this row's cell is a common one. A row that is
    all defaults may have no near miss, but then comes too often to be a copy.
    """
    halves = np.zeros((2, rows), np.uint64)
    for number, cells in enumerate(_tagged(columns)):
        halves[number % 2] += cells
    whole = halves[0] + halves[1]
    kinds, _ = pd.factorize(whole)
    first = np.flatnonzero(~pd.Series(kinds).duplicated())
    # Two rows that differ in one cell agree in one half of the columns.
    near = np.logical_or(*(pd.Series(half[first]).duplicated(keep=False).to_numpy() for half in halves))
    expected = np.zeros(len(first))
    for cells in _tagged(columns) if near.any() else ():
        misses = _equals(whole[first[near]] - cells[first[near]])
        if misses.any():
            expected[near] += misses * _equals(cells[first])[near] / len(first)
    alike = expected >= _CHANCE
    too_many = ~alike & (np.bincount(kinds) > max(_MOST_COPIES, math.sqrt(rows)))
    return np.asarray((alike | too_many if too_many.sum() < _OVERSAMPLED else alike)[kinds])


def _tagged(columns: Columns) -> Iterator[Array]:
    """Make each column's hashes its own, so that they can be added up and taken out again."""
    return (mixed(cells, np.array([number])) for number, cells in enumerate(columns()))


def _equals(hashes: Array) -> Array:
    """Count the other entries that equal each."""
    kinds, _ = pd.factorize(hashes)
    return np.asarray(np.bincount(kinds)[kinds] - 1)


def look_alike_by_detail(bits: Array, copy: Array) -> Array:
    """Judge each row by its own detail and by which `copy` of it it is, so that no row decides for another."""
    return np.asarray((bits < _RICH) | (copy >= _STABLE_COPIES))


def bits_of(values: Array) -> Array:
    """Return a number's detail: nothing for zero or a gap, a bit for its first digit, and three for each further."""
    size = np.where(np.isfinite(values), np.abs(values), 0)
    leading = size / 10.0 ** np.floor(np.log10(np.maximum(size, 1e-300)))
    further = sum(np.abs(leading - leading.round(decimals)) > 1e-6 for decimals in range(5))
    return np.asarray((size > 0) + 3 * further)

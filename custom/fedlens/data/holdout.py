"""Which rows train, which choose the best round, and which score it: decided by a hash, row by row."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Literal

import numpy as np
import pandas as pd

from fedlens.arrays import Array, Rng, seeded
from fedlens.config import Section
from fedlens.data.copies import bits_of, look_alike, look_alike_by_detail, mixed
from fedlens.reading import Table, label_key, truth
from fedlens.reading.cells import key
from fedlens.reading.dates import times

TRAIN, VALIDATION, TEST = 0, 1, 2
_PARTS = ("train", "validation", "test", "without_target")


class Holdout(Section):
    """One person's rows stay together, and so do the copies of a row that is too detailed to be two people's.

    Other equal rows are each hashed anew, by their site and by which copy they are there.
    """

    seed: int
    validation: float
    test: float
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]
    group: str | None = None
    stable: bool = False  # an added row moves no other, as differential privacy needs
    time: str | None = None  # with a time column, rows are held out from the two `cuts` on, and not by hash
    cuts: tuple[float, float] = (0, 0)
    # A result of format 1 keeps the rows that trained it out of its scores. There a row's first copy is not hashed
    # anew unless the table is `coarse`, when all are, and numbers in the time column are never dates.
    format: Literal[1, 2] = 1
    coarse: bool = False
    fold: int = 0  # in cross-validation, by how many test parts the hold-out is turned
    without: str | None = None  # the site that takes no part, so that it can score the model

    def parts(self, table: Table, site: str = "") -> Array:
        """Return TRAIN, VALIDATION or TEST for each row."""
        if not self.validation and not self.test:
            return np.full(len(table), TRAIN)
        if self.time:
            moments, _ = times(table, self.time, numbers_as_dates=self.format > 1)  # a row without one trains
            return np.where(moments >= self.cuts[1], TEST, np.where(moments >= self.cuts[0], VALIDATION, TRAIN))
        hashes = _label_hashes(table, self.group) if self.group else np.zeros(len(table), np.uint64)
        if (unknown := hashes == 0).any():
            hashes[unknown] = self._by_content(table if unknown.all() else table.with_rows(table.frame[unknown]), site)
        return parts_by((uniform_draws(hashes, self.seed) - self.fold * self.test) % 1, self.validation, self.test)

    def _by_content(self, table: Table, site: str) -> Array:
        """Where the hold-out is stable, rows are copies only if no step can tell them apart.

        Taking any one away is then the same as taking away the last.
        """
        hashes = reduce(mixed, self._cells(table), np.zeros(len(table), np.uint64))
        equal = reduce(mixed, self._cells(table, exact=True), hashes) if self.stable or self.coarse else hashes
        copy = pd.Series(equal).groupby(equal).cumcount().to_numpy(np.uint64)
        if self.coarse:
            return mixed(hashes, copy)
        if self.stable:
            alike = look_alike_by_detail(self._bits(table), copy)
        else:
            alike = look_alike(partial(self._cells, table), len(table))
        if self.format == 1:
            alike &= copy > 0
        return np.where(alike, mixed(hashes, copy + seeded("site", site).integers(2**63, dtype=np.uint64)), hashes)

    def _cells(self, table: Table, *, exact: bool = False) -> Iterator[Array]:
        """Unless `exact`, the digits and spellings that are lost by saving a file in another format do not count."""
        for name in sorted([*self.numeric, *self.categorical], key=lambda name: key(name.replace("_", " "))):
            if name in self.numeric:
                yield _number_hashes(table, name, np.float64 if exact else np.float32)
            else:
                yield _label_hashes(table, name, key if exact else label_key)

    def _bits(self, table: Table) -> Array:
        """A label counts for one bit, unless it says no, since most rows may have it."""
        bits = np.zeros(len(table))
        for name in self.numeric:
            bits += bits_of(table.parse(name).values)
        for name in self.categorical:
            labels = table.labels(name)
            bits += labels.mapped(np.array([truth(label) is not False for label in labels.names], int), 0)
        return bits


def uniform_draws(hashes: Array, seed: int) -> Array:
    """Return a number in [0, 1) for each hash."""
    salt = seeded("holdout", seed).integers(2**64, dtype=np.uint64)
    return np.asarray(mixed(hashes, np.full(len(hashes), salt)) / 2.0**64)


def parts_by(draw: Array, validation: float, test: float) -> Array:
    return np.where(draw < test, TEST, np.where(draw >= 1 - validation, VALIDATION, TRAIN))


def persons(table: Table, group: str | None) -> Array:
    """Return a number for each row's person. A row without one is a person of its own."""
    if group is None:
        return np.arange(len(table))
    hashes = _label_hashes(table, group)
    return np.where(hashes == 0, len(table) + np.arange(len(table)), pd.factorize(hashes)[0])


def persons_if_named(table: Table, group: str | None) -> Array:
    """Return `persons` for new rows, whose file need not have the column that names them."""
    return persons(table, group if group and group in table else None)


def one_row_each(persons: Array, rng: Rng) -> Array:
    """Draw a row of each person. Their first, such as a baseline visit, may be unlike the rest."""
    order = rng.permutation(len(persons))
    return np.asarray(order[np.unique(persons[order], return_index=True)[1]])


def count_people(persons: Array) -> int:
    return int(np.count_nonzero(np.bincount(persons)))


def _number_hashes(table: Table, name: str, precision: type[np.float32 | np.float64]) -> Array:
    """Text among the numbers counts by its label, since a model may read it, as it reads yes for 1."""
    parsed = table.parse(name)
    with np.errstate(over="ignore"):
        values: Array = parsed.values.astype(precision) + 0  # without a negative zero
    hashes = np.where(np.isnan(values), 2**32, values.view(f"u{values.itemsize}").astype(np.uint64))
    return np.where(parsed.text, _label_hashes(table, name), hashes) if parsed.text.any() else hashes


def _label_hashes(table: Table, name: str, form: Callable[[str], str] = label_key) -> Array:
    labels = table.labels(name)
    return labels.mapped(pd.util.hash_array(np.array([form(label) for label in labels.names], object)), 0)


def part_counts(parts: Array, weights: Array | None = None) -> Array:
    """Count the rows by part, in the order that `row_totals` reads. Those that are in no part have -1."""
    return np.bincount(parts % len(_PARTS), weights, len(_PARTS))


def rows_per_person(persons: Array) -> float:
    return len(persons) / count_people(persons) if len(persons) else 1.0


def people_by_code(codes: Array, persons: Array, count: int) -> Array:
    """Count the people who have a row with each of the codes from 0 to `count` − 1."""
    return np.bincount(pd.unique(persons * count + codes) % max(count, 1), minlength=count)


def people_by_part(parts: Array, persons: Array) -> Array:
    return people_by_code(parts % len(_PARTS), persons, len(_PARTS))


def row_totals(counts: Array) -> dict[str, int]:
    return {name: max(round(count), 0) for name, count in zip(_PARTS, counts.tolist(), strict=True)}

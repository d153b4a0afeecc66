"""Which rows train, which choose the best round, and which score it: decided by a hash, row by row."""

import numpy as np
import pandas as pd

from fedlens.arrays import Array, Rng, seeded
from fedlens.config import Section
from fedlens.reading import Table, label_key, name_key

TRAIN, VALIDATION, TEST = 0, 1, 2
_PARTS = ("train", "validation", "test", "without_target")


class Holdout(Section):
    """Duplicates and one person's rows stay together, and an added row moves no other.

    In a `coarse` table, whose columns allow fewer combinations than it has rows, equal rows are different people.
    There each further copy of a row is hashed anew. Rows count as copies only if no step can tell them apart, so
    taking any one away is the same as taking away the last.
    """

    seed: int
    validation: float
    test: float
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]
    group: str | None = None
    coarse: bool = False
    time: str | None = None  # with a time column, rows are held out from the two `cuts` on, and not by hash
    cuts: tuple[float, float] = (0, 0)

    def parts(self, table: Table) -> Array:
        """Return TRAIN, VALIDATION or TEST for each row."""
        if self.time:
            moments = table.times(self.time)  # a row without one trains
            return np.where(moments >= self.cuts[1], TEST, np.where(moments >= self.cuts[0], VALIDATION, TRAIN))
        # Single precision, so that the digits lost by saving a file in another format move no row.
        hashes = self._content(table, np.float32)
        person = _label_hashes(table, self.group) if self.group else np.zeros(len(table), np.uint64)
        if self.coarse:
            copies = pd.Series(hashes).groupby([self._content(table, np.float64), person])
            hashes = _mixed(hashes, copies.cumcount().to_numpy(np.uint64))
        return parts_by(uniform_draws(np.where(person == 0, hashes, person), self.seed), self.validation, self.test)

    def _content(self, table: Table, precision: type[np.float32 | np.float64]) -> Array:
        hashes = np.zeros(len(table), np.uint64)
        for name in sorted([*self.numeric, *self.categorical], key=name_key):
            cells = _number_hashes(table, name, precision) if name in self.numeric else _label_hashes(table, name)
            hashes = _mixed(hashes, cells)
        return hashes


def uniform_draws(hashes: Array, seed: int) -> Array:
    """Return a number in [0, 1) for each hash."""
    salt = seeded("holdout", seed).integers(2**64, dtype=np.uint64)
    return np.asarray(_mixed(hashes, np.full(len(hashes), salt)) / 2.0**64)


def parts_by(draw: Array, validation: float, test: float) -> Array:
    return np.where(draw < test, TEST, np.where(draw >= 1 - validation, VALIDATION, TRAIN))


def persons(table: Table, group: str | None) -> Array:
    """Return a number for each row's person. A row without one is a person of its own."""
    if group is None:
        return np.arange(len(table))
    hashes = _label_hashes(table, group)
    return np.where(hashes == 0, len(table) + np.arange(len(table)), pd.factorize(hashes)[0])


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


def _label_hashes(table: Table, name: str) -> Array:
    labels = table.labels(name)
    return labels.mapped(pd.util.hash_array(np.array([label_key(label) for label in labels.names], object)), 0)


def _mixed(hashes: Array, values: Array) -> Array:
    return pd.util.hash_array(hashes + pd.util.hash_array(values.astype(np.uint64) + np.uint64(1)))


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

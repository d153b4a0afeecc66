"""What a step declares about the cells of its sum. The gate protects each value by its declaration.

Only sizes and votes leave exactly. Every other cell is blurred by about what one person adds to it, so neither a
total nor a difference of totals gives a few people's exact contribution.
"""

from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array

FEW = 5  # people: a sum that so many make up in equal parts counts as dominated


@dataclass(frozen=True)
class Cells:
    """`axes` names the value's axes, such as "points inputs". A number has none."""

    axes: str = ""


class Sizes(Cells):
    """The rows in whole parts of the hold-out. They are exact, and zero where a part has too few people."""


class Votes(Cells):
    """This site's yes or no to questions about its file. They are exact, and must be 0 or 1."""


@dataclass(frozen=True)
class Blurred(Cells):
    """One person adds about `by` to a cell, at any site. The sites therefore share the blur.

    Where a person has several rows, the answer's `one_person` multiplies that.
    """

    by: float = 1.0


class Measured(Cells):
    """What one person adds differs between sites. The answer's `one_person` gives it, and each adds all its blur."""


class Noised(Cells):
    """For a step that runs only under differential privacy, where its sensitivity sets the noise."""


@dataclass(frozen=True)
class Exposure:
    """One value's declaration with the facts of this answer. The arrays broadcast to the value."""

    cells: Cells
    people: Array
    one_person: Array


def one_persons_part(parts: Array) -> Array:
    """Return the blur for a sum of `parts`, which are `(people, cells)`; 0 for a cell to which no one adds.

    It is the typical part of those who have one. Where a few dominate the sum, it rises to the largest part.
    With many people and few cells it is several times as quick if each cell's parts lie together in memory.
    """
    squares = np.square(parts, dtype=np.float64)
    total, largest = squares.sum(axis=0), squares.max(axis=0, initial=0)
    typical = np.sqrt(total / np.maximum(np.count_nonzero(squares, axis=0), 1))
    return np.asarray(np.maximum(typical, np.sqrt(largest) * dominance(largest, total)))


def dominance(largest: Array | float, total: Array | float) -> Array:
    """From the largest squared part and the sum of all: 1 if a few people make up a sum, and near 0 if many do."""
    return np.asarray(np.minimum(FEW * largest / np.maximum(total, 1e-30), 1))

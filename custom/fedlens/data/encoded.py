"""Many encoded rows in little room. One-hot, a column of 500 codes would take 500 times the room of a number."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedlens.arrays import Array, slices
from fedlens.reading import Table

_BLOCK_CELLS = 1 << 20


@dataclass(frozen=True)
class Encoded:
    """Indexing by rows gives the network's inputs, float32 `(rows, inputs)`.

    `compact` has the numeric inputs, whose positions are `numeric`. Then, for each categorical feature, it has the
    position of the input that is 1, or -1 if none is. The rows are those at `positions` in `table`, where a model
    that takes cells as they are finds them.
    """

    compact: Array
    numeric: Array
    inputs: int
    table: Table
    positions: Array

    def __len__(self) -> int:
        return len(self.compact)

    def __getitem__(self, rows: Array | slice) -> Array:
        compact: Array = self.compact[rows]
        if len(self.numeric) == self.inputs:
            return compact
        x = np.zeros((len(compact), self.inputs), np.float32)
        x[:, self.numeric] = compact[:, : len(self.numeric)]
        places = compact[:, len(self.numeric) :].astype(np.intp)
        x.ravel()[(places + self.inputs * np.arange(len(x))[:, None])[places >= 0]] = 1
        return x

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    def among(self, rows: Array | slice) -> "Encoded":
        return replace(self, compact=self.compact[rows], positions=self.positions[rows])

    def as_read(self) -> Table:
        return self.table.with_rows(self.table.frame.iloc[self.positions])


def row_blocks(x: Encoded | Array, most: int = 4096) -> Iterator[slice]:
    """Return slices of at most `most` rows, and fewer where the rows are wide."""
    return slices(len(x), min(most, max(_BLOCK_CELLS // x.shape[1], 1)))

"""What a page needs of a file's explanations, gathered while its blocks go by."""

import numpy as np

from fedlens.arrays import Array
from fedlens.explain.shapley import Attribution

_PLOTTED = 400  # rows, with the highest one of each output


class Gathered:
    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._even = np.unique(np.linspace(0, rows - 1, _PLOTTED).astype(int))
        self._kept: dict[int, Array] = {}
        self.mean_sizes: Array = np.zeros(())  # (features, outputs)

    def add(self, start: int, found: Attribution) -> None:
        """`found` explains the file's rows from `start` on."""
        values, self._base = found.values, found.base
        self.mean_sizes = self.mean_sizes + np.abs(values).sum(axis=0) / self._rows
        self._kept |= {start + at: values[at].copy() for at in values.sum(axis=1).argmax(axis=0)}
        self._kept |= {at: values[at - start].copy() for at in self._even if start <= at < start + len(values)}

    def sample(self) -> tuple[Array, Attribution]:
        """Return the positions and the values of rows from all over the file."""
        positions = np.array(list(self._kept))
        highest = positions[np.array(list(self._kept.values())).sum(axis=1).argmax(axis=0)]
        positions = np.union1d(self._even, highest)
        values = np.array([self._kept[at] for at in positions])
        return positions, Attribution(values, np.zeros_like(values), self._base)

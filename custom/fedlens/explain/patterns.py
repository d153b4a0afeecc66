"""Shapley values of trees from patterns (after Nadel and Wettenstein, Woodelf, 2025).

A row's pattern for a leaf has one bit for each feature on the leaf's path, which is set if the row fails that feature's
conditions. A background matters only by how often it has each pattern, and those counts add up over sites.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fedlens import hardware
from fedlens.arrays import Array, slices
from fedlens.errors import FedlensError
from fedlens.explain.forest import Forest

_MOST_BITS = 63
_ROWS = 1024  # in one walk
_ROWS_A_THREAD = 1 << 14  # while counting


class Paths(NamedTuple):
    """What a walk through the nodes in their order needs to know of each."""

    slot: Array  # the place in the walk's stack that holds the rows' patterns
    bit: Array  # the place of the node's feature among those of its path
    size: Array  # how many features lie on the path to the node
    height: int  # the highest slot

    @classmethod
    def of(cls, forest: Forest) -> "Paths":
        from fedlens.explain import tree_kernels

        slot, bit, size = np.zeros((3, len(forest.feature)), np.int32)
        tree_kernels.trace_paths(forest, slot, bit, size)
        if size.max(initial=0) > _MOST_BITS:
            raise FedlensError(f"A tree tests more than {_MOST_BITS} features on one path, which is the limit.")
        return cls(slot, bit, size, int(slot.max(initial=0)))


class Patterns(NamedTuple):
    """For each node from its place in `starts`, the patterns that a background has, and its share with each."""

    starts: Array
    patterns: Array
    shares: Array

    @classmethod
    def of(cls, forest: Forest, paths: Paths, cells: Array, weights: Array) -> "Patterns":
        from fedlens.explain import tree_kernels

        return cls(*tree_kernels.list_patterns(forest, paths, np.ascontiguousarray(cells.T), weights / weights.sum()))

    @classmethod
    def from_counts(cls, paths: Paths, starts: Array, cells: Array, counts: Array, total: Array) -> "Patterns":
        """Only the large counts of the `total` rows are known. The others are estimated by raking."""
        from fedlens.explain import tree_kernels

        return cls(*tree_kernels.complete_counts(paths.size, starts, cells, counts, float(total.item())))

    @property
    def nodes(self) -> Array:
        """The node of each pattern."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def filled_from(self, other: "Patterns") -> "Patterns":
        """A leaf that has no patterns here takes those of `other`."""
        taken = (np.diff(self.starts) == 0)[other.nodes]
        order = np.argsort(nodes := np.append(self.nodes, other.nodes[taken]), kind="stable")
        patterns = np.append(self.patterns, other.patterns[taken])
        shares = np.append(self.shares, other.shares[taken])
        return Patterns(nodes[order].searchsorted(np.arange(len(self.starts))), patterns[order], shares[order])

    def base(self, forest: Forest) -> Array:
        """Return the background's mean margins. A row with the empty pattern is in the leaf."""
        inside = self.nodes[self.patterns == 0]
        outputs = np.repeat(forest.outputs, np.diff(forest.roots))[inside]
        parts = forest.value[inside] * self.shares[self.patterns == 0]
        return np.asarray(forest.base + np.bincount(outputs, parts, len(forest.base)))


def _shapley_weights() -> Array:
    """Return, at [p, n], the share of the orders in which p features come before one and n after."""
    sizes = range(_MOST_BITS + 1)
    return np.array([[1 / ((p + n + 1) * math.comb(p + n, p)) for n in sizes] for p in sizes])


class TreeGame(NamedTuple):
    """Trees against a background."""

    forest: Forest
    paths: Paths
    background: Patterns
    weights: Array = _shapley_weights()

    def values(self, cells: Array) -> Array:
        """Return the exact Shapley values of the margins, as `(rows, features, outputs)`."""
        from fedlens.explain.tree_values import add_values

        return self._in_threads(partial(add_values, self), cells, cells.shape[1:])

    def interactions(self, cells: Array, features: Array) -> Array:
        """Return `(rows, features, features, outputs)`: the Shapley interaction index of each pair of `features`."""
        from fedlens.explain.tree_values import add_interactions

        places = np.full(cells.shape[1], -1)
        places[features] = np.arange(len(features))
        return self._in_threads(partial(add_interactions, self, places), cells, (len(features),) * 2)

    def _in_threads(self, kernel: Callable[[Array, Array], None], cells: Array, shape: tuple[int, ...]) -> Array:
        def work(some: Array) -> Array:
            kernel(np.ascontiguousarray(some), found := np.zeros((len(self.forest.base), len(some), *shape)))
            return np.moveaxis(found, 0, -1)

        return np.concatenate(hardware.in_threads(work, np.array_split(cells, hardware.threads())))


def pattern_counts(forest: Forest, paths: Paths, cells: Array, starts: Array) -> Array:
    """Count the rows with each pattern of each leaf, from its place in `starts`. One with no room there is skipped."""
    from fedlens.explain import tree_kernels

    def count(part: slice) -> Array:
        counts, some = np.zeros(starts[-1], np.int32), cells[part]
        for block in slices(len(some), _ROWS):
            tree_kernels.add_counts(forest, paths, starts, np.ascontiguousarray(some[block].T), counts)
        return counts

    return np.asarray(sum(hardware.in_threads(count, slices(len(cells), _ROWS_A_THREAD)), np.zeros(starts[-1])))

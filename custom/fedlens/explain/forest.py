"""An ensemble of decision trees as flat arrays, and its margins. It reads cells: one float64 for each feature."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedlens import hardware
from fedlens.arrays import Array, slices

MISSING = -1e300
"""Stands for a missing cell. Unlike NaN, it survives the arithmetic by which rows are mixed."""

_ROWS = 2048  # for one thread at a time


class Forest(NamedTuple):
    """The nodes of all trees, each tree in preorder, so that a node's left child follows it."""

    base: Array  # (outputs,), to which the trees add
    roots: Array  # by tree, and last the number of nodes
    outputs: Array  # by tree, the output that it adds to
    feature: Array  # -1 in a leaf
    right: Array  # how many nodes further on the right child is
    threshold: Array  # a smaller number goes left; for categories, the length of their table in `members`
    missing_left: Array
    table: Array  # where that table starts, or -1 for a number
    members: Array  # by category's code, whether it goes left; a code outside the table goes right
    value: Array  # of a leaf
    rows: Array  # about how many trained the node, or 0 if that is unknown

    def margins(self, cells: Array) -> Array:
        from fedlens.explain import tree_kernels

        margins = np.tile(self.base, (len(cells), 1))
        hardware.in_threads(
            lambda part: tree_kernels.add_leaves(self, np.ascontiguousarray(cells[part]), margins[part]),
            slices(len(cells), _ROWS),
        )
        return margins

    def first(self, trees: int) -> "Forest":
        nodes = {name: getattr(self, name)[: self.roots[trees]] for name in _BY_NODE}
        members = self.members[: int((nodes["table"] + nodes["threshold"])[nodes["table"] >= 0].max(initial=0))]
        return Forest(self.base, self.roots[: trees + 1], self.outputs[:trees], members=members, **nodes)

    def joined(self, later: "Forest") -> "Forest":
        later = later._replace(table=np.where(later.table < 0, -1, later.table + len(self.members)))
        both = {
            name: np.append(getattr(self, name), getattr(later, name)) for name in (*_BY_NODE, "outputs", "members")
        }
        return Forest(self.base, np.append(self.roots, later.roots[1:] + self.roots[-1]), **both)


_BY_NODE = {
    "feature": np.int32,
    "right": np.int32,
    "threshold": np.float64,
    "missing_left": np.bool_,
    "table": np.int32,
    "value": np.float64,
    "rows": np.float32,
}


@dataclass(frozen=True)
class Node:
    """A node as a tree is put together. Its `children` are positions in the same list, the left one first."""

    value: float = 0.0
    rows: float = 0.0
    feature: int = -1
    children: tuple[int, int] = (-1, -1)
    threshold: float = 0.0
    members: Sequence[bool] | None = None
    missing_left: bool = False


def forest_of(base: Array, trees: Iterable[tuple[int, Sequence[Node], int]]) -> Forest:
    """Each of `trees` is its output, its nodes, and the position of its root among them."""
    flat: list[tuple[object, ...]] = []
    roots = [0]
    outputs = []
    members = list[bool]()
    rights = dict[int, int]()
    for output, nodes, root in trees:
        waiting = [(root, -1)]
        while waiting:
            at, parent = waiting.pop()
            if parent >= 0:
                rights[parent] = len(flat) - parent
            node, table = nodes[at], -1
            if node.feature >= 0:
                waiting += [(node.children[1], len(flat)), (node.children[0], -1)]
            if node.members is not None:
                table = len(members)
                members += node.members
            threshold = node.threshold if node.members is None else len(node.members)
            flat.append((node.feature, 0, threshold, node.missing_left, table, node.value, node.rows))
        roots.append(len(flat))
        outputs.append(output)
    columns = np.array(flat, list(_BY_NODE.items()))
    columns["right"][list(rights)] = list(rights.values())
    by_node = {name: columns[name].copy() for name in _BY_NODE}
    by_tree = np.array(roots, np.int64), np.array(outputs, np.int32)
    return Forest(np.array(base, np.float64), *by_tree, members=np.array(members, bool), **by_node)


def in_layers(nodes: Sequence[Node], most_features: Sequence[int]) -> list[list[Node]]:
    """Return trees that add up to the one whose root is `nodes[0]`. Each has its own root last.

    The first ends where a path would pass the first of `most_features`, with the mean of the leaves below. Each further
    one adds what the next stretch changes. A long path, whose patterns are known least well, so gets a small value.
    """
    means: dict[int, float] = {}

    def mean(at: int) -> float:
        if at not in means:
            node = nodes[at]
            weights = [nodes[child].rows + 1e-9 for child in node.children]
            means[at] = node.value if node.feature < 0 else np.average(list(map(mean, node.children)), weights=weights)
        return means[at]

    def copy(layer: list[Node], at: int, path: frozenset[int], ends: tuple[float, float], before: float | None) -> int:
        node, path = nodes[at], path | {nodes[at].feature}
        if before is None and (node.feature < 0 or len(path) > ends[0]):
            before = mean(at)
        if node.feature < 0 or len(path) > ends[1]:
            layer.append(Node(value=mean(at) - (before or 0.0), rows=node.rows))
            return len(layer) - 1
        left, right = (copy(layer, child, path, ends, before) for child in node.children)
        if all(layer[child].feature < 0 and not layer[child].value for child in (left, right)):
            layer[left:] = [Node(rows=node.rows)]
        else:
            layer.append(replace(node, children=(left, right)))
        return len(layer) - 1

    layers: list[list[Node]] = []
    for ends in pairwise([0, *most_features, math.inf]):
        copy(layer := list[Node](), 0, frozenset(), ends, None if layers else 0.0)
        layers.append(layer)
    return [layer for layer in layers if len(layer) > 1 or layer[0].value]

"""The compiled loops that give Shapley values and interactions from patterns.

Most of the time goes into adding each leaf's values to each row. So the few leaves below one node form a bundle, whose
summed values are worked out once for each pattern of the node and each way of deciding the splits below it.
"""

from typing import NamedTuple

import numpy as np

from fedlens.arrays import Array
from fedlens.compiled import compiled
from fedlens.explain.forest import Forest
from fedlens.explain.patterns import Paths, TreeGame
from fedlens.explain.tree_kernels import decide, new_stack, ones, visit

_BUNDLE_BITS = 10  # more would gain little, and take twice the room for each
_FEW = 61  # patterns that are kept at a time for a leaf with more bits than that
_ROWS = 1024  # in one walk


@compiled
def _leaf_values(game: TreeGame, leaf: int, own: int, values: Array) -> None:
    """Fill `values`, by bit, for a row with the pattern `own`.

    A mix of the row and a background row reaches the leaf only if no feature fails in both. The features that fail in
    the background row must then be the row's, and gain. Those that fail in the row itself lose, and all alike.
    """
    background = game.background
    weights = game.weights
    losing = ones(own)
    loss = 0.0
    values[:] = 0.0
    for at in range(background.starts[leaf], background.starts[leaf + 1]):
        other, share = background.patterns[at], background.shares[at] * game.forest.value[leaf]
        if not own & other:
            gaining = ones(other)
            if losing:
                loss += share * weights[gaining, losing - 1]
            for bit in range(len(values)):
                values[bit] += share * weights[gaining - 1, losing] * (other >> bit & 1)
    for bit in range(len(values)):
        values[bit] -= loss * (own >> bit & 1)


class _Tree(NamedTuple):
    """Room for the values that have been worked out in one tree. Its nodes count from the `root`."""

    root: int
    nodes: Array  # in the subtree of each node
    room: Array  # by node, where its keys start in `known` and their values in `values`, and how many it keeps
    known: Array
    values: Array


@compiled
def _laid_out(forest: Forest, paths: Paths, root: int, end: int) -> _Tree:
    nodes = np.ones(end - root, np.int64)
    room = np.zeros((end - root, 3), np.int64)
    used = np.zeros(2, np.int64)
    for at in range(end - root - 1, -1, -1):
        if forest.feature[root + at] >= 0:
            nodes[at] = forest.right[root + at] + nodes[at + forest.right[root + at]]
        bits = paths.size[root + at] + nodes[at] // 2
        kept = 1 << bits if bits <= _BUNDLE_BITS else _FEW * (nodes[at] == 1)
        room[at, 0], room[at, 1], room[at, 2] = used[0], used[1], kept
        used[0], used[1] = used[0] + kept, used[1] + kept * bits
    return _Tree(root, nodes, room, np.full(used[0], -1), np.empty(used[1]))


@compiled
def _work_out(game: TreeGame, tree: _Tree, top: int, key: int, work: Array, found: Array) -> None:
    """Fill `found` with the values of the bundle at `top`. `key` is its pattern, and then a bit for each split.

    The rows of `work` hold the place in `found` of each split's feature, that of each bit, and each node's pattern.
    """
    forest = game.forest
    paths = game.paths
    size = game.paths.size[top]
    split = 0
    found[:], work[2, 0] = 0.0, key & ((1 << size) - 1)
    for bit in range(size):
        work[1, bit] = bit
    for node in range(top, top + tree.nodes[top - tree.root]):
        own = work[2, node - top]
        if forest.feature[node] >= 0:
            bit = 1 << paths.bit[node]
            left, work[1, paths.bit[node]], split = bit * (key >> (size + split) & 1), work[0, split], split + 1
            work[2, node - top + 1], work[2, node - top + forest.right[node]] = own | (left ^ bit), own | left
            continue
        slot, bits = own % tree.room[node - tree.root, 2], paths.size[node]
        place = tree.room[node - tree.root, 0] + slot
        start = tree.room[node - tree.root, 1] + slot * bits
        if tree.known[place] != own:
            tree.known[place] = own
            _leaf_values(game, node, own, tree.values[start : start + bits])
        for bit in range(bits):
            found[work[1, bit]] += tree.values[start + bit]


@compiled
def _add_bundle(
    game: TreeGame, tree: _Tree, top: int, columns: Array, stack: Array, features: Array, found: Array
) -> None:
    """`found` is `(rows, features)`."""
    forest, size, keys = game.forest, game.paths.size[top], stack[game.paths.slot[top]]
    work = np.zeros((3, 64), np.int64)
    width, split = size, 0
    for node in range(top, top + tree.nodes[top - tree.root]):
        feature = forest.feature[node]
        if feature >= 0:
            decide(forest, node, columns[feature], 1 << (size + split), keys, stack[game.paths.slot[top] + 1])
            features[width], place = feature, 0
            while features[place] != feature:
                place += 1
            work[0, split], width, split = place, max(width, place + 1), split + 1
    first, start, kept = tree.room[top - tree.root]
    known = tree.known[first:]
    values = tree.values[start:]
    places = features[:width].astype(np.uint64)
    for row, key in enumerate(keys):
        slot = key if key < kept else key % kept
        if known[np.uint64(slot)] != key:
            known[slot] = key
            own = values[slot * width : (slot + 1) * width]
            if split:
                _work_out(game, tree, top, key, work, own)
            else:
                _leaf_values(game, top, key, own)
        for bit in range(width):
            found[row, places[bit]] += values[np.uint64(slot * width + bit)]


@compiled
def add_values(game: TreeGame, cells: Array, found: Array) -> None:
    """`found` is `(outputs, rows, features)`."""
    forest, paths, features = game.forest, game.paths, np.zeros(65, np.int64)
    blocks = [np.ascontiguousarray(cells[start : start + _ROWS].T) for start in range(0, len(cells), _ROWS)]
    for number, output in enumerate(forest.outputs):
        tree = _laid_out(forest, paths, forest.roots[number], forest.roots[number + 1])
        for block, columns in enumerate(blocks):
            node, stack = tree.root, new_stack(paths, columns.shape[1])
            while node < forest.roots[number + 1]:
                if tree.room[node - tree.root, 2]:
                    _add_bundle(game, tree, node, columns, stack, features, found[output, block * _ROWS :])
                    node += tree.nodes[node - tree.root]
                else:
                    visit(forest, paths, node, columns, stack, features)
                    node += 1


@compiled
def _leaf_interactions(game: TreeGame, leaf: int, own: int, pairs: Array) -> None:
    """As `_leaf_values`, for two bits at a time. Only the lower triangle of `pairs` is filled."""
    pairs[:], background = 0.0, game.background
    for at in range(background.starts[leaf], background.starts[leaf + 1]):
        other, share = background.patterns[at], background.shares[at] * game.forest.value[leaf]
        if own & other:
            continue
        for first in range(len(pairs)):
            for second in range(first):
                if (own | other) >> first & (own | other) >> second & 1:
                    gainers = (other >> first & 1) + (other >> second & 1)
                    weight = game.weights[ones(other) - gainers, ones(own) - (2 - gainers)]
                    pairs[first, second] += share * (-weight if gainers == 1 else weight)


@compiled
def add_interactions(game: TreeGame, places: Array, cells: Array, found: Array) -> None:
    """`found` is `(outputs, rows, places, places)`, and `places` gives each feature's, or -1."""
    forest, paths, columns = game.forest, game.paths, np.ascontiguousarray(cells.T)
    stack, features = new_stack(paths, len(cells)), np.zeros(64, np.int64)
    for number, output in enumerate(forest.outputs):
        for node in range(forest.roots[number], forest.roots[number + 1]):
            if not visit(forest, paths, node, columns, stack, features):
                continue
            size, own, last = paths.size[node], stack[paths.slot[node]], -1
            at, pairs = places[features[:size]], np.zeros((size, size))
            for row in np.argsort(own):
                if own[row] != last:
                    last = own[row]
                    _leaf_interactions(game, node, last, pairs)
                for first in range(size):
                    for second in range(first):
                        if min(at[first], at[second]) >= 0:
                            found[output, row, at[first], at[second]] += pairs[first, second]
                            found[output, row, at[second], at[first]] += pairs[first, second]

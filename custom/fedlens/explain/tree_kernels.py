"""The compiled loops that take rows through trees.

`columns` are cells as `(features, rows)`. A walk takes all rows through each node at once, which the processor does
several rows at a time, and keeps their patterns on a stack: a left child's above its parent's, a right one's in place.
"""

import numpy as np

from fedlens.arrays import Array
from fedlens.compiled import compiled
from fedlens.explain.forest import MISSING, Forest
from fedlens.explain.patterns import Paths

_UNSEEN, _NEGLIGIBLE = 3.0, 0.05  # rows: about what a count was that could not be published, and what is left out
_RAKINGS, _SURE = 3, 0.02  # passes over the bits, and how near to none or all of the left-over rows one may fail
_REMEMBERED = 1 << 12  # patterns of one leaf whose place in the list is kept


@compiled
def add_leaves(forest: Forest, cells: Array, margins: Array) -> None:
    feature = forest.feature
    right = forest.right
    threshold = forest.threshold
    table = forest.table
    for tree, output in enumerate(forest.outputs):
        for row in range(len(cells)):
            node = forest.roots[tree]
            while feature[node] >= 0:
                cell = cells[row, feature[node]]
                left = cell < threshold[node]
                if cell == MISSING:
                    left = forest.missing_left[node]
                elif table[node] >= 0:
                    left = left and cell >= 0 and forest.members[table[node] + int(cell)]
                node += 1 + (right[node] - 1) * (not left)
            margins[row, output] += forest.value[node]


@compiled
def trace_paths(forest: Forest, slots: Array, bits: Array, sizes: Array) -> None:
    features = np.zeros(len(forest.feature), np.int32)
    for node, feature in enumerate(forest.feature):
        if feature >= 0:
            bit, size, right = 0, sizes[node], node + forest.right[node]
            while bit < size and features[bit] != feature:
                bit += 1
            features[bit], bits[node] = feature, bit
            sizes[node + 1] = sizes[right] = max(size, bit + 1)
            slots[node + 1], slots[right] = slots[node] + 1, slots[node]


@compiled
def new_stack(paths: Paths, rows: int) -> Array:
    return np.zeros((paths.height + 2, rows), np.int64)


@compiled
def decide(forest: Forest, node: int, column: Array, bit: int, own: Array, above: Array) -> None:
    """Set `bit` in `own` for the rows that go left. `above` gets the former `own`, with the bit for the other rows."""
    threshold = forest.threshold[node]
    table = forest.table[node]
    if_missing = bit * forest.missing_left[node]
    if table < 0:
        for row in range(len(column)):
            left = if_missing if column[row] == MISSING else (bit if column[row] < threshold else 0)
            above[row], own[row] = own[row] | (left ^ bit), own[row] | left
    else:
        members = forest.members[table:]
        for row in range(len(column)):
            left = bit * members[int(column[row])] if 0 <= column[row] < threshold else 0
            left = if_missing if column[row] == MISSING else left
            above[row], own[row] = own[row] | (left ^ bit), own[row] | left


@compiled
def visit(forest: Forest, paths: Paths, node: int, columns: Array, stack: Array, features: Array) -> bool:
    """Take the walk one node on, and tell whether that is a leaf. `features` holds those of the path, by bit."""
    if paths.size[node] == 0:
        stack[0] = 0
    feature, slot = forest.feature[node], paths.slot[node]
    if feature >= 0:
        features[paths.bit[node]] = feature
        decide(forest, node, columns[feature], 1 << paths.bit[node], stack[slot], stack[slot + 1])
    return bool(feature < 0)


@compiled
def add_counts(forest: Forest, paths: Paths, starts: Array, columns: Array, counts: Array) -> None:
    stack, features = new_stack(paths, columns.shape[1]), np.zeros(64, np.int64)
    for node in range(len(forest.feature)):
        if visit(forest, paths, node, columns, stack, features) and starts[node] < starts[node + 1]:
            own = counts[starts[node] :]
            for pattern in stack[paths.slot[node]]:
                own[np.uint64(pattern)] += 1


@compiled
def list_patterns(forest: Forest, paths: Paths, columns: Array, weights: Array) -> tuple[Array, Array, Array]:
    stack, features = new_stack(paths, columns.shape[1]), np.zeros(64, np.int64)
    starts = np.zeros(len(forest.feature) + 1, np.int64)
    patterns = [0][:0]
    shares = [0.0][:0]
    places = np.full(_REMEMBERED, -1)
    for node in range(len(forest.feature)):
        if visit(forest, paths, node, columns, stack, features):
            for row, pattern in enumerate(stack[paths.slot[node]]):
                slot = pattern & (_REMEMBERED - 1)  # a long pattern may be listed twice, which changes no value
                if places[slot] < starts[node] or patterns[places[slot]] != pattern:
                    places[slot] = len(patterns)
                    patterns.append(pattern)
                    shares.append(0.0)
                shares[places[slot]] += weights[row]
        starts[node + 1] = len(patterns)
    return starts, np.array(patterns), np.array(shares)


@compiled
def ones(bits: int) -> int:
    count = 0
    while bits:
        bits, count = bits & (bits - 1), count + 1
    return count


@compiled
def _rake(rows: Array, unknown: Array, failing: Array, total: float) -> None:
    """Share the rows that are left over among the `unknown` patterns, so that each bit has its `failing` rows."""
    patterns, left_over = np.flatnonzero(unknown), total - rows.sum()
    if left_over < 1 or not len(patterns):
        return
    shares, wanted = np.full(len(patterns), total), np.zeros(len(failing))
    for bit, count in enumerate(failing):
        rate = min(max(count, _UNSEEN), total - _UNSEEN) / total
        shares *= np.where(patterns >> bit & 1, rate, 1 - rate)
        known = (rows * (np.arange(len(rows)) >> bit & 1)).sum()
        wanted[bit] = min(max((rate * total - known) / left_over, _SURE), 1 - _SURE)
    shares = np.minimum(shares, 2 * _UNSEEN)
    for turn in range(_RAKINGS * len(failing)):
        bit = turn % len(failing)
        found = (shares * (patterns >> bit & 1)).sum() / shares.sum()
        if 0 < found < 1:
            shares *= np.where(patterns >> bit & 1, wanted[bit] / found, (1 - wanted[bit]) / (1 - found))
    rows[patterns] = left_over * shares / shares.sum()


@compiled
def complete_counts(
    sizes: Array, starts: Array, cells: Array, counts: Array, total: float
) -> tuple[Array, Array, Array]:
    """Return patterns from each leaf's published `cells`: some patterns, then the rows that fail each bit."""
    firsts, patterns, shares = np.zeros(len(starts), np.int64), [0][:0], [0.0][:0]
    for node, size in enumerate(sizes):
        if starts[node] < starts[node + 1]:
            known = np.zeros((1 << size) + size)
            known[cells[starts[node] : starts[node + 1]]] = counts[starts[node] : starts[node + 1]]
            rows = known[: 1 << size]
            _rake(rows, rows == 0, known[1 << size :], total)
            kept = np.flatnonzero(rows >= min(_NEGLIGIBLE, rows.max()))
            patterns.extend(kept)
            shares.extend(rows[kept] / rows[kept].sum())
        firsts[node + 1] = len(patterns)
    return firsts, np.array(patterns), np.array(shares)

"""The server grows a round's trees: one exchange for each level, and one for the values of the leaves."""

import math
from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array, Rng
from fedlens.explain.forest import Forest, Node, forest_of
from fedlens.federation import Federation
from fedlens.tables.trees import kernels
from fedlens.tables.trees.bins import Bins
from fedlens.tables.trees.cells import LARGEST
from fedlens.tables.trees.growth import Histograms, History, Level, Splits, cell_layout
from fedlens.tables.trees.histograms import gradient_sums

_DOUBT = np.array([1.0, 0.25])  # one person's rows and curvature: a smaller sum hardly corrects what was expected


@dataclass(frozen=True)
class Design:
    """All that stays the same while trees grow."""

    bins: Bins
    columns: kernels.Columns
    rules: kernels.Rules
    depth: int
    rate: float
    column_share: float
    least: Array  # the rows and the curvature that a cell should hold
    longest_step: float
    clip: float | None = None  # the greatest gradient that counts in the choice of a split


@dataclass
class _Node:
    total: Array  # its rows, gradient and curvature
    expected: Array  # its rows and its curvature in each bin, as far as sums have shown
    bounds: Array  # of its value
    feature: int = -1
    left: int = 0
    goes_left: Array | None = None  # by bin of the feature


class Grower:
    def __init__(self, federation: Federation, design: Design, history: History, expected: Array, rng: Rng) -> None:
        """`expected` is `(outputs, bins, 2)` for the roots, and is brought up to date."""
        self._federation = federation
        self._design = design
        self._bins = design.bins
        self._history = history
        self._rng = rng
        totals = np.insert(expected[:, : design.bins.sizes[0]].sum(axis=1), 1, 0, axis=1)
        bounds = np.array([-design.longest_step, design.longest_step])
        self._outputs = len(expected)
        self._nodes = [_Node(total, own, bounds) for total, own in zip(totals, expected, strict=True)]

    def grow(self) -> tuple[Splits, Forest]:
        growing = list(range(self._outputs))
        for _ in range(self._design.depth):
            first_child = len(self._nodes)
            self._split_level(growing)
            children = range(first_child, len(self._nodes))
            if not (growing := [at for at in children if self._nodes[at].total[0] >= 2 * self._design.rules.leaf]):
                break
        self._measure_leaves()
        splits = self._splits()
        steps = np.array([self._value(node.total, node.bounds) for node in self._nodes])
        splits.value[:] = (self._design.rate * steps).astype(np.float32)
        stored = list(map(self._stored, self._nodes, splits.value))
        return splits, forest_of(np.zeros(0), ((output, stored, output) for output in range(self._outputs)))

    def _value(self, total: Array, bounds: Array) -> float:
        return kernels.leaf_value(total[1], total[2], bounds, self._design.rules.penalty)[0]

    def _splits(self) -> Splits:
        feature, left = np.array([(node.feature, node.left) for node in self._nodes], np.int32).T.copy()
        goes_left = np.zeros((len(feature), max(self._bins.sizes)), bool)
        for row, node in zip(goes_left, self._nodes, strict=True):
            if node.goes_left is not None:
                row[: len(node.goes_left)] = node.goes_left
        return Splits(feature, left, goes_left, np.zeros(len(feature)))

    def _ask(self, numbers: list[int], histograms: Histograms | None) -> Array:
        """Measure the nodes' totals anew, and return the sums of the cells that were asked for."""
        level = Level(np.array(numbers), np.array([self._nodes[at].total[0] for at in numbers]), histograms)
        call = gradient_sums(history=self._history, splits=self._splits(), level=level)
        sums = self._federation.sum(call, training=True)
        columns = [0, 1, 2] if sums["nodes"].shape[1] == 3 else [0, 1, 0]
        for at, total in zip(numbers, sums["nodes"].take(columns, axis=1), strict=True):
            self._nodes[at].total = total
        return np.asarray(sums["cells"].take(columns, axis=1)) if histograms else np.zeros((0, 3))

    def _measure_leaves(self) -> None:
        """A sum of cells has the blur of them all, and clipped gradients would miss a skewed target's mean."""
        self._ask([at for at, node in enumerate(self._nodes) if node.feature < 0], None)

    def _split_level(self, numbers: list[int]) -> None:
        nodes, features = [self._nodes[at] for at in numbers], len(self._bins.sizes)
        expected = np.stack([node.expected for node in nodes])
        cells = self._cells(expected, np.stack([node.total for node in nodes]))
        starts, places = cell_layout(cells, self._bins)
        by_cell = np.column_stack([np.bincount(places.ravel(), one.ravel()) for one in np.moveaxis(expected, 2, 0)])
        asked = np.ones(starts[-1], bool)
        largest = kernels.greatest(by_cell[:, 0], starts)
        sums = np.zeros((starts[-1], 3))
        asked[largest] = False
        sums[asked] = self._ask(numbers, Histograms(cells, asked, self._design.clip))
        totals = np.repeat([node.total for node in nodes], features, axis=0)
        sums[largest] = totals - np.add.reduceat(sums, starts[:-1])
        corrections = (np.maximum(sums[:, ::2], 0) + _DOUBT) / (by_cell + _DOUBT)
        for at, node in enumerate(nodes):
            node.expected *= corrections.take(places[at], axis=0)
            own, design = starts[at * features :], self._design
            feature, left = kernels.best_split(
                design.columns, own, cells[at], sums, node.total, node.bounds, design.rules
            )
            if feature >= 0:
                goes_left = (
                    np.bincount(left, minlength=own[feature + 1] - own[feature])[cells[at, self._bins.block(feature)]]
                    > 0
                )
                self._split(node, feature, goes_left, sums[own[feature] + left].sum(axis=0))

    def _cells(self, expected: Array, totals: Array) -> Array:
        """A node that is far from its rows' outcomes has much to learn, however small its curvature still is."""
        features = len(self._bins.sizes)
        chosen = self._rng.permutation(features)[: math.ceil(self._design.column_share * features)]
        draws = self._rng.random((len(totals), features))
        least = np.tile(self._design.least, (len(totals), 1))
        least[:, 1] *= np.clip(totals[:, 2] / np.maximum(np.abs(totals[:, 1]), 1e-9), 0, 1)
        cells = np.zeros(expected.shape[:2], np.uint8)
        kernels.join_bins(self._design.columns, expected, least, chosen, draws, cells)
        return cells

    def _split(self, node: _Node, feature: int, goes_left: Array, on_left: Array) -> None:
        """A child is expected to be like its parent in every other feature."""
        node.feature, node.left, node.goes_left = feature, len(self._nodes), goes_left
        totals = (on_left, node.total - on_left)
        block = self._bins.block(feature)
        bounds = [node.bounds] * 2
        if direction := self._design.columns.direction[feature]:  # each side's values then stay on their side
            middle = np.mean([self._value(total, node.bounds) for total in totals])
            bounds = [np.array([node.bounds[0], middle]), np.array([middle, node.bounds[1]])][::direction]
        for total, inside, own_bounds in zip(totals, (goes_left, ~goes_left), bounds, strict=True):
            size = np.maximum(total[::2], 1e-3)
            expected = node.expected * (size / np.maximum(node.total[::2], size))
            expected[block] = node.expected[block] * inside[:, None]
            self._nodes.append(_Node(total, expected, own_bounds))

    def _stored(self, node: _Node, value: float) -> Node:
        """A split has found enough rows on each side, whatever the blur of their second count."""
        rows = round(max(node.total[0], self._design.rules.leaf))
        if node.goes_left is None:
            return Node(value=value, rows=rows)
        *filled, missing = node.goes_left.tolist()
        thresholds = self._bins.thresholds[node.feature]
        return Node(
            rows=rows,
            feature=node.feature,
            children=(node.left, node.left + 1),
            threshold=0 if thresholds is None else [-2 * LARGEST, *thresholds, 2 * LARGEST][sum(filled)],
            members=filled if thresholds is None else None,
            missing_left=missing,
        )

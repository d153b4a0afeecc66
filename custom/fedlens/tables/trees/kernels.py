"""The compiled loops of boosting. Sums by cell have three columns: rows, gradient and curvature."""

from typing import NamedTuple

import numpy as np

from fedlens.arrays import Array
from fedlens.compiled import compiled

_CELLS, _CATEGORY_CELLS = 32, 64  # about so many at most, for one feature in one node
_GOLDEN = 0.618034  # its multiples spread evenly between 0 and 1
_CHANCE_GAIN = 0.64  # for each category, what sorting them by their gradient gains on noise: 2/π


@compiled
def route(feature: Array, left: Array, goes_left: Array, bins: Array, first: int, nodes: Array) -> None:
    """Move the rows of `bins`, from the `first` on, as far down from their `nodes` as the splits go."""
    for row in range(len(nodes)):
        node = nodes[row]
        while feature[node] >= 0:
            node = left[node] + 1 - goes_left[node, bins[feature[node], first + row]]
        nodes[row] = node


@compiled
def add_to_nodes(places: Array, gradient: Array, curvature: Array, sums: Array) -> None:
    """`places` has each row's place in `sums`, or -1. Three more columns get the sizes of the gradients."""
    for row, place in enumerate(places):
        if place >= 0:
            own, square = sums[place], gradient[row] ** 2
            own[0], own[1], own[2] = own[0] + 1.0, own[1] + gradient[row], own[2] + curvature[row]
            own[3], own[4], own[5] = own[3] + square, own[4] + square**2, max(own[5], square)


@compiled
def _add_to_cells(places: Array, gradient: Array, curvature: Array, bins: Array, cells: Array, sums: Array) -> None:
    """`bins` are one feature's, and `cells` is `(places, bins)`. Unsigned indices spare the test for negative ones."""
    for row in range(len(places)):
        if places[row] >= 0:
            cell = np.uint32(cells[np.uint32(places[row]), bins[row]])
            slope = gradient[row]
            bend = curvature[row]
            sums[cell, 0] += 1.0
            sums[cell, 1] += slope
            sums[cell, 2] += bend


@compiled
def add_to_features(
    places: Array, gradient: Array, curvature: Array, bins: Array, first: int, starts: Array, cells: Array, sums: Array
) -> None:
    """The rows are those of `bins` from the `first` on. A feature that has one cell in each node is passed over."""
    for feature in range(len(bins)):
        own = cells[:, starts[feature] : starts[feature + 1]].copy()
        if (own != own[:, :1]).any():
            _add_to_cells(places, gradient, curvature, bins[feature, first:], own, sums)


class Columns(NamedTuple):
    starts: Array  # of each feature's bins
    usual: Array  # the bin of a number's mean, or -1 for categories
    direction: Array  # 1 or -1 where the margin may only rise or fall, else 0


@compiled
def _join_numbers(expected: Array, least: Array, usual: int, draw: float, cells: Array) -> None:
    """Cut at even steps of the curvature, each time elsewhere. A few missing cells go with the mean."""
    last = len(cells) - 1
    rows_left, bend_left = expected[:last, 0].sum(), expected[:last, 1].sum()
    step = bend_left / _CELLS
    cell = 0
    rows = 0.0
    bend = 0.0
    for at in range(last):
        cells[at] = cell
        rows, rows_left = rows + expected[at, 0], rows_left - expected[at, 0]
        bend, bend_left = bend + expected[at, 1], bend_left - expected[at, 1]
        size = 0.6 + 0.8 * ((draw + cell * _GOLDEN) % 1)
        enough = min(rows / size, rows_left) >= least[0] and min(bend / size, bend_left) >= least[1]
        if enough and bend + expected[at + 1, 1] / 2 >= step * size and at + 1 < last:
            cell, rows, bend = cell + 1, 0.0, 0.0
    cells[last] = cell + 1 if expected[last, 0] >= least[0] and expected[last, 1] >= least[1] else cells[usual]


@compiled
def _join_categories(expected: Array, least: Array, cells: Array) -> None:
    """The common ones get a cell each. The rest share one if they are enough, and else go with the commonest."""
    order, cell = np.argsort(-expected[:, 0], kind="mergesort"), 0
    rows_left, bend_left = expected[:, 0].sum(), expected[:, 1].sum()
    while cell < min(len(order), _CATEGORY_CELLS):
        at = order[cell]
        if expected[at, 0] < least[0] or expected[at, 1] < least[1]:
            break
        cells[at], cell = cell, cell + 1
        rows_left, bend_left = rows_left - expected[at, 0], bend_left - expected[at, 1]
    for at in order[cell:]:
        cells[at] = cell if rows_left >= least[0] and bend_left >= least[1] else 0


@compiled
def join_bins(columns: Columns, expected: Array, least: Array, chosen: Array, draws: Array, cells: Array) -> None:
    """`expected` is the rows and the curvature by node and bin. Only the `chosen` features are cut."""
    for node in range(len(expected)):
        for feature in chosen:
            own = slice(columns.starts[feature], columns.starts[feature + 1])
            usual = columns.usual[feature]
            if usual < 0:
                _join_categories(expected[node, own], least[node], cells[node, own])
            else:
                _join_numbers(expected[node, own], least[node], usual, draws[node, feature], cells[node, own])


class Rules(NamedTuple):
    leaf: float  # the fewest rows
    penalty: float  # is added to a leaf's curvature
    scatter: float  # a gradient's variance for each unit of curvature


@compiled
def leaf_value(gradient: float, curvature: float, bounds: Array, penalty: float) -> tuple[float, float]:
    """Return Newton's step within the `bounds`, and twice the loss that it saves."""
    curvature = max(curvature, 0.0) + penalty
    value = min(max(-gradient / curvature, bounds[0]), bounds[1])
    return value, -value * (2 * gradient + curvature * value)


@compiled
def _best_cut(
    sums: Array, order: Array, total: Array, bounds: Array, direction: int, rules: Rules
) -> tuple[float, int]:
    """Return the greatest gain from sending the first cells of `order` left, and how many those are."""
    best = -np.inf
    count = 0
    rows = 0.0
    gradient = 0.0
    curvature = 0.0
    for at in range(len(order) - 1):
        cell = order[at]
        rows += sums[cell, 0]
        gradient += sums[cell, 1]
        curvature += sums[cell, 2]
        left, left_gain = leaf_value(gradient, curvature, bounds, rules.penalty)
        right, right_gain = leaf_value(total[1] - gradient, total[2] - curvature, bounds, rules.penalty)
        allowed = min(rows, total[0] - rows) >= rules.leaf and direction * (right - left) >= 0
        if allowed and left_gain + right_gain > best:
            best, count = left_gain + right_gain, at + 1
    return best, count


@compiled
def best_split(
    columns: Columns, starts: Array, cells: Array, sums: Array, total: Array, bounds: Array, rules: Rules
) -> tuple[int, Array]:
    """Return one node's best feature, or -1, and those of its cells that go left."""
    best = leaf_value(total[1], total[2], bounds, rules.penalty)[1]
    chosen = -1
    left = np.arange(0)
    for feature, usual in enumerate(columns.usual):
        own = sums[starts[feature] : starts[feature + 1]]
        last = columns.starts[feature + 1] - 1
        order, by_chance = np.arange(len(own)), 0.0
        if usual < 0:
            order = np.argsort(own[:, 1] / (np.maximum(own[:, 2], 0.0) + rules.penalty), kind="mergesort")
            by_chance = _CHANCE_GAIN * rules.scatter * max(len(own) - 2, 0)
        for _ in range(2 if usual >= 0 and cells[last] > cells[last - 1] else 1):  # missing cells right, then left
            gain, count = _best_cut(own, order, total, bounds, columns.direction[feature], rules)
            if gain - by_chance > best:
                best, chosen, left = gain - by_chance, feature, order[:count].copy()
            order = (order - 1) % len(own)
    return chosen, left


@compiled
def greatest(values: Array, starts: Array) -> Array:
    """Return where the greatest value is in each stretch from one of `starts` to the next."""
    return np.array([starts[at] + values[starts[at] : starts[at + 1]].argmax() for at in range(len(starts) - 1)])

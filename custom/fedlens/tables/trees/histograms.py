"""A site's part in boosting: sums of its rows' gradients by cell, and its validation loss.

A row's gradient is its fingerprint, by which exact sums would link the cells that hold it alone into a whole row. So
each cell is blurred by the size of a gradient that matters in its node.
"""

import math
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from fedlens import hardware
from fedlens.arrays import Array, seeded, slices
from fedlens.data import TRAIN, VALIDATION, Plan, Target, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.data.site_rows import Part
from fedlens.errors import Refusal
from fedlens.federation import COUNTS, Measured, Site, Sum, stage_cache, step
from fedlens.learning.fedavg import VALIDATION_CELLS, validation_answer
from fedlens.privacy.cells import dominance
from fedlens.tables.trees.bins import Bins, training_bins
from fedlens.tables.trees.growth import History, Level, Splits, cell_layout
from fedlens.tables.trees.model import Trees

_ROWS = 1 << 17  # for one thread at a time
_LASTING = 1 << 18  # so many draws of the lasting blur that few cells share one
_NO_CELLS = np.zeros((0, 0), np.int32)
_HALF = math.sqrt(0.5)  # of the blur's variance lasts, and half is drawn anew


@dataclass
class _Rows:
    part: Part
    bins: Array  # (features, rows)
    margins: Array  # (rows, outputs)
    nodes: Array  # (outputs, rows), in the growing trees

    def route(self, splits: Splits) -> None:
        from fedlens.tables.trees.kernels import route

        def move(block: slice) -> None:
            for nodes in self.nodes:
                route(splits.feature, splits.left, splits.goes_left, self.bins, block.start, nodes[block])

        hardware.in_threads(move, slices(len(self.part), _ROWS))

    def add(self, splits: Splits) -> None:
        self.route(splits)
        self.margins += splits.value[self.nodes].T
        self.nodes[:] = np.arange(len(self.nodes))[:, None]


@dataclass
class _Boosting:
    """What a site keeps from one question to the next. It all follows from the trees so far."""

    target: Target
    bins: Bins
    rounds: int
    train: _Rows
    validation: _Rows
    bin_keys: Array
    lasting: Array
    rows_each: float
    derivatives: Array = field(init=False)  # (2, outputs, rows)
    mean_square: Array = field(init=False)  # of the gradients, by output

    def differentiate(self) -> None:
        rows = self.train
        self.derivatives = np.empty((2, *rows.nodes.shape))
        for block in slices(len(rows.part), _ROWS // 8):
            self.derivatives[:, :, block] = np.transpose(
                self.target.derivatives(rows.margins[block], rows.part.y[block]), (0, 2, 1)
            )
        self.mean_square = np.square(self.derivatives[0]).sum(axis=1) / max(len(rows.part), 1)


@stage_cache
def _begun(site: Site) -> list[_Boosting]:
    return []


@step("nothing: the site computes its rows' margins from the trees so far")
def begin_boosting(site: Site, *, plan: Plan, bins: Bins, model: Trees, rounds: int) -> None:
    predictor, target = model.predictor(plan.columns), plan.columns.target
    train, validation = (site_part(site, plan, number) for number in (TRAIN, VALIDATION))

    def rows(part: Part, binned: Array) -> _Rows:
        roots = np.arange(target.outputs, dtype=np.int32)[:, None].repeat(len(part), axis=1)
        return _Rows(part, binned, predictor.margin(part.x), roots)

    state = _Boosting(
        target,
        bins,
        rounds,
        train=rows(train, training_bins(site, plan, bins)),
        validation=rows(validation, bins.of_rows(plan.columns, validation.x)),
        bin_keys=seeded(site.mechanism.secret, "bins").integers(2**32, size=bins.starts[-1]),
        lasting=site.mechanism.lasting_blur("cells", 3 * _LASTING).reshape(-1, 3),
        rows_each=rows_per_person(train.persons),
    )
    state.differentiate()
    _begun(site)[:] = [state]


def _caught_up(site: Site, history: History) -> _Boosting:
    state = next(iter(_begun(site)), None)
    if state and history.last and state.rounds == history.rounds - 1:
        state.train.add(history.last)
        state.validation.add(history.last)
        state.differentiate()
        state.rounds += 1
    if not state or state.rounds != history.rounds:
        raise Refusal("protocol", "trees that do not follow the last ones")
    return state


@step("the loss and the number of right answers on validation rows", VALIDATION_CELLS)
def boosting_loss(site: Site, *, history: History) -> Sum:
    rows = (state := _caught_up(site, history)).validation
    return validation_answer(state.target.validation_sums(rows.margins, rows.part.y), rows.part.people)


@step(
    "the training rows and the sums of their gradients, by column and range in each node of a tree",
    {"cells": Measured("cells sums"), "nodes": Measured("nodes sums")},
    COUNTS,
)
def gradient_sums(site: Site, *, history: History, splits: Splits, level: Level) -> Sum:
    """The sums are of rows, gradients and curvatures. For a numeric target the last would be the rows again."""
    state, histograms = _caught_up(site, history), level.histograms
    state.train.route(splits)
    starts, cells = cell_layout(histograms.cells, state.bins) if histograms else (np.zeros(1, int), _NO_CELLS)
    sums, totals, sizes = _sums(state, splits, level, cells, starts[-1])
    outputs, keys = (by_node[level.nodes] for by_node in _lineage(state, splits))
    width = 3 if state.target.classes else 2
    blur = _HALF * _one_person(state, level, totals[:, 0], sizes, outputs)[:, :width]

    def with_lasting_blur(sums: Array, size: Array, keys: Array) -> Array:
        return np.asarray(sums[:, :width] + size * state.lasting.take(keys % _LASTING, axis=0)[:, :width])

    values, one_person = {"nodes": with_lasting_blur(totals, blur, keys)}, {"nodes": blur}
    if histograms:
        nodes = np.repeat(np.arange(len(blur)), np.diff(starts[:: len(state.bins.sizes)]))[histograms.asked]
        own = np.bincount(cells.ravel(), np.tile(state.bin_keys, len(cells)))[histograms.asked].astype(np.int64)
        one_person["cells"] = blur.take(nodes, axis=0)
        values["cells"] = with_lasting_blur(sums[histograms.asked], one_person["cells"], own + keys[nodes])
    return Sum(values, state.train.part.people, one_person)


def _sums(state: _Boosting, splits: Splits, level: Level, cells: Array, count: int) -> tuple[Array, Array, Array]:
    """Return the sums by cell, those by node, and each node's gradients' squares, fourth powers and greatest square."""
    from fedlens.tables.trees.kernels import add_to_features, add_to_nodes

    rows, places = state.train, np.full(len(splits.feature), -1, np.int32)
    places[level.nodes] = np.arange(len(level.nodes))
    clip = level.histograms and level.histograms.clip

    def add(block: slice) -> tuple[Array, Array]:
        by_cell, by_node = np.zeros((count, 3)), np.zeros((len(level.nodes), 6))
        for nodes, gradient, curvature in zip(rows.nodes[:, block], *state.derivatives[:, :, block], strict=True):
            own = places.take(nodes)
            gradient = np.clip(gradient, -clip, clip) if clip else gradient
            add_to_nodes(own, gradient, curvature, by_node)
            if level.histograms:
                add_to_features(own, gradient, curvature, rows.bins, block.start, state.bins.starts, cells, by_cell)
        return by_cell, by_node

    by_cell, by_node = zip(*hardware.in_threads(add, slices(max(len(rows.part), 1), _ROWS)), strict=True)
    totals, sizes = np.split(sum(by_node), 2, axis=1)
    sizes[:, 2] = np.max(by_node, axis=0)[:, 5]
    return reduce(np.add, by_cell), totals, sizes


def _one_person(state: _Boosting, level: Level, rows: Array, sizes: Array, outputs: Array) -> Array:
    """Return this site's part of the blur for each node's three sums.

    The sites share it as they share the node's rows. A gradient counts as much as its square, so that the few rows of
    a rare outcome set the size, and a row that makes up much of a node is hidden by its own site alone.
    """
    squares, fourth_powers, largest = sizes.T
    share = np.sqrt(np.minimum(rows / np.maximum(level.rows, 1), 1))
    pooled = squares + np.maximum(level.rows - rows, 0) * state.mean_square[outputs]
    usual = np.sqrt(fourth_powers / np.maximum(squares, 1e-300))
    gradient = np.maximum(share * usual, np.sqrt(largest) * dominance(largest, pooled) ** 3)
    return np.asarray(state.rows_each * np.column_stack([share, gradient, np.minimum(gradient, share / 4)]))


def _lineage(state: _Boosting, splits: Splits) -> tuple[Array, Array]:
    """Return each node's output, and a key that the same conditions give in any tree and in any order.

    With the keys of its bins it chooses a cell's lasting blur, so that the rounds cannot be averaged.
    """
    outputs = np.arange(len(splits.feature))
    keys = outputs * int(state.bin_keys[0] | 1)
    for node in np.flatnonzero(splits.feature >= 0):
        own = state.bin_keys[state.bins.block(splits.feature[node])]
        left = own @ splits.goes_left[node, : len(own)]
        children = slice(splits.left[node], splits.left[node] + 2)
        outputs[children], keys[children] = outputs[node], keys[node] + 3 * np.array([left, own.sum() - left])
    return outputs, keys

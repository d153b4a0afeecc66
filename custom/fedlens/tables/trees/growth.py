"""What the server and the sites share while a round's trees grow, one for each output."""

from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array
from fedlens.tables.trees.bins import Bins


@dataclass
class Splits:
    """The nodes so far, the roots first. A node's right child follows its left one."""

    feature: Array  # -1 in a leaf
    left: Array
    goes_left: Array  # (nodes, bins of the feature)
    value: Array


@dataclass
class History:
    """How many `rounds` are finished, and the trees of the `last`. The `digest` of all gives each question its blur."""

    rounds: int
    digest: str
    last: Splits | None = None


@dataclass
class Histograms:
    """The server joins each node's bins into cells that it expects to hold enough rows."""

    cells: Array  # (nodes, bins), numbered from 0 within each feature
    asked: Array  # by cell. A feature's largest is left out, since the node's total gives it.
    clip: float | None  # the greatest size of a gradient


@dataclass
class Level:
    """The nodes whose totals the server asks for."""

    nodes: Array
    rows: Array  # that it expects in each, over all sites
    histograms: Histograms | None


def cell_layout(cells: Array, bins: Bins) -> tuple[Array, Array]:
    """Return where the cells of each node and feature begin, with their number last, and each bin's cell among all."""
    sizes = np.maximum.reduceat(cells, bins.starts[:-1], axis=1).astype(np.int32) + 1
    starts = np.append(0, sizes.cumsum()).astype(np.int32)
    return starts, np.repeat(starts[:-1].reshape(sizes.shape), bins.sizes, axis=1) + cells

"""Edited nearest neighbours (Wilson 1972), exact, without finding most rows' neighbours.

A row is outvoted only if a row of another class is nearer than the own-class neighbour that would give it a
majority. A bound on that neighbour's distance comes from the row's leaf of a k-d tree. Leaves also let most pairs
of rows from different classes be skipped. Only the few rows that these bounds cannot clear are searched in full.
"""

from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array

_LEAF = 384
_BLOCK = 2048
_ROUNDING = 1e-5  # of squared norms in single precision, with room to spare


def kept_by_vote(x: Array, y: Array, neighbours: int = 5) -> Array:
    """Return which rows are of the class that is commonest among their `neighbours` nearest other rows."""
    from sklearn.neighbors import NearestNeighbors

    classes, codes = np.unique(y, return_inverse=True)
    kept = np.ones(len(x), bool)
    if len(x) <= neighbours:
        return kept
    if len(doubtful := _doubtful(x, codes, neighbours // 2 + 1)):
        search = NearestNeighbors(n_neighbors=neighbours + 1, algorithm="brute").fit(x)
        votes = codes[search.kneighbors(x[doubtful], return_distance=False)[:, 1:]]
        kept[doubtful] = (votes[:, :, None] == np.arange(len(classes))).sum(axis=1).argmax(axis=1) == codes[doubtful]
    return kept


def _doubtful(x: Array, codes: Array, majority: int) -> Array:
    hardware.reuse_freed_memory()
    points = torch.tensor(x - x.mean(axis=0), dtype=torch.float32)
    norms = points.square().sum(1, keepdim=True)
    # With these, one matrix product gives squared distances, each a little less than the true one.
    left = torch.cat([points, norms * (1 - _ROUNDING), torch.ones_like(norms)], dim=1)
    right = torch.cat([-2 * points, torch.ones_like(norms), norms * (1 - _ROUNDING)], dim=1)
    leaves = [_leaves(points, torch.from_numpy(np.flatnonzero(codes == code))) for code in range(codes.max() + 1)]
    own, other = torch.full((len(x),), torch.inf), torch.full((len(x),), torch.inf)
    for leaf in (leaf for of_class in leaves for leaf in of_class if len(leaf) > majority):
        above = left[leaf] @ right[leaf].T + 2 * _ROUNDING * (norms[leaf] + norms[leaf].T)
        own[leaf] = above.topk(majority + 1, largest=False).values[:, -1]
    for spread, compact in combinations(sorted(leaves, key=lambda some: -_typical(own, some)), 2):
        rows = torch.cat(spread)
        candidates, reach = left[rows], own[rows].sqrt()
        for leaf in compact:
            centre = points[leaf].mean(0)
            radius = (points[leaf] - centre).norm(dim=1).max()
            to_centre = torch.cat([-2 * centre, torch.ones(1), centre.square().sum()[None] * (1 - _ROUNDING)])
            gap = (candidates @ to_centre).clamp_min(0).sqrt() - radius
            near = (gap <= reach.maximum(own[leaf].max().sqrt())).nonzero()[:, 0]
            targets = right[leaf].T
            for block in near.split(_BLOCK) if len(near) else ():
                squared = candidates[block] @ targets
                other[rows[block]] = other[rows[block]].minimum(squared.amin(1))
                other[leaf] = other[leaf].minimum(squared.amin(0))
    return np.flatnonzero(((other <= own) | own.isinf()).numpy())


def _typical(distances: Tensor, leaves: list[Tensor]) -> float:
    return float(distances[torch.cat(leaves)].median())


def _leaves(points: Tensor, rows: Tensor) -> list[Tensor]:
    """Halve `rows` along their main direction until the parts are small."""
    if len(rows) <= _LEAF:
        return [rows]
    sample = points[rows[:: len(rows) // 256]]
    sample = sample - sample.mean(0)
    direction = sample[sample.square().sum(1).argmax()]
    for _ in range(3):
        direction = torch.nn.functional.normalize(sample.T @ (sample @ direction), dim=0)
    halves = rows[(points[rows] @ direction).argsort(stable=True)].chunk(2)
    return [leaf for half in halves for leaf in _leaves(points, half)]

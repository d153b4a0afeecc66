"""Metric sums from cells that carry blur or privacy noise. Leading axes are kept, so that draws go through at once.

Cutting negative cells off at zero would add rows that are not there, most of them errors. Here the totals stay.
"""

import numpy as np

from fedlens.arrays import Array

_BALANCING_STEPS = 12


def nearest_counts(cells: Array, total: float | Array) -> Array:
    """Return the nearest counts that are not negative and add up to `total` along the last axis."""
    ordered, total = -np.sort(-cells, axis=-1), np.maximum(total, 0)[..., None]
    excess = (ordered.cumsum(axis=-1) - total) / np.arange(1, cells.shape[-1] + 1)
    return np.asarray(np.maximum(cells - excess.max(axis=-1, keepdims=True), 0))


def confusion_from(cells: Array, rows: float | None = None, least: float = -np.inf) -> Array:
    """Undo `outcome_terms`, for so many `rows` if they are known. A class under `least` rows is dropped."""
    if cells.shape[-1] == 4:
        return nearest_counts(cells, cells.sum(axis=-1) if rows is None else rows).reshape(*cells.shape[:-1], 2, 2)
    totals, by_class = cells[..., :2], cells[..., 2:].reshape(*cells.shape[:-1], 3, -1)
    right, wrong = np.moveaxis(nearest_counts(totals, totals.sum(axis=-1) if rows is None else rows), -1, 0)
    unseen = by_class.sum(axis=-2, keepdims=True) < least
    by_class = np.where(unseen & ~unseen.all(axis=-1, keepdims=True), -np.inf, by_class)
    hits, missed, mistaken = np.moveaxis(nearest_counts(by_class, np.stack([right, wrong, wrong], axis=-1)), -2, 0)
    # Metrics need only these margins, so any errors that have them will do.
    own = np.eye(hits.shape[-1])
    errors = (1 - own) * missed[..., :, None] * (mistaken[..., None, :] + 1e-9)
    for _ in range(_BALANCING_STEPS):
        errors *= (mistaken + 1e-9)[..., None, :] / np.maximum(errors.sum(axis=-2, keepdims=True), 1e-30)
        errors *= missed[..., :, None] / np.maximum(errors.sum(axis=-1, keepdims=True), 1e-30)
    return np.asarray(errors + own * hits[..., None])


def products_from(totals: Array) -> Array:
    """Return sums of products of which only the first row is known, the `totals` of the `value_terms`.

    Sites keep the others, since one person can make up nearly all of a fourth power.
    """
    products = np.zeros((*totals.shape, 5))
    products[..., 0, :] = np.maximum(totals, [0, -np.inf, 0, 0, 0])
    return products

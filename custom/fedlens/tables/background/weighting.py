"""Choosing a few of many points, and their weights, so that their weighted misses cancel."""

import numpy as np

from fedlens.arrays import Array

_RIDGE = 1e-4  # of a point's squared miss; it shares the weight among points that are alike
_TO_ONE = 100.0  # how firmly the weights are held to a sum of one


class Weighting:
    """`products` are those of the points' misses, so the squared miss of any weights is a quadratic form."""

    def __init__(self, products: Array) -> None:
        self._form = products / max(np.median(products.diagonal()), 1e-30) + _TO_ONE
        self._form += np.diag(_RIDGE + 1e-6 * self._form.diagonal())  # the second part covers rounding
        weights = self._best(np.arange(len(products)), 0.0)
        self.useful, self._weights = np.flatnonzero(weights), weights[weights > 0]

    def chosen(self, size: int, floor: float) -> tuple[Array, Array]:
        """Return at most `size` of the points and their weights, of which none is below `floor`.

        Points leave one by one, each time the one whose loss the others can best make up for.
        """
        kept, weights = self.useful, self._weights
        inverse = np.linalg.inv(self._form[np.ix_(kept, kept)])
        while len(kept) > 1 and (len(kept) > size or weights.min() < floor / 2):
            light = weights.min() < 0 or len(kept) <= size
            out = np.argmin(weights if light else weights**2 / inverse.diagonal())
            shift, others = inverse[out] / inverse[out, out], np.arange(len(kept)) != out
            weights = weights - weights[out] * shift
            inverse = inverse - np.outer(inverse[out], shift)
            kept, weights, inverse = kept[others], weights[others], inverse[others][:, others]
        return kept, self._best(kept, floor)

    def _best(self, points: Array, floor: float) -> Array:
        # Only the server comes here, and scipy's solvers take a third of a second to load.
        from scipy.linalg import cholesky, solve_triangular
        from scipy.optimize import nnls

        root = cholesky(self._form[np.ix_(points, points)])
        wanted = solve_triangular(root, np.full(len(points), _TO_ONE), trans="T") - floor * root.sum(axis=1)
        spare = nnls(root, wanted, maxiter=50 * len(points))[0]
        spare = spare / spare.sum() if spare.any() else np.full(len(points), 1 / len(points))
        return np.asarray(floor + spare * (1 - floor * len(points)))

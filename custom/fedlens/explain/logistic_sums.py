"""Exact Shapley values of a probability whose log-odds are a sum of one term for each feature.

With each other feature present by chance q, a feature's mean gain is a product over those features once the logistic
function is written as sines: σ(t) = ½ + ∫ sin(ωt) / sinh(πω) dω. Its Shapley value is the integral of that gain over
q (Owen 1972), which is a polynomial.
"""

import numpy as np

from fedlens import hardware
from fedlens.arrays import Array
from fedlens.compiled import compiled

_HIGHEST_FREQUENCY = 4.0  # the sines beyond add up to 2e-6
_ROOM = 13.0  # log-odds between the largest sum and where the sines repeat, for an error of the same size
_LARGEST_SUM = 300.0
_MOST_NODES = 12  # exact up to 24 features


def logistic_values(starts: Array, terms: Array, weights: Array) -> Array:
    """Return `(games, features)`: the weighted sum over the points of the values of σ(start + the members' terms).

    `starts` is `(games, points)`, and `terms` is `(games, features, points)`.
    """
    # An even number of nodes has none at one half, where a factor of the product can be zero.
    nodes, masses = np.polynomial.legendre.leggauss(min(-(-terms.shape[1] // 4) * 2, _MOST_NODES))
    chances, masses = ((nodes + 1) / 2).astype(np.float32), (masses / 2).astype(np.float32)

    def of_game(game: int) -> Array:
        return _values(starts[game], np.ascontiguousarray(terms[game]), chances, masses) @ weights

    return np.array(hardware.in_threads(of_game, range(len(starts))))


def within_reach(starts: Array, terms: Array) -> Array:
    """Tell for each game and point whether its sums stay small enough for a few hundred sines."""
    return np.asarray(np.abs(starts) + np.abs(terms).sum(axis=1) <= _LARGEST_SUM)


@compiled
def _values(starts: Array, terms: Array, chances: Array, masses: Array) -> Array:
    """Complex numbers are kept as pairs of arrays over the points, so that the inner loops are vectorised."""
    features, points = terms.shape
    highest = starts + np.maximum(terms, 0).sum(axis=0)
    lowest = starts + np.minimum(terms, 0).sum(axis=0)
    spacing = 2 * np.pi / (max(highest.max(), -lowest.min()) + _ROOM)
    # exp(iω term) at the first frequency, which is half the spacing, and the turn from one frequency to the next.
    angles = (spacing / 2 * terms).astype(np.float32)
    cos, sin = np.cos(angles), np.sin(angles)
    turn_cos, turn_sin = cos * cos - sin * sin, np.float32(2) * cos * sin
    values, one = np.zeros((features, points), np.float32), np.float32(1)
    real, imaginary = np.empty(points, np.float32), np.empty(points, np.float32)
    for frequency in np.arange(spacing / 2, _HIGHEST_FREQUENCY, spacing):
        size = np.float32(spacing / np.sinh(np.pi * frequency))
        phases = (frequency * starts).astype(np.float32)
        start_cos, start_sin = size * np.cos(phases), size * np.sin(phases)
        for node in range(len(chances)):
            chance = chances[node]
            for point in range(points):
                real[point], imaginary[point] = masses[node] * start_cos[point], masses[node] * start_sin[point]
            for feature in range(features):
                for point in range(points):
                    a, b = one + chance * (cos[feature, point] - one), chance * sin[feature, point]
                    x, y = real[point], imaginary[point]
                    real[point], imaginary[point] = x * a - y * b, x * b + y * a
            for feature in range(features):  # its own factor is divided out, and its gain multiplied in
                for point in range(points):
                    u, v = cos[feature, point] - one, sin[feature, point]
                    a, b = one + chance * u, chance * v
                    gain = real[point] * v + imaginary[point] * (u * a + v * b)
                    values[feature, point] += gain / (a * a + b * b)
        for feature in range(features):
            for point in range(points):
                x, y = cos[feature, point], sin[feature, point]
                cos[feature, point] = x * turn_cos[feature, point] - y * turn_sin[feature, point]
                sin[feature, point] = x * turn_sin[feature, point] + y * turn_cos[feature, point]
    return values

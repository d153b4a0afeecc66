"""FedXAI's aggregation: a site counts more for the features that matter more at that site.

With n rows and importances φ at each site, the first layer's weights for feature j are averaged by
(1 − λ)·n/Σn + λ·nφⱼ/Σnφⱼ, and all other parameters likewise with Σⱼφⱼ. Sites send the products, never φ.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlens.arrays import Array, Arrays, Rng
from fedlens.explain.game import Background
from fedlens.explain.shapley import ShapleySettings
from fedlens.federation.summing import Means
from fedlens.learning import BY_ROWS
from fedlens.privacy.cells import one_persons_part
from fedlens.tables.models.model import Predictor

BY_IMPORTANCE = "importance"
EXPLAINED_ROWS = 24
_ROUGH = ShapleySettings(exact_up_to=5, evaluations=100)  # the fewest coalitions: two orders for each point
_POINTS = 6


def site_importance(predictor: Predictor, rows: Array, reference: Array, rng: Rng) -> Array:
    """Return mean absolute Shapley values of `rows` against some of the `reference` rows; uniform where that fails.

    They leave as the weights of a mean, which the gate cannot blur, so those of a site's own rows are blurred here.
    """
    points = rng.permutation(reference)[:_POINTS]
    background, seed = Background.evenly(points), int(rng.integers(2**32))
    values = predictor.shapley(rows, background, "probability", _ROUGH, seed).values
    sizes = np.abs(values).mean(axis=2) / predictor.schema.target.unit
    importance: Array = sizes.mean(axis=0)
    if rows is not reference:
        importance = importance + one_persons_part(sizes) / len(sizes) * rng.standard_normal(len(importance))
    if not np.isfinite(importance).all() or importance.sum() < 1e-6:
        return np.full(len(importance), 1 / len(importance))
    return np.clip(importance, 1e-3 * importance.mean(), 10)


def importance_factors(predictor: Predictor, rows: Array, reference: Array, size: float, rng: Rng) -> dict[str, Any]:
    """Return the factor of each parameter. The first layer is the first matrix that takes the inputs."""
    weights, schema = predictor.model.weights, predictor.schema
    importance = site_importance(predictor, rows, reference, rng)
    owners = np.append(schema.owners, schema.owners[weights.get("ramp_inputs", np.zeros(0, int))])
    takers = (name for name, value in weights.items() if value.ndim == 2 and value.shape[1] == len(owners))
    first = "layers.0.weight" if "ramp_inputs" in weights else next(takers, None)
    return {name: size * (importance[owners] if name == first else importance.sum()) for name in weights}


@dataclass(frozen=True)
class ShapWeighted:
    weight: float  # λ

    def change(self, means: Means, number: int) -> Arrays:
        by_rows, weighted = means[BY_ROWS], means.get(BY_IMPORTANCE, means[BY_ROWS])
        return {name: (1 - self.weight) * value + self.weight * weighted[name] for name, value in by_rows.items()}

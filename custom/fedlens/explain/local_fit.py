"""LIME (Ribeiro et al. 2016) through the `lime` package, from column statistics and no rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from fedlens.arrays import Array, seeded
from fedlens.config import Section


class LimeSettings(Section):
    samples: int = Field(5000, ge=100, description="Perturbed rows for each explanation.")
    quartiles: bool = Field(False, description="Fit on quartiles, as `lime` does by default. It then fits far worse.")


class Distribution(Section):
    """A column's shares by code or, if it has `edges`, by quartile."""

    shares: tuple[float, ...]
    edges: tuple[float, ...] = ()
    means: tuple[float, ...] = ()
    deviations: tuple[float, ...] = ()

    @property
    def moments(self) -> tuple[float, float]:
        if not self.edges:
            return 0.0, 1.0
        mean = np.dot(self.shares, self.means)
        return mean, np.sqrt(np.dot(self.shares, np.square(self.deviations) + np.square(self.means - mean)))

    def unusualness(self, cells: Array) -> Array:
        mean, deviation = self.moments
        return (cells - mean) / deviation if self.edges else 1 - np.take(self.shares, cells.astype(int))


@dataclass(frozen=True)
class LocalFit:
    weights: Array  # (rows, columns): the coefficients that `lime` gives
    values: Array  # (rows, columns): each column's effect in this row, against an average row
    fit: Array  # (rows,): the R² of each local model


def lime_weights(
    function: Callable[[Array], Array], rows: Array, columns: Sequence[Distribution], settings: LimeSettings, seed: int
) -> LocalFit:
    """Every row meets the same draws, since `lime` would otherwise go on in its stream from call to call."""
    explainer = _explainer(columns, settings)
    start = int(seeded("lime", seed).integers(2**32))
    weights, fit = np.zeros(rows.shape), np.zeros(len(rows))
    for number, row in enumerate(rows):
        explainer.random_state.seed(start)
        found = explainer.explain_instance(row, function, num_features=len(row), num_samples=settings.samples)
        indices, coefficients = zip(*found.local_exp[1], strict=True)
        weights[number, list(indices)], fit[number] = coefficients, found.score
    if settings.quartiles:
        return LocalFit(weights, weights, fit)
    unusual = [column.unusualness(cells) for column, cells in zip(columns, rows.T, strict=True)]
    return LocalFit(weights, weights * np.transpose(unusual), fit)


def _explainer(columns: Sequence[Distribution], settings: LimeSettings) -> Any:
    from lime.lime_tabular import LimeTabularExplainer

    numeric = {index: column for index, column in enumerate(columns) if column.edges}
    stats = {
        "bins": {index: column.edges[1:-1] for index, column in numeric.items()},
        "mins": {index: column.edges[:-1] for index, column in numeric.items()},
        "maxs": {index: column.edges[1:] for index, column in numeric.items()},
        "means": {index: column.means for index, column in numeric.items()},
        "stds": {index: column.deviations for index, column in numeric.items()},
        "feature_values": {index: range(len(column.shares)) for index, column in enumerate(columns)},
        "feature_frequencies": {index: column.shares for index, column in enumerate(columns)},
    }
    # `lime` takes its scale from rows even when it has statistics. These two have the right mean and deviation.
    mean, deviation = np.transpose([column.moments for column in columns])
    return LimeTabularExplainer(
        np.stack([mean - deviation, mean + deviation]),
        mode="regression",
        categorical_features=[index for index in range(len(columns)) if index not in numeric],
        feature_selection="none",
        discretize_continuous=settings.quartiles,
        sample_around_instance=True,
        training_data_stats=stats,
        random_state=0,
    )

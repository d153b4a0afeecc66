"""The bridge to models and explainers that are not ours: any predict function in, shap's objects out."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from fedlens.arrays import Array
from fedlens.errors import FedlensError
from fedlens.explain.game import Background
from fedlens.explain.shapley import Attribution, ShapleySettings, shapley_values

if TYPE_CHECKING:
    import shap

Predict = Callable[[pd.DataFrame], Any]


def explain_function(
    predict: Predict, rows: pd.DataFrame, background: pd.DataFrame, weights: Array, settings: ShapleySettings, seed: int
) -> shap.Explanation:
    """The game is played on row numbers, so `predict` gets every cell as it was, text and missing ones too."""
    cells = pd.concat([background, rows], ignore_index=True)
    numbers = np.repeat(np.arange(len(cells), dtype=np.float64)[:, None], cells.shape[1], axis=1)

    def function(hybrids: torch.Tensor) -> torch.Tensor:
        chosen = hybrids.long().cpu().numpy().T
        frame = pd.DataFrame({name: cells[name].array.take(at) for name, at in zip(cells, chosen, strict=True)})
        return torch.tensor(np.asarray(predict(frame), np.float64).reshape(len(frame), -1), device=hybrids.device)

    points, explained = np.split(numbers, [len(background)])
    found = shapley_values(function, explained, Background(points, weights), np.arange(cells.shape[1]), settings, seed)
    return explanation(found, rows, [str(number) for number in range(len(found.base))] if len(found.base) > 1 else None)


def shap_background(rows: pd.DataFrame, weights: Array) -> Any:
    """shap's maskers drop weights. This class, which `shap.kmeans` also returns, keeps them."""
    from shap.utils._legacy import DenseData

    return DenseData(rows.to_numpy(), list(rows.columns), None, weights.copy())


def shares_of(weights: Array | None, rows: int) -> Array:
    shares = np.ones(rows) if weights is None else np.asarray(weights, np.float64)
    if shares.shape != (rows,) or not np.isfinite(shares).all() or (shares < 0).any() or not shares.sum() > 0:
        raise FedlensError("A background needs at least one row, and one weight of zero or more for each.")
    return np.asarray(shares / shares.sum())


def _as_numbers(column: pd.Series) -> pd.Series:
    return column if pd.api.types.is_numeric_dtype(column) else column.rank(method="dense") - 1


def explanation(attribution: Attribution, rows: pd.DataFrame, outputs: list[str] | None) -> shap.Explanation:
    """Without names for `outputs` there is one, and its axis is dropped.

    shap computes with `data` and prints `display_data`. So in `data` a text is its place in alphabetical order.
    """
    import shap

    which = slice(None) if outputs else 0
    return shap.Explanation(
        values=attribution.values[..., which],
        base_values=np.tile(attribution.base, (len(rows), 1))[..., which],
        data=rows.apply(_as_numbers).to_numpy(np.float64),
        display_data=None if all(map(pd.api.types.is_numeric_dtype, rows.dtypes)) else rows.to_numpy(),
        feature_names=[str(name) for name in rows.columns],
        output_names=outputs,
        error_std=attribution.errors[..., which],
    )

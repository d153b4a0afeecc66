"""A table as trees read it: each number as it is, and each category as a code."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data import Categorical, Numeric, Schema
from fedlens.explain.forest import MISSING
from fedlens.reading import Table

LARGEST = 1e38  # within single precision


def named_levels(feature: Categorical) -> list[str]:
    """Return the labels by code. A blank has none, nor has an unknown label where the rare ones have no level."""
    return [level for level in feature.levels if level is not None]


def column_cells(feature: Numeric | Categorical, table: Table) -> Array:
    """Numbers are rounded to single precision, so that XGBoost puts them on the same side of every threshold."""
    if isinstance(feature, Categorical):
        codes = feature.codes(table)
        return np.where(codes < len(named_levels(feature)), codes, MISSING)
    values = np.clip(feature.values(table), -LARGEST, LARGEST).astype(np.float32).astype(np.float64)
    return np.where(np.isnan(values), MISSING, values)


def table_cells(schema: Schema, table: Table) -> Array:
    return np.column_stack([column_cells(feature, table) for feature in schema.features])

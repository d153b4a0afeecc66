"""Which inputs get a coefficient, and of what kind they are."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data import Categorical, Numeric, Schema, Target

_RANGE_IN_DEVIATIONS = 5.0  # about


def natural_steps(schema: Schema) -> Array:
    """Return, for the intercept and each design input, the step that counts as one: for a 0/1 number, from 0 to 1."""
    steps = np.ones(schema.inputs)
    for feature, block in schema.blocks:
        if isinstance(feature, Numeric) and feature.is_flag:
            steps[block.start] = 1 / feature.scale
        elif isinstance(feature, Numeric) and feature == feature.min_max_scaled():
            steps[block.start] = 1 / _RANGE_IN_DEVIATIONS
    return np.append(1, steps[design_inputs(schema)])


def crossed_flags(schema: Schema) -> Array:
    """Tell which pairs, from the intercept on, are of two features' yes-or-no inputs. Their product counts people."""
    flags, inputs = np.ones(schema.inputs, bool), design_inputs(schema)
    for feature, block in schema.blocks:
        flags[block.start] = isinstance(feature, Categorical) or feature.is_flag
    owners = schema.owners[inputs]
    return np.pad(np.outer(flags[inputs], flags[inputs]) & (owners[:, None] != owners), (1, 0))


def design_inputs(schema: Schema) -> Array:
    """Return the inputs that get a coefficient: all but each categorical feature's first, which is its reference."""
    references = [block.start for feature, block in schema.blocks if isinstance(feature, Categorical)]
    return np.setdiff1d(np.arange(schema.inputs), references)


def equations(target: Target) -> int:
    """Of several classes, the first is the reference."""
    return max(target.outputs - 1, 1)

"""The network that training starts from."""

import numpy as np

from fedlens.arrays import Arrays
from fedlens.data import Target
from fedlens.data.targets import Regression
from fedlens.federation import Federation
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.models.knots import find_knots
from fedlens.tables.models.linear import Linear
from fedlens.tables.models.network import Architecture, Network
from fedlens.tables.models.ramps import ramp_weights


def never_negative(target: Target) -> bool:
    """A noised range ends a hair below zero."""
    return isinstance(target, Regression) and target.numeric.low >= -1e-5 * target.numeric.high


def _skewed_mean(target: Target) -> float | None:
    """Return the mean in standard deviations, if the target is never negative and varies by more than its mean."""
    if isinstance(target, Regression) and never_negative(target) and 0 < target.numeric.centre < target.unit:
        return target.numeric.centre / target.unit
    return None


def with_given_weights(shape: Architecture, weights: Arrays, target: Target) -> Network:
    """A file of weights shows whether they are those of a network with ramps."""
    if shape.kind == "mlp" and "ramp_inputs" in weights:
        ramped = {"kind": "ramped", "ramps": len(weights["ramp_inputs"]), "mean": _skewed_mean(target)}
        shape = shape.model_copy(update=ramped)
    return Network(architecture=shape, weights=weights)


def ramped_network(
    federation: Federation, agreement: Agreement, shape: Architecture, line: Linear, most: int
) -> Network:
    """Return a network that predicts as `line` does or, for a skewed target, the mean. A column has `most` ramps."""
    fixed = ramp_weights(find_knots(federation, agreement=agreement, most=most))
    mean = _skewed_mean(agreement.plan.columns.target)
    if not mean:
        fixed |= {name: value.astype(np.float32) for name, value in line.weights.items()}
    shape = shape.model_copy(update={"kind": "ramped", "ramps": len(fixed["ramp_inputs"]), "mean": mean})
    drawn = Network(architecture=shape).initialised(None, federation.seed)
    return drawn.with_weights(drawn.weights | fixed)

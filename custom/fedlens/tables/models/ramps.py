"""The default network for tables: a perceptron that sees each number as ramps between its quantiles, beside a line.

Ramps (Gorishniy et al. 2022) give every stretch of a column the same room, however heavy its tail. The line is the
regression, which the perceptron starts from and only has to correct.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.arrays import Arrays
from fedlens.explain.game import FeatureSums, Function
from fedlens.learning.networks import after_first_layer, linear_layers, perceptron

_LOG_RATIOS = -9.0, 9.0  # of a prediction to the mean


def _fixed(*shape: int, kind: torch.dtype = torch.float32) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=kind), requires_grad=False)


class Ramped(nn.Module):
    """With a `mean`, which is the target's in its standard deviations, the output is that times an exponential."""

    def __init__(
        self, inputs: int, ramps: int, hidden: tuple[int, ...], outputs: int, dropout: float, mean: float | None
    ) -> None:
        super().__init__()
        self.layers = linear_layers(inputs + ramps, hidden, outputs)
        self.dropout = dropout
        self.mean = mean
        self.ramp_inputs = _fixed(ramps, kind=torch.int64)
        self.ramp_slopes = _fixed(ramps)
        self.ramp_shifts = _fixed(ramps)
        self.ramp_middles = _fixed(ramps)
        self.slopes = _fixed(inputs, outputs)
        self.intercepts = _fixed(outputs)
        first, last = self.layers[0], self.layers[-1]
        with torch.no_grad():
            first.get_parameter("weight")[:, :inputs] *= ((inputs + ramps) / inputs) ** 0.5
            for parameter in last.parameters():
                parameter.zero_()

    def forward(self, x: Tensor) -> Tensor:
        correction = perceptron(self.layers, self._with_ramps(x), self.dropout * self.training)
        return self._scaled(correction + self.intercepts.addmm(x, self.slopes))

    def layered(self, owners: Tensor) -> tuple[Function, Function]:
        """Return the `parts` and the `rest` of a `Layered` function. The line's terms follow the first layer's."""
        outputs = len(self.intercepts)
        line = functional.pad(self.slopes, (0, 0, 0, len(self.ramp_inputs)))
        weights = torch.cat([self.layers[0].get_parameter("weight").T, line], dim=1)
        sums = FeatureSums(weights, torch.cat([owners, owners[self.ramp_inputs]]))

        def rest(sums: Tensor) -> Tensor:
            return self._scaled(
                after_first_layer(self.layers, sums[:, :-outputs]) + sums[:, -outputs:] + self.intercepts
            )

        return lambda x: sums(self._with_ramps(x)), rest

    def _with_ramps(self, x: Tensor) -> Tensor:
        if not len(self.ramp_inputs):
            return x
        ramps = (x.index_select(1, self.ramp_inputs) - self.ramp_middles).mul_(self.ramp_slopes).clamp(-1, 1)
        return torch.cat([x, ramps.sub_(self.ramp_shifts)], dim=1)

    def _scaled(self, margins: Tensor) -> Tensor:
        return self.mean * margins.clamp(*_LOG_RATIOS).expm1() if self.mean else margins


def ramp_weights(knots: Sequence[Sequence[float]]) -> Arrays:
    """Each ramp runs from −1 to 1. Its shift is about its mean, since equally many rows lie between all knots."""
    spans = [
        (at, own[number], own[number + 1], 1 - (2 * number + 1) / (len(own) - 1))
        for at, own in enumerate(knots)
        for number in range(len(own) - 1)
    ]
    inputs, starts, ends, shifts = np.array(spans).reshape(-1, 4).T
    shapes = {"ramp_middles": (starts + ends) / 2, "ramp_slopes": 2 / (ends - starts), "ramp_shifts": shifts}
    return {"ramp_inputs": inputs.astype(np.int64)} | {name: value.astype(np.float32) for name, value in shapes.items()}


def poisson_deviance(margins: Tensor, y: Tensor, mean: float) -> Tensor:
    """Return each row's loss for a skewed target. Like a squared error, it is least at the right mean."""
    predicted = (margins[:, 0] + mean).clamp_min(1e-6 * mean)
    true = (y + mean).clamp_min(0)
    return 2 * (predicted - true + torch.xlogy(true, true) - true * predicted.log())

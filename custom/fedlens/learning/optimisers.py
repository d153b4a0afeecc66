"""Optimisers for a site's local steps and for the server's step.

They are written out because importing torch.optim costs every site process about two seconds.
"""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from fedlens.arrays import Array

ServerOptimiser = Literal["average", "momentum", "adam", "yogi"]


def flatten_parameters(network: nn.Module) -> tuple[Tensor, Tensor]:
    """Make the parameters and their gradients views of two vectors, so that a step is a few operations."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    flat = torch.cat([parameter.detach().ravel() for parameter in parameters])
    gradient = torch.zeros_like(flat)
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, values, slopes in zip(parameters, flat.split(sizes), gradient.split(sizes), strict=True):
        parameter.data, parameter.grad = values.view(parameter.shape), slopes.view(parameter.shape)
    return flat, gradient


class Adam:
    def __init__(self, values: Tensor, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        self._values, self._betas, self._steps = values.detach(), betas, 0
        self._mean, self._square = torch.zeros_like(self._values), torch.zeros_like(self._values)

    def step(self, gradient: Tensor, rate: float) -> None:
        first, second = self._betas
        self._steps += 1
        self._mean.lerp_(gradient, 1 - first)
        self._square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
        correction = (1 - second**self._steps) ** 0.5
        # The floor keeps the root of a dead unit's moment clear of denormal numbers, which are slow.
        size = self._square.clamp_min(1e-30).sqrt_().add_(1e-8 * correction)
        self._values.addcdiv_(self._mean, size, value=-rate * correction / (1 - first**self._steps))


def server_step(kind: ServerOptimiser, rate: float, change: Array, moments: Array) -> Array:
    """The step that follows the sites' mean `change` (Reddi et al. 2021). Updates `moments` in place."""
    if kind == "average":
        return rate * change
    if kind == "momentum":
        moments[0] = 0.9 * moments[0] + change
        return np.asarray(rate * (change + 0.9 * moments[0]))  # Nesterov's form, which overshoots less
    moments[0] += 0.1 * (change - moments[0])
    gap = change**2 - moments[1]
    moments[1] += 0.01 * (gap if kind == "adam" else change**2 * np.sign(gap))
    return np.asarray(rate * moments[0] / (np.sqrt(moments[1]) + 1e-3))

"""Optimisers for a site's local steps and for the server's step."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fedlens.arrays import Array

ServerOptimiser = Literal["average", "momentum", "adam", "yogi", "averaged_adam"]
_WARM_UP = 10  # rounds
_PLAIN_ADAM: dict[str, Any] = {"eps": 1e-8, "weight_decay": 0, "amsgrad": False, "maximize": False}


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
    """Steps one contiguous tensor by torch's Adam. The class torch.optim.Adam would add 1.5 s to each site's start."""

    def __init__(self, values: Tensor, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        self._values, self._betas = values.detach(), betas
        self._mean = torch.zeros_like(values)
        self._square = torch.zeros_like(values)
        self._steps = values.new_zeros(())

    def step(self, gradient: Tensor, rate: float) -> None:
        tensors = [self._values], [gradient.contiguous()], [self._mean], [self._square]
        first, second = self._betas
        adam(*tensors, [], [self._steps], fused=True, lr=rate, beta1=first, beta2=second, **_PLAIN_ADAM)


def first_moments(kind: ServerOptimiser, weights: Array) -> Array:
    count = {"average": 0, "momentum": 1, "adam": 2, "yogi": 2, "averaged_adam": 2}[kind]
    return np.zeros((count, *weights.shape), np.float32)


def server_step(kind: ServerOptimiser, rate: float, change: Array, moments: Array, number: int) -> Array:
    """Return the step that follows the sites' mean `change` (Reddi et al. 2021) in round `number`.

    It updates `moments` in place.
    """
    if kind == "average":
        return rate * change
    if kind == "momentum":
        moments[0] = 0.9 * moments[0] + change
        return np.asarray(rate * (change + 0.9 * moments[0]))  # Nesterov's form, which overshoots less
    moments[0] += 0.1 * (change - moments[0])
    gap = change**2 - moments[1]
    moments[1] += 0.01 * (change**2 * np.sign(gap) if kind == "yogi" else gap)
    if kind == "averaged_adam":  # Adam as on pooled batches, to which the size of the change means nothing
        mean, square = moments[0] / (1 - 0.9**number), moments[1] / (1 - 0.99**number)
        return np.asarray(rate * min(number / _WARM_UP, 1) * mean / (np.sqrt(square) + 1e-9))
    return np.asarray(rate * moments[0] / (np.sqrt(moments[1]) + 1e-3))

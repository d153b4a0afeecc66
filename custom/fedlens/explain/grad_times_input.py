"""Gradient × input (Shrikumar et al. 2016), for a score of several inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedlens.arrays import Array


def grad_times_input(score: Callable[..., Tensor], *inputs: Tensor) -> list[Array]:
    """Return one array like each of `inputs`. `score` gives one number for each row, from that row alone."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        slopes = torch.autograd.grad(score(*leaves).sum(), leaves, materialize_grads=True)
    return [(slope * tensor.detach()).double().cpu().numpy() for slope, tensor in zip(slopes, inputs, strict=True)]

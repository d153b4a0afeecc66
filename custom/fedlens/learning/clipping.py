"""The sum of per-row gradients, each clipped to a norm (Abadi et al. 2016)."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor, nn

from fedlens.learning.networks import MLP

Gradients = dict[str, Tensor]
RowLoss = Callable[[Tensor, Tensor], Tensor]
"""From logits and targets to each row's loss."""


def clipped_gradient_sum(
    network: nn.Module, loss: RowLoss, x: Tensor, y: Tensor, shares: Tensor, clip: float, trained: Collection[str]
) -> Gradients:
    """Return Σ shareᵢ · gᵢ · min(1, clip / ‖gᵢ‖) over the `trained` parameters. In evaluation mode, rows never mix."""
    parameters = {name: value for name, value in network.named_parameters() if name in trained}
    total = {name: torch.zeros_like(value, dtype=torch.float64) for name, value in parameters.items()}
    size = 4096 if isinstance(network, MLP) else max(2**24 // sum(value.numel() for value in total.values()), 1)
    block_sum = partial(_perceptron_sum, network) if isinstance(network, MLP) else partial(_any_sum, network.eval())
    for rows in zip(x.split(size), y.split(size), shares.split(size), strict=True):
        for name, value in block_sum(loss, *rows, clip, trained).items():
            total[name] += value
    return total


def _factors(squared_norms: Tensor, shares: Tensor, clip: float) -> Tensor:
    """A row whose gradient is not finite counts for nothing, since an error would tell of that row."""
    return torch.nan_to_num(shares * clip / squared_norms.sqrt().clamp_min(clip), nan=0.0)


def _perceptron_sum(
    network: MLP, loss: RowLoss, x: Tensor, y: Tensor, shares: Tensor, clip: float, trained: Collection[str]
) -> Gradients:
    """A layer's gradient for one row is an outer product, whose norm is known without forming it."""
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    for layer in network.layers:
        inputs.append(outputs[-1].relu() if outputs else x)
        outputs.append(layer(inputs[-1]))
    slopes = torch.autograd.grad(loss(outputs[-1], y).sum(), outputs)
    products = {
        name: (given, slope)
        for number, slope in enumerate(slopes)
        for kind, given in (("weight", inputs[number].detach()), ("bias", x.new_ones(len(x), 1)))
        if (name := f"layers.{number}.{kind}") in trained
    }
    squares = torch.stack([given.square().sum(1) * slope.square().sum(1) for given, slope in products.values()]).sum(0)
    factors = _factors(squares, shares, clip)[:, None]
    return {
        name: (torch.nan_to_num(slope * factors).T @ torch.nan_to_num(given)).view_as(network.get_parameter(name))
        for name, (given, slope) in products.items()
    }


@torch.no_grad()
def _any_sum(
    network: nn.Module, loss: RowLoss, x: Tensor, y: Tensor, shares: Tensor, clip: float, trained: Collection[str]
) -> Gradients:
    def of_row(parameters: Gradients, row: Tensor, target: Tensor) -> Tensor:
        return loss(torch.func.functional_call(network, parameters, row[None]), target[None]).sum()

    parameters = {
        name: value.detach() for name, value in network.named_parameters() if value.requires_grad and name in trained
    }
    gradients = torch.func.vmap(torch.func.grad(of_row), in_dims=(None, 0, 0))(parameters, x, y)
    squares = torch.stack([value.reshape(len(x), -1).square().sum(1) for value in gradients.values()]).sum(0)
    factors = _factors(squares, shares, clip)
    return {name: torch.tensordot(factors, torch.nan_to_num(value), dims=1) for name, value in gradients.items()}

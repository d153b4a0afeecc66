"""A site's own minibatch training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedlens import hardware
from fedlens.arrays import Array, Rng
from fedlens.config import Section
from fedlens.learning.optimisers import Adam, flatten_parameters

_LONGEST = 5.0  # SGD clips its gradient to this norm, so that wide tables of correlated columns do not diverge


class LocalTraining(Section):
    steps: int = Field(
        2, ge=1, description="Local steps in each round. With few, sites that differ cannot drift apart."
    )
    epochs: int | None = Field(None, ge=1, description="Passes over a site's rows in each round, in place of steps.")
    batch_size: int = Field(128, ge=2, description="Rows in each local step; on tables, more if an outcome is rare.")
    optimiser: Literal["sgd", "adam"] = Field("sgd", description="The sites' optimiser.")
    learning_rate: float = Field(0.15, gt=0, description="The sites' learning rate.")
    weight_decay: float | None = Field(None, ge=0, description="The L2 penalty; by default it falls as 1 / all rows.")
    proximal: float = Field(0.0, ge=0, description="FedProx's μ: the pull towards the round's global weights.")


def batches(rows: int, settings: LocalTraining, rng: Rng) -> list[Tensor]:
    """Return row numbers for each step of a round, in batches of nearly equal size, so that none is a row or two."""
    count = -(-rows // settings.batch_size)
    steps = settings.epochs * count if settings.epochs else settings.steps
    if 2 * steps <= count:  # a large site's round must not cost a shuffle of all its rows
        drawn = rng.choice(rows, steps * settings.batch_size, replace=False)
        return list(hardware.tensor(drawn).split(settings.batch_size))
    orders = (hardware.tensor(rng.permutation(rows)) for _ in range(-(-steps // count)))
    return [batch for order in orders for batch in order.tensor_split(count)][:steps]


@contextmanager
def seeded_torch(rng: Rng) -> Iterator[None]:
    """torch's own draws, such as dropout's, follow `rng` inside the block."""
    gpus = [hardware.device()] if hardware.device().type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        # torch.manual_seed also queues a seed for every kind of device, which takes longer than a small step.
        torch.default_generator.manual_seed(seed := int(rng.integers(2**63)))
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


def frozen_layers(network: nn.Module) -> dict[str, nn.Module]:
    """Return the parts that have parameters and train none. They run as in use, so their statistics stay too."""
    return {
        name: layer
        for name, layer in network.named_modules()
        if {parameter.requires_grad for parameter in layer.parameters()} == {False}
    }


def train_locally(
    network: nn.Module,
    batch_loss: Callable[[Tensor], Tensor],
    rows: int,
    settings: LocalTraining,
    rng: Rng,
    stepped: Callable[[float], None] = lambda _rate: None,
) -> list[Tensor]:
    """Train in place, on the loss of batches of row numbers, and return those. SGD tells `stepped` each step's rate."""
    hardware.reuse_freed_memory()
    flat, gradient = flatten_parameters(network.train())
    for layer in frozen_layers(network).values():
        layer.eval()
    start, adam, steps = flat.clone(), Adam(flat), batches(rows, settings, rng)
    with seeded_torch(rng):
        for batch in steps:
            gradient.zero_()
            batch_loss(batch).backward()
            if settings.proximal:
                gradient.add_(flat - start, alpha=settings.proximal)
            if settings.weight_decay:
                gradient.add_(flat, alpha=settings.weight_decay)
            if settings.optimiser == "adam":
                adam.step(gradient, settings.learning_rate)
            else:
                rate = settings.learning_rate * _LONGEST / gradient.norm().clamp_min(_LONGEST)
                flat.addcmul_(gradient, rate, value=-1)
                stepped(rate.item())
    network.eval()
    return steps


def drawn_rows(steps: list[Tensor]) -> Array:
    """Return the row numbers that are in any of the batches, once each."""
    return np.flatnonzero(np.bincount(torch.cat(steps).cpu().numpy()))

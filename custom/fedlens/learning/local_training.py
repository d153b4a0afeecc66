"""A site's own minibatch training."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedlens.config import Section
from fedlens.learning.optimisers import Adam, flatten_parameters

_LONGEST = 5.0  # SGD clips its gradient to this norm, so that wide tables of correlated columns do not diverge


class LocalTraining(Section):
    steps: int = Field(5, ge=1, description="Local steps in each round. Few keep sites that differ from drifting.")
    epochs: int | None = Field(None, ge=1, description="Passes over a site's rows in each round, in place of steps.")
    batch_size: int = Field(128, ge=2, description="Rows in each local step.")
    optimiser: Literal["sgd", "adam"] = Field("sgd", description="The sites' optimiser.")
    learning_rate: float = Field(0.05, gt=0, description="The sites' learning rate.")
    weight_decay: float | None = Field(None, ge=0, description="The L2 penalty; by default it falls as 1 / all rows.")
    proximal: float = Field(0.0, ge=0, description="FedProx's μ: the pull towards the round's global weights.")


def train_locally(
    network: nn.Module,
    batch_loss: Callable[[Tensor], Tensor],
    rows: int,
    settings: LocalTraining,
    rng: np.random.Generator,
) -> int:
    """Train in place, on the loss of batches of row numbers. Returns the number of steps."""
    flat, gradient = flatten_parameters(network.train())
    start, adam = flat.clone(), Adam(flat)
    # Batches of nearly equal size, so that no step rests on a row or two left over.
    count = -(-rows // settings.batch_size)
    steps = settings.epochs * count if settings.epochs else settings.steps
    orders = (torch.from_numpy(rng.permutation(rows)).to(flat.device) for _ in range(-(-steps // count)))
    batches = [batch for order in orders for batch in order.tensor_split(count)][:steps]
    with torch.random.fork_rng(devices=[flat.device] if flat.is_cuda else []):
        torch.manual_seed(int(rng.integers(2**63)))
        for batch in batches:
            gradient.zero_()
            batch_loss(batch).backward()
            if settings.proximal:
                gradient.add_(flat - start, alpha=settings.proximal)
            if settings.weight_decay:
                gradient.add_(flat, alpha=settings.weight_decay)
            if settings.optimiser == "adam":
                adam.step(gradient, settings.learning_rate)
            else:
                flat.sub_(gradient * (settings.learning_rate * _LONGEST / gradient.norm().clamp_min(_LONGEST)))
    network.eval()
    return len(batches)

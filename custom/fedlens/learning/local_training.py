"""A site's own epochs of minibatch training."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedlens.config import Section
from fedlens.learning.optimisers import Adam, flatten_parameters


class LocalTraining(Section):
    epochs: int = Field(2, ge=1, description="Passes over a site's rows in each round.")
    batch_size: int = Field(64, ge=2, description="Rows in each local step.")
    max_steps: int | None = Field(500, ge=1, description="The most local steps in a round; null for no limit.")
    optimiser: Literal["adam", "sgd"] = Field("adam", description="The sites' optimiser.")
    learning_rate: float = Field(0.002, gt=0, description="The sites' learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="The L2 penalty on the weights.")
    proximal: float = Field(0.0, ge=0, description="FedProx's μ: the pull towards the round's global weights.")


def run_epochs(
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
    orders = (torch.from_numpy(rng.permutation(rows)).to(flat.device) for _ in range(settings.epochs))
    batches = [batch for order in orders for batch in order.tensor_split(count)][: settings.max_steps]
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
                flat.sub_(gradient, alpha=settings.learning_rate)
    network.eval()
    return len(batches)

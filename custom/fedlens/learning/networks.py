"""Building a network for a table, users' own networks, and weights as named arrays."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Literal, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import nn

from fedlens import hardware
from fedlens.arrays import Arrays, seeded
from fedlens.config import Section, Several
from fedlens.errors import FedlensError, Refusal
from fedlens.federation.summing import MAX_MESSAGE
from fedlens.learning.local_training import seeded_torch
from fedlens.learning.table_networks import MLP, Autoencoder, Convolutional, Recurrent, Stacked

OwnNetwork = nn.Module | Callable[[int, int], nn.Module]
"""A module, or a callable that makes one from the numbers of inputs (for images, channels) and outputs."""

N = TypeVar("N", bound=nn.Module)

MAX_WEIGHTS = MAX_MESSAGE // 16  # as many as a round can send


class NetworkSettings(Section):
    hidden: Several[Annotated[int, Field(ge=1, le=8192)]] = Field(
        (128, 128), max_length=16, description="Widths of the hidden layers; none is a linear model."
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="The dropout rate after each hidden layer.")


class Architecture(NetworkSettings):
    """What a site needs to build the network. An `own` one comes from the job's component, never from a name."""

    inputs: int
    outputs: int
    kind: Literal["mlp", "cnn", "lstm", "autoencoder", "stacked", "own"] = "mlp"
    calibration: tuple[float, float] | None = None  # the slope and the shift that are applied to the logit

    @property
    def in_words(self) -> str:
        return "A neural network" if self.hidden or self.kind != "mlp" else "A linear model"


def drawn(make: Callable[[], N], seed: int) -> N:
    """A network on this machine's device, with weights drawn from `seed`."""
    with seeded_torch(seeded("network", seed)):
        return make().to(hardware.device()).eval()


def build_network(architecture: Architecture, own: OwnNetwork | None = None, seed: int = 0) -> nn.Module:
    inputs, outputs, hidden = architecture.inputs, architecture.outputs, architecture.hidden
    sizes = [inputs, *hidden, outputs] if architecture.kind in ("mlp", "stacked") else []
    if (weights := sum((a + 1) * b for a, b in pairwise(sizes))) > MAX_WEIGHTS:
        raise FedlensError(
            f"The network would have {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. Lower network.hidden."
        )
    makers: dict[str, Callable[[], nn.Module]] = {
        "mlp": lambda: MLP(inputs, hidden, outputs, architecture.dropout),
        "cnn": lambda: Convolutional(inputs),
        "lstm": lambda: Recurrent(inputs),
        "autoencoder": lambda: Autoencoder(inputs),
        "stacked": lambda: Stacked(inputs, hidden),
        "own": lambda: own_network(own, (inputs,), outputs),
    }
    network = drawn(makers[architecture.kind], seed)
    if architecture.calibration:
        slope, shift = architecture.calibration
        network.register_forward_hook(lambda _network, _inputs, logits: slope * logits + shift)
    return network


def own_network(own: OwnNetwork | None, inputs: tuple[int, ...], outputs: int) -> nn.Module:
    """A fresh copy of the user's network, checked against the shape of one row or image."""
    if own is None:
        raise Refusal("network", detail="This model is a network of your own: hand it in as `network`.")
    try:
        network = copy.deepcopy(own).cpu() if isinstance(own, nn.Module) else own(inputs[0], outputs)
        with torch.no_grad():
            shape = tuple(network.eval()(torch.zeros(2, *inputs)).shape)  # also gives lazy layers their size
    except (RuntimeError, TypeError) as error:
        raise Refusal("network", detail=f"The network does not take inputs of shape {inputs}: {error}") from None
    if shape != (2, outputs):
        raise Refusal("network", detail=f"The network must give {outputs} logits for each row, and gives {shape[1:]}.")
    for module in network.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    return network


def is_batch_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var", "num_batches_tracked"))


def has_batch_norm(weights: Arrays) -> bool:
    return any(map(is_batch_statistic, weights))


def change_since(network: nn.Module, weights: Arrays) -> Arrays:
    return {name: np.asarray(value - weights[name]) for name, value in weights_of(network).items()}


def weights_of(network: nn.Module) -> Arrays:
    return {name: value.detach().cpu().numpy().copy() for name, value in network.state_dict().items()}


def load_weights(network: N, weights: Arrays) -> N:
    try:
        network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    except RuntimeError as error:
        raise FedlensError(f"The weights do not fit the network: {' '.join(str(error).split())}") from None
    return network

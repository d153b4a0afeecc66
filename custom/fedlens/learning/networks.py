"""Models that are torch modules: the perceptron, users' own networks, and weights as named arrays."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedlens import hardware
from fedlens.arrays import Arrays, seeded
from fedlens.errors import FedlensError, Refusal
from fedlens.federation import Site, site_cache
from fedlens.learning.local_training import seeded_torch
from fedlens.learning.model import Model


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: tuple[int, ...], outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise([inputs, *hidden, outputs]))
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        # oneDNN's fused layer is twice as fast on a CPU, and explaining is nearly all forward passes.
        fused = torch.is_inference_mode_enabled() and x.is_cpu and len(x) >= 256 and x.dtype == torch.float32
        fused = fused and torch.backends.mkldnn.is_available()
        for number, layer in enumerate(self.layers, 1):
            hidden = number < len(self.layers)
            if fused:
                activation = "relu" if hidden else "none"
                x = torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, activation, [], "")
            else:
                x = dropout(layer(x).relu_(), self.dropout * self.training) if hidden else layer(x)
        return x


def dropout(x: Tensor, rate: float) -> Tensor:
    """Drop units at random. On a CPU, torch's dropout spends longer on its draws than a small network on the rest."""
    return x * torch.rand_like(x).ge_(rate).div_(1 - rate) if rate else x


OwnNetwork = nn.Module | Callable[[int, int], nn.Module]
"""A module, or a callable that makes one from the numbers of inputs (for images, channels) and outputs."""

N = TypeVar("N", bound=nn.Module)


class NetworkModel(Model):
    """A model whose weights are the state of a torch module, which FedAvg can train."""

    @abstractmethod
    def build(self, own: OwnNetwork | None) -> nn.Module:
        """Make the module, without these weights. An `own` one comes from the job's component, never from a name."""

    def initialised(self, own: OwnNetwork | None, seed: int) -> Self:
        """Return this model with its weights checked or, if it has none, drawn from `seed`."""
        network = self.network(own) if self.weights else build_seeded(lambda: self.build(own), seed)
        return self.with_weights(weights_of(network))

    def network(self, own: OwnNetwork | None) -> nn.Module:
        return load_weights(build_seeded(lambda: self.build(own)), self.weights)

    def network_at(self, site: Site) -> nn.Module:
        """A site reuses one module, so the next call overwrites its weights."""
        return load_weights(_site_module(site, self.with_weights({})), self.weights).eval()


@site_cache
def _site_module(site: Site, model: NetworkModel) -> nn.Module:
    return build_seeded(lambda: model.build(site.network))


def build_seeded(make: Callable[[], N], seed: int = 0) -> N:
    """Make a network on this machine's device, with weights drawn from `seed`."""
    with seeded_torch(seeded("network", seed)):
        return make().to(hardware.device()).eval()


def own_network(own: OwnNetwork | None, inputs: tuple[int, ...], outputs: int) -> nn.Module:
    """Return a fresh copy of the user's network, checked against the shape of one row or image."""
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

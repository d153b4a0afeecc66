"""Models that are torch modules: the perceptron, users' own networks, and weights as named arrays."""

import copy
import sys
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from fedlens import devices, hardware
from fedlens.arrays import Arrays, seeded
from fedlens.errors import FedlensError, Refusal
from fedlens.federation import Site, site_cache
from fedlens.files import digest
from fedlens.learning.local_training import frozen_layers, seeded_torch
from fedlens.learning.model import Model


def linear_layers(inputs: int, hidden: tuple[int, ...], outputs: int) -> nn.ModuleList:
    return nn.ModuleList(nn.Linear(a, b) for a, b in pairwise([inputs, *hidden, outputs]))


def perceptron(layers: nn.ModuleList | list[nn.Module], x: Tensor, dropped: float) -> Tensor:
    fused = hardware.fuses(x)
    for number, layer in enumerate(cast(list[nn.Linear], layers), 1):
        hidden = number < len(layers)
        if fused:
            x = hardware.fused_linear(x, layer.weight, layer.bias, relu=hidden)
        else:
            x = dropout(layer(x).relu_(), dropped) if hidden else layer(x)
    return x


def after_first_layer(layers: nn.ModuleList, products: Tensor) -> Tensor:
    """Finish a `perceptron` from the `products` of its inputs and its first weights."""
    first, *others = layers
    x = products + first.get_parameter("bias")
    return perceptron(others, x.relu_(), 0.0) if others else x


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: tuple[int, ...], outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.layers, self.dropout = linear_layers(inputs, hidden, outputs), dropout

    def forward(self, x: Tensor) -> Tensor:
        return perceptron(self.layers, x, self.dropout * self.training)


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
        network = make().to(hardware.device()).eval()
    devices.allow_gradients_in_use(network)
    return network


def own_network(own: OwnNetwork | None, inputs: tuple[int, ...], outputs: int) -> nn.Module:
    """Return a copy of the user's network with the weights that it brings, checked against one row or image."""
    if own is None:
        raise Refusal("network", detail="This model is a network of your own: hand it in as `network`.")
    try:
        network = _own_copy(own, inputs, outputs).cpu().float().eval()
        with torch.no_grad():
            shape = tuple(network(torch.zeros(2, *inputs)).shape)  # also gives lazy layers their size
    except (RuntimeError, TypeError) as error:
        raise Refusal("network", detail=f"The network does not take inputs of shape {inputs}: {error}") from None
    if shape in ((2,), (2, 1)) and outputs <= 2 and shape != (2, outputs):
        network.register_forward_hook(partial(_from_one_logit, outputs))
    elif shape != (2, outputs):
        raise Refusal("network", detail=f"The network must give {outputs} logits for each row, and gives {shape[1:]}.")
    return network


def _own_copy(own: OwnNetwork, inputs: tuple[int, ...], outputs: int) -> nn.Module:
    if not isinstance(own, nn.Module):
        return own(inputs[0], outputs)
    with torch.no_grad():
        own.cpu().float().eval()(torch.zeros(2, *inputs))  # a lazy layer cannot be copied before it has a size
    return copy.deepcopy(own)


def code_of(own: OwnNetwork | None) -> list[str]:
    """Return what tells one network's code from another's: its classes, and the files in which they stand."""
    parts = list(own.modules()) if isinstance(own, nn.Module) else [own] if own else []
    kinds = {type(part) for part in parts if not type(part).__module__.startswith("torch.")}
    files = {getattr(sys.modules.get(kind.__module__), "__file__", None) for kind in kinds}
    return sorted([*(kind.__qualname__ for kind in kinds), *(digest(Path(file)).hex() for file in files if file)])


def seed_own_network() -> None:
    """Call this before a user's network is made. Its weights are kept, so those that it draws must be repeatable."""
    torch.default_generator.manual_seed(0)


def _from_one_logit(outputs: int, _network: nn.Module, _given: object, logits: Tensor) -> Tensor:
    """Of two classes, the first then has a logit of zero."""
    return nn.functional.pad(logits.reshape(-1, 1), (outputs - 1, 0))


def frozen_names(network: nn.Module) -> set[str]:
    """Return the weights that training leaves alone: frozen parameters, and the statistics of a frozen layer."""
    parameters = network.named_parameters(remove_duplicate=False)
    names = {name for name, parameter in parameters if not parameter.requires_grad}
    for prefix, layer in frozen_layers(network).items():
        names.update(name for name, _ in layer.named_buffers(prefix))
    return names


def is_batch_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var", "num_batches_tracked"))


def has_batch_norm(weights: Arrays) -> bool:
    return any(map(is_batch_statistic, weights))


def change_since(network: nn.Module, weights: Arrays) -> Arrays:
    frozen, state = frozen_names(network), network.state_dict()
    return {name: np.asarray(state[name].cpu().numpy() - weights[name]) for name in state if name not in frozen}


def weights_of(network: nn.Module) -> Arrays:
    return {name: value.detach().cpu().numpy().copy() for name, value in network.state_dict().items()}


def load_weights(network: N, weights: Arrays) -> N:
    try:
        network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    except RuntimeError as error:
        raise FedlensError(f"The weights do not fit the network: {' '.join(str(error).split())}") from None
    return network

"""The multilayer perceptron, users' own networks, and weights as named arrays."""

import copy
from collections.abc import Callable
from itertools import pairwise

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from fedlens import hardware
from fedlens.arrays import Arrays, seeded
from fedlens.config import Section, Several
from fedlens.errors import FedlensError, Refusal

OwnNetwork = nn.Module | Callable[[int, int], nn.Module]
"""A module, or a callable that makes one from the numbers of inputs and outputs."""


class NetworkSettings(Section):
    hidden: Several[PositiveInt] = Field((128, 128), description="Widths of the hidden layers; none is a linear model.")


class Architecture(NetworkSettings):
    """What a site needs to build the network. An `own` one comes from the job's component, never from a name."""

    inputs: int
    outputs: int
    own: bool = False

    @property
    def in_words(self) -> str:
        return "A neural network" if self.hidden or self.own else "A linear model"


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise([inputs, *hidden, outputs]))

    def forward(self, x: Tensor) -> Tensor:
        # oneDNN's fused layer is twice as fast on a CPU, and explaining is nearly all forward passes.
        fused = torch.is_inference_mode_enabled() and x.is_cpu and len(x) >= 256 and x.dtype == torch.float32
        fused = fused and torch.backends.mkldnn.is_available()
        for number, layer in enumerate(self.layers, 1):
            hidden = number < len(self.layers)
            if fused:
                x = torch.ops.mkldnn._linear_pointwise(
                    x, layer.weight, layer.bias, "relu" if hidden else "none", [], ""
                )
            else:
                x = layer(x).relu_() if hidden else layer(x)
        return x


def build_network(architecture: Architecture, own: OwnNetwork | None = None, seed: int = 0) -> nn.Module:
    """A network on this machine's device, with weights drawn from `seed`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(seeded("network", seed).integers(2**63)))
        if not architecture.own:
            network: nn.Module = MLP(architecture.inputs, architecture.hidden, architecture.outputs)
        elif own is None:
            raise Refusal("network", detail="This model is a network of your own: hand it in as `network`.")
        else:
            network = _fresh(own, architecture.inputs, architecture.outputs)
    return network.to(hardware.device()).eval()


def _fresh(own: OwnNetwork, inputs: int, outputs: int) -> nn.Module:
    try:
        network = copy.deepcopy(own) if isinstance(own, nn.Module) else own(inputs, outputs)
        with torch.no_grad():
            shape = tuple(network.eval()(torch.zeros(2, inputs)).shape)  # also gives lazy layers their size
    except (RuntimeError, TypeError) as error:
        raise Refusal("network", detail=f"The network does not take this table's {inputs} inputs: {error}") from None
    if shape != (2, outputs):
        raise Refusal("network", detail=f"The network must give {outputs} logits for each row, and gives {shape[1:]}.")
    for module in network.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    return network


def weights_of(network: nn.Module) -> Arrays:
    return {name: value.detach().cpu().numpy().copy() for name, value in network.state_dict().items()}


def load_weights(network: nn.Module, weights: Arrays) -> nn.Module:
    try:
        network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    except RuntimeError as error:
        raise FedlensError(f"The weights do not fit the network: {' '.join(str(error).split())}") from None
    return network

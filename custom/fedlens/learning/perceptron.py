"""The multilayer perceptron."""

from itertools import pairwise

import torch
from torch import Tensor, nn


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
    """Dropout. On a CPU, torch's own spends longer on its draws than a small network spends on all else."""
    return x * torch.rand_like(x).ge_(rate).div_(1 - rate) if rate else x

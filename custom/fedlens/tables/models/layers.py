"""The fraud paper's other networks, which it names and does not size. Each maps `(rows, inputs)` to logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.learning import MLP
from fedlens.learning.networks import dropout

_SLICES = 5


class Convolutional(nn.Module):
    """Two 1-D convolutions along the columns, with kernel 3 and stride 2, then a dense layer."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(3, 16), nn.Linear(3 * 16, 32)
        self.head = MLP(32 * ((inputs + 3) // 4), (64,), 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, :, None]
        for layer, rate in ((self.first, 0.2), (self.second, 0.4)):
            windows = functional.pad(x, (0, 0, 1, 1)).unfold(1, 3, 2).flatten(2)
            x = dropout(layer(windows).relu_(), rate * self.training)
        logits: Tensor = self.head(x.flatten(1))
        return logits


class Recurrent(nn.Module):
    """An LSTM over five slices of one row. Rows are scored alone, so there is no sequence of transactions."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.width = -(-inputs // _SLICES)
        self.cell, self.head = nn.LSTMCell(self.width, 32), MLP(32, (32,), 1, 0.5)

    def forward(self, x: Tensor) -> Tensor:
        state = None
        for part in functional.pad(x, (0, -x.shape[1] % self.width)).split(self.width, dim=1):
            state = self.cell(part, state)
        assert state is not None
        logits: Tensor = self.head(state[0])
        return logits


class Autoencoder(nn.Module):
    """Learns to rebuild legitimate rows. The score is logistic in a row's code and its log reconstruction error."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.encoder = MLP(inputs, (64,), 16)
        self.decoder = MLP(16, (64,), inputs)
        self.head = nn.Linear(17, 1)

    def scored(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and each row's reconstruction error."""
        code = self.encoder(x)
        error = (self.decoder(code) - x).square().mean(1)
        return self.head(torch.cat([code, (error[:, None] + 1e-3).log()], dim=1)), error

    def forward(self, x: Tensor) -> Tensor:
        return self.scored(x)[0]


class Stacked(nn.Module):
    """A logistic meta-learner over the logits of a DNN, an FNN and a CNN. It starts as their mean."""

    def __init__(self, inputs: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.members = nn.ModuleList([MLP(inputs, hidden, 1, 0.3), MLP(inputs, (64,), 1, 0.2), Convolutional(inputs)])
        self.meta = nn.Linear(len(self.members), 1)
        nn.init.constant_(self.meta.weight, 1 / len(self.members))
        nn.init.zeros_(self.meta.bias)

    def votes(self, x: Tensor) -> Tensor:
        return torch.cat([member(x) for member in self.members], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.meta(self.votes(x))
        return logits

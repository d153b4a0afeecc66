"""A network of a user's own."""

from torch import nn


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.LazyLinear(12), nn.LayerNorm(12), nn.Linear(12, 1)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh())

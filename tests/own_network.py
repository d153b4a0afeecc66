"""A network of a user's own."""

import torch
from torch import nn


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.LazyLinear(12), nn.LayerNorm(12), nn.Linear(12, 1)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh())


class Pretrained(nn.Module):
    """A frozen first part with weights of its own, lazy batch normalisation, and a logit without an axis."""

    def __init__(self):
        super().__init__()
        self.first, self.body = nn.LazyLinear(6), nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
        self.norm, self.last = nn.LazyBatchNorm1d(), nn.Linear(6, 1)
        self.body.requires_grad_(False)
        self.body[0].weight.copy_(3 * torch.eye(6))

    def forward(self, x):
        return self.last(self.norm(self.body(self.first(x))))[:, 0]

"""The two towers. Their outputs are compared by the cosine."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedlens.config import Section
from fedlens.learning import MLP


class TowerSettings(Section):
    published: bool = Field(False, description="The paper's towers and loss: no history, identity or temperature.")
    width: int = Field(64, ge=2, le=1024, description="The length of a user's or an item's vector.")
    temperature: float = Field(0.2, gt=0, description="Divides the cosine.")
    neighbours: bool = Field(True, description="Add the item-to-item term, unless the towers are the paper's.")
    negatives: int = Field(1, ge=1, le=100, description="Items drawn for each positive, where a site has no negatives.")


class Towers(nn.Module):
    """By default the item tower is linear and has no bias, so a match splits exactly among the item's fields.

    `own` is what an item's audience adds to its content, and `echo` what liking it says beyond its content. Only
    `common` items have them, since those of a rare item would describe the few who liked it. The others share
    `rare`, and an item from outside the catalogue is judged by its content alone.
    """

    def __init__(self, settings: TowerSettings, user_inputs: int, item_inputs: int, items: int) -> None:
        super().__init__()
        self.settings, width = settings, settings.width
        learnt = 0 if settings.published else width
        self.user = MLP(user_inputs + learnt, (64,) if settings.published else (256,), width)
        self.item = MLP(item_inputs, (256, 128), width) if settings.published else nn.Linear(item_inputs, width, False)
        if learnt:
            self.own, self.echo = (nn.Parameter(torch.zeros(items, width)) for _ in range(2))
            self.common = nn.Parameter(torch.zeros(items, 1), requires_grad=False)
            self.rare = nn.Parameter(torch.randn(width) / width**0.5)
            self.line = nn.Parameter(torch.tensor([1.0, -0.2]))  # from the cosine to the logit of a positive

    def identities(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return each item's own part, and what it adds to a history. Both have no columns in the paper's towers."""
        if self.settings.published:
            return vectors[:, :0], vectors[:, :0]
        parts = (torch.lerp(self.rare, self.own, self.common), self.echo * self.common)
        own, echo = (functional.pad(part, (0, 0, 0, len(vectors) - len(part))) for part in parts)
        return own, self.item(vectors) + echo

    @staticmethod
    def summary(histories: Tensor, echoes: Tensor) -> Tensor:
        """`histories` is `(users, items)`, 1 where a user liked an item."""
        return histories @ echoes / histories.sum(1, keepdim=True).clamp_min(1).sqrt()

    def users(self, x: Tensor, summary: Tensor) -> Tensor:
        vectors: Tensor = self.user(torch.cat([x, summary], dim=1))
        return vectors if self.settings.published else vectors + summary

    def items(self, vectors: Tensor, own: Tensor) -> Tensor:
        content: Tensor = self.item(vectors)
        return content if self.settings.published else content + own

    def logits(self, cosine: Tensor) -> Tensor:
        return cosine if self.settings.published else (self.line[0] * cosine + self.line[1]) / self.settings.temperature

    def forward(self, x: Tensor, summary: Tensor, vectors: Tensor, own: Tensor) -> Tensor:
        """Return the probability that each user likes the item in the same row."""
        return self.logits(functional.cosine_similarity(self.users(x, summary), self.items(vectors, own))).sigmoid()

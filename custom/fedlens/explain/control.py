"""A control variate for probabilities: the game in which the features' log-odds simply add up.

Most of a probability's sampling error can come from the logistic function alone. This game has that part, and its
values are known exactly, so only the difference from it is sampled. For a regression nothing is left.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlens.explain.game import BLOCK, Function, Game

_PATH = 0.5 - 12**-0.5, 0.5 + 12**-0.5  # Gauss's two nodes, at which slopes are taken between a point and the row


@dataclass(frozen=True)
class Control:
    starts: Tensor  # (rows, points, outputs): the log-odds of the points
    terms: Tensor  # (rows, points, features, outputs): what each feature adds on the way to the row's
    values: Tensor  # (rows, features, outputs)

    def odd_part(self, rows: Tensor, points: Tensor, coalitions: Tensor) -> Tensor:
        """Return `(points, coalitions, rows, outputs)`: half of each coalition's worth less its complement's."""
        starts = self.starts[rows, points[:, None]][:, None]
        terms = self.terms[rows, points[:, None]]
        inside = torch.einsum("pcf,prfo->pcro", coalitions, terms)
        return ((starts + inside).sigmoid_() - (starts + terms.sum(2)[:, None] - inside).sigmoid_()).div_(2)


def additive_control(game: Game, log_odds: Function, parts: Tensor, point_parts: Tensor) -> Control:
    """The terms are integrated gradients. Their quality decides how much is saved, and never what is estimated."""
    from fedlens.explain.logistic_sums import logistic_values, within_reach

    at_points, at_rows = point_parts.sum(1), parts.sum(1)
    starts = log_odds(at_points).float().expand(len(parts), -1, -1)
    blocks = []
    for own, ends in zip(*(one.split(max(BLOCK // len(at_points), 1)) for one in (parts, at_rows)), strict=True):
        slopes = sum(_slopes(log_odds, at_points.lerp(ends[:, None], at)) for at in _PATH) / len(_PATH)
        blocks.append(torch.einsum("rpwo,rfw->rpfo", slopes, own) - torch.einsum("rpwo,pfw->rpfo", slopes, point_parts))
    terms = _adding_up(torch.cat(blocks).float(), log_odds(at_rows).float()[:, None] - starts, axis=2)

    # Each row and output is one game for the kernel. A point that is out of its reach gets no control.
    first = starts.permute(0, 2, 1).flatten(0, 1).cpu().numpy()
    added = terms.permute(0, 3, 2, 1).flatten(0, 1).cpu().numpy()
    kept = within_reach(first, added)
    found = logistic_values(np.where(kept, first, 0), np.where(kept[:, None], added, 0), game.weights.cpu().numpy())
    values = torch.tensor(found, device=game.device).unflatten(0, (len(parts), -1)).transpose(1, 2)
    terms *= torch.tensor(kept, device=game.device).unflatten(0, (len(parts), -1)).transpose(1, 2)[:, :, None]
    gaps = ((starts + terms.sum(2)).sigmoid() - starts.sigmoid()).double()
    return Control(starts, terms, _adding_up(values, game.weights @ gaps, axis=1))


def _slopes(log_odds: Function, sums: Tensor) -> Tensor:
    """Return `(rows, points, width, outputs)`."""
    with torch.inference_mode(False), torch.enable_grad():
        at = sums.flatten(0, 1).clone().requires_grad_()
        slopes = [torch.autograd.grad(total, at, retain_graph=True)[0] for total in log_odds(at).sum(0)]
    return torch.stack(slopes, dim=2).view(*sums.shape, -1)


def _adding_up(values: Tensor, total: Tensor, axis: int) -> Tensor:
    """Share what `values` lack of their `total` among them, by their sizes."""
    sizes = values.abs() + 1e-20
    return values + (total - values.sum(axis)).unsqueeze(axis) * (sizes / sizes.sum(axis, keepdim=True))

"""What each feature gains along one order of the features. The mean over all orders is its Shapley value."""

import torch
from torch import Tensor

from fedlens.arrays import slices
from fedlens.explain.game import BLOCK, Game, Prepared


def order_gains(game: Game, x: Prepared, rows: Tensor, points: Tensor, ranks: Tensor) -> Tensor:
    """Return `(walks, features, outputs)`. Each walk leads from one of the game's `points` to one of the `rows` of `x`.

    `ranks` are the features' places in each walk's order. It is walked forwards and backwards, which is exact for
    interactions of two features.
    """
    gaps = (x.outputs[rows] - game.at_points[points])[:, None]
    if game.features == 1:
        return gaps
    # f(S) − f(complement of S) rises from −gap to +gap; half of each rise is the two walks' mean gain.
    odd = torch.cat([-gaps, gaps.expand(-1, game.features, -1)], dim=1)
    met, points = points.unique(return_inverse=True)
    point_parts = game.parts(game.points[met])
    for some in slices(len(rows), max(BLOCK // 2 // game.features, 1)):
        forwards, backwards = game.walked(x.parts, rows[some], point_parts, points[some], ranks[some])
        odd[some, 1:-1] = game.scored(forwards) - game.scored(backwards)
    gains = odd.diff(dim=1) / 2
    return gains.gather(1, ranks[:, :, None].expand_as(gains))

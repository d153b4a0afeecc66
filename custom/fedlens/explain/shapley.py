"""Shapley values of any function, against a weighted background.

Every row meets the same coalitions, so its values do not depend on the rest of its batch.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedlens.arrays import Array, slices
from fedlens.config import Section
from fedlens.data.encoded import Encoded
from fedlens.explain.game import Background, Function, Game
from fedlens.explain.sampling import sampled
from fedlens.progress import Advance, unwatched

_ROWS = 256


class ShapleySettings(Section):
    exact_up_to: int = Field(12, ge=1, le=16, description="The most features for which all coalitions are evaluated.")
    evaluations: int = Field(100_000, ge=100, description="Model evaluations for each row, when sampling.")


@dataclass(frozen=True)
class Attribution:
    values: Array  # (rows, features, outputs)
    errors: Array  # their standard errors, zero where exact
    base: Array  # (outputs,)


@torch.inference_mode()
def shapley_values(
    function: Function,
    rows: Encoded | Array,
    background: Background,
    owners: Array,
    settings: ShapleySettings,
    seed: int,
    advance: Advance = unwatched,
) -> Attribution:
    """`owners` gives the feature of each input: a feature's inputs join or leave a coalition together."""
    game = Game(function, background, owners)
    # Sampling a few features would take more evaluations than there are coalitions.
    exact = game.features <= max(settings.exact_up_to, 5)
    shape = (len(rows), game.features, len(game.base))
    values, errors = np.zeros(shape), np.zeros(shape)
    for batch in slices(len(rows), _ROWS):
        advance(batch.start, len(rows))
        x = torch.tensor(rows[batch], device=game.device)
        if exact:
            values[batch] = _exact(game, x).cpu().numpy()
        else:
            found, variance = sampled(game, x, settings.evaluations, seed)
            values[batch], errors[batch] = found.cpu().numpy(), variance.sqrt().cpu().numpy()
    return Attribution(values, errors, game.base.cpu().numpy())


def _exact(game: Game, x: Tensor) -> Tensor:
    features = game.features
    numbers = torch.arange(1, 2**features - 1, device=game.device)
    coalitions = (numbers[:, None] >> torch.arange(features, device=game.device) & 1).bool()
    # A coalition of s features counts for its members by (s−1)!(d−s)!/d!, and against the others by s!(d−s−1)!/d!.
    share = [1 / (features * math.comb(features - 1, size)) for size in range(features)]
    shares, sizes = torch.tensor(share, dtype=torch.float64, device=game.device), coalitions.sum(1, keepdim=True)
    coefficients = torch.where(coalitions, shares[sizes - 1], -shares[sizes])
    # The empty and the full coalition need no pass over the background.
    from_ends = ((game.outputs(x) - game.base) / features)[:, None]
    return from_ends + coefficients.T @ game.worth(x, coalitions, slice(None))

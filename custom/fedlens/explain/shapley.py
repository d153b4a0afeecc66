"""Shapley values of any function, against a weighted background.

Every row meets the same coalitions in the same order, so its values do not depend on the rest of its batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, slices
from fedlens.config import Section
from fedlens.data.encoded import Encoded
from fedlens.explain.game import Background, Function, Game, LayeredGame, quickest_game
from fedlens.explain.sampling import by_orders, sampled
from fedlens.explain.to_tolerance import ToleranceSampler
from fedlens.progress import Advance, unwatched

_ROWS, _VALUES = 256, 8192  # in a batch, at most
_USUAL_EFFORT = 2.0  # a network's evaluations for a row, times the squared relative error that they reach


class ShapleySettings(Section):
    exact_up_to: int = Field(12, ge=1, le=16, description="The most features for which all coalitions are evaluated.")
    tolerance: float = Field(
        0.01, ge=0, le=1, description="A row's relative sampling error to aim for; 0 always spends `evaluations`."
    )
    evaluations: int = Field(100_000, ge=100, description="The most model evaluations for a row, when sampling.")


@dataclass(frozen=True)
class Attribution:
    values: Array  # (rows, features, outputs)
    errors: Array  # their standard errors, zero where exact
    base: Array  # (outputs,)
    sampled: bool = False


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
    # Results that were stored without a tolerance keep the arithmetic that gave their values.
    game = (quickest_game if settings.tolerance else Game)(function, background, owners)
    exact, shape = _enumerates(game, settings), (len(rows), game.features, len(game.base))
    estimate = partial(_exact, game) if exact else _sampler(game, settings, seed)
    values, errors = np.zeros(shape), np.zeros(shape)

    @torch.inference_mode()
    def explain(batch: slice) -> slice:
        found, variance = estimate(torch.tensor(rows[batch], device=game.device))
        values[batch], errors[batch] = found.cpu().numpy(), variance.sqrt().cpu().numpy()
        return batch

    # Only our own networks are known to bear several threads.
    threads = hardware.threads() if isinstance(game, LayeredGame) and game.points.is_cpu else 1
    size = max(min(_ROWS, _VALUES // (game.features * len(game.base)), -(-len(rows) // threads)), 1)
    advance(0, len(rows))
    for batch in hardware.side_by_side(explain, list(slices(len(rows), size)), threads):
        advance(min(batch.stop, len(rows)), len(rows))
    return Attribution(values, errors, game.base.cpu().numpy(), sampled=not exact)


def _enumerates(game: Game, settings: ShapleySettings) -> bool:
    """Sampling a few features would take more evaluations than there are coalitions."""
    usual = min(_USUAL_EFFORT / settings.tolerance**2, settings.evaluations) if settings.tolerance else 0
    return game.features <= max(settings.exact_up_to, 5) or game.features <= math.log2(usual / len(game.points) + 1)


def _sampler(game: Game, settings: ShapleySettings, seed: int) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Return the function from rows to their values and variances."""
    if not settings.tolerance:
        return partial(sampled, game, evaluations=settings.evaluations, seed=seed)
    if ToleranceSampler.suits(game, settings.evaluations):
        return ToleranceSampler(game, settings.evaluations, settings.tolerance, seed)
    return partial(by_orders, game, evaluations=settings.evaluations, seed=seed)


def _exact(game: Game, x: Tensor) -> tuple[Tensor, Tensor]:
    features = game.features
    numbers = torch.arange(1, 2**features - 1, device=game.device)
    coalitions = (numbers[:, None] >> torch.arange(features, device=game.device) & 1).bool()
    # A coalition of s features counts for its members by (s−1)!(d−s)!/d!, and against the others by s!(d−s−1)!/d!.
    share = [1 / (features * math.comb(features - 1, size)) for size in range(features)]
    shares = torch.tensor(share, dtype=torch.float64, device=game.device)
    sizes = coalitions.sum(1, keepdim=True)
    coefficients = torch.where(coalitions, shares[sizes - 1], -shares[sizes])
    # The empty and the full coalition need no pass over the background.
    from_ends = ((game.outputs(x) - game.base) / features)[:, None]
    values = from_ends + coefficients.T @ game.worth(game.parts(x), coalitions, slice(None))
    return values, torch.zeros_like(values)

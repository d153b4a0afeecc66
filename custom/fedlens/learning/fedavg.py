"""The round loop of FedAvg (McMahan et al. 2017), for any network and any site step."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Protocol

import numpy as np
from pydantic import Field

from fedlens.arrays import Arrays
from fedlens.errors import FedlensError
from fedlens.federation.federation import Federation
from fedlens.federation.protocols import Means
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.optimisers import ServerOptimiser, server_step

BY_ROWS = "rows"
_SERVER_RATES = {"average": 1.0, "momentum": 1.0, "adam": 0.02, "yogi": 0.02}


class TrainingSettings(LocalTraining):
    rounds: int | None = Field(100, ge=0, description="The most rounds; 0 only explains; null is the paper's number.")
    patience: int | None = Field(20, ge=1, description="Stop after this many rounds without a better validation loss.")
    server_optimiser: ServerOptimiser = Field("momentum", description="How the server applies the sites' mean change.")
    server_rate: float | None = Field(None, gt=0, description="Its rate: by default 0.02 for adam and yogi, else 1.")

    def local(self, default_decay: float = 0.0) -> LocalTraining:
        values = {name: getattr(self, name) for name in LocalTraining.model_fields}
        return LocalTraining(**values | ({"weight_decay": default_decay} if self.weight_decay is None else {}))


class Aggregator(Protocol):
    def change(self, means: Means, number: int) -> Arrays:
        """The change of weights in round `number`, from the sites' means."""


class RowMean:
    """FedAvg's rule: each site counts as much as it has rows."""

    def change(self, means: Means, number: int) -> Arrays:
        return means[BY_ROWS]


@dataclass
class Training:
    """The loop's whole state, which is also its checkpoint."""

    weights: Arrays
    best: Arrays
    moments: Arrays
    best_round: int = 0
    best_loss: float = float("inf")
    history: list[dict[str, float]] = field(default_factory=list)


def fedavg(
    federation: Federation,
    weights: Arrays,
    train: Callable[[Arrays], Means],
    validate: Callable[[Arrays], dict[str, float]],
    settings: TrainingSettings,
    aggregator: Aggregator,
    name: str = "training",
) -> Training:
    """Train from `weights`. The best round has the least `validation_loss`; without that figure, it is the last."""
    saved = federation.restore(name)
    moments = {key: np.zeros((2, *value.shape)) for key, value in weights.items()}
    state = Training(**saved) if saved else Training(weights, weights, moments)
    rate = settings.server_rate or _SERVER_RATES[settings.server_optimiser]
    rounds = settings.rounds or 0
    for number in range(len(state.history) + 1, rounds + 1):
        if settings.patience and number - state.best_round > settings.patience:
            break
        federation.progress.current_round = number
        change = aggregator.change(train(state.weights), number)
        state.weights = {
            key: np.asarray(value + _step(key, settings, rate, change, state), value.dtype)
            for key, value in state.weights.items()
        }
        if not all(np.isfinite(value).all() for value in state.weights.values()):
            raise FedlensError(f"The weights are no longer finite in round {number}. Lower training.server_rate.")
        figures = validate(state.weights)
        if figures.get("validation_loss", -np.inf) <= state.best_loss:
            state.best, state.best_round = state.weights, number
            state.best_loss = figures.get("validation_loss", state.best_loss)
        state.history.append({"round": number, "sites": len(federation.sites), **figures})
        federation.checkpoint(name, asdict(state))
        federation.progress.round(number, rounds, figures)
    return state


def _step(key: str, settings: TrainingSettings, rate: float, change: Arrays, state: Training) -> np.ndarray:
    if key.endswith(("running_mean", "running_var", "num_batches_tracked")):
        return change[key]  # batch normalisation's statistics are averaged, never optimised
    return server_step(settings.server_optimiser, rate, change[key], state.moments[key])

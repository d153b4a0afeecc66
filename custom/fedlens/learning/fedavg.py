"""The round loop of FedAvg (McMahan et al. 2017), for any network and any site step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from pydantic import Field

from fedlens.arrays import Arrays
from fedlens.errors import FedlensError
from fedlens.federation.federation import Federation
from fedlens.federation.protocols import Means
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.networks import is_batch_statistic
from fedlens.learning.optimisers import ServerOptimiser, server_step

BY_ROWS = "rows"
_STALL = 5  # rounds without a better one
_SERVER_RATES = {"average": 1.0, "momentum": 2.0, "adam": 0.02, "yogi": 0.02}


class TrainingSettings(LocalTraining):
    rounds: int | None = Field(150, ge=0, description="The most rounds; 0 only explains; null is the paper's number.")
    patience: int | None = Field(30, ge=1, description="Stop after this many rounds without a better validation loss.")
    decay: float = Field(1.0, gt=0, le=1, description="Multiplies the learning rate each time validation stalls.")
    anneal: bool = Field(False, description="Lower the learning rate towards zero over the second half of the rounds.")
    server_optimiser: ServerOptimiser = Field("momentum", description="How the server applies the sites' mean change.")
    server_rate: float | None = Field(
        None, gt=0, description="Its rate: by default 1, 2 for momentum, 0.02 for adam and yogi."
    )

    @property
    def rate_at_server(self) -> float:
        return self.server_rate or _SERVER_RATES[self.server_optimiser]

    def local(self, default_decay: float = 0.0, pace: float = 1.0) -> LocalTraining:
        values = {name: getattr(self, name) for name in LocalTraining.model_fields}
        values["learning_rate"] *= pace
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
    pace: float = 1.0  # the factor on the learning rate
    kept: Arrays = field(default_factory=dict)  # whatever else the caller needs back after a resumption
    history: list[dict[str, float]] = field(default_factory=list)


def fedavg(
    federation: Federation,
    weights: Arrays,
    train: Callable[[Training], Means],
    validate: Callable[[Training], dict[str, float]],
    settings: TrainingSettings,
    aggregator: Aggregator,
    name: str = "training",
    measure: str = "validation_loss",
) -> Training:
    """Train from `weights`. The best round has the least `measure`, or with `-` before its name the greatest.

    Where `validate` gives no such figure, the best round is the last.
    """
    saved = federation.restore(name)
    kept = {"average": 0, "momentum": 1}.get(settings.server_optimiser, 2)
    moments = {key: np.zeros((kept, *value.shape), np.float32) for key, value in weights.items()}
    state = Training(**saved) if saved else Training(weights, weights, moments)
    rounds, sign = settings.rounds or 0, -1 if measure.startswith("-") else 1
    for number in range(len(state.history) + 1, rounds + 1):
        if settings.patience and number - state.best_round > settings.patience:
            break
        federation.progress.current_round = number
        if settings.anneal and number > rounds / 2 + 1:
            state.pace *= (rounds - number + 1) / (rounds - number + 2)
        change = aggregator.change(train(state), number)
        state.weights = {
            key: np.asarray(value + _step(key, settings, change, state), value.dtype)
            for key, value in state.weights.items()
        }
        if not all(np.isfinite(value).all() for value in state.weights.values()):
            raise FedlensError(f"The weights are no longer finite in round {number}. Lower training.server_rate.")
        figures = validate(state)
        found = figures.get(measure.removeprefix("-"))
        if found is None or sign * found <= state.best_loss:
            state.best, state.best_round = state.weights, number
            state.best_loss = state.best_loss if found is None else sign * found
        elif (number - state.best_round) % _STALL == 0:
            state.pace *= settings.decay
        state.history.append({"round": number, "sites": len(federation.sites), **figures})
        federation.checkpoint(name, vars(state))
        federation.progress.round(number, rounds, figures)
    return state


def validation_means(sums: Arrays, classified: bool) -> dict[str, float]:
    """From the sites' sums of `rows`, `loss` and `right` answers."""
    totals = {"validation_loss": sums["loss"]} | ({"validation_accuracy": sums["right"]} if classified else {})
    return {name: float(total / sums["rows"]) for name, total in totals.items() if sums["rows"]}


def _step(key: str, settings: TrainingSettings, change: Arrays, state: Training) -> np.ndarray:
    if is_batch_statistic(key):
        return change[key]  # batch normalisation's statistics are averaged, never optimised
    return server_step(settings.server_optimiser, settings.rate_at_server, change[key], state.moments[key])

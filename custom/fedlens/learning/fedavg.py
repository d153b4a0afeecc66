"""The round loop of FedAvg (McMahan et al. 2017), for any network and any site step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np
from pydantic import Field

from fedlens.arrays import Arrays
from fedlens.errors import FedlensError
from fedlens.explain.explainers import Explainers
from fedlens.federation import Blurred, Call, Federation, Measured, Sizes, Sum
from fedlens.federation.summing import Means
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.model import Model
from fedlens.learning.networks import OwnNetwork, is_batch_statistic
from fedlens.learning.optimisers import ServerOptimiser, first_moments, server_step

M = TypeVar("M", bound=Model)
M_co = TypeVar("M_co", bound=Model, covariant=True)

BY_ROWS = "rows"
_STALL = 5  # rounds without a better one
_SERVER_RATES = {"average": 1.0, "momentum": 2.0, "adam": 0.02, "yogi": 0.02, "averaged_adam": 0.05}
_MEMORY = 0.97  # of the running average of the weights
_EVERY_ROUND, _THEN_EVERY = 30, 5  # an average moves slowly, so after these rounds it is validated less often


class TrainingSettings(LocalTraining):
    rounds: int | None = Field(
        150, ge=0, description="The most rounds. With 0 nothing is trained, and null takes the paper's number."
    )
    patience: int | None = Field(30, ge=1, description="Stop after this many rounds without a better validation loss.")
    decay: float = Field(1.0, gt=0, le=1, description="Multiplies the learning rate each time validation stalls.")
    anneal: bool = Field(False, description="Lower the learning rate towards zero over the second half of the rounds.")
    server_optimiser: ServerOptimiser = Field("momentum", description="How the server applies the sites' mean change.")
    server_rate: float | None = Field(
        None,
        gt=0,
        description="The server's step size. By default it is 1 for average, 2 for momentum, 0.02 for adam and "
        "yogi, and 0.05 times the learning rate for averaged_adam.",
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
        """Return the change of weights in round `number`, from the sites' means."""


class RowMean:
    """FedAvg's rule: each site counts as much as it has rows."""

    def change(self, means: Means, number: int) -> Arrays:
        return means[BY_ROWS]


@dataclass(frozen=True)
class Criterion:
    """The validation figure that chooses the best round."""

    name: str
    greater_is_better: bool = False
    lead: Callable[[float], float] = lambda _first: 0.0
    """From the first round's figure, by how much a later round must beat it. The start may be a good model already."""

    def loss(self, figure: float, number: int) -> float:
        return (-figure if self.greater_is_better else figure) - (self.lead(figure) if number == 1 else 0)


LEAST_LOSS = Criterion("validation_loss")
History = list[dict[str, int | float]]


@dataclass(frozen=True)
class Trained(Generic[M_co]):
    model: M_co
    best_round: int = 0
    history: History = field(default_factory=list)
    kept: Arrays = field(default_factory=dict)  # what validation has put aside


@dataclass
class _State:
    """The loop's whole state, which is also its checkpoint."""

    weights: Arrays
    best: Arrays
    moments: Arrays
    best_round: int = 0
    best_loss: float = float("inf")
    pace: float = 1.0  # the factor on the learning rate
    kept: Arrays = field(default_factory=dict)
    history: History = field(default_factory=list)
    average: Arrays = field(default_factory=dict)  # of the rounds' weights, if that is the model


def fedavg(
    federation: Federation,
    start: M,
    settings: TrainingSettings,
    aggregator: Aggregator,
    *,
    update: Callable[[M, float], Call],
    validate: Callable[[M, Arrays], dict[str, float]],
    best_by: Criterion | None = LEAST_LOSS,
) -> Trained[M]:
    """Train from `start`, as the one loop of a stage. Without a figure for `best_by`, the best round is the last.

    `update` makes the sites' step from the model and the factor on the learning rate. `validate` returns the model's
    figures, and may put arrays aside in its second argument, which outlasts an interruption.
    """
    if saved := federation.restore():
        state = _State(**saved)
    else:
        moments = {name: first_moments(settings.server_optimiser, value) for name, value in start.weights.items()}
        federation.checkpoint(state := _State(start.weights, start.weights, moments))
    rounds = settings.rounds or 0
    for number in range(len(state.history) + 1, rounds + 1):
        if settings.patience and number - state.best_round > settings.patience:
            break
        federation.begin_round(number)
        if settings.anneal and number > rounds / 2 + 1:
            state.pace *= (rounds - number + 1) / (rounds - number + 2)
        means = federation.average(update(start.with_weights(state.weights), state.pace))
        state.weights = _next_weights(state, aggregator.change(means, number), settings, number)
        if not all(np.isfinite(value).all() for value in state.weights.values()):
            raise FedlensError(f"The weights are no longer finite in round {number}. Lower training.server_rate.")
        candidate, due = state.weights, True
        if settings.server_optimiser == "averaged_adam":
            candidate = state.average = _running_average(state.average or state.weights, state.weights, number)
            due = number <= _EVERY_ROUND or number % _THEN_EVERY == 0 or number == rounds
        figures = validate(start.with_weights(candidate), state.kept) if due else {}
        loss = state.best_loss
        if best_by and best_by.name in figures:
            loss = best_by.loss(figures[best_by.name], number)
        if due and loss <= state.best_loss:
            state.best, state.best_round, state.best_loss = candidate, number, loss
        elif (number - state.best_round) % _STALL == 0:
            state.pace *= settings.decay
        state.history.append({"round": number, "sites": len(federation.sites), **figures})
        federation.checkpoint(state)
        if due:
            federation.progress.round(number, rounds, figures)
    federation.begin_round(rounds + 1)
    return Trained(start.with_weights(state.best), state.best_round, state.history, state.kept)


VALIDATION_CELLS = {"rows": Sizes(), "loss": Measured(), "right": Blurred()}


def validation_answer(sums: Mapping[str, float], people: int) -> Sum:
    each = max(people, 1)
    return Sum(sums, people, {"loss": sums["loss"] / each, "right": sums["rows"] / each})


def validation_means(sums: Arrays) -> dict[str, float]:
    """Divide the sites' summed `loss`, and their `right` answers if they count any, by their `rows`."""
    if not sums["rows"]:
        return {}
    means = {"validation_loss": max(float(sums["loss"] / sums["rows"]), 0.0)}
    if "right" in sums:
        means["validation_accuracy"] = float(np.clip(sums["right"] / sums["rows"], 0, 1))
    return means


def _next_weights(state: _State, change: Arrays, settings: TrainingSettings, number: int) -> Arrays:
    """A weight without a change stays as it is."""
    weights, rate = dict(state.weights), settings.rate_at_server
    if settings.server_optimiser == "averaged_adam":
        rate *= settings.learning_rate * state.pace
    for name, value in state.weights.items():
        if (step := change.get(name)) is None:
            continue
        if not is_batch_statistic(name):  # those are averaged, never optimised
            step = server_step(settings.server_optimiser, rate, step, state.moments[name], number)
        weights[name] = np.asarray(value + step, value.dtype)
    return weights


def _running_average(average: Arrays, weights: Arrays, number: int) -> Arrays:
    """It forgets the first rounds quickly."""
    share = 1 - min(_MEMORY, number / (number + 4))
    return {name: np.asarray(old + share * (weights[name] - old), old.dtype) for name, old in average.items()}


@dataclass(frozen=True)
class Components:
    """Under NVFLARE each is a component of the server's config."""

    aggregator: Aggregator
    explainer: Explainers
    network: OwnNetwork | None = None

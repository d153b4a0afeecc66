"""A batch often holds one row of a rare category. That input's weights would then show the row's gradient alone."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from torch import Tensor, nn

from fedlens.arrays import Array
from fedlens.data import Categorical, Schema
from fedlens.learning import Effort, LocalTraining

Slopes = dict[str, list[float]]
"""For the weights of each layer that takes the rows: the typical length of a row's gradient at its outputs, by step."""


@contextmanager
def watching_inputs(network: nn.Module, inputs: int) -> Iterator[Slopes]:
    slopes: Slopes = {}

    def note(name: str, gradient: Tensor) -> None:
        slopes.setdefault(name, []).append(math.sqrt(gradient.square().sum().item() / len(gradient)))

    def watch(name: str, _layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad and not given[0].requires_grad:
            output.register_hook(partial(note, name))

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear) and layer.in_features == inputs:
                hooks.callback(layer.register_forward_hook(partial(watch, f"{name}.weight".lstrip("."))).remove)
        yield slopes


def effort_on_rows(
    slopes: Slopes, steps: list[Tensor], people: int, local: LocalTraining, people_by_input: Callable[[], Array]
) -> Effort:
    """With SGD, each weight of the first layer is blurred by the whole length of one person's part in its column.

    Adam takes as long a step for one row as for many, so there the columns of too few people are withheld.
    """
    if local.optimiser == "adam":
        return Effort(len(steps), people, behind=dict.fromkeys(slopes, people_by_input()))
    draws_each = sum(map(len, steps)) / people
    one_person = {name: local.learning_rate * float(np.mean(some)) * draws_each for name, some in slopes.items()}
    return Effort(len(steps), people, one_person)


def people_by_input(schema: Schema, rows: Callable[[Array], Array], persons: Array) -> Array:
    """Count who has each category or missing cell, and take everyone for a number. `rows` gives rows by position."""
    flags = np.ones(schema.inputs, bool)
    flags[[block.start for feature, block in schema.blocks if not isinstance(feature, Categorical)]] = False
    pairs = [np.zeros(0, int)]
    for block in np.array_split(np.arange(len(persons)), len(persons) // 1024 + 1) if flags.any() else ():
        row, place = np.nonzero(rows(block) * flags > 0.5)
        pairs.append(persons[block][row] * schema.inputs + place)
    people = np.bincount(np.unique(np.concatenate(pairs)) % schema.inputs, minlength=schema.inputs)
    return np.where(flags, people, len(np.unique(persons)))

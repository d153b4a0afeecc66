"""A trained network's change as an answer, with what one person adds to it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from fedlens.arrays import Arrays
from fedlens.federation import Update
from fedlens.federation.answers import Factors
from fedlens.learning.networks import change_since, is_batch_statistic

_PEOPLE_OF_BLUR = 3.0  # one person moves many weights together, so each is blurred by more than one person's part


@dataclass(frozen=True)
class Effort:
    """What went into one round at a site. Weights that few people move need one of the last two, by parameter."""

    steps: int
    people: int  # in its batches
    one_person: Mapping[str, Any] = field(default_factory=dict)
    behind: Mapping[str, Any] = field(default_factory=dict)


def as_update(network: nn.Module, start: Arrays, effort: Effort, people: int, weightings: Factors) -> Update:
    """The parts of n people add up like a random walk, so one person's is about a √n-th of the typical change."""
    change, one_person = change_since(network, start), dict[str, Any]()
    for name, value in change.items():
        if name.endswith("num_batches_tracked"):
            one_person[name] = 0.0
        elif is_batch_statistic(name):  # a mean over the people, and a variance must stay positive
            one_person[name] = np.abs(start[name] + value) / max(effort.people, 10)
        else:
            typical = math.sqrt(np.square(value, dtype=np.float64).mean() / effort.people) if value.size else 0.0
            one_person[name] = np.maximum(_PEOPLE_OF_BLUR * typical, effort.one_person.get(name, 0.0))
    return Update(change, people, weightings, effort.steps, one_person, effort.behind)

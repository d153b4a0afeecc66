"""Keeping a row with a rare outcome or a rare input from standing alone in a round's change of the weights."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from fedlens.arrays import Array, slices
from fedlens.data import TRAIN, Plan, site_part
from fedlens.federation import Site, site_cache
from fedlens.learning import Effort, LocalTraining
from fedlens.learning.lone_rows import Watch

_LARGEST_BATCH = 2048
_BLOCK = 1024


@site_cache
def least_batch(site: Site, plan: Plan) -> int:
    """Return a batch size at which rows like the one with the most unusual outcome come twice the smallest group."""
    terms = np.stack(plan.columns.target.variance_terms(site_part(site, plan, TRAIN).y)[:-1], axis=1)
    squares = np.square(terms - terms.mean(axis=0)).sum(axis=1)
    return int(min(2 * site.policy.min_group * squares.max() / max(squares.mean(), 1e-12), _LARGEST_BATCH))


def effort_on_rows(
    watch: Watch, steps: list[Tensor], people: int, local: LocalTraining, people_by_input: Callable[[], Array]
) -> Effort:
    """Adam takes as long a step for one row as for many, so there the columns of too few people are withheld."""
    if local.optimiser == "adam":
        by_input = people_by_input()
        return Effort(len(steps), people, behind=dict.fromkeys(watch.input_layers(len(by_input)), by_input))
    return watch.effort(steps, people)


def people_by_input(rows: Callable[[slice], Array], persons: Array) -> Array:
    """Count, for each input, the people who differ from its usual value. `rows` gives a block of the rows."""
    usual = np.quantile(rows(slice(_BLOCK // 8)), 0.5, axis=0, method="lower")
    blocks = list(slices(len(persons), _BLOCK))
    differing = np.sum([np.count_nonzero(rows(block) != usual, axis=0) for block in blocks], axis=0)
    if (most_rows := np.bincount(persons).max()) == 1:
        return np.asarray(differing)
    # Only where so few rows differ that they could be a few people's does it matter whose they are.
    doubtful, pairs = differing < _BLOCK // 8 * most_rows, []
    for block in blocks:
        row, place = np.nonzero((rows(block) != usual) & doubtful)
        pairs.append(persons[block][row] * len(usual) + place)
    people = np.bincount(np.unique(np.concatenate(pairs)) % len(usual), minlength=len(usual))
    return np.where(doubtful, people, differing // most_rows)

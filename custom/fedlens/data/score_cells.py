"""What a site releases of its held-out rows' scores: counts of outcomes, and of the rows above a few scores.

A fine histogram would hold most rows alone in a bin, beside their class. Here the server names the edges, which it
refines only where many rows lie between two. Each count is of all rows above an edge, so their blur does not add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data.holdout import count_people
from fedlens.data.score_sums import (
    LOGIT_LIMIT,
    RESIDUAL_EDGES,
    bins_of,
    log_odds,
    memberships,
    outcome_terms,
    value_terms,
)
from fedlens.federation import Blurred, Measured, Sizes, Sum
from fedlens.privacy.cells import Cells, one_persons_part

FIRST_EDGES = bins_of(np.array([-LOGIT_LIMIT, -12, -6, -3, -1, 1, 3, 6, 12]))

SCORE_CELLS: dict[str, Cells] = {
    "rows": Sizes(),
    "outcomes": Blurred("groups outcomes"),
    "products": Measured("groups terms"),
    "above": Blurred("groups curves edges"),
    "further_rows": Blurred("groups curves edges"),
}


@dataclass(frozen=True)
class ScoredRows:
    """A curve is the scores of one class or of the rest, for one output; or else all errors."""

    kind: str  # the name of the summed `terms` in `SCORE_CELLS`
    terms: Any  # sparse (rows, cells)
    bins: Array  # (rows, outputs)
    sides: list[Array]  # for each output's curves, (rows, outputs): which rows are on it

    @classmethod
    def of_classes(cls, logits: Array, y: Array, threshold: float = 0.0) -> "ScoredRows":
        members = memberships(y, logits.shape[1])
        return cls("outcomes", outcome_terms(logits, y, threshold), bins_of(log_odds(logits)), [~members, members])

    @classmethod
    def of_values(cls, predicted: Array, y: Array) -> "ScoredRows":
        """Values are standardised. In place of y² goes the part that is explained: y² less the squared error.

        One far value makes up much of both squares, and their separate blurs would swamp the difference that is R².
        """
        from scipy.sparse import csr_array

        bins = bins_of((y - predicted)[:, None] * LOGIT_LIMIT / RESIDUAL_EDGES[-1])
        terms = value_terms(predicted, y)
        terms[:, 2] -= terms[:, 3]
        return cls("products", csr_array(terms), bins, [np.ones(bins.shape, bool)])


def score_cells(
    scored: ScoredRows,
    persons: Array,
    edges: Array | None,
    subgroups: Sequence[Array] = (),
    lasting: Array | None = None,
) -> Sum:
    """The first group is everyone. `edges` is `(groups, curves, edges)`, or None in the call for the totals.

    The server asks only for `subgroups` that are large enough over all sites, so a site adds even a few rows to one.
    Where the same rows of two classes are scored round after round, the `lasting` blur stretches each class's counts.
    """
    groups = [np.ones(len(persons), bool), *subgroups]
    curves = [(bins, side[:, at]) for at, bins in enumerate(scored.bins.T) for side in scored.sides]
    asked = np.broadcast_to(FIRST_EDGES, (len(groups), len(curves), len(FIRST_EDGES))) if edges is None else edges
    above, people_above = np.zeros((2, *asked.shape))
    for index in np.ndindex(len(groups), len(curves)):
        bins, chosen = curves[index[1]][0], curves[index[1]][1] & groups[index[0]]
        highest = pd.Series(bins[chosen]).groupby(persons[chosen]).max().to_numpy()
        for counts, ranked in ((above, bins[chosen]), (people_above, highest)):
            counts[index] = len(ranked) - np.sort(ranked).searchsorted(asked[index])
    values: dict[str, Any] = {"above": above}
    one_person = {"above": np.maximum(above, 1) / np.maximum(people_above, 1)}

    # The rows beyond each person's first tell how many people are above, without counting the same thing twice.
    values["further_rows"], one_person["further_rows"] = above - people_above, one_person["above"]
    if edges is None:
        totals, each = zip(*(_summed(scored.terms[group], persons[group]) for group in groups), strict=True)
        values |= {"rows": len(persons), scored.kind: totals}
        one_person[scored.kind] = np.array(each)
    if lasting is not None:
        stretch = 1 + lasting / np.maximum([count_people(persons[chosen]) for _, chosen in curves], 1)
        values["above"] = above * stretch[:, None]
        if edges is None:
            values[scored.kind] = values[scored.kind] * np.repeat(stretch, 2)
    return Sum(values, count_people(persons), one_person)


def _summed(terms: Any, persons: Array) -> tuple[Array, Array]:
    """Return each cell's total, and one person's part in it; 1 where no one has any."""
    from scipy.sparse import csr_array

    owners = pd.factorize(persons)[0]
    rows_of = csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))), (len(owners), len(owners)))
    by_person = (rows_of @ terms).tocsc()
    cells = np.split(by_person.data, by_person.indptr[1:-1])
    return by_person.sum(axis=0), np.array([one_persons_part(parts) or 1.0 for parts in cells])

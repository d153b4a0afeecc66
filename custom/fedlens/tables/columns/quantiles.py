"""Where a numeric column's rows lie, found by narrowing in on blurred counts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array
from fedlens.data import TRAIN, Numeric, Plan, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, stage_cache, step

_PIECES, _REFINEMENTS = 4, 9  # together they resolve a millionth of the range, as a heavy tail needs


@dataclass(frozen=True)
class Distribution:
    """The training rows up to each of the `edges`, which are in the user's units. Piles and blanks do not count."""

    edges: Array
    below: Array


def measured_columns(plan: Plan) -> list[tuple[Numeric, slice]]:
    """Return the numeric features that are no flags, with their inputs."""
    return [(one, block) for one, block in plan.columns.blocks if isinstance(one, Numeric) and not one.is_flag]


@stage_cache
def _sorted_inputs(site: Site, plan: Plan) -> list[Array]:
    """Return each column's standardised values, without its missing cells and its piles."""
    x, columns = site_part(site, plan, TRAIN).x, []
    for _, block in measured_columns(plan):
        start = x.numeric.searchsorted(block.start)
        cells = x.compact[:, start : start + block.stop - block.start]
        columns.append(np.sort(cells[~cells[:, 1:].any(axis=1), 0]))
    return columns


@step("how many rows lie up to a few values of each numeric column", {"below": Blurred("edges")}, COUNTS)
def rows_up_to(site: Site, *, plan: Plan, edges: list[Array]) -> Sum:
    rows, columns = site_part(site, plan, TRAIN), _sorted_inputs(site, plan)
    below = [column.searchsorted(own.astype(np.float32), "right") for column, own in zip(columns, edges, strict=True)]
    return Sum({"below": np.concatenate(below)}, rows.people, {"below": rows_per_person(rows.persons)})


def distributions(
    federation: Federation, plan: Plan, most_rows: Callable[[Array], Array | float]
) -> dict[str, Distribution]:
    """`most_rows` tells from the counts `below` how many rows each stretch may hold before it is cut again."""
    features = [feature for feature, _ in measured_columns(plan)]
    edges, below = [np.zeros(0) for _ in features], [np.zeros(0) for _ in features]
    wanted = [_cuts(feature, np.array([feature.low]), np.array([feature.high])) for feature in features]
    for _ in range(_REFINEMENTS):
        if not any(map(len, wanted)):
            break
        asked = [feature.standardise(own) for feature, own in zip(features, wanted, strict=True)]
        counts = federation.sum(rows_up_to(plan=plan, edges=asked))["below"]
        for at, own in enumerate(np.split(counts, np.cumsum(list(map(len, wanted)))[:-1])):
            order = np.argsort(joined := np.append(edges[at], wanted[at]))
            edges[at], below[at] = joined[order], np.append(below[at], own)[order]
            crowded = np.diff(below[at]) > most_rows(below[at])
            wanted[at] = np.setdiff1d(_cuts(features[at], edges[at][:-1][crowded], edges[at][1:][crowded]), edges[at])
    return {
        feature.name: Distribution(own, np.maximum.accumulate(counts))
        for feature, own, counts in zip(features, edges, below, strict=True)
    }


def _cuts(feature: Numeric, starts: Array, ends: Array) -> Array:
    cuts = np.linspace(starts, ends, _PIECES + 1)
    return np.unique(cuts.round() if feature.whole else cuts)

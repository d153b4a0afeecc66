"""Keeping real rows out of the background."""

from collections.abc import Callable

import numpy as np

from fedlens.arrays import Array, Rng
from fedlens.data import Categorical, Plan, Schema, site_part
from fedlens.errors import FedlensError
from fedlens.explain.game import Background
from fedlens.federation import COUNTS, Federation, Site, Sum, step

NEAR = 0.02
"""A point copies a row if no input differs by more than this many standard deviations."""

_ATTEMPTS = 4


@step("for each background point, how many people have a row nearly equal to it", {"copies": "points"}, COUNTS)
def copy_counts(site: Site, *, plan: Plan, points: Array) -> Sum:
    schema, parts = plan.columns, [site_part(site, plan, number) for number in range(3)]
    points, copies = schema.encode_compactly(schema.table(schema.decode(points))).compact, np.zeros(len(points))
    for rows in parts:
        x = rows.x.compact
        # The few inputs that tell rows apart best rule out nearly all of them.
        variety = [len(np.unique(column)) for column in x[:200].T]
        first, *others = np.argsort(variety)[::-1]
        order = np.argsort(x[:, first])
        ordered = x[order, first]
        for number, point in enumerate(points):
            near = order[ordered.searchsorted(point[first] - NEAR) : ordered.searchsorted(point[first] + NEAR, "right")]
            for column in others:
                if not len(near := near[np.abs(x[near, column] - point[column]) <= NEAR]):
                    break
            copies[number] += len(np.unique(rows.persons[near]))
    return Sum({"copies": copies}, sum(rows.people for rows in parts))


def without_copies(
    federation: Federation, plan: Plan, background: Background, reweigh: Callable[[Background], Background], rng: Rng
) -> Background:
    """Move, and in the end drop, each point that equals the row of fewer people than the smallest group.

    A point that many people share, as happens where all columns are categories, describes no one of them.
    """
    points, weights = background.points.copy(), background.weights
    for attempt in range(_ATTEMPTS):
        copies = federation.sum(copy_counts(plan=plan, points=points))["copies"]
        singling_out = (copies > 0) & (copies < federation.min_group)
        if not singling_out.any() or attempt == _ATTEMPTS - 1:
            break
        points[singling_out] = _moved(plan.columns, points[singling_out], rng)
    if singling_out.all():
        raise FedlensError("Every background point would copy someone's row. Use more rows, or fewer columns.")
    if attempt == 0:
        return background
    return reweigh(Background(points[~singling_out], weights[~singling_out] / weights[~singling_out].sum()))


def _moved(schema: Schema, points: Array, rng: Rng) -> Array:
    """Shift the continuous values a little; where there are none, change one discrete value."""
    continuous = [
        block.start for feature, block in schema.blocks if not isinstance(feature, Categorical) and not feature.whole
    ]
    moved = points.copy()
    moved[:, continuous] += rng.normal(0, 4 * NEAR, (len(points), len(continuous)))
    for point in () if continuous else moved:
        feature, block = schema.blocks[rng.integers(len(schema.features))]
        if isinstance(feature, Categorical):
            point[block] = np.roll(point[block], rng.integers(1, feature.width))
        else:
            point[block.start] += rng.choice([-1, 1]) * max(1 / feature.scale, 4 * NEAR)
    return schema.valid(moved)

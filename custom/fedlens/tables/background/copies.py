"""Keeping real rows out of the background, without telling the server which points are real rows."""

from collections.abc import Callable

import numpy as np

from fedlens.arrays import Array, Rng, fingerprint, seeded
from fedlens.data import Categorical, Plan, Schema, site_part
from fedlens.data.site_rows import Part
from fedlens.errors import FedlensError
from fedlens.explain.game import Background
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, Votes, step

NEAR = 0.02
"""A point copies a row if no input differs by more than this many standard deviations."""

_ALTERNATIVES = 5  # to each point, moved a little
_DECOYS = 0.25  # the share of points that copy no one, and yet are flagged by some site
_COUNT_BLUR = 2.0  # people: enough to hide one, and still to show a point that many share


@step(
    "for each synthetic point, whether it nearly equals a row of a few people or is a decoy, and how many have it",
    {"flagged": Votes("points"), "people": Blurred("points", by=_COUNT_BLUR)},
    COUNTS,
)
def copy_counts(site: Site, *, plan: Plan, points: Array, decoys: float) -> Sum:
    """A site that flags any point also flags this share of the others, and always the same ones."""
    schema, parts = plan.columns, [site_part(site, plan, number) for number in range(3)]
    points = schema.encode_compactly(schema.table(schema.decode(points))).compact
    people = np.sum([_people_near(rows, points) for rows in parts], axis=0)
    flagged = (people > 0) & (people < site.policy.min_group)
    if flagged.any():
        flagged |= np.array([seeded(site.mechanism.secret, fingerprint(point)).random() for point in points]) < decoys
    return Sum({"flagged": flagged, "people": people}, sum(rows.people for rows in parts))


def _people_near(rows: Part, points: Array) -> Array:
    x, people = rows.x.compact, np.zeros(len(points))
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
        people[number] = len(np.unique(rows.persons[near]))
    return people


def cleared(federation: Federation, plan: Plan, points: Array) -> Array:
    """Tell which of the points may be published.

    A point that many people share, as happens where all columns are categories, describes no one of them.
    """
    decoys = 1 - (1 - _DECOYS) ** (1 / len(federation.sites))
    sums = federation.sum(copy_counts(plan=plan, points=points, decoys=decoys))
    shared = federation.enough(sums["people"], by=1.5 * _COUNT_BLUR)  # a wider margin, as many points are tried
    return np.asarray((sums["flagged"] == 0) | shared)


def without_copies(
    federation: Federation, plan: Plan, background: Background, reweigh: Callable[[Background], Background], rng: Rng
) -> Background:
    """Move, or else drop, each point that a site flags."""
    alternatives = [_moved(plan.columns, background.points, rng) for _ in range(_ALTERNATIVES)]
    choices = np.stack([background.points, *alternatives], axis=1)
    asked, places = np.unique(choices.reshape(-1, choices.shape[2]), axis=0, return_inverse=True)
    allowed = cleared(federation, plan, asked)[places].reshape(choices.shape[:2])
    if allowed[:, 0].all():
        return background
    if not (kept := allowed.any(axis=1)).any():
        raise FedlensError("Every background point would copy someone's row. Use more rows, or fewer columns.")
    points = choices[np.arange(len(choices)), allowed.argmax(axis=1)][kept]
    weights = background.weights[kept]
    return reweigh(Background(points, weights / weights.sum()))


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

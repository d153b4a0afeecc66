"""Federated fuzzy c-means (Appendix C of the FedSHAP paper). Blur aside, it is FCM on the pooled rows."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data import TRAIN, Plan, Schema, row_blocks, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.federation import Federation, Measured, Site, Sum, step

FUZZIFIER = 2  # nearer to 1, centroids settle on single rows
TOLERANCE = 0.005


def to_unit_box(schema: Schema, x: Array) -> Array:
    """Apply the paper's min-max scale."""
    low, high = schema.box()
    return np.asarray(np.clip((x - low) / np.where(high > low, high - low, 1), 0, 1))


def from_unit_box(schema: Schema, points: Array) -> Array:
    low, high = schema.box()
    return np.asarray(low + points * (high - low))


@step(
    "for each centroid, the sums of this site's memberships and of its rows weighted by them",
    {"mass": Measured("points"), "pull": Measured("points"), "moment": Measured("points inputs")},
)
def membership_sums(site: Site, *, plan: Plan, centroids: Array, stride: int) -> Sum:
    """Only every `stride`-th row counts, where that leaves plenty. `moment` sums the offsets from the centroid."""
    rows = site_part(site, plan, TRAIN)
    sample = rows.x.among(np.s_[:: max(min(stride, rows.people // (200 * site.policy.min_group)), 1)])
    mass = np.zeros(len(centroids))
    pull = np.zeros(len(centroids))
    moment = np.zeros_like(centroids)
    pull_squares, moment_squares = np.zeros((2, len(centroids)))
    for block in row_blocks(sample):
        x = to_unit_box(plan.columns, sample[block])
        squared = np.square(x).sum(1)[:, None] - 2 * x @ centroids.T + np.square(centroids).sum(1)
        closeness = np.maximum(squared, 1e-12) ** (-1 / (FUZZIFIER - 1))
        memberships = closeness / closeness.sum(1, keepdims=True)
        powers = memberships**FUZZIFIER
        mass += memberships.sum(0)
        pull += powers.sum(0)
        moment += powers.T @ x
        pull_squares += np.square(powers).sum(0)
        moment_squares += (np.square(powers) * np.maximum(squared, 0)).sum(0) / x.shape[1]
    factor = len(rows) / len(sample)
    sums = {"mass": mass, "pull": pull, "moment": moment - pull[:, None] * centroids}
    # Few rows pull at a centroid, so one person adds as much as one of those, not as an average row.
    pulling = np.maximum(pull**2 / np.maximum(pull_squares, 1e-300), 1) / rows_per_person(rows.persons)
    squares = {"mass": pull, "pull": pull_squares, "moment": moment_squares}
    one_person = {name: factor * np.sqrt(value / pulling) for name, value in squares.items()}
    one_person["moment"] = one_person["moment"][:, None]
    return Sum({name: factor * value for name, value in sums.items()}, rows.people, one_person)


def federated_fcm(
    federation: Federation, plan: Plan, start: Array, iterations: int, stride: int = 1
) -> tuple[Array, Array]:
    """Return the centroids, in the unit box like `start`, and each one's share of the membership."""
    centroids = start
    for _ in range(iterations):
        sums = federation.sum(membership_sums(plan=plan, centroids=centroids, stride=stride))
        pull = sums["pull"][:, None]
        moves = np.divide(sums["moment"], pull, out=np.zeros_like(centroids), where=pull > 0)
        previous, centroids = centroids, np.clip(centroids + moves, 0, 1)
        if np.linalg.norm(centroids - previous) < TOLERANCE:
            break
    mass = np.maximum(sums["mass"], 1e-12)
    return centroids, mass / mass.sum()

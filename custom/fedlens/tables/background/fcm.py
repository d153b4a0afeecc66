"""Federated fuzzy c-means (Appendix C of the FedSHAP paper). From one start it equals FCM on the pooled rows."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data import TRAIN, Plan, Schema, row_blocks, site_part
from fedlens.federation import Federation, Site, Sum, step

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
    {"mass": "points", "pull": "points", "moment": "points inputs"},
)
def membership_sums(site: Site, *, plan: Plan, centroids: Array, stride: int) -> Sum:
    """Only every `stride`-th row counts, where that leaves plenty."""
    rows = site_part(site, plan, TRAIN)
    sample = rows.x.among(np.s_[:: max(min(stride, rows.people // (200 * site.policy.min_group)), 1)])
    mass, pull, moment = np.zeros(len(centroids)), np.zeros(len(centroids)), np.zeros_like(centroids)
    for block in row_blocks(sample):
        x = to_unit_box(plan.columns, sample[block])
        squared = np.square(x).sum(1)[:, None] - 2 * x @ centroids.T + np.square(centroids).sum(1)
        closeness = np.maximum(squared, 1e-12) ** (-1 / (FUZZIFIER - 1))
        memberships = closeness / closeness.sum(1, keepdims=True)
        powers = memberships**FUZZIFIER
        mass, pull, moment = mass + memberships.sum(0), pull + powers.sum(0), moment + powers.T @ x
    factor = len(rows) / len(sample)
    return Sum({"mass": factor * mass, "pull": factor * pull, "moment": factor * moment}, rows.people)


def federated_fcm(
    federation: Federation, plan: Plan, start: Array, iterations: int, stride: int = 1
) -> tuple[Array, Array]:
    """Return the centroids, in the unit box like `start`, and each one's share of the membership."""
    centroids = start
    for _ in range(iterations):
        sums = federation.sum(membership_sums(plan=plan, centroids=centroids, stride=stride))
        previous, centroids = centroids, sums["moment"] / np.maximum(sums["pull"], 1e-18)[:, None]
        if np.linalg.norm(centroids - previous) < TOLERANCE:
            break
    return centroids, sums["mass"] / sums["mass"].sum()

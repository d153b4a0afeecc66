"""Scoring under differential privacy: one coarse, noised table."""

import math

import numpy as np

from fedlens.arrays import Arrays
from fedlens.data.holdout import TEST
from fedlens.data.schema import Target
from fedlens.data.site_rows import Plan, person_shares, site_part
from fedlens.federation.answers import Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.metrics import log_odds
from fedlens.learning.model import site_model
from fedlens.learning.networks import Architecture

_NOISY_EDGES = np.array([-3, -1.5, -0.5, 0, 0.5, 1.5, 3])  # log-odds
_NOISY_LIMIT = 3.0  # standard deviations of the target


@step("a noised, coarse table of outcomes against predictions on test rows", {"table": "outcomes predictions"})
def noisy_scores(site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays) -> Sum:
    rows, target = site_part(site, plan, TEST), plan.columns.target
    logits, shares = site_model(site, plan.columns, architecture, weights).logits(rows.x), person_shares(rows.persons)
    if target.numeric:
        y = np.clip(target.numeric.standardise(rows.y), -_NOISY_LIMIT, _NOISY_LIMIT) / _NOISY_LIMIT
        error = np.minimum(np.abs(np.nan_to_num(y - logits[:, 0] / _NOISY_LIMIT)), 1)
        table = (np.stack([np.ones_like(y), y, y**2, error**2, error]) @ shares)[None]
    else:
        binary = target.task == "binary"
        predicted = np.searchsorted(_NOISY_EDGES, log_odds(logits)[:, 0], "right") if binary else logits.argmax(axis=1)
        table = np.zeros((len(target.classes), len(_NOISY_EDGES) + 1 if binary else len(target.classes)))
        np.add.at(table, (rows.y.astype(int), predicted), shares)
    return Sum({"table": table}, rows.people, sensitivity=_sensitivity(target))


def _sensitivity(target: Target) -> float:
    return math.sqrt(5) if target.numeric else 1.0


def score_privately(
    federation: Federation, plan: Plan, architecture: Architecture, weights: Arrays, noise: float
) -> tuple[Arrays, float]:
    """Sums in the form that `score` gives, and the deviation of the noise in their entries."""
    target = plan.columns.target
    table = federation.sum(noisy_scores(plan=plan, architecture=architecture, weights=weights), noise=noise)["table"]
    deviation = noise * _sensitivity(target) * math.sqrt(len(federation.sites))
    if target.numeric:
        products = np.zeros((5, 5))
        products[0] = np.maximum(table[0] * _NOISY_LIMIT ** np.array([0, 1, 2, 2, 1]), [0, -np.inf, 0, 0, 0])
        return {"products": products}, deviation * _NOISY_LIMIT**2
    if target.task == "multiclass":
        return {"confusion": np.maximum(table, 0), "scores": np.zeros((len(table), 2, 1))}, deviation
    return {
        "confusion": np.maximum(table.reshape(2, 2, -1).sum(-1), 0),
        "scores": np.maximum(table, 0)[None],
    }, 2 * deviation

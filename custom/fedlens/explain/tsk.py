"""Takagi-Sugeno-Kang fuzzy rules of order zero: the paper's three, and a rule base that is fitted to a model."""

from collections.abc import Mapping

import numpy as np

from fedlens.arrays import Array
from fedlens.config import Section

FIXED_RULES = {"Low": ((0, 0, 0.5), 0.2), "Medium": ((0.2, 0.5, 0.8), 0.5), "High": ((0.5, 1, 1), 0.9)}
"""The triangle over the similarity, and the rule's output."""

MAX_RULES, _MAX_CONDITIONS = 15, 4
_WORTH = 0.002  # of the variance, which one more rule must explain


def similarity(cosine: Array) -> Array:
    return np.asarray((np.clip(cosine, -1, 1) + 1) / 2)


def fixed_memberships(cosine: Array) -> Array:
    """Return each pair's membership in the three rules, `(pairs, 3)`."""
    shapes = [(corners, [corners[0] == corners[1], 1, corners[1] == corners[2]]) for corners, _ in FIXED_RULES.values()]
    memberships = [np.interp(similarity(cosine), corners, np.array(heights, float)) for corners, heights in shapes]
    return np.stack(memberships, axis=-1)


def tsk_score(cosine: Array) -> Array:
    memberships = fixed_memberships(cosine)
    return np.asarray(memberships @ [output for _, output in FIXED_RULES.values()] / memberships.sum(axis=-1))


class Rule(Section):
    conditions: dict[str, bool]  # by feature: high, or low
    output: float

    def __str__(self) -> str:
        clauses = " AND ".join(f"{name} is {'high' if high else 'low'}" for name, high in self.conditions.items())
        return f"IF {clauses or 'any pair'} THEN similarity is {self.output:.2f}"


class RuleBase(Section):
    """A feature's `high` rises from 0 to 1 over its ramp, and `low` is the rest. AND is a product.

    The rules are the leaves of a tree, so their strengths add up to 1.
    """

    ramps: dict[str, tuple[float, float]]
    rules: tuple[Rule, ...]

    def strengths(self, features: Mapping[str, Array]) -> Array:
        """Return how well each pair fits each rule, `(pairs, rules)`."""
        highs = _highs(features, self.ramps)
        return np.stack([_strength(highs, rule.conditions) for rule in self.rules], axis=1)

    def predict(self, features: Mapping[str, Array]) -> Array:
        return np.asarray(self.strengths(features) @ [rule.output for rule in self.rules])


def _highs(features: Mapping[str, Array], ramps: Mapping[str, tuple[float, float]]) -> dict[str, Array]:
    return {name: np.interp(features[name], ramp, [0, 1]) for name, ramp in ramps.items()}


def _strength(highs: Mapping[str, Array], conditions: Mapping[str, bool]) -> Array:
    strength = np.ones(len(next(iter(highs.values()))))
    for name, high in conditions.items():
        strength = strength * (highs[name] if high else 1 - highs[name])
    return strength


def fit_rules(features: Mapping[str, Array], target: Array) -> RuleBase:
    """Split the rule on the feature that helps most, until none does. Outputs are least squares within [0, 1]."""
    from scipy.optimize import lsq_linear

    ends = {name: np.quantile(values, [0.01, 0.99]).tolist() for name, values in features.items()}
    ramps = {name: (low, max(high, low + 1e-9)) for name, (low, high) in ends.items()}
    highs = _highs(features, ramps)

    def fitted(leaves: list[dict[str, bool]]) -> tuple[float, Array]:
        design = np.stack([_strength(highs, leaf) for leaf in leaves], axis=1)
        triangle = np.linalg.cholesky(design.T @ design + 1e-6 * np.eye(len(leaves))).T
        outputs = lsq_linear(triangle, np.linalg.solve(triangle.T, design.T @ target), (0, 1), "bvls").x
        return float(np.mean(np.square(design @ outputs - target))), outputs

    leaves: list[dict[str, bool]] = [{}]
    while len(leaves) < MAX_RULES:
        splits = [
            [*leaves[:place], leaf | {name: True}, leaf | {name: False}, *leaves[place + 1 :]]
            for place, leaf in enumerate(leaves)
            for name in features
            if name not in leaf and len(leaf) < _MAX_CONDITIONS
        ]
        best = min(splits, key=lambda split: fitted(split)[0], default=leaves)
        if fitted(leaves)[0] - fitted(best)[0] <= _WORTH * target.var():
            break
        leaves = best
    rules = (Rule(conditions=leaf, output=output) for leaf, output in zip(leaves, fitted(leaves)[1], strict=True))
    return RuleBase(ramps=ramps, rules=tuple(rules))


def r_squared(sums: Array) -> float | None:
    """`sums` are the count, the sum of the target, that of its squares, and that of the squared errors."""
    count, total, squares, errors = sums.tolist()
    return 1 - errors / spread if count and (spread := squares - total**2 / count) > 1e-12 else None

"""A site's part in Newton's method: the loss, its gradient and its curvature at given coefficients.

They are summed in a `basis` in which the columns are uncorrelated. One person's blur is then small in every direction,
where in the columns' own basis it would drown the little that tells two similar columns apart.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from fedlens.arrays import Array
from fedlens.data import TRAIN, Categorical, Plan, Schema, Target, row_blocks, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.data.site_rows import Part
from fedlens.federation import COUNTS, Blurred, Measured, Site, Sum, stage_cache, step
from fedlens.privacy.cells import dominance
from fedlens.tables.regression.rare_pairs import RarePairs


def design_inputs(schema: Schema) -> Array:
    """Return the inputs that get a coefficient: all but each categorical feature's first, which is its reference."""
    references = [block.start for feature, block in schema.blocks if isinstance(feature, Categorical)]
    return np.setdiff1d(np.arange(schema.inputs), references)


def equations(target: Target) -> int:
    """Of several classes, the first is the reference."""
    return max(target.outputs - 1, 1)


class _Parts:
    """Adds up `(people, cells)` block by block, and measures what one person adds to each cell."""

    def __init__(self) -> None:
        self.total, self.squares, self.largest, self.count = (np.zeros(()) for _ in range(4))

    def add(self, parts: Array) -> None:
        squares = np.square(parts)
        self.total = self.total + parts.sum(axis=0, dtype=np.float64)
        self.squares = self.squares + squares.sum(axis=0, dtype=np.float64)
        self.largest = np.maximum(self.largest, squares.max(axis=0))
        self.count = self.count + np.count_nonzero(squares, axis=0)

    @property
    def typical(self) -> Array:
        return np.asarray(np.sqrt(self.squares / np.maximum(self.count, 1)))

    def dominant(self, pooled: Array | float = 0.0) -> Array:
        """Return the largest part where a few people make up a cell, whose squares over all sites are `pooled`."""
        # The cube leaves a cell of five people its whole blur, and spares one in which someone merely has a tenth.
        return np.asarray(np.sqrt(self.largest) * dominance(self.largest, np.maximum(self.squares, pooled)) ** 3)

    def one_person(self, pooled: Array | float = 0.0) -> Array:
        return np.asarray(np.maximum(self.typical, self.dominant(pooled)))


def _blocks(
    schema: Schema, rows: Part, blocks: Iterator[slice], coefficients: Array, basis: Array | None
) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Yield the rows with their intercept, their losses, their residuals, and their classes' probabilities."""
    target, inputs = schema.target, design_inputs(schema)
    for block in blocks:
        x = np.insert(rows.x[block][:, inputs], 0, 1, axis=1)
        x = x if basis is None else x.astype(np.float64)  # a basis magnifies the rounding too
        margins, y = x @ coefficients.astype(x.dtype), target.tensor(rows.y[block]).cpu().numpy()
        if target.classes:
            logs = torch.from_numpy(np.insert(margins, 0, 0, axis=1)).log_softmax(dim=1).numpy()
            losses, fitted = -logs[np.arange(len(y)), y.astype(int)], np.exp(logs[:, 1:])
            residuals = (y[:, None] == np.arange(1, logs.shape[1])) - fitted
        else:
            residuals, fitted = y[:, None] - margins, np.zeros((len(y), 0))
            losses = np.square(residuals[:, 0]) / 2
        yield x, losses, residuals, fitted


def _by_equation(factors: Array, x: Array) -> Array:
    return np.asarray(factors[:, :, None] * x[:, None]).reshape(len(x), -1)


def _roots(x: Array, fitted: Array) -> Array:
    """Return the roots of what each row adds to the Hessian's diagonal."""
    return _by_equation(np.sqrt(fitted * (1 - fitted)), x) if fitted.size else x


def _curvature(x: Array, fitted: Array) -> Array:
    roots, size = _roots(x, fitted), x.shape[1]
    if fitted.shape[1] < 2:
        return np.asarray(roots.T @ roots)
    weighted = _by_equation(fitted, x)
    hessian = -(weighted.T @ weighted)
    for start in range(0, len(hessian), size):
        own = slice(start, start + size)
        hessian[own, own] = roots[:, own].T @ roots[:, own]
    return np.asarray(hessian)


@stage_cache
def _rare_pairs(site: Site, plan: Plan) -> RarePairs:
    schema = plan.columns
    return RarePairs.among(site_part(site, plan, TRAIN), design_inputs(schema), schema.owners, site.policy.min_group)


@step(
    "a regression's loss, gradient and curvature, summed over the training rows",
    {"loss": Measured(), "score": Blurred("coefficients"), "curvature": Measured("pairs")},
    COUNTS,
)
def newton_sums(
    site: Site, *, plan: Plan, coefficients: Array, basis: Array | None, pooled: Array, scatter: float
) -> Sum:
    """`coefficients` are `(1 + inputs, equations)`. `curvature` is the Hessian's upper triangle.

    `pooled` is the last Hessian's diagonal, and `scatter` times that is about the score's sum of squares. Where a few
    people make up a cell of the score, its blur is the same in every exchange, so that it cannot be averaged away.
    """
    rows, pairs = site_part(site, plan, TRAIN), _rare_pairs(site, plan)
    loss, score, diagonal, hessian = _Parts(), _Parts(), _Parts(), np.zeros((coefficients.size,) * 2)
    for x, losses, residuals, fitted in _blocks(plan.columns, rows, row_blocks(rows.x), coefficients, basis):
        z = x if basis is None else x @ basis
        hessian += _curvature(x - pairs.usual, fitted)
        loss.add(losses)
        score.add(_by_equation(residuals, z))
        diagonal.add(_roots(z, fitted))
    each, upper, sizes = (
        math.sqrt(rows_per_person(rows.persons)),
        np.triu_indices(len(hessian)),
        diagonal.one_person(pooled),
    )
    lasting = each * score.dominant(scatter * pooled) * site.mechanism.lasting_blur("score", len(hessian))
    sums = {"loss": loss.total, "score": score.total + lasting, "curvature": pairs.released(hessian, basis)}
    one_person = {
        "loss": each * loss.one_person(),
        "score": each * score.typical,
        "curvature": each * np.outer(sizes, sizes)[upper],
    }
    return Sum(sums, rows.people, one_person)


@step("the products of each person's part in a regression's gradient, summed", {"products": Measured("pairs")}, COUNTS)
def score_products(site: Site, *, plan: Plan, coefficients: Array, basis: Array | None, pooled: Array) -> Sum:
    """They give intervals that allow for one person's several rows (Liang and Zeger 1986).

    `pooled` is their diagonal over all sites, as far as it is known.
    """
    rows, pairs = site_part(site, plan, TRAIN), _rare_pairs(site, plan)
    rows = rows[np.argsort(rows.persons, kind="stable")]
    cuts = np.unique(rows.persons.searchsorted([rows.persons[block.start] for block in row_blocks(rows.x)]))
    blocks = list(map(slice, cuts, [*cuts[1:], len(rows)]))
    sizes, products = _Parts(), np.zeros((coefficients.size,) * 2)
    terms = _blocks(plan.columns, rows, iter(blocks), coefficients, basis)
    for block, (x, _, residuals, _) in zip(blocks, terms, strict=True):
        firsts = np.unique(rows.persons[block], return_index=True)[1]
        by_person = np.add.reduceat(_by_equation(residuals, x - pairs.usual), firsts)
        products += by_person.T @ by_person
        sizes.add(np.add.reduceat(_by_equation(residuals, x if basis is None else x @ basis), firsts))
    each = sizes.one_person(pooled)
    one_person = np.outer(each, each)[np.triu_indices(len(products))]
    return Sum({"products": pairs.released(products, basis)}, rows.people, {"products": one_person})

"""A site's part in Newton's method: the loss, its gradient and its curvature at given coefficients.

They are summed in a `basis` in which the columns are uncorrelated. One person's blur is then small in every direction,
where in the columns' own basis it would drown the little that tells two similar columns apart.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from fedlens.arrays import Array
from fedlens.data import TRAIN, Plan, Schema, row_blocks, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.data.site_rows import Part
from fedlens.federation import COUNTS, Blurred, Measured, Site, Sum, step
from fedlens.privacy.cells import dominance
from fedlens.tables.regression.design import crossed_flags, design_inputs, natural_steps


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
    """Yield the rows in the basis, their losses, their residuals, and their classes' probabilities."""
    target, inputs = schema.target, design_inputs(schema)
    for block in blocks:
        x = np.insert(rows.x[block][:, inputs], 0, 1, axis=1)
        x = x if basis is None else x.astype(np.float64)  # a basis magnifies the rounding too
        margins = x @ coefficients.astype(x.dtype)
        y = target.tensor(rows.y[block]).cpu().numpy()
        if target.classes:
            logs = torch.from_numpy(np.insert(margins, 0, 0, axis=1)).log_softmax(dim=1).numpy()
            losses, fitted = -logs[np.arange(len(y)), y.astype(int)], np.exp(logs[:, 1:])
            residuals = (y[:, None] == np.arange(1, logs.shape[1])) - fitted
        else:
            residuals, fitted = y[:, None] - margins, np.zeros((len(y), 0))
            losses = np.square(residuals[:, 0]) / 2
        yield x if basis is None else x @ basis, losses, residuals, fitted


def _curvature(z: Array, fitted: Array) -> tuple[Array, Array]:
    """Return the Hessian of these rows, and the roots of what each adds to its diagonal."""
    if not fitted.size:
        return z.T @ z, z
    roots = (np.sqrt(fitted * (1 - fitted))[:, :, None] * z[:, None]).reshape(len(z), -1)
    if fitted.shape[1] == 1:
        return roots.T @ roots, roots
    weighted, size = (fitted[:, :, None] * z[:, None]).reshape(len(z), -1), z.shape[1]
    hessian = -(weighted.T @ weighted)
    for start in range(0, len(hessian), size):
        own = slice(start, start + size)
        hessian[own, own] = roots[:, own].T @ roots[:, own]
    return hessian, roots


def _blur_of_counts(site: Site, plan: Plan, products: Array, basis: Array | None, people: int, sites: int) -> Array:
    """Return this site's share of one person's blur for each product of two flags, in the basis.

    One person may be alone in two rare categories, and the gate's blur, which is drawn in the basis, is far smaller
    than their part in that cell. Half of this one lasts, so that the exchanges cannot be averaged. `products` are the
    sums in the basis, which show a person's usual weight.
    """
    if basis is None:
        return np.zeros_like(products)
    count, name = len(products) // len(basis), str(site.rng.integers(2**63))
    draws = sum(site.mechanism.lasting_blur(one, products.size) for one in ("pairs", name)) / math.sqrt(2 * sites)
    noise = np.triu(np.reshape(draws, products.shape), 1) * np.tile(crossed_flags(plan.columns), (count, count))
    intercepts = np.kron(np.eye(count), np.linalg.inv(basis)[:, :1])
    weights = np.abs(np.diag(intercepts.T @ products @ intercepts)) / people
    into_basis = np.kron(np.diag(np.sqrt(weights)), natural_steps(plan.columns)[:, None] * basis)
    return np.asarray(into_basis.T @ (noise + noise.T) @ into_basis)


@step(
    "a regression's loss, gradient and curvature, summed over the training rows",
    {"loss": Measured(), "score": Blurred("coefficients"), "curvature": Measured("pairs")},
    COUNTS,
)
def newton_sums(
    site: Site, *, plan: Plan, coefficients: Array, basis: Array | None, pooled: Array, scatter: float, sites: int
) -> Sum:
    """`coefficients` are `(1 + inputs, equations)`. `curvature` is the Hessian's upper triangle.

    `pooled` is the last Hessian's diagonal, and `scatter` times that is about the score's sum of squares. Where a few
    people make up a cell of the score, its blur is the same in every exchange, so that it cannot be averaged away.
    """
    rows = site_part(site, plan, TRAIN)
    loss = _Parts()
    score = _Parts()
    diagonal = _Parts()
    hessian = np.zeros((coefficients.size,) * 2)
    for z, losses, residuals, fitted in _blocks(plan.columns, rows, row_blocks(rows.x), coefficients, basis):
        curvature, roots = _curvature(z, fitted)
        hessian += curvature
        loss.add(losses)
        score.add((residuals[:, :, None] * z[:, None]).reshape(len(z), -1))
        diagonal.add(roots)
    each = math.sqrt(rows_per_person(rows.persons))
    upper = np.triu_indices(len(hessian))
    sizes = diagonal.one_person(pooled)
    lasting = each * score.dominant(scatter * pooled) * site.mechanism.lasting_blur("score", len(hessian))
    hessian += _blur_of_counts(site, plan, hessian, basis, rows.people, sites)
    sums = {"loss": loss.total, "score": score.total + lasting, "curvature": hessian[upper]}
    one_person = {
        "loss": each * loss.one_person(),
        "score": each * score.typical,
        "curvature": each * np.outer(sizes, sizes)[upper],
    }
    return Sum(sums, rows.people, one_person)


@step("the products of each person's part in a regression's gradient, summed", {"products": Measured("pairs")}, COUNTS)
def score_products(
    site: Site, *, plan: Plan, coefficients: Array, basis: Array | None, pooled: Array, sites: int
) -> Sum:
    """They give intervals that allow for one person's several rows (Liang and Zeger 1986).

    `pooled` is their diagonal over all sites, as far as it is known.
    """
    rows = site_part(site, plan, TRAIN)
    rows = rows[np.argsort(rows.persons, kind="stable")]
    cuts = np.unique(rows.persons.searchsorted([rows.persons[block.start] for block in row_blocks(rows.x)]))
    blocks = list(map(slice, cuts, [*cuts[1:], len(rows)]))
    sizes, products = _Parts(), np.zeros((coefficients.size,) * 2)
    terms = _blocks(plan.columns, rows, iter(blocks), coefficients, basis)
    for block, (z, _, residuals, _) in zip(blocks, terms, strict=True):
        scores = (residuals[:, :, None] * z[:, None]).reshape(len(z), -1)
        by_person = np.add.reduceat(scores, np.unique(rows.persons[block], return_index=True)[1])
        products += by_person.T @ by_person
        sizes.add(by_person)
    products += _blur_of_counts(site, plan, products, basis, rows.people, sites)
    upper, one_person = np.triu_indices(len(products)), sizes.one_person(pooled)
    return Sum({"products": products[upper]}, rows.people, {"products": np.outer(one_person, one_person)[upper]})

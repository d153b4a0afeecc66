"""Newton's method at the server. Without a penalty it finds the pooled fit, to within the blur."""

import math
from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.data import Schema
from fedlens.errors import FedlensError
from fedlens.federation import Federation, stage
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.models.linear import Linear
from fedlens.tables.regression.design import crossed_flags, design_inputs, equations, natural_steps
from fedlens.tables.regression.sums import newton_sums, score_products

MAX_COEFFICIENTS = 2000
PEOPLE_EACH = 3  # for each coefficient, as DataSHIELD asks: with fewer, the sums come close to being the rows
_EXCHANGES, _MOST_EXCHANGES = 12, 25  # that a precise fit takes, and that one may take if it is slow to settle
_STEEPEST_FALL = 8.0  # of the curvature in any direction, from one exchange to the next
_WIDE = 300  # inputs, beyond which a basis would cost more than all the rest
# Ridge penalties, as the precision of a normal prior on a coefficient for one standard deviation or one category.
_NONE, _RIDGE, _WIDE_RIDGE = 1e-7, 1.0, 10.0
_SINGULAR = 300.0  # a standard error from which columns count as collinear; a year and its square stay below it
_WILD_SIZE = 8.0  # in log-odds: so great a coefficient that is not even twice its error shows separation
_LOGISTIC_CURVATURE = 0.25  # at most, where a squared error has 1
_SETTLED, _BLURRED_STEP = 0.5, 1.5  # the root mean square of a step, in standard errors
_STILL = 0.6  # where the outcome is separated, a coefficient grows by about 1 in every step, however wide its error
_CHANCE = 0.15  # standard errors: a step that the blur could cause
_FEIGNED, _FEW_PEOPLE = 3.0, 50  # people: what one blurred count could feign, and the flags for which that matters
_AT_DOUBT = 0.7  # where the doubt is so much of a direction's curvature, the sums do not show that direction
_UNSEEN = 0.95  # of the least curvature; a direction that only the penalty holds has 1
_LOSS_BLUR = 25.0  # times the usual blur: what a few far values may add to the summed loss
_OVERSHOT = 1.05  # times the loss before the step


@dataclass(frozen=True)
class Fit:
    """`coefficients` are `(1 + design inputs, equations)`. `covariance` has them equation by equation."""

    coefficients: Array
    covariance: Array
    penalty: float  # 0 if there is none
    freedom: int  # the degrees of freedom of an interval
    losses: list[float]  # for each row, by exchange

    @property
    def wide(self) -> bool:
        return len(self.coefficients) > _WIDE

    def model(self, schema: Schema) -> Linear:
        table = np.zeros((1 + schema.inputs, schema.target.outputs))
        table[np.append(0, 1 + design_inputs(schema)), -equations(schema.target) :] = self.coefficients
        return Linear(weights={"slopes": table[1:].copy(), "intercepts": table[0].copy()})


def too_large(agreement: Agreement) -> str | None:
    """Return why no regression can be fitted, if so."""
    schema, people = agreement.plan.columns, agreement.counts.people
    count = (1 + len(design_inputs(schema))) * equations(schema.target)
    if count > MAX_COEFFICIENTS:
        return f"A regression would have {count:,} coefficients, and the limit is {MAX_COEFFICIENTS:,}."
    if count * PEOPLE_EACH > people:
        return (
            f"A regression would have {count:,} coefficients for {people:,} people, and needs {PEOPLE_EACH} for each."
        )
    return None


class _Newton:
    """The state between exchanges. Vectors and matrices go equation by equation, in the columns' own basis."""

    def __init__(self, agreement: Agreement) -> None:
        schema, counts = agreement.plan.columns, agreement.counts
        self.size, self.count = 1 + len(design_inputs(schema)), equations(schema.target)
        self.classes, self.rows = bool(schema.target.classes), counts.rows["train"]
        self.steps = np.tile(natural_steps(schema), self.count)
        self.flags = np.tile(crossed_flags(schema).any(axis=0), self.count)
        self.people, self.doubt = counts.people, np.zeros(self.size * self.count)
        self.basis = np.eye(self.size) if self.size <= _WIDE else None
        self.penalty = _NONE if self.size <= _WIDE else _WIDE_RIDGE if self.classes else _RIDGE
        self.vector = np.zeros(self.count * self.size)  # the curvature is greatest there, so steps do not overshoot
        self.hessian = np.zeros((len(self.vector),) * 2)  # the latest, without the penalty

    @property
    def coefficients(self) -> Array:
        return np.ascontiguousarray(self.vector.reshape(self.count, self.size).T)

    @property
    def prior(self) -> Array:
        """The intercept is never penalised."""
        each = self.penalty if self.classes else self.penalty / _LOGISTIC_CURVATURE
        return np.asarray(np.tile(np.append(_NONE, np.full(self.size - 1, each)), self.count) * self.steps**2)

    @property
    def whole_basis(self) -> Array:
        return np.eye(len(self.vector)) if self.basis is None else np.kron(np.eye(self.count), self.basis)

    def objective(self, sums: Arrays) -> float:
        return float(sums["loss"] + self.prior @ self.vector**2 / 2)

    @property
    def pooled(self) -> Array:
        """The Hessian's diagonal in the basis."""
        return np.asarray(np.sum(self.whole_basis * (self.hessian @ self.whole_basis), axis=0))

    @property
    def inverse(self) -> Array:
        return np.linalg.inv(self.hessian + np.diag(self.prior))

    def measure(self, curvature: Array, blur: float) -> bool:
        """Take in a new Hessian, and tell whether it showed every direction.

        Where the blur could have made the curvature vanish, it is raised, which only shortens the step.
        """
        from scipy.linalg import eigh

        basis, hessian = self.whole_basis, _symmetric(curvature)
        if self.basis is None or not self.hessian.any():
            least = np.eye(len(hessian)) * blur * math.sqrt(len(hessian)) * np.mean(np.diag(hessian)) / self.rows
        else:
            least = basis.T @ self.hessian @ basis / _STEEPEST_FALL
        if self.basis is not None and blur:
            inverse_basis = np.linalg.inv(basis)
            self.doubt = self._doubt(inverse_basis.T @ hessian @ inverse_basis)
            least = least + (basis.T * self.doubt) @ basis
        penalty = (basis.T * self.prior) @ basis
        values, vectors = eigh(hessian + penalty, least + penalty)
        root = np.linalg.solve(basis.T, (least + penalty) @ vectors)
        self.hessian = (root * np.maximum(values, 1)) @ root.T - np.diag(self.prior)
        return self.basis is None or np.sum(values < _UNSEEN) == 0

    def _doubt(self, hessian: Array) -> Array:
        """Return, for each flag, the curvature that the blur of its counts could feign. It grows with the rare ones."""
        weights = np.abs(np.diag(hessian))[:: self.size].repeat(self.size) / self.people
        one_person = weights * self.steps**2 * self.flags
        in_people = (hessian / np.sqrt(np.outer(one_person, one_person) + 1e-300))[np.ix_(self.flags, self.flags)]
        rare = int(np.sum(np.linalg.eigvalsh(in_people) < _FEW_PEOPLE))
        return np.asarray(_FEIGNED * math.sqrt(max(rare, 1)) * one_person)

    def is_wild(self, inverse: Array, vector: Array) -> bool:
        """Tell whether the outcome is separated, or columns are collinear."""
        errors = np.sqrt(np.diag(inverse) / (1 if self.classes else _LOGISTIC_CURVATURE))
        separates = self.classes & (np.abs(vector) * self.steps > _WILD_SIZE) & (np.abs(vector) < 2 * errors)
        wild = (errors * self.steps > _SINGULAR) | separates
        unseen = np.linalg.eigvalsh(inverse * np.sqrt(np.outer(self.doubt, self.doubt)))[-1] > _AT_DOUBT
        return bool(unseen or wild.reshape(self.count, self.size)[:, 1:].any())

    def whiten(self, inverse: Array) -> None:
        """Choose the basis in which the curvature, for each row, is near the identity."""
        if self.basis is not None:
            blocks = inverse.reshape(self.count, self.size, self.count, self.size)
            values, vectors = np.linalg.eigh(np.einsum("aiaj->ij", blocks) / self.count)
            self.basis = (vectors * np.sqrt(self.rows * np.abs(values))) @ vectors.T


def _symmetric(upper: Array) -> Array:
    matrix = np.zeros((math.isqrt(2 * len(upper)),) * 2)
    matrix[np.triu_indices(len(matrix))] = upper
    return matrix + np.triu(matrix, 1).T


@stage("regression", [newton_sums, score_products], title="Fitting the regression")
def fit_regression(federation: Federation, *, agreement: Agreement, precise: bool) -> Fit | None:
    """Return None if the fit does not settle.

    A `precise` one goes on after it has settled, with ever shorter steps, and has intervals for repeated people.
    """
    if problem := too_large(agreement):
        raise FedlensError(f"{problem} Merge categories, or leave columns out with data.drop.")
    plan, state, losses = agreement.plan, _Newton(agreement), list[float]()
    blur = 2 * federation.blur * math.sqrt(len(federation.sites) * agreement.counts.rows_each)
    settled, before, step, scatter = 0, math.inf, np.zeros_like(state.vector), 1.0
    for number in range(1, _MOST_EXCHANGES + 1):
        federation.begin_round(number)
        state.vector, state.basis, pooled = federation.once("point", lambda: (state.vector, state.basis, state.pooled))
        call = newton_sums(
            plan=plan,
            coefficients=state.coefficients,
            basis=state.basis,
            pooled=pooled,
            scatter=scatter,
            sites=len(federation.sites),
        )
        sums = federation.sum(call)
        losses.append(max(float(sums["loss"]), 0) / state.rows)
        scatter = 1.0 if state.classes else 2 * losses[-1]
        if state.objective(sums) > _OVERSHOT * before + _LOSS_BLUR * blur:
            state.vector, step = state.vector - 0.75 * step, 0.25 * step
            continue
        penalty, seen = state.penalty, state.measure(sums["curvature"], blur)
        step, inverse, length = _step(state, sums["score"])
        settled *= state.penalty == penalty
        before = state.objective(sums)
        moving = (np.abs(step * state.steps) > _STILL) & (np.abs(step) > _CHANCE * np.sqrt(np.diag(inverse)))
        short = length < _SETTLED**2 * scatter and not (state.classes and moving.any())
        # With many coefficients for the people, the blur alone keeps steps about a standard error long.
        if number > 1 and (
            settled or (short and seen) or (number >= _EXCHANGES and length < _BLURRED_STEP**2 * scatter)
        ):
            settled += 1
        step = step / max(settled, 1)
        state.vector = state.vector + step
        state.whiten(inverse)
        if settled and (not precise or (number >= _EXCHANGES and settled > 1)):
            break
    if not settled:
        return None
    people = agreement.counts.people
    freedom = people - 1 if plan.source.group else state.rows - len(state.vector)
    covariance = inverse * (1 if state.classes else scatter * state.rows / freedom)
    if precise and plan.source.group:
        covariance = _robust_covariance(federation, agreement, state, inverse) * people / (people - 1)
    return Fit(state.coefficients, covariance, state.penalty if state.penalty > _NONE else 0.0, freedom, losses)


def _step(state: _Newton, score: Array) -> tuple[Array, Array, float]:
    """Return Newton's step, the Hessian's inverse, and the step's mean square in standard errors.

    The penalty sets in once the step would lead to a wild coefficient.
    """
    score = np.linalg.solve(state.whole_basis.T, score)
    while True:
        inverse, slope = state.inverse, score - state.prior * state.vector
        step = inverse @ slope
        if state.penalty > _NONE or not state.is_wild(inverse, state.vector + step):
            return step, inverse, float(slope @ step) / len(step)
        state.penalty = _RIDGE


def _robust_covariance(federation: Federation, agreement: Agreement, state: _Newton, inverse: Array) -> Array:
    state.vector, state.basis = federation.once("point", lambda: (state.vector, state.basis))
    products = np.zeros_like(inverse)
    for _ in range(2):  # the first total shows the sites how few cells any person dominates, so the second is sharper
        pooled = np.diag(products).copy()
        call = score_products(
            plan=agreement.plan,
            coefficients=state.coefficients,
            basis=state.basis,
            pooled=pooled,
            sites=len(federation.sites),
        )
        products = _symmetric(federation.sum(call)["products"])
    values, vectors = np.linalg.eigh(products)
    bread = inverse @ np.linalg.inv(state.whole_basis).T @ vectors
    return np.asarray((bread * np.abs(values)) @ bread.T + (inverse * state.prior) @ inverse)

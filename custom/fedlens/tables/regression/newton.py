"""Newton's method at the server. Without a penalty it finds the pooled fit, to within the blur."""

import math
from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array, symmetric
from fedlens.data import Schema
from fedlens.errors import FedlensError
from fedlens.federation import Federation, stage
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.models.linear import Linear
from fedlens.tables.regression.design import design_inputs, equations
from fedlens.tables.regression.search import NO_PENALTY, WIDE, Search, next_step
from fedlens.tables.regression.sums import newton_sums, score_products

MAX_COEFFICIENTS = 2000
PEOPLE_EACH = 3  # for each coefficient, as DataSHIELD asks: with fewer, the sums come close to being the rows
_EXCHANGES, _MOST_EXCHANGES = 12, 25  # that a precise fit takes, and that one may take if it is slow to settle
_SETTLED, _BLURRED_STEP = 0.5, 1.5  # the root mean square of a step, in standard errors
_STILL = 0.6  # where the outcome is separated, a coefficient grows by about 1 in every step, however wide its error
_CHANCE = 0.15  # standard errors: a step that the blur could cause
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
        return len(self.coefficients) > WIDE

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


@stage("regression", [newton_sums, score_products], title="Fitting the regression")
def fit_regression(federation: Federation, *, agreement: Agreement, precise: bool) -> Fit | None:
    """Return None if the fit does not settle.

    A `precise` one goes on after it has settled, with ever shorter steps, and has intervals for repeated people.
    """
    if problem := too_large(agreement):
        raise FedlensError(f"{problem} Merge categories, or leave columns out with data.drop.")
    plan, state, losses = agreement.plan, Search(agreement), list[float]()
    blur = 2 * federation.blur * math.sqrt(len(federation.sites) * agreement.counts.rows_each)
    settled = 0
    before = math.inf
    step = np.zeros_like(state.vector)
    scatter = 1.0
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
        step, inverse, length = next_step(state, sums["score"])
        if state.penalty != penalty:
            settled = 0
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
    return Fit(state.coefficients, covariance, state.penalty if state.penalty > NO_PENALTY else 0.0, freedom, losses)


def _robust_covariance(federation: Federation, agreement: Agreement, state: Search, inverse: Array) -> Array:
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
        products = symmetric(federation.sum(call)["products"])
    values, vectors = np.linalg.eigh(products)
    bread = inverse @ np.linalg.inv(state.whole_basis).T @ vectors
    return np.asarray((bread * np.abs(values)) @ bread.T + (inverse * state.prior) @ inverse)

"""What the server knows between two exchanges of Newton's method: the coefficients, the curvature and the penalty."""

import math

import numpy as np

from fedlens.arrays import Array, Arrays, symmetric
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.regression.design import crossed_flags, design_inputs, equations, natural_steps

WIDE = 300  # inputs, beyond which a basis would cost more than all the rest
# Ridge penalties, as the precision of a normal prior on a coefficient for one standard deviation or one category.
NO_PENALTY, _RIDGE, _WIDE_RIDGE = 1e-7, 1.0, 10.0
_LOGISTIC_CURVATURE = 0.25  # at most, where a squared error has 1
_SINGULAR = 300.0  # a standard error from which columns count as collinear; a year and its square stay below it
_WILD_SIZE = 8.0  # in log-odds: so great a coefficient that is not even twice its error shows separation
_STEEPEST_FALL = 8.0  # of the curvature in any direction, from one exchange to the next
_UNSEEN = 0.95  # of the least curvature; a direction that only the penalty holds has 1
_FEIGNED, _FEW_PEOPLE = 3.0, 50  # people: what one blurred count could feign, and the flags for which that matters
_AT_DOUBT = 0.7  # where the doubt is so much of a direction's curvature, the sums do not show that direction


class Search:
    """Vectors and matrices go equation by equation, in the columns' own basis."""

    def __init__(self, agreement: Agreement) -> None:
        schema, counts = agreement.plan.columns, agreement.counts
        self.size, self.count = 1 + len(design_inputs(schema)), equations(schema.target)
        self.classes, self.rows = bool(schema.target.classes), counts.rows["train"]
        self.steps = np.tile(natural_steps(schema), self.count)
        self.flags = np.tile(crossed_flags(schema).any(axis=0), self.count)
        self.people, self.doubt = counts.people, np.zeros(self.size * self.count)
        self.basis = np.eye(self.size) if self.size <= WIDE else None
        self.penalty = NO_PENALTY if self.size <= WIDE else _WIDE_RIDGE if self.classes else _RIDGE
        self.vector = np.zeros(self.count * self.size)  # the curvature is greatest there, so steps do not overshoot
        self.hessian = np.zeros((len(self.vector),) * 2)  # the latest, without the penalty

    @property
    def coefficients(self) -> Array:
        return np.ascontiguousarray(self.vector.reshape(self.count, self.size).T)

    @property
    def prior(self) -> Array:
        """The intercept is never penalised."""
        each = self.penalty if self.classes else self.penalty / _LOGISTIC_CURVATURE
        return np.asarray(np.tile(np.append(NO_PENALTY, np.full(self.size - 1, each)), self.count) * self.steps**2)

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

        basis, hessian = self.whole_basis, symmetric(curvature)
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


def next_step(state: Search, score: Array) -> tuple[Array, Array, float]:
    """Return Newton's step, the Hessian's inverse, and the step's mean square in standard errors.

    The penalty sets in once the step would lead to a wild coefficient.
    """
    score = np.linalg.solve(state.whole_basis.T, score)
    while True:
        inverse, slope = state.inverse, score - state.prior * state.vector
        step = inverse @ slope
        if state.penalty > NO_PENALTY or not state.is_wild(inverse, state.vector + step):
            return step, inverse, float(slope @ step) / len(step)
        state.penalty = _RIDGE

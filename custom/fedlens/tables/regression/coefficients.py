"""A fit's coefficients in the user's units, with their intervals."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data import Categorical, Numeric, Schema
from fedlens.data.targets import Regression
from fedlens.reading.cells import spelling
from fedlens.results.summary import Coefficient
from fedlens.tables.regression.design import design_inputs
from fedlens.tables.regression.newton import Fit

INTERCEPT, MISSING = "(intercept)", "(missing)"


def _terms(schema: Schema) -> list[tuple[Numeric | Categorical, str | None]]:
    """Return each design input's feature, and its category unless it is a number."""
    terms: list[tuple[Numeric | Categorical, str | None]] = []
    for feature in schema.features:
        if isinstance(feature, Categorical):
            terms += [(feature, level or MISSING) for level in feature.levels]
        else:
            flags = [MISSING] if feature.missing else []
            terms += [(feature, category) for category in [None, *flags, *map(spelling, feature.piles)]]
    return [terms[at] for at in design_inputs(schema)]


def _into_units(schema: Schema) -> Array:
    """Return the matrix that takes coefficients of standardised inputs to those of the user's columns."""
    terms = _terms(schema)
    matrix = np.eye(1 + len(terms))
    for at, (feature, category) in enumerate(terms, 1):
        if isinstance(feature, Numeric) and category is None:
            matrix[at, at], matrix[0, at] = 1 / feature.scale, -feature.centre / feature.scale
    return matrix * schema.target.unit


def coefficient_table(schema: Schema, fit: Fit) -> list[Coefficient]:
    """A category is compared with its feature's first, a missing number with the mean, and a class with the first."""
    from scipy import stats

    target, matrix = schema.target, _into_units(schema)
    names = [(INTERCEPT, None), *((feature.name, category) for feature, category in _terms(schema))]
    reach = stats.norm.isf(0.025) if target.classes else stats.t.isf(0.025, fit.freedom)
    size = len(names)
    table = []
    for equation, estimates in enumerate((matrix @ fit.coefficients).T):
        own = slice(equation * size, (equation + 1) * size)
        errors = np.sqrt(np.sum(matrix @ fit.covariance[own, own] * matrix, axis=1))
        if isinstance(target, Regression):
            estimates[0] += target.numeric.centre
        for (name, category), estimate, error in zip(names, estimates.tolist(), errors.tolist(), strict=True):
            low, high = float(estimate - reach * error), float(estimate + reach * error)
            table.append(Coefficient(feature=name, category=category, estimate=estimate, low=low, high=high))
            if target.outputs > 1:
                table[-1]["outcome"] = target.classes[equation + 1]
    return table


def penalty_note(fit: Fit) -> str | None:
    if not fit.penalty:
        return None
    cause = "has very many inputs" if fit.wide else "has columns that are collinear, too rare or separate the outcome"
    return (
        f"The regression {cause}, so it has a ridge penalty: a normal prior of precision {fit.penalty:g} on the "
        "log-odds for one standard deviation or one category, and four times that for a numeric target. Its "
        "coefficients lie nearer to zero than an unpenalised fit's: by much for the columns concerned, whose intervals "
        "then do not hold."
    )

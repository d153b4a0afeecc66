"""Warnings that a run's metrics cannot be taken at their word."""

import math

import numpy as np

from fedlens.data import TRAIN, Plan, Target, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.data.targets import Regression
from fedlens.evaluation.metrics import rows_in, term_means
from fedlens.federation import Federation, Measured, Site, Sum, stage, step
from fedlens.privacy.cells import one_persons_part
from fedlens.results.summary import Scores
from fedlens.tables.columns.evidence import Counts

_WIDEST = 0.4  # an interval of the accuracy or of R² that is wider than this says little
_BEYOND_CHANCE = 4.0  # standard errors
_FAR_ODDS, _FAR_MEAN = 1.25, 0.25  # a factor; standard deviations of the target
_UNLIKE = "The test rows are unlike the training rows, so the metrics describe other people or another time"


@step("the sum and the squares of a numeric target in the training rows", {"moments": Measured("2")})
def target_moments(site: Site, *, plan: Plan) -> Sum:
    rows = site_part(site, plan, TRAIN)
    terms = np.array(plan.columns.target.variance_terms(rows.y))
    one_person = one_persons_part(terms.T) * rows_per_person(rows.persons)
    return Sum({"moments": terms.sum(axis=1)}, rows.people, {"moments": one_person})


@stage("doubts", [target_moments])
def doubt_scores(federation: Federation, *, plan: Plan, scores: Scores, counts: Counts) -> list[str]:
    found, target = [_uninformative(scores)], plan.columns.target
    if (rows := rows_in(scores.sums)) and federation.allows(target_moments):
        trained = max(counts.rows["train"], 1)
        doubt = _BEYOND_CHANCE * math.sqrt(counts.rows_each * (1 / rows + 1 / trained))
        if isinstance(target, Regression):
            mean, square = federation.sum(target_moments(plan=plan))["moments"] / trained
            found.append(_shifted_mean(scores, target, mean, square - mean**2, doubt))
        else:
            found.append(_shifted_rate(scores, target, counts, doubt))
    return [warning for warning in found if warning]


def _uninformative(scores: Scores) -> str | None:
    widths = [high - low for name, (low, high) in scores.overall["intervals"].items() if name in ("accuracy", "r2")]
    if scores.noised and max(widths, default=0) > _WIDEST:
        return (
            "There are too few test rows for the privacy noise, so the metrics say little. Each site has exact ones "
            "for its own test rows, in its copy of the report."
        )
    if (auroc := scores.overall["metrics"].get("auroc")) is not None and auroc < 0.5:
        return (
            f"The AUROC of {auroc:.3f} is below chance, which is 0.5, so the model shows no skill on the test rows. "
            "Check that the target and the columns are coded alike in all rows. A model from elsewhere may give the "
            "probability of the other class, which model.classes tells."
        )
    return None


def _shifted_mean(scores: Scores, target: Regression, usual: float, variance: float, doubt: float) -> str | None:
    _, mean, square, *_ = term_means(scores.sums["products"])
    if abs(mean - usual) <= max(doubt, _FAR_MEAN) * math.sqrt(max(square - mean**2, variance, 0)):
        return None
    tested, trained = (target.numeric.centre + value * target.unit for value in (mean, usual))
    return f"{_UNLIKE}: '{target.name}' averages {tested:.3g} in them, against {trained:.3g}."


def _shifted_rate(scores: Scores, target: Target, counts: Counts, doubt: float) -> str | None:
    rows, trained = rows_in(scores.sums), max(sum(counts.classes.values()), 1)
    for name, tested in reversed(list(zip(target.classes, scores.sums["confusion"].sum(axis=1), strict=True))):
        rate, usual = tested / rows, counts.classes[name] / trained
        lesser, greater = sorted([rate * (1 - usual), usual * (1 - rate)])
        blur = 2 * counts.rows_each / rows
        if abs(rate - usual) > doubt * math.sqrt(usual * (1 - usual)) + blur and greater > _FAR_ODDS * lesser:
            return f"{_UNLIKE}: '{target.name}' is '{name}' in {rate:.1%} of them, against {usual:.1%}."
    return None

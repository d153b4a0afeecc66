"""Keeping predictions of a target that is never negative at or above zero, and at the right mean."""

from typing import TypeVar

import numpy as np

from fedlens.data import TRAIN, Plan, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.data.targets import Regression
from fedlens.federation import Federation, Measured, Site, Sum, stage, step
from fedlens.privacy.cells import one_persons_part
from fedlens.tables.models.model import TableModel
from fedlens.tables.models.start import never_negative

M = TypeVar("M", bound=TableModel)

_FACTORS = 0.5, 2.0  # beyond these, the fault is not one of level


def _zero(target: Regression) -> float:
    return -target.numeric.centre / target.unit


@step("the sums of the predictions and of their errors in the training rows", {"sums": Measured("2")})
def prediction_sums(site: Site, *, plan: Plan, model: TableModel) -> Sum:
    rows, target = site_part(site, plan, TRAIN), plan.columns.target
    assert isinstance(target, Regression)
    margins = model.predictor_at(site, plan.columns).margin(rows.x)[:, 0]
    terms = np.stack([margins - _zero(target), target.numeric.standardise(rows.y) - margins], axis=1)
    return Sum(
        {"sums": terms.sum(axis=0)}, rows.people, {"sums": one_persons_part(terms) * rows_per_person(rows.persons)}
    )


@stage("level", [prediction_sums])
def mean_factor(federation: Federation, *, plan: Plan, model: TableModel) -> float:
    """Return what the predictions must be multiplied by to have the training rows' mean."""
    if not federation.allows(prediction_sums):
        return 1.0
    predicted, missed = federation.sum(prediction_sums(plan=plan, model=model))["sums"]
    return float(np.clip(1 + missed / predicted, *_FACTORS)) if predicted > 0 else 1.0


def levelled(federation: Federation, plan: Plan, model: M) -> M:
    target = plan.columns.target
    if not (isinstance(target, Regression) and never_negative(target)):
        return model
    model = model.model_copy(update={"floor": _zero(target) * (1 - 1e-12)})  # so that rounding gives nothing below
    factor = mean_factor(federation, plan=plan, model=model)
    return model.model_copy(update={"calibration": (factor, (1 - factor) * _zero(target))})

"""What a model must beat: a constant, and the regression, scored on the same rows."""

import numpy as np

from fedlens.data import Schema
from fedlens.evaluation.metrics import Metrics
from fedlens.report.words import METRICS, figure
from fedlens.tables.columns.evidence import Counts
from fedlens.tables.models.linear import Linear

_NO_GAIN = 0.002  # in AUROC or R²: the blur moves a metric about so much


def constant_model(schema: Schema, counts: Counts) -> Linear:
    """Return the model that gives every row the training rows' class shares, or their mean."""
    target, intercepts = schema.target, np.zeros(schema.target.outputs)
    if target.classes:
        logs = np.log([counts.classes[name] + 0.5 for name in target.classes])
        intercepts = (logs - logs[0])[-target.outputs :]
    return Linear(weights={"slopes": np.zeros((schema.inputs, target.outputs)), "intercepts": intercepts})


def no_better(metrics: Metrics, baselines: dict[str, Metrics], name: str) -> str | None:
    """Return a sentence if the model's metric `name` does not beat a baseline's."""
    own = metrics.get(name)
    for baseline, words in (("constant", "a constant"), ("regression", "a plain regression")):
        other = baselines.get(baseline, {}).get(name)
        if own is not None and other is not None and own <= other + _NO_GAIN:
            advice = " fedshap_linear gives that regression, with coefficients." if baseline == "regression" else ""
            return (
                f"The model is no better than {words} on the test rows: {METRICS[name]} {figure(own)} against "
                f"{figure(other)}.{advice}"
            )
    return None

"""What a model must beat: a constant, and the regression, scored on the same rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedlens.data import Schema
from fedlens.evaluation.metrics import Metrics
from fedlens.federation import Federation
from fedlens.learning import Trained
from fedlens.reading import Table
from fedlens.report.words import METRICS, figure
from fedlens.tables.columns.evidence import Counts
from fedlens.tables.evidence.outcomes import Fold, Scored
from fedlens.tables.evidence.scores import score_baseline
from fedlens.tables.models.linear import Linear
from fedlens.tables.models.model import Study
from fedlens.tables.models.network import Network

_NO_GAIN = 0.002  # in AUROC or R²: the blur moves a metric about so much


def constant_model(schema: Schema, counts: Counts) -> Linear:
    """Return the model that gives every row the training rows' class shares, or their mean."""
    target, intercepts = schema.target, np.zeros(schema.target.outputs)
    if target.classes:
        logs = np.log([counts.classes[name] + 0.5 for name in target.classes])
        intercepts = (logs - logs[0])[-target.outputs :]
    return Linear(weights={"slopes": np.zeros((schema.inputs, target.outputs)), "intercepts": intercepts})


def score_baselines(
    federation: Federation,
    study: Study,
    scored: Scored,
    baselines: Mapping[str, Linear],
    folds: Sequence[Mapping[str, Linear]],
    test: Table | None,
) -> dict[str, Metrics]:
    """They decide at the model's own threshold. In cross-validation, `folds` has those of each fold."""
    found = {}
    for name, model in baselines.items():
        if all(name in fold for fold in folds):
            model = model.model_copy(update={"threshold": scored.model.threshold})
            own = [Fold(holdout=one.holdout, model=fold[name]) for one, fold in zip(scored.folds, folds, strict=True)]
            same_rows = scored.model_copy(update={"model": model, "folds": tuple(own)})
            of_model = replace(study, predictor=model.predictor(study.plan.columns))
            found[name] = score_baseline(federation, study=of_model, scored=same_rows, test=test)
    return found


def no_better(
    trained: Trained[Any], metrics: Metrics, baselines: Mapping[str, Metrics], headline: Sequence[str]
) -> str | None:
    """Return a sentence if the model does not beat a baseline. Accuracy hangs on a threshold, and does not count."""
    name = next(name for name in headline if name != "accuracy")
    for baseline, words in (("constant", "a constant"), ("regression", "a plain regression")):
        own, other = metrics.get(name), baselines.get(baseline, {}).get(name)
        if own is not None and other is not None and own <= other + _NO_GAIN:
            advice = " fedshap_linear gives that regression, with coefficients." if baseline == "regression" else ""
            return (
                f"The model is no better than {words} on the test rows: {METRICS[name]} {figure(own)} against "
                f"{figure(other)}.{advice}"
            )
    started_as_regression = isinstance(trained.model, Network) and trained.model.architecture.starts_as_regression
    if "regression" in baselines and started_as_regression and trained.best_round == 1:
        return "The model is no better than a plain regression: no round after the first improved on it."
    return None

"""Training one network at one ratio of resampling, and deciding how the best such candidate flags a row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.data import VALIDATION, Plan
from fedlens.data.score_sums import FINE_BINS
from fedlens.evaluation.decisions import ThresholdSettings, choose_threshold, log_loss, platt, shift_for
from fedlens.evaluation.held_out import EACH_ROUND, FINAL, gather_scores
from fedlens.evaluation.metrics import ranking_metrics
from fedlens.federation import Call, Federation, stage
from fedlens.learning import Components, Criterion, Trained
from fedlens.learning.fedavg import fedavg
from fedlens.results.summary import CandidateSummary
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.evidence.scores import held_out_scores
from fedlens.tables.fraud.training import Recipe, resampled_update
from fedlens.tables.models.model import TableModel
from fedlens.tables.models.network import Network
from fedlens.tables.models.training import TrainingTask


@dataclass(frozen=True)
class Candidate:
    network: str
    ratio: float
    trained: Trained[Network]
    scores: Array  # (2, bins), on validation rows

    @property
    def auprc(self) -> float | None:
        return _auprc(self.scores)


def _auprc(scores: Array) -> float | None:
    area = float(ranking_metrics(scores[None])["auprc"])
    return area if math.isfinite(area) else None


def _validation_scores(federation: Federation, plan: Plan, model: TableModel, refinements: int = FINAL) -> Array:
    ask = partial(held_out_scores, plan=plan, model=model, groups=None, part=VALIDATION)
    (everyone,) = gather_scores(federation, lambda edges: ask(edges=edges), refinements, training=True)
    return np.asarray(everyone.sums["scores"][0]) if everyone.sums else np.zeros((2, FINE_BINS))


@stage("training", [resampled_update, held_out_scores], title="Training the {name} network, ratio {recipe.ratio:g}")
def train_candidate(
    federation: Federation, components: Components, *, name: str, task: TrainingTask, recipe: Recipe
) -> Candidate:
    plan, settings = task.agreement.plan, task.settings
    start = task.start.initialised(components.network, federation.seed)

    def update(model: Network, pace: float) -> Call:
        return resampled_update(plan=plan, model=model, local=task.local(pace), recipe=recipe)

    def validate(model: Network, _kept: Arrays) -> dict[str, float]:
        scores = _validation_scores(federation, plan, model, EACH_ROUND)
        if (area := _auprc(scores)) is None:
            return {}
        return {"validation_loss": log_loss(scores) / scores.sum(), "validation_auprc": area}

    # With few validation frauds the best-looking round is often a lucky one, so an annealed run keeps its last.
    best_by = None if settings.anneal else Criterion("validation_auprc", greater_is_better=True)
    aggregator = components.aggregator
    trained = fedavg(federation, start, settings, aggregator, update=update, validate=validate, best_by=best_by)
    return Candidate(name, recipe.ratio, trained, _validation_scores(federation, plan, trained.model))


@stage("threshold", [held_out_scores], title="Calibrating, and choosing the threshold")
def calibrate(
    federation: Federation, *, agreement: Agreement, best: Candidate, rate: float | None, settings: ThresholdSettings
) -> Network:
    plan, counts = agreement.plan, agreement.counts
    shift = shift_for(max(counts.classes[plan.columns.target.classes[1]], 1) / counts.rows["train"], rate)
    slope, offset = federation.once("line", lambda: (1.0, 0.0) if best.auprc is None else platt(best.scores))
    model = best.trained.model.model_copy(update={"calibration": (slope, offset + shift)})
    scores = _validation_scores(federation, plan, model)
    if best.auprc is None and not (settings.alerts and scores.any()):
        federation.progress.note("Too few validation rows are frauds to fit a calibration or a threshold.")
        threshold = 1 / (1 + (settings.cost or 1))
    else:
        threshold = choose_threshold(scores, settings, shift)
    federation.progress.say(f"Kept the {best.network} network, ratio {best.ratio:g}; the threshold is {threshold:.3g}.")
    return model.model_copy(update={"threshold": threshold})


def comparison(candidates: Sequence[Candidate], best: Candidate) -> list[CandidateSummary]:
    without_resampling = {candidate.network: candidate.auprc for candidate in candidates if not candidate.ratio}
    rows: list[CandidateSummary] = []
    for one in candidates:
        base = without_resampling.get(one.network)
        gain = one.auprc - base if one.ratio and one.auprc and base else None
        rows.append(dict(network=one.network, ratio=one.ratio, validation_auprc=one.auprc, gain=gain, kept=one is best))
    return rows

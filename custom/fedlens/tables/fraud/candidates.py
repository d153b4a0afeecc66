"""Training trees, or one network at one ratio of resampling, and deciding how the best such candidate flags a row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.data import VALIDATION, Plan
from fedlens.evaluation.decisions import ThresholdSettings, choose_threshold, line_at, log_loss, platt, shift_for
from fedlens.evaluation.held_out import EACH_ROUND, FINAL
from fedlens.evaluation.metrics import ranking_metrics
from fedlens.federation import Call, Federation, stage
from fedlens.learning import Components, Criterion, Trained
from fedlens.learning.fedavg import fedavg
from fedlens.results.summary import CandidateSummary
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.evidence.outcomes import Scored
from fedlens.tables.evidence.scores import binary_scores, held_out_scores
from fedlens.tables.fraud.training import Recipe, resampled_update
from fedlens.tables.models.linear import Linear
from fedlens.tables.models.model import TableModel
from fedlens.tables.models.network import Architecture, Network
from fedlens.tables.models.training import BEYOND_CHANCE, TrainingTask, validation_sums
from fedlens.tables.trees.boosting import Schedule, TreeSettings, boost

REGRESSION, TREES = "regression", "trees"
_AUPRC_BY_CHANCE = 0.4  # over the root of the positive rows, about an AUPRC's standard error
_FLATTER = 1.0, 0.87, 0.75, 0.62, 0.5, 0.35, 0.2  # factors on the slope


@dataclass(frozen=True)
class Candidate:
    network: str
    ratio: float
    trained: Trained[TableModel]
    scores: Array  # (2, bins), on validation rows

    @property
    def auprc(self) -> float | None:
        return _auprc(self.scores)


def _auprc(scores: Array) -> float | None:
    area = float(ranking_metrics(scores[None])["auprc"])
    return area if math.isfinite(area) else None


def _validation_scores(federation: Federation, plan: Plan, model: TableModel, refinements: int = FINAL) -> Array:
    return binary_scores(federation, Scored(plan=plan, model=model, part=VALIDATION), refinements, training=True)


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


@stage("trees", [boost, held_out_scores])
def boost_candidate(federation: Federation, *, agreement: Agreement, settings: TreeSettings) -> Candidate:
    """Trees learn from the real rows. Their steps already weigh the rows that they get wrong."""
    trained = boost(federation, agreement=agreement, settings=settings, schedule=Schedule(), start=None)
    return Candidate(TREES, 0.0, trained, _validation_scores(federation, agreement.plan, trained.model))


@stage("given trees", [held_out_scores])
def given_candidate(federation: Federation, *, plan: Plan, model: TableModel) -> Candidate:
    model = model.model_copy(update={"calibration": None, "threshold": 0.5})
    return Candidate("given", 0.0, Trained(model), _validation_scores(federation, plan, model))


def _validation_loss(federation: Federation, plan: Plan, model: TableModel, line: tuple[float, float]) -> float:
    model = model.model_copy(update={"calibration": tuple(line)})
    return float(federation.sum(validation_sums(plan=plan, model=model))["loss"])


@stage("calibration", [validation_sums])
def calibration_line(federation: Federation, *, plan: Plan, candidate: Candidate) -> tuple[float, float]:
    """Return the slope and the shift that make a network's log-odds right.

    Blurred scores hide the few positive rows that it misses by far, so the slope that fits them is too steep. The
    summed loss shows those rows, and chooses among flatter ones. A regression is right as it was fitted.
    """
    if candidate.auprc is None or candidate.network == REGRESSION:
        return 1.0, 0.0
    slope, scores = platt(candidate.scores)[0], candidate.scores
    lines = federation.once("lines", lambda: [line_at(scores, factor * slope) for factor in _FLATTER])
    return min(lines, key=partial(_validation_loss, federation, plan, candidate.trained.model))


@stage("choice", [held_out_scores, validation_sums, calibration_line])
def regression_if_as_good(
    federation: Federation, *, agreement: Agreement, best: Candidate, line: Linear
) -> Candidate | None:
    """Return the regression, unless `best` beats it by more than chance, in its loss or in its AUPRC.

    A network learns a small table's few positive rows by heart, and then ranks no better with wrong log-odds.
    """
    plan = agreement.plan
    shape = Architecture(inputs=agreement.plan.columns.inputs, outputs=1, hidden=())
    layer = {"layers.0.weight": line.weights["slopes"].T, "layers.0.bias": line.weights["intercepts"]}
    model = Network(architecture=shape, weights={name: value.astype(np.float32) for name, value in layer.items()})
    regression = _validation_loss(federation, plan, model, (1.0, 0.0))
    network = _validation_loss(
        federation, plan, best.trained.model, calibration_line(federation, plan=plan, candidate=best)
    )
    if best.auprc is not None and network < regression - BEYOND_CHANCE * agreement.counts.rows_each:
        return None
    fitted = Trained(model, 1, [{"round": 1, "sites": len(federation.sites)}])
    simpler = Candidate(REGRESSION, 0.0, fitted, _validation_scores(federation, plan, model))
    gain = (best.auprc or 0) - (simpler.auprc or 0)
    return None if gain * math.sqrt(best.scores[1].sum()) > _AUPRC_BY_CHANCE else simpler


@stage("threshold", [held_out_scores, calibration_line], title="Calibrating, and choosing the threshold")
def calibrate(
    federation: Federation, *, agreement: Agreement, best: Candidate, rate: float | None, settings: ThresholdSettings
) -> TableModel:
    plan, counts = agreement.plan, agreement.counts
    shift = shift_for(max(counts.classes[plan.columns.target.classes[1]], 1) / counts.rows["train"], rate)
    slope, offset = calibration_line(federation, plan=plan, candidate=best)
    model = best.trained.model.model_copy(update={"calibration": (slope, offset + shift)})
    scores = _validation_scores(federation, plan, model)
    if settings.value:
        threshold = settings.value
    elif best.auprc is None and not (settings.alerts and scores.any()):
        federation.progress.note("Too few validation rows are positive to fit a calibration or a threshold.")
        threshold = 1 / (1 + (settings.cost or 1))
    else:
        threshold = choose_threshold(scores, settings, shift)
    kept = best.network if best.network in (REGRESSION, TREES) else f"{best.network} network, ratio {best.ratio:g}"
    federation.progress.say(f"Kept the {kept}; the threshold is {threshold:.3g}.")
    return model.model_copy(update={"threshold": threshold})


def comparison(candidates: Sequence[Candidate], best: Candidate) -> list[CandidateSummary]:
    without_resampling = {candidate.network: candidate.auprc for candidate in candidates if not candidate.ratio}
    rows: list[CandidateSummary] = []
    for one in candidates:
        base = without_resampling.get(one.network)
        gain = one.auprc - base if one.ratio and one.auprc and base else None
        rows.append(dict(network=one.network, ratio=one.ratio, validation_auprc=one.auprc, gain=gain, kept=one is best))
    return rows

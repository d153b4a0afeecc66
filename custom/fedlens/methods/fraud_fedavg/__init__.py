"""Fraud detection: FedAvg on rows that each site resamples, a calibrated threshold, and LIME."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedlens.data.site_rows import Plan
from fedlens.errors import FedlensError, quoted
from fedlens.explain.game import Background
from fedlens.federation.federation import Federation
from fedlens.learning.decisions import choose_threshold, platt, shift_for
from fedlens.learning.fedavg import RowMean
from fedlens.learning.networks import Architecture
from fedlens.methods.base import Demo, Inputs, Method, Outcome, Parts
from fedlens.methods.fraud_fedavg.candidates import Candidate, train_candidates, validation_scores
from fedlens.methods.fraud_fedavg.lime_columns import column_histograms, distributions, lime_by_feature
from fedlens.methods.fraud_fedavg.report import choice_chapter, lime_chapter, suspicious_rows
from fedlens.methods.fraud_fedavg.result import LIME, FraudResult
from fedlens.methods.fraud_fedavg.settings import DEFAULTS, PAPER, Settings
from fedlens.methods.fraud_fedavg.training import resampled_update
from fedlens.methods.tables.evidence import Evidence, inspect
from fedlens.methods.tables.files import check_table, split_into_sites, write_demo_share
from fedlens.methods.tables.start import Start, start_on_tables
from fedlens.methods.tables.steps import steps_around
from fedlens.report.page import Chapter
from fedlens.storage.result_folder import to_json


def run(federation: Federation, settings: Settings, parts: Parts, inputs: Inputs) -> Outcome:
    if settings.preset:
        federation.progress.note(
            "Departures from the paper: the round with the best validation AUPRC is kept, probabilities are "
            "recalibrated, and precision, recall and F1 are the fraud class's own."
        )
    start = start_on_tables(federation, settings, parts.network, inputs)
    if (target := start.plan.columns.target).task != "binary":
        found = f"has the classes {quoted(target.classes)}" if target.classes else "holds numbers"
        raise FedlensError(f"The target '{target.name}' {found}. Say which rows are fraud with --positive.")
    findings = inspect(federation, settings, start)
    candidates = train_candidates(federation, settings, start, parts, inputs.start is not None)
    best = max(candidates, key=lambda candidate: candidate.auprc or 0)
    federation.progress.stage("Calibrating, and choosing the threshold")
    architecture, plan = _decided(federation, settings, start, best)
    start = replace(start, architecture=architecture, agreement=replace(start.agreement, plan=plan))
    columns = distributions(federation, plan)
    evidence = Evidence(federation, settings, parts, start, best.training, "log_odds")

    def chapters(summary: dict[str, Any], background: Background) -> list[Chapter]:
        model, x = evidence.model, suspicious_rows(evidence.model, background)
        found = lime_by_feature(model, x, columns, settings.lime, settings.seed, explain=parts.explainer.lime)
        return [choice_chapter(summary), lime_chapter(plan.columns.decode(x), model.predict(x)[:, 1], found)]

    outcome = evidence.gather(findings, ("auprc", "precision", "recall"), chapters)
    facts = {"threshold": plan.columns.target.threshold, "candidates": _compared(candidates, best)}
    stored = {"settings": settings.lime.model_dump(), "columns": [column.model_dump() for column in columns]}
    return replace(outcome, summary=outcome.summary | {"fraud": facts}, files=outcome.files | {LIME: to_json(stored)})


def _decided(federation: Federation, settings: Settings, start: Start, best: Candidate) -> tuple[Architecture, Plan]:
    """The architecture with its calibration, and the plan with its threshold."""
    plan, frauds = start.plan, start.agreement.classes[-1]
    shift = shift_for(max(frauds, 1) / start.agreement.rows["train"], settings.fraud.rate)
    slope, offset = platt(best.scores) if best.auprc is not None else (1.0, 0.0)
    architecture = best.architecture.model_copy(update={"calibration": (slope, offset + shift)})
    scores = validation_scores(federation, plan, architecture, best.training.best)
    if best.auprc is None and not (settings.threshold.alerts and scores.any()):
        federation.progress.note(
            "No validation row is a fraud, so the model is not calibrated and no threshold is fitted."
        )
        threshold = 1 / (1 + (settings.threshold.cost or 1))
    else:
        threshold = choose_threshold(scores, settings.threshold, shift)
    federation.progress.say(
        f"Kept the {best.network} network at a ratio of {best.ratio:g}; the threshold is {threshold:.3g}."
    )
    target = plan.columns.target.model_copy(update={"threshold": threshold})
    return architecture, plan.model_copy(update={"columns": plan.columns.model_copy(update={"target": target})})


def _compared(candidates: Sequence[Candidate], best: Candidate) -> list[dict[str, Any]]:
    plain = {candidate.network: candidate.auprc for candidate in candidates if not candidate.ratio}
    return [
        {
            "network": candidate.network,
            "ratio": candidate.ratio,
            "validation_auprc": candidate.auprc,
            "gain": candidate.auprc - without if candidate.ratio and candidate.auprc and without else None,
            "kept": candidate is best,
        }
        for candidate in candidates
        for without in [plain.get(candidate.network)]
    ]


METHOD = Method(
    name="fraud_fedavg",
    settings=Settings,
    run=run,
    load=FraudResult,
    steps=lambda settings: steps_around(settings, resampled_update, column_histograms),
    aggregator=lambda _settings: RowMean(),
    split=split_into_sites,
    check=check_table,
    demo=Demo("synthetic card transactions, which are no one's data", {"data": {"target": "Class"}}, write_demo_share),
    defaults=DEFAULTS,
    paper=PAPER,
    simulation=(3, "iid"),
)

"""Fraud detection: FedAvg on rows that each site resamples, a calibrated threshold, and LIME."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from fedlens.config import Section, Several
from fedlens.data.targets import Binary
from fedlens.errors import FedlensError, quoted
from fedlens.explain.game import Background
from fedlens.explain.local_fit import LimeSettings
from fedlens.federation import Stage
from fedlens.learning import Trained
from fedlens.methods import table_jobs
from fedlens.methods.base import AVERAGED_ADAM, Demo, Job, Outcome
from fedlens.methods.table_conclusion import Presentation, conclude
from fedlens.methods.table_settings import TableSettings
from fedlens.methods.table_start import Start, prepare, with_baselines
from fedlens.report.page import Chapter
from fedlens.results.folder import to_json
from fedlens.results.summary import CandidateSummary, Summary
from fedlens.simulation.demo import write_card_rows
from fedlens.tables.fraud.candidates import (
    REGRESSION,
    TREES,
    Candidate,
    boost_candidate,
    calibrate,
    comparison,
    given_candidate,
    regression_if_as_good,
    train_candidate,
)
from fedlens.tables.fraud.lime_columns import Lime, column_distributions, lime_by_feature
from fedlens.tables.fraud.report import choice_chapter, lime_chapter, suspicious_rows
from fedlens.tables.fraud.result import LIME, FraudResult
from fedlens.tables.fraud.training import NetworkName, Recipe, ResamplingSettings, named_network
from fedlens.tables.models.model import Predictor, TableModel
from fedlens.tables.regression.newton import fit_regression
from fedlens.tables.trees.boosting import TreeSettings
from fedlens.tables.trees.model import Trees


class FraudSettings(Section):
    networks: Several[Literal[NetworkName, "trees"]] = Field(
        ("dnn",), min_length=1, description="The models to try, of which the best is kept."
    )
    focus: bool = Field(True, description="Draw frauds, and the rows that the model gets wrong, more often.")
    regression: bool = Field(True, description="Keep a logistic regression if no network beats it.")
    rate: float | None = Field(None, gt=0, lt=1, description="The true fraud rate, if the files are downsampled.")


class Settings(TableSettings):
    fraud: FraudSettings = FraudSettings()
    resampling: ResamplingSettings = ResamplingSettings()
    lime: LimeSettings = LimeSettings()
    trees: TreeSettings = TreeSettings()

    after_training = (*TableSettings.after_training, "lime")

    @model_validator(mode="after")
    def _fits_the_job(self) -> Self:
        if self.privacy.epsilon:
            raise ValueError("resampling has no privacy mechanism. For privacy.epsilon, use fedshap_fcm or fedxai_dp")
        if self.task not in (None, "binary"):
            raise ValueError("fraud_fedavg takes a binary target")
        if self.trees != TreeSettings() and TREES not in self.fraud.networks:
            raise ValueError("the settings of trees apply only with `trees` in fraud.networks")
        if self.trees.monotone and (set(self.fraud.networks) != {TREES} or self.fraud.regression):
            raise ValueError("only trees obey trees.monotone, so set fraud.networks=trees and fraud.regression=false")
        if not self.data.validation:
            raise ValueError("fraud_fedavg needs data.validation above 0, to calibrate and to choose its threshold")
        return self


DEFAULTS = {
    "network": dict(hidden=[128, 64, 32], dropout=0.3),
    "training": dict(AVERAGED_ADAM, rounds=40, patience=None, anneal=True, batch_size=256, learning_rate=0.004),
    "background": dict(max_size=50),
}
PAPER = {
    "training": dict(rounds=50, anneal=False, epochs=1, learning_rate=0.001, weight_decay=0),
    "resampling": dict(ratios=[1], correct=False),
    "fraud": dict(focus=False, regression=False),
    "lime": dict(quartiles=True),
}
_ROWS_PER_STEP, _FEWEST_STEPS, _MOST_STEPS = 500, 3, 40  # in a round; more would learn a small table by heart
_PRIOR = 8.0  # the weight decay times the rows: more than other jobs have, since few of the rows are positive
TABLE_I: dict[str, tuple[float, float]] = {"dnn": (1, 0.3), "cnn": (0.1, 0.2), "lstm": (1, 0.2)}
"""Under the preset: a network's factor on the learning rate, and its decay."""


def _prepare(job: Job[Settings]) -> Start:
    start = prepare(job)
    if not isinstance(target := start.agreement.plan.columns.target, Binary):
        found = f"has the classes {quoted(target.classes)}" if target.classes else "holds numbers"
        raise FedlensError(f"The target '{target.name}' {found}. Say which rows to flag with --positive.")
    return start


def _train_candidates(job: Job[Settings], start: Start) -> Iterator[Candidate]:
    """With given weights or the user's own network there is one network, and `fraud.networks` does not apply."""
    if type(start.model) is Trees and job.settings.training.rounds == 0:
        yield given_candidate(job.federation, plan=start.agreement.plan, model=start.model)
        return
    settings, task = job.settings, table_jobs.training_task(job, start)
    training, networks = task.settings, {"given": task.start}
    rows = task.agreement.counts.rows["train"]
    if settings.training.steps == "auto":
        steps = round(rows / len(job.federation.invited) / _ROWS_PER_STEP)
        training = training.model_copy(update={"steps": min(max(steps, _FEWEST_STEPS), _MOST_STEPS)})
    if training.weight_decay is None:
        training = training.model_copy(update={"weight_decay": _PRIOR / rows})
    if not job.inputs.start and job.components.network is None:
        names = settings.fraud.networks
        networks = {name: named_network(name, task.start.architecture) for name in names if name != "trees"}
        if TREES in names:
            yield boost_candidate(job.federation, agreement=task.agreement, settings=settings.trees)
    # Ratios come first, so that a site resamples once for all the networks.
    for ratio, name in product(dict.fromkeys(settings.resampling.ratios if training.rounds else [0.0]), networks):
        schedule = training
        if settings.preset and name in TABLE_I:
            factor, decay = TABLE_I[name]
            schedule = training.model_copy(update={"learning_rate": factor * training.learning_rate, "decay": decay})
        recipe = Recipe(ratio=ratio, resampling=settings.resampling, focus=settings.fraud.focus, seed=settings.seed)
        own = replace(task, start=networks[name], settings=schedule)
        yield train_candidate(job.federation, job.components, name=name, task=own, recipe=recipe)


def _may_keep_regression(job: Job[Settings]) -> bool:
    return job.settings.fraud.regression and not job.inputs.start and job.components.network is None


def _fit(job: Job[Settings], start: Start) -> tuple[Start, Trained[TableModel], list[CandidateSummary]]:
    federation, settings, start = job.federation, job.settings, with_baselines(job, start)
    candidates = list(_train_candidates(job, start))
    best = max(candidates, key=lambda candidate: candidate.auprc or 0)
    agreement = start.agreement
    if (line := start.baselines.get(REGRESSION)) and _may_keep_regression(job):
        simpler = regression_if_as_good(federation, agreement=agreement, best=best, line=line)
        if simpler:
            candidates.append(best := simpler)
    model = calibrate(federation, agreement=agreement, best=best, rate=settings.fraud.rate, settings=settings.threshold)
    return start, replace(best.trained, model=model), comparison(candidates, best)


def run(job: Job[Settings]) -> Outcome:
    federation, settings = job.federation, job.settings
    if settings.preset:
        federation.progress.note(
            "Departures from the paper: the round with the best validation AUPRC is kept, probabilities are "
            "recalibrated, and precision, recall and F1 are the positive class's own."
        )
    start, trained, candidates = _fit(job, _prepare(job))
    lime = Lime(settings=settings.lime, columns=column_distributions(federation, agreement=start.agreement))

    def chapters(summary: Summary, predictor: Predictor, background: Background) -> list[Chapter]:
        x = suspicious_rows(predictor, background)
        found = lime_by_feature(predictor, x, lime, settings.seed, "log_odds", job.components.explainer.lime)
        return [choice_chapter(summary), lime_chapter(predictor, x, found)]

    kept = next(one for one in candidates if one["kept"])
    rule = settings.threshold.rule or "the best F1"
    rule = f"It was chosen on validation rows for {rule}."
    if kept["validation_auprc"] is None and not settings.threshold.alerts:
        rule = "Too few validation rows were positive to choose it on them."
    presentation = Presentation("log_odds", ("auprc", "precision", "recall"), chapters, threshold_rule=rule)
    if kept["network"] == REGRESSION:  # it is the model, and no baseline
        start = replace(start, baselines={"constant": start.baselines["constant"]})
    outcome = conclude(job, start, trained, presentation, refit=lambda other: _fit(job, other)[:2])
    outcome.details["fraud"] = {"threshold": trained.model.threshold, "candidates": candidates}
    outcome.files[LIME] = to_json(lime.model_dump())
    return outcome


DEMO = Demo("synthetic card transactions, which are no one's data", {"data": {"target": "Class"}}, write_card_rows)


def _stages(settings: Settings) -> list[Stage[..., Any]]:
    stages: list[Stage[..., Any]] = [
        fit_regression,
        train_candidate,
        regression_if_as_good,
        calibrate,
        column_distributions,
    ]
    if TREES in settings.fraud.networks or settings.training.rounds == 0:
        stages += [boost_candidate, *table_jobs.FOR_TREES]
    return table_jobs.table_stages(settings, stages)


METHOD = replace(
    table_jobs.table_method("fraud_fedavg", Settings, run, demo=DEMO, defaults=DEFAULTS, paper=PAPER),
    stages=_stages,
    check=partial(table_jobs.check, first_stages=_prepare),
    result=FraudResult,
    simulation=(3, "iid"),
)

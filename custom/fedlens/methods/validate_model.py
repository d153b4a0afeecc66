"""Scoring and explaining a model that exists already, on all rows of every site. Nothing is trained."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from fedlens.data import TRAIN, Output
from fedlens.errors import FedlensError, quoted
from fedlens.federation import Stage
from fedlens.learning import Trained
from fedlens.methods import table_jobs
from fedlens.methods.base import Demo, Job, Outcome
from fedlens.methods.table_conclusion import Presentation, conclude
from fedlens.methods.table_settings import ReportSettings, TableNetwork, TableSettings
from fedlens.methods.table_start import Start, examine
from fedlens.reading import find
from fedlens.results.folder import SUMMARY, read_result
from fedlens.simulation.demo import CANCER, CANCER_TARGET, demo_trees, write_unseen_cancer_rows
from fedlens.tables.columns.agreement import Agreement, adopt_columns
from fedlens.tables.columns.earlier import check_columns
from fedlens.tables.drift.at_sites import measure_drift
from fedlens.tables.models.model import Study
from fedlens.tables.models.schedule import TableTraining
from fedlens.tables.outside.adoption import ModelFile, ModelSettings, adopt_model, site_headers, site_labels
from fedlens.tables.outside.files import read_model
from fedlens.tables.regression.baselines import constant_model
from fedlens.tables.result import TableCard, TableResult
from fedlens.tables.trees.model import Trees


class Settings(TableSettings):
    model: ModelSettings = ModelSettings()

    @model_validator(mode="after")
    def _fits_the_job(self) -> Self:
        data, report = self.data, self.report
        unheeded = {
            "privacy.epsilon": self.privacy.epsilon,
            "a preset": self.preset,
            "a setting of network or training": (self.network, self.training) != (TableNetwork(), TableTraining()),
            "data.validation or data.test": data.validation or data.test,
            "data.scaling": data.scaling != "standard",
            "report.folds or report.leave_site_out": report.folds or report.leave_site_out,
        }
        if setting := next((name for name, given in unheeded.items() if given), None):
            raise ValueError(f"validate_model trains nothing and scores all rows, so it does not take {setting}")
        return self


def check_model(path: Path) -> None:
    if not path.exists():
        raise FedlensError(f"There is no file {path}. Check the path.")
    if not path.is_dir():
        read_model(path)
        return
    summary, files = read_result(path)
    try:
        TableCard.read(files)
    except FedlensError:
        raise FedlensError(
            f"validate_model takes a model of a table, and this is a result of {summary['job']}."
        ) from None


def _given(job: Job[Settings]) -> ModelFile | TableResult:
    path = job.inputs.model
    if path and path.is_dir():
        return TableResult(*read_result(path), job.components.network)
    if job.components.network is not None:
        raise FedlensError("--network applies only where --model is a result that trained a network of your own.")
    if not path and not job.federation.demo:
        raise FedlensError("validate_model needs the model to validate. Give it with --model.")
    return read_model(path) if path else demo_trees()


def _adopt_result(job: Job[Settings], result: TableResult) -> Agreement:
    """The result's own target is scored if the sites have it."""
    federation, plan, data = job.federation, result.card.plan, job.settings.data
    if job.settings.model != ModelSettings():
        raise FedlensError("A result names its own columns and classes, so no setting of model applies.")
    check_columns(plan, data, job.settings.task)
    reading = plan.source.reading.model_copy(
        update=data.reading.model_dump(include={"names", "encoding", "decimal"}, exclude_defaults=True)
    )
    headers = site_headers(federation, reading=reading, group=data.group or plan.source.group)
    for site, header in headers.items():
        if absent := [name for name in result.features if not find(name, header)]:
            raise FedlensError(f"Site '{site}' has no column {quoted(absent)}, which the model reads.")
    name = plan.columns.target.name
    known = data.target or any(find(name, header) for header in headers.values())
    source = plan.source.model_copy(update={"target": name if known else ""})
    holdout = plan.holdout.model_copy(update={"time": None})
    return adopt_columns(federation, plan=plan.model_copy(update={"source": source, "holdout": holdout}), data=data)


def _prepare(job: Job[Settings], given: ModelFile | TableResult | None = None) -> Start:
    federation, settings, given = job.federation, job.settings, given or _given(job)
    if isinstance(given, TableResult):
        agreement, model = _adopt_result(job, given), given.card.model
    else:
        data = settings.data.model_copy(update={"time": None})  # all rows are scored, whenever they are from
        agreement, model = adopt_model(federation, given, data=data, task=settings.task, settings=settings.model)
    baselines = {"constant": constant_model(agreement.plan.columns, agreement.counts)}
    if not agreement.plan.source.target:
        if settings.threshold.rule or settings.data.positive:
            raise FedlensError("--positive and a rule for the threshold need the outcomes. Name them with --target.")
        federation.progress.note(
            "The files have no target, or none was named, so the model is explained and not scored."
        )
        job = replace(job, settings=settings.model_copy(update={"report": ReportSettings()}))
        baselines = {}
    return Start(agreement, *examine(job, agreement), model, public=None, test=None, baselines=baselines)


def run(job: Job[Settings]) -> Outcome:
    start = _prepare(job, given := _given(job))
    plan = start.agreement.plan
    counts = start.agreement.counts
    target = start.agreement.plan.columns.target
    output: Output = target.margin_output if isinstance(start.model, Trees) else "probability"
    output = given.card.output if isinstance(given, TableResult) else output
    outcome = conclude(job, start, Trained(start.model), Presentation(output, part=TRAIN))
    if path := job.inputs.model:
        content = (path / SUMMARY if path.is_dir() else path).read_bytes()
        outcome.details["model_sha256"] = hashlib.sha256(content).hexdigest()
    if isinstance(given, TableResult) and given.reference:
        study = Study(plan, given.predictor, output, rows=counts.rows["train"], people=counts.people)
        drift = measure_drift(
            job.federation, study=study, reference=given.reference, background=given.stored_background
        )
        job.federation.progress.warn(drift["moved"])
        outcome.details["drift"] = drift
    elif isinstance(given, TableResult):
        job.federation.progress.note("The result keeps no distribution of its training rows, so drift is not measured.")
    return outcome


_STAGES: list[Stage[..., Any]] = [site_headers, site_labels, *table_jobs.FOR_TREES, measure_drift]
_DEMO = Demo(
    f"{CANCER}, with a model that other rows of it have trained",
    {"data": {"target": CANCER_TARGET, "positive": ["malignant"]}},
    write_unseen_cancer_rows,
)

METHOD = table_jobs.table_method(
    "validate_model",
    Settings,
    run,
    stages=partial(table_jobs.table_stages, training=_STAGES),
    check=partial(table_jobs.check, first_stages=_prepare),
    check_model=check_model,
    demo=_DEMO,
    defaults={"data": {"validation": 0, "test": 0}},
)

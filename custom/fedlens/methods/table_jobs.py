"""What the jobs on tables share: their stages, the training of a network, and their definition."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedlens.arrays import Array
from fedlens.errors import FedlensError
from fedlens.federation import Stage
from fedlens.learning import Trained
from fedlens.methods.base import Demo, Inputs, Job, Method, Outcome
from fedlens.methods.revalidation import score_left_out
from fedlens.methods.table_settings import TableSettings
from fedlens.methods.table_start import Start, T, prepare, with_baselines
from fedlens.privacy.budget import published_noise
from fedlens.reading import read_table
from fedlens.simulation.demo import CANCER, CANCER_TARGET, write_cancer_rows
from fedlens.simulation.splitting import Cut
from fedlens.simulation.tables import SHARD, split_into_sites
from fedlens.tables.background.building import build_background
from fedlens.tables.background.sketch import measure_sketch
from fedlens.tables.background.variants import measure_distributions
from fedlens.tables.checks.giveaways import find_giveaways
from fedlens.tables.checks.preview import column_readings
from fedlens.tables.checks.scoring import doubt_scores
from fedlens.tables.checks.units import compare_units
from fedlens.tables.columns.agreement import agree_on_columns
from fedlens.tables.drift.reference import measure_reference
from fedlens.tables.evidence.audit import run_audit
from fedlens.tables.evidence.closeness import fit_background
from fedlens.tables.evidence.cohort import describe_cohort
from fedlens.tables.evidence.importance import measure_importance
from fedlens.tables.evidence.scores import score_baseline, score_model
from fedlens.tables.evidence.subgroups import agree_on_subgroups
from fedlens.tables.evidence.threshold import threshold_by_rule
from fedlens.tables.models.knots import find_knots
from fedlens.tables.models.level import levelled, mean_factor
from fedlens.tables.models.network import Network
from fedlens.tables.models.private_training import train_privately
from fedlens.tables.models.start import ramped_network
from fedlens.tables.models.training import TrainingTask, train_network
from fedlens.tables.regression.newton import fit_regression
from fedlens.tables.result import TableResult
from fedlens.tables.trees.counts import count_patterns
from fedlens.tables.trees.interactions import measure_interactions

_PAPER_ROUNDS = {"binary": 20, "multiclass": 20, "regression": 60}

_TRAINING: Sequence[Stage[..., Any]] = (fit_regression, find_knots, train_network, train_privately, mean_factor)

FOR_TREES: Sequence[Stage[..., Any]] = (count_patterns, measure_interactions)


def table_stages(settings: TableSettings, training: Sequence[Stage[..., Any]] = _TRAINING) -> list[Stage[..., Any]]:
    report = settings.report
    optional: list[tuple[Stage[..., Any], object]] = [
        (agree_on_subgroups, report.subgroup),
        (threshold_by_rule, settings.threshold.rule),
        (measure_sketch, settings.sketched),
        (run_audit, settings.audited),
        (fit_background, settings.audited),
        (score_left_out, report.leave_site_out),
    ]
    stages: list[Stage[..., Any]] = [agree_on_columns, find_giveaways, compare_units, *training]
    stages += [score_model, score_baseline, doubt_scores, measure_distributions, build_background, measure_importance]
    stages += [describe_cohort, measure_reference]
    return stages + [one for one, wanted in optional if wanted]


def training_task(job: Job[T], start: Start, reference: Array | None = None) -> TrainingTask:
    """A calibration and a threshold do not outlast further training."""
    if not isinstance(model := start.model, Network):
        raise FedlensError(f"This job trains networks, and --start holds a model of the family '{model.family}'.")
    federation, agreement, counts = job.federation, start.agreement, start.agreement.counts
    settings = job.settings.training.resolved(
        private_rounds=job.settings.private_rounds if federation.accountant else None,
        people=counts.people,
        sites=len(federation.invited),
        validated=bool(counts.rows.get("validation")),
    )
    if settings.rounds is None:
        settings = settings.model_copy(update={"rounds": _PAPER_ROUNDS[agreement.plan.columns.target.task]})
    network = Network(architecture=model.architecture, weights=model.weights)
    perceptron = model.architecture.kind == "mlp" and model.architecture.hidden and not model.weights
    if perceptron and start.baselines and settings.server_optimiser == "averaged_adam" and settings.optimiser == "sgd":
        *_, line = start.baselines.values()
        network = ramped_network(federation, agreement, model.architecture, line, job.settings.network.ramps)
    return TrainingTask(agreement, network, settings, reference)


def train(job: Job[T], start: Start, reference: Array | None = None) -> Trained[Any]:
    if job.settings.training.rounds == 0:
        return Trained(start.model)
    task, privacy = training_task(job, start, reference), job.settings.privacy
    if privacy.epsilon is None:
        trained = train_network(job.federation, job.components, task=task)
    else:
        published = job.settings.preset and privacy.unit == "site"
        least = published_noise(privacy.epsilon, privacy.delta, task.settings.rounds or 1) if published else 0.0
        trained = train_privately(job.federation, job.components, task=task, privacy=privacy, least_noise=least)
    if job.settings.preset:
        return trained
    return replace(trained, model=levelled(job.federation, start.agreement.plan, trained.model))


def split(settings: TableSettings, cut: Cut, inputs: Inputs) -> tuple[dict[str, Path], Inputs]:
    """Under differential privacy a few rows become public, unless something else describes the columns."""
    if settings.data.target is None and not inputs.model:
        raise FedlensError("Name the column to predict with --target.")
    with_shard = bool(settings.promise and not inputs.public and not inputs.start)
    files = split_into_sites(cut, settings.data, with_shard=with_shard)
    return files, replace(inputs, public=cut.folder / SHARD) if with_shard else inputs


def fit(job: Job[T], start: Start, reference: Array | None = None) -> tuple[Start, Trained[Any]]:
    start = with_baselines(job, start)
    return start, train(job, start, reference)


def check(job: Job[T], path: Path, first_stages: Callable[[Job[T]], Start] = prepare) -> list[dict[str, str]]:
    if job.settings.data.target is None and not job.inputs.model:
        raise FedlensError("Name the column to predict with --target.")
    expected = [job.settings.data.target] if job.settings.data.target else []
    table = read_table(path, job.settings.data.reading, expected)
    job.federation.progress.warn(table.facts.notes)
    alone = job.settings.model_copy(update={"report": job.settings.report.model_copy(update={"leave_site_out": False})})
    agreement = first_stages(replace(job, settings=alone)).agreement
    if (rows := agreement.counts.rows) and not job.inputs.model:
        parts = f"{rows['train']:,} to train, {rows['validation']:,} to validate, {rows['test']:,} to test"
        noised = ", in noised counts of people" if job.settings.promise else ""
        job.federation.progress.say(f"{len(table):,} rows{noised}: {parts}.")
    return column_readings(agreement, read_table(path, agreement.plan.source.reading, expected))


def table_method(name: str, settings: type[T], run: Callable[[Job[T]], Outcome], **own: Any) -> Method[T]:
    """Define a job on tables. `own` holds the fields of `Method` in which it differs from the main job."""
    demo = Demo(CANCER, {"data": {"target": CANCER_TARGET}}, write_cancer_rows)
    return replace(Method(name, settings, run, table_stages, TableResult, split=split, check=check, demo=demo), **own)

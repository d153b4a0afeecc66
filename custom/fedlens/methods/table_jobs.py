"""What the jobs on tables share: the stages before training and after it, in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fedlens.arrays import Array
from fedlens.data import Output
from fedlens.errors import FedlensError
from fedlens.explain.game import Background
from fedlens.explain.shapley import ShapleySettings
from fedlens.federation import Stage
from fedlens.learning import Trained
from fedlens.methods.base import Demo, Inputs, Job, Method, Outcome
from fedlens.methods.table_settings import TableSettings
from fedlens.privacy.budget import published_noise
from fedlens.reading import Reading, Table, read_table
from fedlens.report.page import Chapter, Page
from fedlens.results.result import starting_point
from fedlens.results.summary import Summary, data_summary
from fedlens.simulation.demo import CANCER, CANCER_TARGET, outside_rows, write_cancer_rows
from fedlens.simulation.splitting import Cut
from fedlens.simulation.tables import SHARD, split_into_sites
from fedlens.tables.background.sketch import measure_sketch
from fedlens.tables.checks.giveaways import find_giveaways
from fedlens.tables.checks.preview import announce, column_readings
from fedlens.tables.checks.scoring import doubt_scores
from fedlens.tables.checks.units import compare_units
from fedlens.tables.columns.agreement import Agreement, adopt_columns, agree_on_columns
from fedlens.tables.evidence.audit import choose_background, run_audit
from fedlens.tables.evidence.importance import ROUGH, measure_importance
from fedlens.tables.evidence.scores import Subgroups, agree_on_subgroups, labelled_rows, score_baseline, score_model
from fedlens.tables.evidence.site_metrics import keep_table_result
from fedlens.tables.models.knots import find_knots
from fedlens.tables.models.level import levelled, mean_factor
from fedlens.tables.models.linear import Linear
from fedlens.tables.models.model import Predictor, Study, TableModel
from fedlens.tables.models.network import Architecture, Network
from fedlens.tables.models.private_training import train_privately
from fedlens.tables.models.start import ramped_network, with_given_weights
from fedlens.tables.models.training import TrainingTask, train_network, validation_sums
from fedlens.tables.regression.baselines import constant_model, no_better, score_baselines
from fedlens.tables.regression.newton import fit_regression, too_large
from fedlens.tables.result import TableCard, TableResult, table_files
from fedlens.tables.wording import Wording

_PAPER_ROUNDS = {"binary": 20, "multiclass": 20, "regression": 60}

_TRAINING: Sequence[Stage[..., Any]] = (find_knots, train_network, train_privately, mean_factor)

T = TypeVar("T", bound=TableSettings)


@dataclass(frozen=True)
class Start:
    """All that is known before training. By then the data has passed every check."""

    agreement: Agreement
    warnings: list[str]
    subgroups: Subgroups | None
    model: TableModel  # the one given with --start, or else the settings' network without weights
    public: Array | None  # encoded
    test: Table | None  # rows outside the run, which the server scores
    baselines: dict[str, Linear] = field(default_factory=dict)  # the last is the best


@dataclass(frozen=True)
class Presentation:
    """What a job explains, the metrics that its report opens with, and the chapters that it adds."""

    output: Output = "probability"
    headline: Sequence[str] = ()
    chapters: Callable[[Summary, Predictor, Background], Sequence[Chapter]] = lambda *_: ()


def table_stages(settings: TableSettings, training: Sequence[Stage[..., Any]] = _TRAINING) -> list[Stage[..., Any]]:
    wanted = {"subgroups": settings.report.subgroup, "sketch": settings.sketched, "audit": settings.audited}
    stages: list[Stage[..., Any]] = [agree_on_columns, find_giveaways, compare_units, agree_on_subgroups]
    stages += [
        fit_regression,
        *training,
        score_model,
        score_baseline,
        doubt_scores,
        measure_sketch,
        run_audit,
        choose_background,
        measure_importance,
    ]
    return [one for one in stages if wanted.get(one.name, True)]


def prepare(job: Job[T]) -> Start:
    federation, settings, own = job.federation, job.settings, job.components.network
    earlier, weights = starting_point(job.inputs.start, TableCard, settings.training.rounds)
    public, test = _outside_rows(job, settings.data.reading)
    _note_exceptions(job, public, test)
    # No rows are held out for a step that the sites will not run.
    scored = not test and score_model.steps(federation.protection)
    validation = settings.data.validation if federation.allows(validation_sums) else 0.0
    data = settings.data.model_copy(update={"validation": validation, "test": settings.data.test if scored else 0.0})
    if federation.accountant:
        federation.accountant.keep_back(audit=settings.privacy.audit if settings.audited else 0.0)
    if earlier:
        agreement = adopt_columns(federation, plan=earlier.plan, data=data)
    else:
        agreement = agree_on_columns(federation, data=data, task=settings.task, public=public)
    announce(federation.progress, agreement)
    plan, schema, column = agreement.plan, agreement.plan.columns, settings.report.subgroup
    giveaways = find_giveaways(federation, plan=plan, rows_each=agreement.counts.rows_each)
    warnings = [*agreement.warnings, *giveaways, *compare_units(federation, plan=plan)]
    federation.progress.warn(warnings := list(map(Wording(schema).glossed, warnings)))
    public, test = _outside_rows(job, schema.reading)  # now with the codes that were agreed
    subgroups = agree_on_subgroups(federation, plan=plan, column=column) if column else None
    if test:  # so that a fault in the test rows shows now
        labelled_rows(schema, test, subgroups)
    sizes = {"inputs": schema.inputs, "outputs": schema.target.outputs, "kind": "mlp" if own is None else "own"}
    shape = Architecture(**settings.network.model_dump(exclude={"ramps"}), **sizes)
    network = with_given_weights(shape, weights, schema.target)
    encoded = schema.encode(public, lenient=True) if public and all(name in public for name in schema.names) else None
    return Start(agreement, warnings, subgroups, earlier.model if earlier else network, encoded, test)


def _outside_rows(job: Job[T], reading: Reading) -> tuple[Table | None, Table | None]:
    """Read the public rows and the test rows. A private demo has its own."""
    read = partial(read_table, reading=reading, expected=[job.settings.data.target or ""])
    public, test = (read(path) if path else None for path in (job.inputs.public, job.inputs.test))
    if job.federation.protection == "none" or not job.federation.demo:
        return public, test
    shard, held_back, _ = (Table(rows, reading) for rows in outside_rows())
    return public or shard, test or held_back


def _note_exceptions(job: Job[T], public: Table | None, test: Table | None) -> None:
    """Note what a privacy guarantee does not cover."""
    inputs, note = job.inputs, job.federation.progress.note
    if job.federation.protection == "none":
        return
    if inputs.start:
        note("The model that this job started from is outside its privacy guarantee.")
    if job.federation.demo:
        note("Of the demo table, 50 rows serve as public rows and a fifth as test rows outside the run.")
        return
    if public and inputs.public and inputs.public.name.endswith(SHARD):
        note(f"{len(public)} rows were set aside as public, outside the guarantee. They are not stored or plotted.")
    if test:
        note("The test rows were scored outside the run, without noise and outside its guarantee.")


def with_baselines(job: Job[T], start: Start) -> Start:
    """Add a constant and the regression. Under differential privacy they would cost budget, and are left out."""
    federation, agreement, schema = job.federation, start.agreement, start.agreement.plan.columns
    if federation.accountant:
        return start
    baselines = {"constant": constant_model(schema, agreement.counts)}
    if problem := too_large(agreement):
        federation.progress.note(f"{problem} It is left out as a baseline.")
    elif fit := fit_regression(federation, agreement=agreement, precise=False):
        baselines["regression"] = fit.model(schema)
    else:
        federation.progress.note("The regression did not settle. It is left out as a baseline.")
    return replace(start, baselines=baselines)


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


def conclude(job: Job[T], start: Start, trained: Trained[Any], presentation: Presentation | None = None) -> Outcome:
    """Score and explain a model of any family."""
    presentation = presentation or Presentation()
    federation, settings, agreement, output = job.federation, job.settings, start.agreement, presentation.output
    plan, schema, counts = agreement.plan, agreement.plan.columns, agreement.counts
    target = schema.target
    predictor: Predictor = trained.model.predictor(schema, job.components.network)
    people = counts.people or (0 if start.public is None else len(start.public))
    study = Study(plan, predictor, output, rows=counts.rows.get("train", 0), people=people, public=start.public)
    scores = score_model(federation, study=study, groups=start.subgroups, test=start.test)
    wording, headline = Wording(schema), presentation.headline or target.headline
    baselines = score_baselines(federation, study, start.baselines, start.test) if scores.overall["metrics"] else {}
    if verdict := no_better(trained, scores.overall["metrics"], baselines, headline):
        federation.progress.say(verdict)
    doubts = list(map(wording.glossed, doubt_scores(federation, plan=plan, scores=scores, counts=counts)))
    federation.progress.warn(doubts)
    wanted, rows = settings.background, settings.explain.importance_rows
    sketch = measure_sketch(federation, study=study, count=wanted.frequencies) if settings.sketched else None
    audit = run_audit(federation, study=study, sketch=sketch) if settings.audited else None
    background, fidelity = choose_background(federation, study=study, sketch=sketch, audit=audit, settings=wanted)
    importance = measure_importance(federation, study=study, background=background, rows=rows)

    def page(summary: Summary) -> Page:
        from fedlens.tables.report import TableReport, plotted_output

        function, points = predictor.function(output), background.points
        values = job.components.explainer.shapley(function, points, background, schema.owners, ROUGH, settings.seed)
        examples = plotted_output(schema, output, schema.decode(points), values, "synthetic rows")
        extra = presentation.chapters(summary, predictor, background)
        return TableReport(schema, scores.sums, examples, headline, predictor.model.in_words, extra, verdict).page(
            summary
        )

    shapley = ShapleySettings(**settings.explain.model_dump(include=set(ShapleySettings.model_fields)))
    card = TableCard(plan=plan, model=trained.model, shapley=shapley, output=output, seed=settings.seed)
    data = data_summary(target.task, counts.rows, "row", target.classes)
    data.update({"target": target.name, "set_aside": agreement.set_aside, "warnings": doubts + start.warnings})
    delivery = partial(keep_table_result, plan=plan, model=trained.model, audit=audit)
    outcome = Outcome(data, scores, trained, importance, fidelity, table_files(card, background), page, delivery)
    if labels := {name: wording.heading(name) for name, entry in wording.entries.items() if entry.label or entry.unit}:
        outcome.details["labels"] = labels
    if baselines:
        outcome.details["baselines"] = baselines
    return outcome


def split(settings: TableSettings, cut: Cut, inputs: Inputs) -> tuple[dict[str, Path], Inputs]:
    """Under differential privacy a few rows become public, unless something else describes the columns."""
    with_shard = bool(settings.promise and not inputs.public and not inputs.start)
    files = split_into_sites(cut, settings.data, with_shard=with_shard)
    return files, replace(inputs, public=cut.folder / SHARD) if with_shard else inputs


def check(job: Job[T], path: Path, first_stages: Callable[[Job[T]], Start] = prepare) -> list[dict[str, str]]:
    if job.settings.data.target is None:
        raise FedlensError("Name the column to predict with --target.")
    table = read_table(path, job.settings.data.reading, [job.settings.data.target])
    job.federation.progress.warn(table.facts.notes)
    agreement = first_stages(job).agreement
    if rows := agreement.counts.rows:
        parts = f"{rows['train']:,} to train, {rows['validation']:,} to validate, {rows['test']:,} to test"
        noised = ", in noised counts of people" if job.settings.promise else ""
        job.federation.progress.say(f"{len(table):,} rows{noised}: {parts}.")
    return column_readings(agreement, read_table(path, agreement.plan.source.reading, [job.settings.data.target]))


def table_method(name: str, settings: type[T], run: Callable[[Job[T]], Outcome], **own: Any) -> Method[T]:
    """Define a job on tables. `own` holds the fields of `Method` in which it differs from the main job."""
    demo = Demo(CANCER, {"data": {"target": CANCER_TARGET}}, write_cancer_rows)
    return replace(Method(name, settings, run, table_stages, TableResult, split=split, check=check, demo=demo), **own)

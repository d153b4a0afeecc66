"""The stages of a job on tables before training."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from fedlens.arrays import Array
from fedlens.data.targets import Binary
from fedlens.errors import FedlensError, quoted
from fedlens.evaluation.decisions import ThresholdSettings
from fedlens.methods.base import Job
from fedlens.methods.table_settings import TableSettings
from fedlens.reading import Reading, Table, read_table
from fedlens.results.result import starting_point
from fedlens.simulation.demo import outside_rows
from fedlens.simulation.tables import SHARD
from fedlens.tables.checks.giveaways import find_giveaways
from fedlens.tables.checks.preview import announce
from fedlens.tables.checks.units import compare_units
from fedlens.tables.columns.agreement import Agreement, adopt_columns, agree_on_columns
from fedlens.tables.columns.earlier import check_columns, check_holdout
from fedlens.tables.evidence.outcomes import labelled_rows
from fedlens.tables.evidence.scores import score_model
from fedlens.tables.evidence.subgroups import Subgroups, agree_on_subgroups
from fedlens.tables.models.linear import Linear
from fedlens.tables.models.model import TableModel
from fedlens.tables.models.network import Architecture
from fedlens.tables.models.start import with_given_weights
from fedlens.tables.models.training import validation_sums
from fedlens.tables.regression.baselines import constant_model
from fedlens.tables.regression.newton import fit_regression, too_large
from fedlens.tables.result import TableCard
from fedlens.tables.wording import Wording

T = TypeVar("T", bound=TableSettings)


@dataclass(frozen=True)
class Start:
    """All that is known before training. By then the data has passed every check."""

    agreement: Agreement
    warnings: list[str]
    subgroups: list[Subgroups]
    model: TableModel  # the one given with --start, or else the settings' network without weights
    public: Array | None  # encoded
    test: Table | None  # rows outside the run, which the server scores
    baselines: dict[str, Linear] = field(default_factory=dict)  # the last is the best


def prepare(job: Job[T]) -> Start:
    federation, settings, own = job.federation, job.settings, job.components.network
    earlier, weights = starting_point(job.inputs.start, TableCard, settings.training.rounds)
    public, test = _outside_rows(job, settings.data.reading)
    _note_exceptions(job, public, test)
    _check_scoring(job)
    # No rows are held out for a step that the sites will not run, nor where each row has its turn in a fold.
    scored = not test and not settings.report.folds and score_model.steps(federation.protection)
    validation = settings.data.validation if federation.allows(validation_sums) else 0.0
    data = settings.data.model_copy(update={"validation": validation, "test": settings.data.test if scored else 0.0})
    if federation.accountant:
        federation.accountant.keep_back(audit=settings.privacy.audit if settings.audited else 0.0)
    if earlier:
        check_columns(earlier.plan, data, settings.task)
        if note := check_holdout(earlier.plan, data):
            federation.progress.note(note)
        agreement = adopt_columns(federation, plan=earlier.plan, data=data)
    else:
        agreement = agree_on_columns(federation, data=data, task=settings.task, public=public)
    (warnings, subgroups), schema = examine(job, agreement), agreement.plan.columns
    public, test = _outside_rows(job, schema.reading)  # now with the codes that were agreed
    if test:  # so that a fault in the test rows shows now
        labelled_rows(schema, test)
        schema.encode_compactly(test)
        for column in subgroups:
            column.codes(test)
    sizes = {"inputs": schema.inputs, "outputs": schema.target.outputs, "kind": "mlp" if own is None else "own"}
    shape = Architecture(**settings.network.model_dump(exclude={"ramps"}), **sizes)
    network = with_given_weights(shape, weights, schema.target)
    encoded = schema.encode(public, lenient=True) if public and all(name in public for name in schema.names) else None
    return Start(agreement, warnings, subgroups, earlier.model if earlier else network, encoded, test)


def examine(job: Job[T], agreement: Agreement) -> tuple[list[str], list[Subgroups]]:
    """Return the warnings about the agreed columns, and the subgroups."""
    federation = job.federation
    plan = agreement.plan
    target = agreement.plan.columns.target
    announce(federation.progress, agreement)
    if job.settings.threshold != ThresholdSettings() and not isinstance(target, Binary):
        raise FedlensError(f"A threshold needs two classes, and the task for '{target.name}' is {target.task}.")
    giveaways = (
        find_giveaways(federation, plan=plan, rows_each=agreement.counts.rows_each) if plan.source.target else []
    )
    warnings = [*agreement.warnings, *giveaways, *compare_units(federation, plan=plan)]
    federation.progress.warn(warnings := list(map(Wording(plan.columns).glossed, warnings)))
    return warnings, [agree_on_subgroups(federation, plan=plan, column=column) for column in job.settings.subgroups]


def _check_scoring(job: Job[T]) -> None:
    federation, settings, report = job.federation, job.settings, job.settings.report
    if settings.threshold.rule and not settings.data.validation:
        raise FedlensError("A rule chooses the threshold on validation rows. Set data.validation above 0, as to 0.1.")
    if (report.folds or report.leave_site_out) and job.inputs.start:
        raise FedlensError(
            "The model of --start has seen the rows that report.folds or report.leave_site_out would score."
        )
    if report.folds and job.inputs.test:
        raise FedlensError("Give either --test or report.folds, since each says which rows score the model.")
    if not report.leave_site_out:
        return
    least = max(federation.fewest_sites, 2 if federation.masked else 1)
    private = [site for site in federation.sites if site not in federation.publishing]
    if len(federation.sites) <= federation.fewest_sites:
        raise FedlensError(
            f"report.leave_site_out needs more sites than the {federation.fewest_sites} that a sum must have."
        )
    if not federation.publishing or 0 < len(private) < least:
        raise FedlensError(
            f"report.leave_site_out would give away the totals of site {quoted(private)}, whose policy lacks "
            "site_figures. Only its administrator can change that."
        )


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
    federation = job.federation
    agreement = start.agreement
    schema = start.agreement.plan.columns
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

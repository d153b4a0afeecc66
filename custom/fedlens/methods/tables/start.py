"""Where a job on tables starts: the columns agreed or taken from an earlier result, and the first weights."""

from dataclasses import dataclass, replace

from fedlens.arrays import Array, Arrays
from fedlens.data import demo
from fedlens.data.agreement import Agreement, agree, row_counts, row_totals
from fedlens.data.header import column_names
from fedlens.data.private_agreement import agree_privately, counted_privately
from fedlens.data.reading import read_table
from fedlens.data.settings import DataSettings
from fedlens.data.site_rows import Plan, Source
from fedlens.data.table import Table, find
from fedlens.errors import FedlensError, quoted
from fedlens.federation.federation import Federation
from fedlens.learning.networks import Architecture, OwnNetwork, build_network, load_weights, weights_of
from fedlens.learning.private_training import linear_start
from fedlens.methods.base import SHARD, Inputs
from fedlens.methods.starting import starting_point
from fedlens.methods.tables.result import ModelCard
from fedlens.methods.tables.settings import TableSettings
from fedlens.privacy.spending import Spending


@dataclass(frozen=True)
class Start:
    agreement: Agreement
    architecture: Architecture
    weights: Arrays
    spending: Spending | None
    public: Array | None  # encoded
    test: Table | None  # rows outside the run, which the server scores

    @property
    def plan(self) -> Plan:
        return self.agreement.plan


def start_on_tables(
    federation: Federation, settings: TableSettings, network: OwnNetwork | None, inputs: Inputs
) -> Start:
    federation.progress.stage(f"Agreeing on columns with {len(federation.sites)} sites")
    earlier, weights = starting_point(inputs.start, ModelCard, settings.training.rounds)
    spending = Spending(settings.promise, len(federation.sites)) if settings.promise else None
    public, test = _outside_rows(federation, settings, inputs)
    data = settings.data
    if spending:
        data = data.model_copy(update={"validation": 0.0, "test": data.test * (spending.unit != "site")})
        if weights:
            federation.progress.note("The model that this job started from is outside its privacy guarantee.")
    data = data.model_copy(update={"test": 0.0}) if test else data
    if earlier:
        agreement = _adopt(federation, earlier.plan, data, spending)
    else:
        if spending:
            agreement = agree_privately(federation, data, settings.task, settings.seed, spending, public)
        else:
            agreement = agree(federation, data, settings.task, settings.seed, public)
        if data.scaling == "minmax":
            agreement = replace(
                agreement, plan=agreement.plan.model_copy(update={"columns": agreement.plan.columns.min_max_scaled()})
            )
    announce(federation, agreement)
    schema = agreement.plan.columns
    if test:
        schema.encode_compactly(test)  # so that a fault in the test rows shows before training
    shape = {"inputs": schema.inputs, "outputs": schema.target.outputs, "kind": "mlp" if network is None else "own"}
    architecture = earlier.architecture if earlier else Architecture(**settings.network.model_dump(), **shape)
    built = build_network(architecture, network, settings.seed)
    encoded = schema.encode(public, lenient=True) if public and all(name in public for name in schema.names) else None
    first = weights_of(load_weights(built, weights) if weights else built)
    if spending and spending.unit != "site" and not weights:
        first = linear_start(architecture, first, settings.seed)
    return Start(agreement, architecture, first, spending, encoded, test)


def _outside_rows(federation: Federation, settings: TableSettings, inputs: Inputs) -> tuple[Table | None, Table | None]:
    data, expected = settings.data, [settings.data.target or ""]
    public, test = (read_table(path, data.reading, expected) if path else None for path in (inputs.public, inputs.test))
    if federation.demo and settings.promise:
        federation.progress.note(
            "Of the demo table, 50 rows serve as public rows and a fifth as test rows outside the run."
        )
        shard, held_back, _ = (Table(rows, data.missing) for rows in demo.outside_rows())
        return public or shard, test or held_back
    if public and inputs.public and inputs.public.name.endswith(SHARD):
        federation.progress.note(
            f"{len(public)} rows were set aside as public rows, outside the guarantee. They are not stored or plotted."
        )
    if test and settings.promise:
        federation.progress.note("The test rows were scored outside the run, without noise and outside its guarantee.")
    return public, test


def _adopt(federation: Federation, plan: Plan, data: DataSettings, spending: Spending | None) -> Agreement:
    """Keep an earlier result's columns, and its hold-out, so that no row that trained it comes to score it."""
    if data.target and not data.target.isdecimal() and find(data.target, [plan.source.target]) is None:
        raise FedlensError(f"The earlier result predicts '{plan.source.target}', not '{data.target}'.")
    reading = data.reading if data.reading != DataSettings().reading else plan.source.reading
    source = Source(reading=reading, target=plan.source.target, group=data.group or plan.source.group)
    holdout = plan.holdout.model_copy(
        update={"group": source.group, "validation": data.validation, "test": min(data.test, plan.holdout.test)}
    )
    plan = Plan(source=source, columns=plan.columns, holdout=holdout)
    federation.each(column_names(source=source))
    if spending:
        return counted_privately(federation, plan, {}, spending, None, ordered=True)
    counts = federation.sum(row_counts(plan=plan))
    return Agreement(plan, {}, row_totals(counts["parts"]), int(counts["people"]), tuple(counts["classes"]))


def announce(federation: Federation, agreement: Agreement) -> None:
    progress, schema = federation.progress, agreement.plan.columns
    target = schema.target
    detail = {
        "binary": f"; the positive class is {quoted(target.classes[-1:])}",
        "multiclass": f"; the classes are {quoted(target.classes)}",
    }
    progress.say(
        f"The task is {target.task}: '{target.name}' from {len(schema.features)} features{detail.get(target.task, '')}."
    )
    for name, reason in agreement.set_aside.items():
        progress.say(f"Set aside: '{name}' {reason}.")
    if left_out := agreement.rows.get("without_target"):
        progress.note(f"Left out: {left_out:,} rows whose '{target.name}' is missing, or a class too rare to name.")

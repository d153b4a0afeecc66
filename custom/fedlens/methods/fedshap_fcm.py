"""FedSHAP-FCM: FedAvg trains a network, and a federated background makes its Shapley values the same everywhere."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from fedlens.arrays import Arrays
from fedlens.background.importance import importance_sums
from fedlens.background.tables import BackgroundSettings, build_background
from fedlens.data import demo
from fedlens.data.agreement import Agreement, agree
from fedlens.data.reading import read_table
from fedlens.data.settings import DataSettings, Task
from fedlens.data.site_rows import Plan
from fedlens.data.splitting import split_table
from fedlens.errors import FedlensError, quoted
from fedlens.explain.shapley import ShapleySettings
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import STEPS, step
from fedlens.learning.fedavg import RowMean, TrainingSettings
from fedlens.learning.metrics import metrics_from, rows_in
from fedlens.learning.model import Model
from fedlens.learning.networks import Architecture, NetworkSettings, build_network, load_weights, weights_of
from fedlens.learning.scoring import own_figures, score, site_figures
from fedlens.learning.table_training import train_on_tables
from fedlens.methods.base import Cut, Files, Inputs, JobSettings, Method, Outcome, Parts
from fedlens.methods.delivery import store_copy
from fedlens.methods.table_result import ModelCard, TableResult, evaluate, model_files, records
from fedlens.methods.table_start import adopt, read_start
from fedlens.storage.result_folder import to_json


class ExplainSettings(ShapleySettings):
    importance_rows: int = Field(600, ge=1, description="About how many rows, over all sites, give global importance.")


class Settings(JobSettings):
    task: Task | None = Field(None, description="binary, multiclass or regression; by default inferred.")
    data: DataSettings = DataSettings()
    network: NetworkSettings = NetworkSettings()
    training: TrainingSettings = TrainingSettings()
    background: BackgroundSettings = BackgroundSettings()
    explain: ExplainSettings = ExplainSettings()

    @property
    def dataset(self) -> str:
        return self.data.dataset


PAPER = {
    "data": {"validation": 0},
    "training": {
        "epochs": 5,
        "learning_rate": 0.01,
        "weight_decay": 0,
        "batch_size": 64,
        "optimiser": "adam",
        "patience": None,
        "server_optimiser": "average",
    },
    "background": {"method": "fcm"},
}


def run(federation: Federation, settings: Settings, parts: Parts, inputs: Inputs) -> Outcome:
    progress = federation.progress
    if federation.demo:
        progress.note(f"No data is configured, so this is a demo on {demo.DESCRIPTION}.")
    progress.stage(f"Agreeing on columns with {len(federation.sites)} sites")
    earlier, start = read_start(inputs.start)
    if not settings.training.rounds and start is None:
        raise FedlensError("With training.rounds=0 the job needs a model to explain. Give one with --start.")
    if earlier:
        agreement = adopt(federation, earlier, settings.data)
    else:
        agreement = agree(federation, settings.data, settings.task, settings.seed)
    plan, schema = agreement.plan, agreement.plan.columns
    if inputs.test:
        plan = plan.model_copy(update={"holdout": plan.holdout.model_copy(update={"test": 0.0})})
    announce(federation, agreement)

    progress.stage("Training")
    architecture = Architecture(
        hidden=settings.network.hidden,
        inputs=schema.inputs,
        outputs=schema.target.outputs,
        own=parts.network is not None,
    )
    architecture = earlier.architecture if earlier else architecture
    network = build_network(architecture, parts.network, settings.seed)
    start = weights_of(load_weights(network, start) if start else network)
    training = train_on_tables(
        federation, plan, architecture, start, settings.training, parts.aggregator, agreement.rows["train"]
    )
    weights, model = training.best, Model(schema, load_weights(network, training.best))

    progress.stage("Scoring")
    if inputs.test:
        sums = evaluate(model, read_table(inputs.test, schema.reading, [schema.target.name])).sums
    else:
        sums = score(federation, plan, architecture, weights)
    by_site = federation.figures(site_figures(plan=plan, architecture=architecture, weights=weights))

    progress.stage("Building the background")
    background = build_background(federation, plan, model, settings.background, agreement.people, settings.seed)

    progress.stage("Explaining")
    shapley = ShapleySettings(exact_up_to=settings.explain.exact_up_to, evaluations=settings.explain.evaluations)
    card = ModelCard(plan=plan, architecture=architecture, shapley=shapley, output="probability", seed=settings.seed)
    examples = parts.explainer(model.function(), background.points, background, schema.owners, shapley, settings.seed)
    totals = federation.sum(
        importance_sums(
            plan=plan,
            architecture=architecture,
            weights=weights,
            points=background.points,
            shares=background.weights,
            output=card.output,
            fraction=settings.explain.importance_rows / agreement.rows["train"],
        )
    )
    importance = totals["total"] / totals["rows"] * (schema.target.numeric.scale if schema.target.numeric else 1)
    summary: dict[str, Any] = {
        "task": schema.target.task,
        "target": schema.target.name,
        "classes": schema.target.classes,
        "rows": agreement.rows | {"scored": rows_in(sums)},
        "set_aside": agreement.set_aside,
        "metrics": metrics_from(schema.target, sums),
        "best_round": training.best_round,
        "history": training.history,
        "sites": by_site,
        "importance": {schema.names[index]: importance[index] for index in np.argsort(-importance)},
        "fidelity": {"relative_error": None},
    }
    explained = {
        "rows": records(schema.decode(background.points)),
        "base": examples.base.tolist(),
        "values": examples.values.tolist(),
    }
    files = model_files(card, weights, background) | {"explanations.json": to_json(explained)}
    return Outcome(
        summary,
        files,
        lambda files: keep_table_result(plan=plan, architecture=architecture, weights=weights, files=files),
    )


def announce(federation: Federation, agreement: Agreement) -> None:
    progress, schema = federation.progress, agreement.plan.columns
    target = schema.target
    detail = {
        "binary": f"the positive class is {quoted(target.classes[-1:])}",
        "multiclass": f"the classes are {quoted(target.classes)}",
        "regression": "its values are predicted in their own units",
    }
    progress.say(
        f"The task is {target.task}: '{target.name}' from {len(schema.features)} features; {detail[target.task]}."
    )
    for name, reason in agreement.set_aside.items():
        progress.say(f"Set aside: '{name}' {reason}.")
    if left_out := agreement.rows["without_target"]:
        progress.note(f"Left out: {left_out} rows whose '{target.name}' is missing, or a class too rare to name.")


@step("nothing: the site stores its copy of the result")
def keep_table_result(site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays, files: Files) -> None:
    store_copy(site, files, {"metrics": own_figures(site, plan, architecture, weights)})


def split(settings: Settings, cut: Cut, inputs: Inputs) -> tuple[dict[str, Path], Inputs]:
    data = settings.data
    if data.target is None:
        raise FedlensError("Name the column to predict with --target.")
    table = read_table(cut.path, data.reading, [data.target])
    target, group = table.meant(data.target), data.group and table.meant(data.group)
    assigned = split_table(table, target, group, len(cut.sites), cut.split, settings.seed)
    files = {site: cut.folder / f"{site}.parquet" for site in cut.sites}
    for number, path in enumerate(files.values()):
        table.frame[assigned == number].to_parquet(path, index=False)
    return files, inputs


METHOD = Method(
    "fedshap_fcm", Settings, run, TableResult, lambda _: list(STEPS.values()), lambda _: RowMean(), split, PAPER
)

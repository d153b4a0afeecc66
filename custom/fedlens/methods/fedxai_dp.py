"""FedXAI-DP: differentially private training, in which sites count more for the features that matter more to them."""

from pydantic import Field

from fedlens.arrays import seeded
from fedlens.background.tables import random_rows
from fedlens.config import Section
from fedlens.federation.federation import Federation
from fedlens.learning.shap_weighting import EXPLAINED_ROWS, ShapWeighted
from fedlens.methods.base import Inputs, Method, Outcome, Parts
from fedlens.methods.tables.evidence import Evidence, inspect
from fedlens.methods.tables.files import CANCER_DEMO, check_table, split_into_sites
from fedlens.methods.tables.result import TableResult
from fedlens.methods.tables.settings import TableSettings
from fedlens.methods.tables.start import start_on_tables
from fedlens.methods.tables.steps import table_steps
from fedlens.methods.tables.training import train


class AggregationSettings(Section):
    shap_weight: float = Field(0.5, ge=0, le=1, description="λ: how far importances weight the mean; 0 is FedAvg.")


class Settings(TableSettings):
    aggregation: AggregationSettings = AggregationSettings()


DEFAULTS = {"network": {"hidden": [128, 64, 32]}, "training": {"rounds": 50}, "privacy": {"epsilon": 2}}
PAPER = {
    "training": {
        "steps": 200,
        "batch_size": 200,
        "optimiser": "adam",
        "learning_rate": 0.001,
        "weight_decay": 1e-4,
        "patience": None,
        "server_optimiser": "average",
    },
    "data": {"validation": 0},
    "privacy": {"unit": "site", "clip": 3},
}


def run(federation: Federation, settings: Settings, parts: Parts, inputs: Inputs) -> Outcome:
    if settings.promise and settings.promise.unit == "site":
        federation.progress.note(
            "Each site's whole update is clipped and noised, as in the paper. Unlike there, sites count equally, and "
            "importances come from the noised model on public rows, so that nothing leaves outside the guarantee."
        )
    start = start_on_tables(federation, settings, parts.network, inputs)
    findings, reference = inspect(federation, settings, start), None
    if settings.aggregation.shap_weight:
        rng = seeded("reference", settings.seed)
        rows = random_rows(start.plan.columns, EXPLAINED_ROWS, rng) if start.public is None else start.public
        reference = rng.permutation(rows)[:EXPLAINED_ROWS]
    training = train(federation, settings, start, parts.aggregator, reference)
    return Evidence(federation, settings, parts, start, training).gather(findings)


METHOD = Method(
    name="fedxai_dp",
    settings=Settings,
    run=run,
    load=TableResult,
    steps=table_steps,
    aggregator=lambda settings: ShapWeighted(settings.aggregation.shap_weight),
    split=split_into_sites,
    check=check_table,
    demo=CANCER_DEMO,
    defaults=DEFAULTS,
    paper=PAPER,
    simulation=(4, "dirichlet"),
)

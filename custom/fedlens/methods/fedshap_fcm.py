"""FedSHAP-FCM: FedAvg trains a network, and a federated background makes its Shapley values the same everywhere."""

from fedlens.federation.federation import Federation
from fedlens.learning.fedavg import RowMean
from fedlens.methods.base import Inputs, Method, Outcome, Parts
from fedlens.methods.tables.evidence import Evidence, inspect
from fedlens.methods.tables.files import CANCER_DEMO, check_table, split_into_sites
from fedlens.methods.tables.result import TableResult
from fedlens.methods.tables.settings import TableSettings
from fedlens.methods.tables.start import start_on_tables
from fedlens.methods.tables.steps import table_steps
from fedlens.methods.tables.training import train

PAPER = {
    "data": {"scaling": "minmax", "validation": 0},
    "training": {
        "rounds": None,
        "epochs": 5,
        "batch_size": 64,
        "optimiser": "adam",
        "learning_rate": 0.01,
        "weight_decay": 0,
        "patience": None,
        "server_optimiser": "average",
    },
    "background": {"method": "fcm"},
}


def run(federation: Federation, settings: TableSettings, parts: Parts, inputs: Inputs) -> Outcome:
    if settings.preset:
        federation.progress.note(
            "Departures from the paper: ranges end at the smallest group, not at the extremes, and a centroid that "
            "copies a row or stands for fewer than the smallest group is moved or dropped."
        )
    start = start_on_tables(federation, settings, parts.network, inputs)
    findings = inspect(federation, settings, start)
    training = train(federation, settings, start, parts.aggregator)
    return Evidence(federation, settings, parts, start, training).gather(findings)


METHOD = Method(
    name="fedshap_fcm",
    settings=TableSettings,
    run=run,
    load=TableResult,
    steps=table_steps,
    aggregator=lambda _settings: RowMean(),
    split=split_into_sites,
    check=check_table,
    demo=CANCER_DEMO,
    paper=PAPER,
)

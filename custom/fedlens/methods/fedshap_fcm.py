"""FedSHAP-FCM: FedAvg trains a network, and a federated background makes its Shapley values the same everywhere."""

from functools import partial

from fedlens.methods import table_jobs
from fedlens.methods.base import AVERAGED_ADAM, Job, Outcome
from fedlens.methods.table_conclusion import conclude
from fedlens.methods.table_settings import TableSettings
from fedlens.methods.table_start import prepare

PAPER = {
    "data": dict(scaling="minmax", validation=0),
    "training": dict(
        AVERAGED_ADAM, rounds=None, epochs=5, batch_size=64, learning_rate=0.01, weight_decay=0, patience=None
    ),
    "background": dict(method="fcm"),
}


def run(job: Job[TableSettings]) -> Outcome:
    if job.settings.preset:
        job.federation.progress.note(
            "Departures from the paper: ranges end at the smallest group, not at the extremes, and a centroid that "
            "copies a row or stands for fewer than the smallest group is moved or dropped."
        )
    return conclude(job, *table_jobs.fit(job, prepare(job)), refit=partial(table_jobs.fit, job))


METHOD = table_jobs.table_method("fedshap_fcm", TableSettings, run, paper=PAPER)

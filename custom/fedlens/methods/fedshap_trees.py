"""Boosted trees, with Shapley values against every site's real rows."""

from functools import partial
from typing import Self

from pydantic import model_validator

from fedlens.errors import FedlensError
from fedlens.learning import Trained
from fedlens.methods import table_jobs
from fedlens.methods.base import Job, Outcome
from fedlens.methods.table_conclusion import Presentation, conclude
from fedlens.methods.table_settings import TableNetwork, TableSettings
from fedlens.methods.table_start import Start, prepare, with_baselines
from fedlens.tables.models.schedule import TableTraining
from fedlens.tables.regression.newton import fit_regression
from fedlens.tables.trees.boosting import Schedule, TreeSettings, boost, directions
from fedlens.tables.trees.model import Trees

_SCHEDULE = {"rounds", "patience", "learning_rate"}  # the settings of `training` that trees have


class Settings(TableSettings):
    trees: TreeSettings = TreeSettings()

    @model_validator(mode="after")
    def _fits_the_job(self) -> Self:
        if self.privacy.epsilon:
            raise ValueError("trees have no privacy mechanism. For privacy.epsilon, use fedshap_fcm or fedxai_dp")
        if self.preset:
            raise ValueError("fedshap_trees follows no paper, and has no preset")
        others = self.training.model_dump(exclude=_SCHEDULE) != TableTraining().model_dump(exclude=_SCHEDULE)
        if others or self.network != TableNetwork():
            raise ValueError(
                "fedshap_trees trains no network. Of network and training, only training.rounds, training.patience "
                "and training.learning_rate apply"
            )
        return self

    @property
    def schedule(self) -> Schedule:
        rounds, patience = self.training.rounds, self.training.patience
        return Schedule(
            rounds=None if rounds == "auto" else rounds,
            patience=patience,
            rate=self.training.learning_rate,
        )


def _prepare(job: Job[Settings]) -> Start:
    if job.components.network is not None:
        raise FedlensError("fedshap_trees trains no network, so --network does not apply.")
    start = prepare(job)
    if job.inputs.start and type(start.model) is not Trees:
        raise FedlensError("fedshap_trees can start only from a result that holds boosted trees of fedlens.")
    if job.inputs.start and job.settings.trees.monotone:
        raise FedlensError("trees.monotone cannot bind the trees that --start holds. Leave out one of the two.")
    directions(start.agreement.plan.columns, job.settings.trees)
    return start


def _fit(job: Job[Settings], start: Start) -> tuple[Start, Trained[Trees]]:
    settings, start = job.settings, with_baselines(job, start)
    agreement = start.agreement
    earlier = start.model if isinstance(start.model, Trees) else None
    if earlier and settings.training.rounds == 0:
        return start, Trained(earlier)
    shape, schedule = settings.trees, settings.schedule
    return start, boost(job.federation, agreement=agreement, settings=shape, schedule=schedule, start=earlier)


def run(job: Job[Settings]) -> Outcome:
    start, trained = _fit(job, _prepare(job))
    presentation = Presentation(start.agreement.plan.columns.target.margin_output)
    return conclude(job, start, trained, presentation, refit=partial(_fit, job))


METHOD = table_jobs.table_method(
    "fedshap_trees",
    Settings,
    run,
    stages=partial(table_jobs.table_stages, training=[fit_regression, boost, *table_jobs.FOR_TREES]),
    check=partial(table_jobs.check, first_stages=_prepare),
    defaults={"training": {"learning_rate": Schedule.rate}},
)

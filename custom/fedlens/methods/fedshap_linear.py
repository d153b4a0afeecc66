"""Linear, logistic or multinomial regression, equal to the fit on pooled rows, with its coefficients' intervals."""

from dataclasses import replace
from functools import partial
from typing import Self

from pydantic import model_validator

from fedlens.errors import FedlensError
from fedlens.learning import Trained
from fedlens.methods import table_jobs
from fedlens.methods.base import Job, Outcome
from fedlens.methods.table_conclusion import Presentation, conclude
from fedlens.methods.table_settings import TableNetwork, TableSettings
from fedlens.methods.table_start import Start, prepare
from fedlens.tables.models.linear import Linear
from fedlens.tables.models.schedule import TableTraining
from fedlens.tables.regression.baselines import constant_model
from fedlens.tables.regression.coefficients import coefficient_table, penalty_note
from fedlens.tables.regression.newton import Fit, fit_regression
from fedlens.tables.regression.report import coefficients_chapter


class Settings(TableSettings):
    @model_validator(mode="after")
    def _fits_the_job(self) -> Self:
        if self.privacy.epsilon:
            raise ValueError("a regression has no privacy mechanism. For privacy.epsilon, use fedshap_fcm or fedxai_dp")
        if self.data.scaling != "standard":
            raise ValueError(
                "a regression's coefficients are in the columns' own units, so data.scaling does not apply"
            )
        if self.preset:
            raise ValueError("fedshap_linear follows no paper, and has no preset")
        if self.network != TableNetwork() or self.training != TableTraining():
            raise ValueError("fedshap_linear trains no network, so no setting of network or training applies")
        return self


def _fit(job: Job[Settings], start: Start, *, precise: bool) -> tuple[Start, Trained[Linear], Fit]:
    agreement = start.agreement
    schema = start.agreement.plan.columns
    sites = len(job.federation.sites)
    fit = fit_regression(job.federation, agreement=agreement, precise=precise)
    if not fit:
        raise FedlensError(
            "The regression did not settle. Merge rare categories, or leave out columns that repeat others."
        )
    history = [{"round": number, "sites": sites, "training_loss": loss} for number, loss in enumerate(fit.losses, 1)]
    start = replace(start, baselines={"constant": constant_model(schema, agreement.counts)})
    return start, Trained(fit.model(schema), len(history), history), fit


def run(job: Job[Settings]) -> Outcome:
    if job.components.network is not None or job.inputs.start:
        raise FedlensError("fedshap_linear fits its own model, so --network and --start do not apply.")
    start, trained, fit = _fit(job, prepare(job), precise=True)
    job.federation.progress.warn(warnings := list(filter(None, [penalty_note(fit)])))
    schema, grouped = start.agreement.plan.columns, bool(start.agreement.plan.source.group)
    table = coefficient_table(schema, fit)
    presentation = Presentation(
        output=schema.target.margin_output if schema.target.outputs == 1 else "probability",
        chapters=lambda *_: [coefficients_chapter(schema, table, grouped=grouped)],
    )
    start = replace(start, warnings=start.warnings + warnings)
    outcome = conclude(job, start, trained, presentation, refit=lambda other: _fit(job, other, precise=False)[:2])
    outcome.details.update({"coefficients": table, "penalty": fit.penalty})
    return outcome


METHOD = table_jobs.table_method(
    "fedshap_linear",
    Settings,
    run,
    stages=partial(table_jobs.table_stages, training=[fit_regression]),
    defaults={"data": {"validation": 0}},
)

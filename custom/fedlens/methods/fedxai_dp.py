"""FedXAI-DP: differentially private training, in which sites count more for the features that matter more to them."""

from functools import partial

from pydantic import Field

from fedlens.arrays import seeded
from fedlens.config import Section
from fedlens.learning.fedavg import Aggregator
from fedlens.methods import table_jobs
from fedlens.methods.base import AVERAGED_ADAM, Job, Outcome
from fedlens.methods.table_conclusion import conclude
from fedlens.methods.table_settings import TableSettings
from fedlens.methods.table_start import prepare
from fedlens.tables.models.shap_weighting import EXPLAINED_ROWS, ShapWeighted


class AggregationSettings(Section):
    shap_weight: float = Field(0.5, ge=0, le=1, description="λ: how far importances weight the mean; 0 is FedAvg.")


class Settings(TableSettings):
    aggregation: AggregationSettings = AggregationSettings()

    private_rounds = 50


DEFAULTS = {"network": {"hidden": [128, 64, 32]}, "privacy": {"epsilon": 2}}
PAPER = {
    "training": dict(
        AVERAGED_ADAM, rounds=50, steps=200, batch_size=200, learning_rate=0.001, weight_decay=1e-4, patience=None
    ),
    "data": dict(validation=0),
    "privacy": dict(unit="site", clip=3),
}


def run(job: Job[Settings]) -> Outcome:
    if job.federation.protection == "site":
        job.federation.progress.note(
            "Each site's whole update is clipped and noised, as in the paper. Unlike there, sites count equally, and "
            "importances come from the noised model on public rows, so that nothing leaves outside the guarantee."
        )
    start, reference = prepare(job), None
    if job.settings.aggregation.shap_weight and job.federation.trusted:
        job.federation.progress.note(
            "The sites share the privacy noise, which protects only a plain sum, so importances do not weight the mean."
        )
    elif job.settings.aggregation.shap_weight:
        rng, schema = seeded("reference", job.settings.seed), start.agreement.plan.columns
        rows = schema.random_rows(EXPLAINED_ROWS, rng) if start.public is None else start.public
        reference = rng.permutation(rows)[:EXPLAINED_ROWS]
    fit = partial(table_jobs.fit, job, reference=reference)
    return conclude(job, *fit(start), refit=fit)


def aggregator(settings: Settings) -> Aggregator:
    return ShapWeighted(settings.aggregation.shap_weight)


METHOD = table_jobs.table_method(
    "fedxai_dp", Settings, run, aggregator=aggregator, defaults=DEFAULTS, paper=PAPER, simulation=(4, "dirichlet")
)

"""EARS-XTSK: FedAvg trains a two-tower recommender, which Grad×Input and TSK fuzzy rules explain."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from fedlens.config import Section
from fedlens.errors import FedlensError, quoted
from fedlens.federation import Federation, Stage, stage
from fedlens.learning import TrainingSettings
from fedlens.methods.base import AVERAGED_ADAM, Demo, Inputs, Job, JobSettings, Method, Outcome
from fedlens.recommender.catalogue import generated_catalogue, read_catalogue
from fedlens.recommender.explanations import explain_towers, log_records, persona_pairs
from fedlens.recommender.folder import table_file
from fedlens.recommender.item_vectors import FIELDS, Items, embed
from fedlens.recommender.result import ITEMS, RecommenderResult, TowerCard, recommender_files
from fedlens.recommender.site_users import Holding, UserPlan, agree_on_users, count_interactions, receive_items
from fedlens.recommender.towers import TowerSettings
from fedlens.recommender.training import TowerModel, keep_recommender, score_towers, train_towers
from fedlens.recommender.users import ages, read_records
from fedlens.report.page import Page
from fedlens.results.result import starting_point
from fedlens.results.summary import JobDetails, Summary, data_summary
from fedlens.simulation.demo import write_demo_users
from fedlens.simulation.splitting import Cut, split_users, united_catalogue


class DataSettings(Holding):
    dataset: str = Field("default", description="The name that each site's own config maps to a folder.")

    @property
    def holding(self) -> Holding:
        return Holding(**self.model_dump(exclude={"dataset"}))


class CatalogueSettings(Section):
    generated: bool = Field(False, description="Without --public, use the demo's synthetic catalogue.")


class Settings(JobSettings):
    data: DataSettings = DataSettings()
    catalogue: CatalogueSettings = CatalogueSettings()
    towers: TowerSettings = TowerSettings()
    training: TrainingSettings = TrainingSettings()


DEFAULTS = {
    "training": dict(
        AVERAGED_ADAM,
        rounds=60,
        patience=None,
        anneal=True,
        steps=5,
        batch_size=128,
        learning_rate=0.01,
        weight_decay=1e-5,
    )
}
PAPER = {
    "towers": dict(published=True),
    "training": dict(rounds=50, anneal=False, epochs=1, batch_size=32, learning_rate=0.001, weight_decay=0),
}


@stage("catalogue", [], title="Preparing the catalogue")
def _embed_catalogue(federation: Federation, path: Path | None) -> bytes:
    return embed(read_catalogue(path) if path else generated_catalogue()).to_bytes()


def _distribute_catalogue(job: Job[Settings], path: Path | None) -> Items:
    federation, progress = job.federation, job.federation.progress
    if path is None:
        if not (job.settings.catalogue.generated or federation.demo):
            raise FedlensError("The job has no catalogue. Give the table of items, which is public, with --public.")
        progress.note("The catalogue is synthetic.")
    content = path.read_bytes() if path and path.suffix == ".safetensors" else _embed_catalogue(federation, path)
    items = Items.from_bytes(content)
    progress.say(f"{len(items):,} items, each a vector of {items.vectors.shape[1]} numbers.")
    if lacking := [name for name in FIELDS if name not in items.groups]:
        progress.note(f"The catalogue has no {quoted(lacking)}, so the item vectors leave that out.")
    federation.tell(receive_items(content=content))
    return items


def _first_model(job: Job[Settings]) -> tuple[TowerModel, Items]:
    settings, inputs = job.settings, job.inputs
    earlier, weights = starting_point(inputs.start, TowerCard, settings.training.rounds)
    if earlier and inputs.start:
        return earlier.model, _distribute_catalogue(job, inputs.start / ITEMS)
    items = _distribute_catalogue(job, inputs.public)
    users = agree_on_users(job.federation, centred=not settings.towers.published)
    plan = UserPlan(inputs=users, holding=settings.data.holding, catalogue=items.digest, seed=settings.seed)
    return TowerModel(users=plan, towers=settings.towers, weights=weights), items


def run(job: Job[Settings]) -> Outcome:
    federation, settings = job.federation, job.settings
    if job.components.network is not None or job.inputs.test:
        raise FedlensError("ears_xtsk takes neither --network nor --test. It holds out a part of each user's items.")
    if settings.preset:
        federation.progress.note(
            "Departures from the paper: the server explains personas, not users, and ages are scaled without their "
            "extremes."
        )
    start, items = _first_model(job)
    counts = count_interactions(federation, plan=start.users)
    trained, drift = train_towers(
        federation,
        job.components,
        start=start,
        items=items,
        counts=counts,
        settings=settings.training,
        archived=bool(settings.preset),
    )
    model, recommender = trained.model, trained.model.recommender(items)
    scores, popular = score_towers(federation, model=model, popularity=counts.popularity)
    pairs, personas = persona_pairs(recommender, model.users.inputs, job.components.explainer)
    rules, importance, fidelity = explain_towers(federation, recommender, model=model, groups=list(pairs.contributions))

    def page(summary: Summary) -> Page:
        from fedlens.recommender.report import recommender_page

        return recommender_page(summary, rules, pairs, personas)

    dataset = "synthetic demo" if federation.demo else settings.dataset
    records = log_records(pairs, model.users.inputs, rules, dataset, "personas")
    records = [record | {"persona": persona} for record, persona in zip(records, personas, strict=True)]
    data, delivery = data_summary("recommendation", counts.rows, "user"), partial(keep_recommender, model=model)
    details = JobDetails(items=len(items), users=counts.users, popularity=popular, weight_drift=drift)
    files = recommender_files(model, items, rules, records)
    return Outcome(data, scores, trained, importance, fidelity, files, page, delivery, details)


def split(_settings: Settings, cut: Cut, inputs: Inputs) -> tuple[dict[str, Path], Inputs]:
    files = split_users(cut)
    return files, inputs if inputs.public or inputs.start else replace(inputs, public=table_file(cut.path, "items"))


def check(job: Job[Settings], path: Path) -> list[dict[str, str]]:
    records, inputs = read_records(path), agree_on_users(job.federation, centred=True)
    users, table, positives = records.users, records.interactions, "all"
    if (threshold := job.settings.data.threshold) is not None:
        positives = f"those with a rating of {threshold:g} or more"
    elif "label" in table:
        positives = "those with label 1"
    readings = {
        "users": f"{len(users):,}",
        "interactions": f"{len(table):,}, on {len(table.labels('item_id').names):,} items; positives are {positives}",
        "gender": f"female or male for {np.count_nonzero(inputs.encode(users)[:, 0]):,} users",
        "age": f"known for {np.isfinite(ages(users)).sum():,} users",
        "location": f"named to the server: {quoted(inputs.locations) or 'none'}",
    }
    return [{"Field": name, "Read as": text} for name, text in readings.items()]


def stages(_settings: Settings) -> list[Stage[..., Any]]:
    return [agree_on_users, count_interactions, train_towers, score_towers, explain_towers]


DEMO = Demo("synthetic users, who are no one's data", {"catalogue": {"generated": True}}, write_demo_users)
METHOD = Method(
    "ears_xtsk", Settings, run, stages, RecommenderResult, split, check, DEMO, DEFAULTS, PAPER, united_catalogue
)

"""EARS-XTSK: FedAvg trains a two-tower recommender, which Grad×Input and TSK fuzzy rules explain."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from fedlens.config import Section
from fedlens.data import Categorical
from fedlens.errors import FedlensError, quoted
from fedlens.federation import Federation, Stage, stage
from fedlens.learning import TrainingSettings
from fedlens.methods.base import AVERAGED_ADAM, Demo, Inputs, Job, JobSettings, Method, Outcome
from fedlens.methods.ears_columns import agree_on_inputs
from fedlens.reading import find
from fedlens.recommender.agreement import agree_on_users
from fedlens.recommender.catalogue import OWN_COLUMNS, generated_catalogue, read_catalogue
from fedlens.recommender.explanations import log_records, persona_pairs
from fedlens.recommender.folder import Layout, table_file
from fedlens.recommender.item_vectors import FIELDS, Items, embed
from fedlens.recommender.neighbours import add_neighbours
from fedlens.recommender.result import ITEMS, RecommenderResult, TowerCard, recommender_files
from fedlens.recommender.rules import explain_towers
from fedlens.recommender.site_users import Holding, UserPlan, count_interactions, receive_items
from fedlens.recommender.towers import TowerSettings
from fedlens.recommender.training import TERM, TowerModel, keep_recommender, score_towers, train_towers
from fedlens.recommender.users import ages, read_records
from fedlens.report.page import Page
from fedlens.results.result import starting_point
from fedlens.results.summary import JobDetails, Summary, data_summary
from fedlens.simulation.demo import write_demo_users
from fedlens.simulation.splitting import Cut, split_users, united_catalogue
from fedlens.tables.columns.agreement import agree_on_columns


class DataSettings(Holding, Layout):
    dataset: str = Field("default", description="The name that each site's own config maps to a folder.")

    @property
    def holding(self) -> Holding:
        return Holding(**self.model_dump(include=set(Holding.model_fields)))

    @property
    def layout(self) -> Layout:
        return Layout(**self.model_dump(include=set(Layout.model_fields)))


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
def _embed_catalogue(federation: Federation, path: Path | None, *, layout: Layout, published: bool) -> bytes:
    items = read_catalogue(path, layout) if path else generated_catalogue()
    return embed(items[list(OWN_COLUMNS)] if published else items, layout=layout).to_bytes()


def _distribute_catalogue(job: Job[Settings], path: Path | None) -> Items:
    federation, progress = job.federation, job.federation.progress
    if path is None:
        if not (job.settings.catalogue.generated or federation.demo):
            raise FedlensError("The job has no catalogue. Give the table of items, which is public, with --public.")
        progress.note("The catalogue is synthetic.")
    if path and path.suffix == ".safetensors":
        content = path.read_bytes()
    else:
        layout, published = job.settings.data.layout, job.settings.towers.published
        content = _embed_catalogue(federation, path, layout=layout, published=published)
    items = Items.from_bytes(content)
    progress.say(f"{len(items):,} items, each a vector of {items.vectors.shape[1]} numbers.")
    if lacking := [name for name in FIELDS if name not in items.groups]:
        progress.note(f"The catalogue has no {quoted(lacking)}, so the item vectors leave that out.")
    federation.tell(receive_items(content=content))
    return items


def _continued(model: TowerModel, data: DataSettings) -> TowerModel:
    """The files may be laid out anew. The hold-out and the inputs stay, since the model has learnt from them."""
    plan = model.users
    for name, value in data.holding.model_dump(exclude_defaults=True).items():
        if value != (earlier := getattr(plan.holding, name)):
            raise FedlensError(f"The result given with --start has data.{name}={earlier}. Leave that setting out.")
    if not set(data.drop) <= set(plan.layout.drop):
        raise FedlensError("The result given with --start keeps its columns. Leave data.drop out, or train anew.")
    layout = plan.layout.model_copy(update=data.layout.model_dump(exclude_defaults=True, exclude={"drop"}))
    return model.model_copy(update={"users": plan.model_copy(update={"layout": layout})})


def _first_model(job: Job[Settings]) -> tuple[TowerModel, Items, dict[str, str]]:
    settings, inputs = job.settings, job.inputs
    earlier, weights = starting_point(inputs.start, TowerCard, settings.training.rounds)
    if earlier and inputs.start:
        return _continued(earlier.model, settings.data), _distribute_catalogue(job, inputs.start / ITEMS), {}
    items = _distribute_catalogue(job, inputs.public)
    data, of_items = settings.data, [*OWN_COLUMNS, *items.groups, *items.about.set_aside]
    if used := [name for name in items.groups if find(name, data.drop)]:
        raise FedlensError(f"The prepared catalogue has '{used[0]}', which data.drop names. Prepare it without that.")
    users, set_aside = agree_on_inputs(job.federation, data.layout, of_items, published=settings.towers.published)
    plan = UserPlan(inputs=users, holding=data.holding, catalogue=items.digest, seed=settings.seed, layout=data.layout)
    return TowerModel(users=plan, towers=settings.towers, weights=weights), items, items.about.set_aside | set_aside


def run(job: Job[Settings]) -> Outcome:
    federation, settings = job.federation, job.settings
    if job.components.network is not None or job.inputs.test:
        raise FedlensError("ears_xtsk takes neither --network nor --test. It holds out a part of each user's items.")
    if settings.preset:
        federation.progress.note(
            "Departures from the paper: the server explains personas, not users, and ages are scaled without their "
            "extremes."
        )
    start, items, set_aside = _first_model(job)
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
    details = JobDetails(items=len(items), users=counts.users, weight_drift=drift)
    model = trained.model
    if settings.training.rounds == 0:
        model = start
    elif settings.towers.neighbours and not model.towers.published:
        model, alone = add_neighbours(federation, model=model, popularity=counts.popularity)
        if alone:
            details["ease"] = alone
    model = model.with_weights({f"{TERM}popularity": counts.popularity.round().astype(np.float32)} | model.weights)
    recommender = model.recommender(items)
    scores, details["popularity"] = score_towers(federation, model=model, popularity=counts.popularity)
    pairs, personas = persona_pairs(recommender, model.users.inputs, job.components.explainer)
    length = float(counts.popularity.sum()) / counts.users
    groups = list(pairs.contributions)
    rules, importance, fidelity = explain_towers(federation, model=model, items=items, length=length, groups=groups)

    def page(summary: Summary) -> Page:
        from fedlens.recommender.report import recommender_page

        return recommender_page(summary, rules, pairs, personas)

    dataset = "synthetic demo" if federation.demo else settings.dataset
    records = log_records(pairs, rules, dataset, "personas")
    records = [record | {"persona": persona} for record, persona in zip(records, personas, strict=True)]
    data = data_summary("recommendation", counts.rows, "user")
    delivery = partial(keep_recommender, model=model)
    data["set_aside"] = set_aside
    files = recommender_files(model, items, rules, records)
    return Outcome(data, scores, trained, importance, fidelity, files, page, delivery, details)


def split(settings: Settings, cut: Cut, inputs: Inputs) -> tuple[dict[str, Path], Inputs]:
    files = split_users(cut, settings.data.layout)
    if inputs.public or inputs.start:
        return files, inputs
    return files, replace(inputs, public=public_part(settings, [cut.path], cut.folder))


def public_part(settings: Settings, folders: Sequence[Path], scratch: Path) -> Path | None:
    return united_catalogue(folders, scratch, settings.data.layout)


def check(job: Job[Settings], path: Path) -> list[dict[str, str]]:
    data, published = job.settings.data, job.settings.towers.published
    records = read_records(path, data.layout)
    catalogue = job.inputs.public or table_file(path, "items", data.layout)
    readable = catalogue and catalogue.suffix != ".safetensors"
    of_items = list(read_catalogue(catalogue, data.layout).columns) if catalogue and readable else None
    inputs, set_aside = agree_on_inputs(job.federation, data.layout, of_items, published=published)
    records.moments(data.time)
    if not (liked := np.sum(records.outcomes(data.threshold) >= 0)):
        raise FedlensError("No interaction is a positive. Check the labels, and data.threshold.")
    users, table, positives = records.users, records.interactions, "all"
    if (threshold := job.settings.data.threshold) is not None:
        positives = f"those with a rating of {threshold:g} or more"
    elif "label" in table:
        positives = "those with label 1"
    gendered = np.count_nonzero(inputs.encode(users)[:, 0] != (0 if inputs.centred else 0.5))
    readings = {
        "users": f"{len(users):,}",
        "interactions": f"{len(table):,}, on {len(table.labels('item_id').names):,} items; "
        f"the {liked:,} positives are {positives}",
        "gender": f"female or male for {gendered:,} users",
        "age": f"known for {0 if 'age' in inputs.absent else np.isfinite(ages(users)).sum():,} users",
        "location": f"named to the server: {quoted(inputs.locations) or 'none'}",
    }
    for one in inputs.further:
        readings[one.name] = f"the categories {quoted(one.categories)}" if isinstance(one, Categorical) else "a number"
    readings |= {name: f"set aside: it {reason}" for name, reason in set_aside.items()}
    return [{"Field": name, "Read as": text} for name, text in readings.items()]


def stages(settings: Settings) -> list[Stage[..., Any]]:
    every: list[Stage[..., Any]] = [agree_on_users, agree_on_columns, count_interactions, train_towers, add_neighbours]
    return [
        *(one for one in every if not settings.towers.published or one not in (agree_on_columns, add_neighbours)),
        score_towers,
        explain_towers,
    ]


DEMO = Demo("synthetic users, who are no one's data", {"catalogue": {"generated": True}}, write_demo_users)
METHOD = Method("ears_xtsk", Settings, run, stages, RecommenderResult, split, check, DEMO, DEFAULTS, PAPER, public_part)

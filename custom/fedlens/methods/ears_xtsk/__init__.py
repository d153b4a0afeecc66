"""EARS-XTSK: FedAvg trains a two-tower recommender, which Grad×Input and TSK fuzzy rules explain."""

from pathlib import Path
from typing import Any

import numpy as np

from fedlens.arrays import Arrays, seeded
from fedlens.data.holdout import TEST
from fedlens.data.recsys import site_users
from fedlens.data.recsys.catalogue import generated_catalogue, read_catalogue
from fedlens.data.recsys.item_vectors import FIELDS, Items, embed
from fedlens.data.recsys.site_users import UserPlan, agree_on_users, interaction_counts, receive_items
from fedlens.errors import FedlensError, quoted
from fedlens.explain.tsk import r_squared
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import Step, step
from fedlens.learning.fedavg import RowMean
from fedlens.learning.networks import load_weights, weights_of
from fedlens.learning.ranking_metrics import ranking_group
from fedlens.learning.recommender import Recommender
from fedlens.learning.tower_training import (
    TowerPlan,
    own_tower_figures,
    popularity_scores,
    tower_figures,
    tower_scores,
    tower_update,
)
from fedlens.methods.base import Demo, Files, Inputs, Method, Outcome, Parts
from fedlens.methods.delivery import store_copy
from fedlens.methods.ears_xtsk.engine import explanation_sums, fitted_rules, logs, persona_pairs
from fedlens.methods.ears_xtsk.files import check_users, split_users, united_catalogue, write_demo_users
from fedlens.methods.ears_xtsk.result import ITEMS, RecommenderResult, recommender_files
from fedlens.methods.ears_xtsk.settings import DEFAULTS, PAPER, Settings
from fedlens.methods.ears_xtsk.training import pair_metrics, train_towers
from fedlens.methods.starting import starting_point
from fedlens.report.page import Page


@step("nothing: the site stores its copy of the result")
def keep_recommender(site: Site, *, plan: TowerPlan, weights: Arrays, files: Files) -> None:
    store_copy(site, files, {"metrics": own_tower_figures(site, plan, weights)})


def run(federation: Federation, settings: Settings, parts: Parts, inputs: Inputs) -> Outcome:
    progress = federation.progress
    if parts.network is not None or inputs.test:
        raise FedlensError("ears_xtsk takes neither --network nor --test. It holds out a part of each user's items.")
    if settings.preset:
        progress.note(
            "Departures from the paper: the server explains personas, not users, and ages are scaled without their "
            "extremes."
        )
    earlier, given = starting_point(inputs.start, TowerPlan, settings.training.rounds)
    items = _distribute_catalogue(
        federation, settings, inputs.start / ITEMS if inputs.start and earlier else inputs.public
    )
    progress.stage(f"Agreeing on users with {len(federation.sites)} sites")
    plan = earlier or _plan(federation, settings, items)
    counts = federation.sum(interaction_counts(plan=plan.users))
    rows = dict(zip(("train", "validation", "test", "left_out"), map(round, counts["parts"].tolist()), strict=True))
    if rows["left_out"]:
        progress.note(
            f"Left out: {rows['left_out']:,} interactions that repeat another, or lack a user, an outcome or a "
            f"catalogue item."
        )
    progress.stage("Training")
    towers = plan.build(items, settings.seed)
    start = weights_of(load_weights(towers, given) if given else towers)
    common = counts["items"] >= federation.min_group
    if "common" in start:
        start["common"] = np.maximum(start["common"], common[:, None] * bool(settings.training.rounds))
    training, drift = train_towers(federation, plan, start, settings.training, parts.aggregator)
    shared: dict[str, Any] = {"plan": plan, "weights": training.best}
    progress.stage("Scoring")
    sums = federation.sum(tower_scores(**shared, part=TEST))
    scores, popularity = ranking_group(sums["ranking"]), counts["items"] * common
    popular = ranking_group(federation.sum(popularity_scores(plan=plan.users, popularity=popularity))["ranking"])
    sites = federation.figures(tower_figures(**shared))
    progress.stage("Explaining")
    model, users = Recommender(load_weights(towers, training.best), items), plan.users.inputs
    rules, r2 = fitted_rules(model, users, seeded("rules", settings.seed))
    pairs, personas = persona_pairs(model, users, parts.explainer)
    totals = federation.sum(explanation_sums(**shared, rules=rules))
    groups, sizes = list(pairs.contributions), totals["groups"] / totals["users"]
    summary = {
        "task": "recommendation",
        "items": len(items),
        "users": round(float(counts["users"])),
        "rows": rows | {"scored": scores["rows"]},
        "scored_unit": "user",
        "metrics": scores["metrics"] | pair_metrics(sums),
        "intervals": scores["intervals"],
        "popularity": popular,
        "sites": sites,
        "best_round": training.best_round,
        "history": training.history,
        "weight_drift": drift,
        "importance": {groups[index]: float(sizes[index]) for index in np.argsort(-sizes)},
        "fidelity": {"relative_error": None, "rules_r2": r2, "rules_r2_users": r_squared(totals["fit"])},
    }

    def page(summary: dict[str, Any]) -> Page:
        from fedlens.methods.ears_xtsk.report import recommender_page

        return recommender_page(summary, rules, pairs, personas)

    records = logs(pairs, users, rules, "synthetic demo" if federation.demo else settings.dataset, "personas")
    records = [record | {"persona": persona} for record, persona in zip(records, personas, strict=True)]
    files = recommender_files(plan, training.best, items, rules, records)
    return Outcome(summary, files, page, lambda files: keep_recommender(**shared, files=files))


def _distribute_catalogue(federation: Federation, settings: Settings, path: Path | None) -> Items:
    if path is None and not (settings.catalogue.generated or federation.demo):
        raise FedlensError("The job has no catalogue. Give the table of items, which is public, with --public.")
    federation.progress.stage("Preparing the catalogue")
    if path is None:
        federation.progress.note("The catalogue is synthetic.")
    if path and path.suffix == ".safetensors":
        content = path.read_bytes()
    else:
        content = federation.once(
            "catalogue", lambda: embed(read_catalogue(path) if path else generated_catalogue()).to_bytes()
        )
    items = Items.from_bytes(content)
    federation.progress.say(f"{len(items):,} items, each a vector of {items.vectors.shape[1]} numbers.")
    if lacking := [name for name in FIELDS if name not in items.groups]:
        federation.progress.note(f"The catalogue has no {quoted(lacking)}, so the item vectors leave that out.")
    federation.tell(receive_items(content=content))
    return items


def _plan(federation: Federation, settings: Settings, items: Items) -> TowerPlan:
    inputs = agree_on_users(federation, centred=not settings.towers.published)
    users = UserPlan(inputs=inputs, holding=settings.data.holding, catalogue=items.digest, seed=settings.seed)
    return TowerPlan(users=users, towers=settings.towers)


_STEPS: list[Step[...]] = [
    *(site_users.common_locations, site_users.age_moments, interaction_counts),
    *(tower_update, tower_scores, popularity_scores, tower_figures, explanation_sums),
]
METHOD = Method(
    name="ears_xtsk",
    settings=Settings,
    run=run,
    load=RecommenderResult,
    steps=lambda _settings: _STEPS,
    aggregator=lambda _settings: RowMean(),
    split=split_users,
    check=check_users,
    demo=Demo("synthetic users, who are no one's data", {"catalogue": {"generated": True}}, write_demo_users),
    defaults=DEFAULTS,
    paper=PAPER,
    public_part=united_catalogue,
)

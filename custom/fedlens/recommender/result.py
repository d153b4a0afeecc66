"""The recommender's result: top items for any user, each with its reasons."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlens.arrays import Array, seeded, slices
from fedlens.data import TEST
from fedlens.data.score_sums import class_sums
from fedlens.errors import FedlensError, suggestion
from fedlens.explain.tsk import RuleBase, tsk_score
from fedlens.files import Files
from fedlens.learning import OwnNetwork
from fedlens.progress import Advance
from fedlens.reading import Table, name_key
from fedlens.reading.cells import typed_labels
from fedlens.recommender.catalogue import as_catalogue
from fedlens.recommender.explanations import histories_of, log_records
from fedlens.recommender.folder import read_named_table
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.pairs import Pairs, best_pairs
from fedlens.recommender.ranking import TOP, Recommender, held_out_pairs, held_out_ranking, ranking_group
from fedlens.recommender.site_users import Audience
from fedlens.recommender.training import TowerModel, pair_metrics
from fedlens.recommender.users import read_records
from fedlens.report.page import Page
from fedlens.results.folder import to_json
from fedlens.results.result import Card, EvaluatedFile, ExplainedFile, Options
from fedlens.results.summary import Summary

ITEMS, RULES, LOGS = "items.safetensors", "rules.json", "explanations.jsonl"
_FIELDS = ("gender", "age", "location")
_PAIRS = 4096  # explained at a time


class TowerCard(Card):
    model: TowerModel


def recommender_files(model: TowerModel, items: Items, rules: RuleBase, records: list[dict[str, Any]]) -> Files:
    inputs, about = model.users.inputs, items.about
    return TowerCard(model=model).files() | {
        ITEMS: items.to_bytes(),
        RULES: to_json(rules.model_dump(mode="json")),
        LOGS: "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode(),
        "explanation.schema.json": Path(__file__).with_name("explanation.schema.json").read_bytes(),
        "vocab_genre.json": to_json(about.genres),
        "vocab_location.json": to_json(inputs.locations),
        "age_minmax.json": to_json(dict(zip(("min", "max"), inputs.ages, strict=True))),
        "year_minmax.json": to_json(dict(zip(("min", "max"), about.years, strict=True))),
    }


class RecommenderResult:
    """A user is a mapping with any of gender, age and location. A history lists the item_id of what they liked."""

    def __init__(self, summary: Summary, files: Files, network: OwnNetwork | None = None) -> None:
        self.summary, self.card, self.rules = summary, TowerCard.read(files), RuleBase.model_validate_json(files[RULES])
        self.plan, self.recommender = self.card.model.users, self.card.model.recommender(Items.from_bytes(files[ITEMS]))
        self.features: list[str] = list(summary["importance"])
        self.classes = None

    def recommend(
        self,
        user: Mapping[str, Any],
        history: Sequence[object] = (),
        k: int = TOP,
        *,
        new_items: pd.DataFrame | None = None,
    ) -> pd.DataFrame:
        """Return the top `k` items outside the history. `new_items`, in the catalogue's columns, compete too."""
        return self._table(self.pairs(user, history, k, new_items))

    def log(
        self, user: Mapping[str, Any], history: Sequence[object] = (), k: int = TOP, *, strict: bool = True
    ) -> list[dict[str, Any]]:
        """Return records like the server's. They reveal a user's features even if `strict`: keep them at the site."""
        dataset = self.summary["settings"]["data"]["dataset"]
        records = log_records(self.pairs(user, history, k), self.plan.inputs, self.rules, dataset, "site")
        label = {name: value for name, value in user.items() if name != "user_id"}
        named = {"user_id": str(user["user_id"]) if "user_id" in user else None, "user_label": label}
        return records if strict else [record | named for record in records]

    def pairs(
        self, user: Mapping[str, Any], history: Sequence[object], k: int, new_items: pd.DataFrame | None = None
    ) -> Pairs:
        if k < 1:
            raise FedlensError("k must be 1 or more.")
        for name in user:
            if name_key(name) not in (*_FIELDS, "user id"):
                raise FedlensError(f"A user has gender, age and location, but no '{name}'.{suggestion(name, _FIELDS)}")
        recommender, items = self.recommender, self.recommender.items
        if new_items is not None:
            items = items.with_new(as_catalogue(Table(new_items)))
            recommender = Recommender(recommender.towers, items)
        x = self.plan.inputs.encode(Table(pd.DataFrame([user], index=[0])))
        return best_pairs(recommender, x, histories_of([_positions(items, history)], len(items)), k)

    def explain_file(self, path: Path, options: Options, advance: Advance) -> ExplainedFile:
        """`path` is a site's folder, or a table of users with an optional `history` of item_id|item_id|…"""
        options.allow(self.summary["job"], "top")
        (users, histories), top = self._users(path), options.top or TOP
        x, ids, size = self.plan.inputs.encode(users), users.column("user_id").to_numpy(), max(_PAIRS // top, 1)
        tables = []
        for some in slices(len(users), size):
            advance(some.start, len(users))
            pairs = best_pairs(self.recommender, x[some], histories[some], top)
            tables.append(self._table(pairs))
            tables[-1].insert(0, "user_id", ids[some][pairs.users])
        table = pd.concat(tables, ignore_index=True)

        def page() -> Page:
            from fedlens.recommender.report import users_page

            return users_page(self.summary, table)

        return ExplainedFile(table, f"Recommended {len(table):,} items to {len(users):,} users", page)

    def evaluate_file(self, path: Path, options: Options) -> EvaluatedFile:
        """A tenth of each user's items is held out as in training, and the rest is their history."""
        options.allow(self.summary["job"])
        audience = Audience.of(read_records(path), self.recommender.items, self.plan)
        sums = class_sums(*held_out_pairs(self.recommender, audience, TEST, seeded("negatives"))[:2])
        group = ranking_group(held_out_ranking(self.recommender, audience, TEST))
        return EvaluatedFile({"users": group["rows"], **group["metrics"], **pair_metrics(sums)})

    def _users(self, path: Path) -> tuple[Table, Any]:
        items = self.recommender.items
        if path.is_dir():
            records = read_records(path)
            liked = Audience.of(records, items, self.plan).liked
            return records.users, sum(liked[1:], liked[0])
        users = read_named_table(path, "user_id")
        cells = users.column("history").astype("str").fillna("") if "history" in users else [""] * len(users)
        histories = [_positions(items, [item for item in cell.split("|") if item.strip()]) for cell in cells]
        return users, histories_of(histories, len(items))

    def _table(self, pairs: Pairs) -> pd.DataFrame:
        items = pairs.recommender.items
        ids = typed_labels(items.about.ids)
        columns: dict[str, Any] = {
            "rank": pd.Series(pairs.users).groupby(pairs.users).cumcount() + 1,
            "item_id": [ids[item] for item in pairs.items],
            "title": [items.about.titles[item] for item in pairs.items],
            "genres": ["|".join(items.genres(item)) for item in pairs.items],
            "prediction": pairs.predictions,
            "similarity": pairs.similarities,
            "tsk_score": tsk_score(pairs.cosines),
            "reason": pairs.sentences(self.rules),
            "rules": pairs.fired(self.rules),
        }
        return pd.DataFrame(columns | {f"contribution:{name}": values for name, values in pairs.contributions.items()})


def _positions(items: Items, history: Sequence[object]) -> Array:
    positions = items.positions(history)
    if (positions < 0).any():
        raise FedlensError(
            f"The history has the item '{list(history)[int(np.argmin(positions))]}', which is not in the catalogue."
        )
    return positions

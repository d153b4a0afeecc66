"""The recommender's result: top items for any user, each with its reasons."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from fedlens.arrays import Array, Arrays, seeded, slices
from fedlens.data.cells import as_users_wrote, name_key
from fedlens.data.holdout import TEST
from fedlens.data.recsys.catalogue import as_catalogue
from fedlens.data.recsys.folder import read_part
from fedlens.data.recsys.item_vectors import Items
from fedlens.data.recsys.site_users import Audience
from fedlens.data.recsys.users import read_records
from fedlens.data.table import Table
from fedlens.errors import FedlensError, suggestion
from fedlens.explain.tsk import RuleBase, tsk_score
from fedlens.learning.networks import OwnNetwork, load_weights
from fedlens.learning.ranking_metrics import TOP, held_out_sums, ranking_group
from fedlens.learning.recommender import Recommender
from fedlens.learning.tower_training import TowerPlan
from fedlens.methods.base import MODEL, WEIGHTS, Files, model_files
from fedlens.methods.ears_xtsk.engine import histories_of, logs
from fedlens.methods.ears_xtsk.pairs import Pairs, best_pairs
from fedlens.methods.ears_xtsk.training import pair_metrics
from fedlens.methods.explaining import Answer, Options, Scores
from fedlens.progress import Advance
from fedlens.storage.result_folder import to_json

ITEMS, RULES, LOGS = "items.safetensors", "rules.json", "explanations.jsonl"
_FIELDS = ("gender", "age", "location")
_PAIRS = 4096  # explained at a time


def recommender_files(
    plan: TowerPlan, weights: Arrays, items: Items, rules: RuleBase, records: list[dict[str, Any]]
) -> Files:
    inputs, about = plan.users.inputs, items.about
    return model_files(plan, weights) | {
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

    def __init__(self, summary: dict[str, Any], files: Files, network: OwnNetwork | None = None) -> None:
        self.summary = summary
        self.plan, self.rules = TowerPlan.model_validate_json(files[MODEL]), RuleBase.model_validate_json(files[RULES])
        items = Items.from_bytes(files[ITEMS])
        self.model = Recommender(load_weights(self.plan.build(items), safetensors.numpy.load(files[WEIGHTS])), items)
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
        """The top `k` items outside the history. `new_items`, in the catalogue's columns, compete too."""
        return self._table(self.pairs(user, history, k, new_items))

    def log(
        self, user: Mapping[str, Any], history: Sequence[object] = (), k: int = TOP, *, strict: bool = True
    ) -> list[dict[str, Any]]:
        """Records like the server's. A user's features follow from them even if `strict`: keep them at the site."""
        records = logs(
            self.pairs(user, history, k),
            self.plan.users.inputs,
            self.rules,
            self.summary["settings"]["data"]["dataset"],
            "site",
        )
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
        model = self.model
        if new_items is not None:
            model = Recommender(model.towers, model.items.with_new(as_catalogue(Table(new_items, {}))))
        x = self.plan.users.inputs.encode(Table(pd.DataFrame([user], index=[0]), {}))
        return best_pairs(model, x, histories_of([_positions(model.items, history)], len(model.items)), k)

    def explain_file(self, path: Path, options: Options, advance: Advance) -> Answer:
        """`path` is a site's folder, or a table of users with an optional `history` of item_id|item_id|…"""
        options.allow(self.summary["job"], "top")
        (users, histories), top = self._users(path), options.top or TOP
        x, ids, size = self.plan.users.inputs.encode(users), users.column("user_id").to_numpy(), max(_PAIRS // top, 1)
        tables = []
        for some in slices(len(users), size):
            advance(some.start, len(users))
            pairs = best_pairs(self.model, x[some], histories[some], top)
            tables.append(self._table(pairs))
            tables[-1].insert(0, "user_id", ids[some][pairs.users])
        table = pd.concat(tables, ignore_index=True)

        def page() -> Any:
            from fedlens.methods.ears_xtsk.report import users_page

            return users_page(self.summary, table)

        return Answer(table, f"Recommended {len(table):,} items to {len(users):,} users", page)

    def evaluate_file(self, path: Path, options: Options) -> Scores:
        """A tenth of each user's items is held out as in training, and the rest is their history."""
        options.allow(self.summary["job"])
        audience = Audience.of(read_records(path), self.model.items, self.plan.users)
        sums = held_out_sums(self.model, audience, TEST, seeded("negatives"))
        group = ranking_group(sums["ranking"])
        return Scores({"users": group["rows"], **group["metrics"], **pair_metrics(sums)})

    def _users(self, path: Path) -> tuple[Table, Any]:
        items = self.model.items
        if path.is_dir():
            records = read_records(path)
            liked = Audience.of(records, items, self.plan.users).liked
            return records.users, sum(liked[1:], liked[0])
        users = read_part(path, "user_id")
        cells = users.column("history").astype("str").fillna("") if "history" in users else [""] * len(users)
        return users, histories_of(
            [_positions(items, [part for part in cell.split("|") if part.strip()]) for cell in cells], len(items)
        )

    def _table(self, pairs: Pairs) -> pd.DataFrame:
        items = pairs.model.items
        ids = as_users_wrote(items.about.ids)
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

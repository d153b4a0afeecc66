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
from fedlens.reading import Table, find
from fedlens.reading.cells import typed_labels
from fedlens.recommender.catalogue import as_catalogue
from fedlens.recommender.explanations import histories_of, log_records
from fedlens.recommender.folder import read_named_table, with_our_names
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.pairs import Pairs, best_pairs
from fedlens.recommender.ranking import TOP, Recommender, held_out_pairs, held_out_ranking, ranking_group
from fedlens.recommender.site_users import Audience
from fedlens.recommender.training import TowerModel, pair_metrics
from fedlens.recommender.users import FIELDS, read_records
from fedlens.report.page import Page
from fedlens.report.words import listed
from fedlens.results.folder import to_json
from fedlens.results.result import Card, EvaluatedFile, ExplainedFile, Options
from fedlens.results.summary import Summary

ITEMS, RULES, LOGS = "items.safetensors", "rules.json", "explanations.jsonl"
_LIKED = 3  # items that a recommendation names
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
    """A user is a mapping with any of the users' columns. A history lists the item_id of what they liked."""

    def __init__(self, summary: Summary, files: Files, network: OwnNetwork | None = None) -> None:
        self.summary = summary
        self.card = TowerCard.read(files)
        self.rules = RuleBase.model_validate_json(files[RULES])
        self.plan = self.card.model.users
        self.recommender = self.card.model.recommender(Items.from_bytes(files[ITEMS]))
        self.features: list[str] = list(summary["importance"])
        self.classes = None

    def recommend(
        self,
        user: Mapping[str, Any],
        history: Sequence[object] = (),
        k: int = TOP,
        *,
        new_items: pd.DataFrame | None = None,
        disliked: Sequence[object] = (),
    ) -> pd.DataFrame:
        """Return the top `k` items outside the history and `disliked`. `new_items`, like a catalogue, compete too."""
        return self._table(self.pairs(user, history, k, new_items, disliked))

    def log(
        self, user: Mapping[str, Any], history: Sequence[object] = (), k: int = TOP, *, strict: bool = True
    ) -> list[dict[str, Any]]:
        """Return records like the server's. They reveal a user's features even if `strict`: keep them at the site."""
        dataset = self.summary["settings"]["data"]["dataset"]
        records = log_records(self.pairs(user, history, k), self.rules, dataset, "site")
        label = {name: value for name, value in user.items() if name != "user_id"}
        named = {"user_id": str(user["user_id"]) if "user_id" in user else None, "user_label": label}
        return records if strict else [record | named for record in records]

    def pairs(
        self,
        user: Mapping[str, Any],
        history: Sequence[object],
        k: int,
        new_items: pd.DataFrame | None = None,
        disliked: Sequence[object] = (),
    ) -> Pairs:
        if k < 1:
            raise FedlensError("k must be 1 or more.")
        fields = list(dict.fromkeys([*FIELDS, *self.plan.inputs.groups]))
        row = with_our_names(pd.DataFrame([user], index=[0]), self.plan.layout)
        for name in row.names:
            if not find(name, [*fields, "user_id", *self.summary["set_aside"]]):
                raise FedlensError(f"A user has {listed(fields)}, but no '{name}'.{suggestion(name, fields)}")
        recommender, items = self.recommender, self.recommender.items
        if new_items is not None:
            items = items.with_new(as_catalogue(with_our_names(new_items, self.plan.layout)))
            recommender = Recommender(recommender.towers, items, term=recommender.term)
        x = self.plan.inputs.encode(row)
        liked, met = (histories_of([_positions(items, some)], len(items)) for some in (history, disliked))
        return best_pairs(recommender, self.plan.inputs, x, liked, k, met)

    def explain_file(self, path: Path, options: Options, advance: Advance) -> ExplainedFile:
        """`path` is a site's folder, or a table of users with optional lists `history` and `disliked`, as 3|17|5."""
        options.allow(self.summary["job"], "top")
        (users, histories, met), top = self._users(path), options.top or TOP
        x = self.plan.inputs.encode(users)
        ids = users.column("user_id").to_numpy()
        size = max(_PAIRS // top, 1)
        tables = []
        for some in slices(len(users), size):
            advance(some.start, len(users))
            pairs = best_pairs(self.recommender, self.plan.inputs, x[some], histories[some], top, met[some])
            tables.append(self._table(pairs))
            tables[-1].insert(0, "user_id", ids[some][pairs.users])
        table = pd.concat(tables, ignore_index=True)

        def page() -> Page:
            from fedlens.recommender.report import users_page

            return users_page(self.summary, table)

        return ExplainedFile([table], f"Recommended {len(table):,} items to {len(users):,} users", page)

    def evaluate_file(self, path: Path, options: Options) -> EvaluatedFile:
        """A tenth of each user's items is held out as in training, and the rest is their history."""
        options.allow(self.summary["job"])
        audience = Audience.of(read_records(path, self.plan.layout), self.recommender.items, self.plan)
        sums = class_sums(*held_out_pairs(self.recommender, audience, TEST, seeded("negatives"))[:2])
        group = ranking_group(held_out_ranking(self.recommender, audience, TEST))
        return EvaluatedFile({"users": group["rows"], **group["metrics"], **pair_metrics(sums)})

    def _users(self, path: Path) -> tuple[Table, Any, Any]:
        """Return the users, what they liked, and what else they met."""
        items = self.recommender.items
        if path.is_dir():
            records = read_records(path, self.plan.layout)
            holding = self.plan.holding.model_copy(update={"time": None})
            audience = Audience.of(records, items, self.plan.model_copy(update={"holding": holding}))
            return records.users, audience.history(TEST + 1), audience.met(TEST + 1)
        users = read_named_table(path, "user_id", self.plan.layout)

        def listed_in(column: str) -> Any:
            cells = users.column(column).astype("str").fillna("") if column in users else [""] * len(users)
            named = ([item for item in cell.split("|") if item.strip()] for cell in cells)
            return histories_of([_positions(items, some) for some in named], len(items))

        return users, listed_in("history"), listed_in("disliked")

    def _table(self, pairs: Pairs) -> pd.DataFrame:
        items = pairs.recommender.items
        ids = typed_labels(items.about.ids)
        columns: dict[str, Any] = {
            "rank": pd.Series(pairs.users).groupby(pairs.users).cumcount() + 1,
            "item_id": [ids[item] for item in pairs.items],
            "title": [items.about.titles[item] for item in pairs.items],
            "genres": ["|".join(items.genres(item)) for item in pairs.items],
            "prediction": pairs.predictions,
            "score": pairs.scores,
            "similarity": pairs.similarities,
            "tsk_score": tsk_score(pairs.scaled_scores),
            "reason": pairs.sentences(self.rules),
            "rules": pairs.fired(self.rules),
        }
        leading = [(liked[:_LIKED][shares[:_LIKED] > 0], shares) for liked, shares in pairs.liked_shares]
        for place in range(_LIKED):
            columns[f"liked_{place + 1}"] = [
                items.about.ids[own[place]] if place < len(own) else "" for own, _ in leading
            ]
            columns[f"liked_{place + 1}_share"] = [
                shares[place] if place < len(own) else 0.0 for own, shares in leading
            ]
        columns["liked_others_share"] = [shares[len(own) :].sum() for own, shares in leading]
        return pd.DataFrame(columns | {f"contribution:{name}": values for name, values in pairs.contributions.items()})


def _positions(items: Items, history: Sequence[object]) -> Array:
    if isinstance(history, str):
        raise FedlensError(f"Give items as a list, such as ['{history}'].")
    positions = items.positions(history)
    if (positions < 0).any():
        raise FedlensError(f"The item '{list(history)[int(np.argmin(positions))]}' is not in the catalogue.")
    return positions

"""The server's explanations. It has no user's data, so it explains synthetic personas."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data import Categorical
from fedlens.explain.explainers import Explainers
from fedlens.explain.tsk import FIXED_RULES, RuleBase, fixed_memberships, tsk_score
from fedlens.reading import Table
from fedlens.recommender.pairs import Pairs, best_pairs
from fedlens.recommender.ranking import Recommender
from fedlens.recommender.users import UserInputs
from fedlens.results.folder import WEIGHTS_FILE

_TOP_FEATURES = 10


def histories_of(liked: list[Array], items: int) -> Any:
    """Return a sparse `(users, items)` matrix from each user's item positions."""
    from scipy.sparse import csr_array

    rows = [np.unique(row).astype(int) for row in liked]
    ends = np.cumsum([0, *map(len, rows)])
    return csr_array((np.ones(ends[-1], np.float32), np.concatenate(rows), ends), (len(rows), items))


def personas(inputs: UserInputs) -> pd.DataFrame:
    low, high = inputs.ages
    ages = [round(low + share * (high - low)) for share in (0.25, 0.75)]
    grid = product(inputs.locations[:3] or [None], "FM", ages)
    people = pd.DataFrame(grid, columns=["location", "gender", "age"])[["gender", "age", "location"]]
    people[list(inputs.absent)] = None
    for one in inputs.further:
        if isinstance(one, Categorical):
            people[one.name] = np.resize(one.categories, len(people))
    return people.drop_duplicates()


def persona_pairs(recommender: Recommender, inputs: UserInputs, explainers: Explainers) -> tuple[Pairs, list[str]]:
    """Return each persona's two top items, and for each pair the persona in words."""
    people = personas(inputs)
    nothing = histories_of([np.zeros(0)] * len(people), len(recommender.items))
    pairs = best_pairs(recommender, inputs, inputs.encode(Table(people)), nothing, 2)
    labels = [", ".join(str(cell) for cell in row if pd.notna(cell)) for row in people.to_numpy()[pairs.users]]
    labels = [label or "of a new user" for label in labels]
    return replace(pairs, explainer=explainers.grad_times_input), labels


def log_records(pairs: Pairs, rules: RuleBase, dataset: str, split: str) -> list[dict[str, Any]]:
    """Return one record for each pair, with the fields of the paper's Table 2. The three about a user are null."""
    items, values = pairs.recommender.items, pairs.of_prediction()
    learnt = range(values[1].shape[1])
    of_items = [
        f"{field}:{name}"
        for field, width in items.about.widths.items()
        for name in (items.about.genres if field == "genres" else range(width))
    ]
    names = {
        "user": [*pairs.inputs.names, *(f"history:{n}" for n in learnt)],
        "item": [*of_items, *(f"audience:{n}" for n in learnt)],
    }
    groups = {name: [block.start, block.stop] for name, block in items.groups.items()}
    groups |= {"audience": [len(of_items), len(names["item"])]} if learnt else {}
    user = np.hstack(values[:2]).round(7)
    item = np.hstack(values[2:]).round(7)
    every = [*names["user"], *names["item"]]
    absolute = pairs.by_group([np.abs(part) for part in values])
    strengths = pairs.strengths(rules)
    memberships = fixed_memberships(pairs.scaled_scores)
    scores = tsk_score(pairs.scaled_scores)
    predictions = pairs.predictions
    return [
        {
            "prediction": float(predictions[row]),
            "tsk_score": float(scores[row]),
            "rule_outputs": dict(zip(FIXED_RULES, memberships[row].tolist(), strict=True)),
            "fitted_rule_outputs": dict(zip(map(str, rules.rules), strengths[row].tolist(), strict=True)),
            "explanation": {"user": user[row].tolist(), "item": item[row].tolist()},
            "group_sizes": {name: float(column[row]) for name, column in absolute.items()},
            "contributions": {name: float(column[row]) for name, column in pairs.contributions.items()},
            "item_id": items.about.ids[position],
            "item_label": {"title": items.about.titles[position], "genres": items.genres(position)},
            "model_checkpoint": WEIGHTS_FILE,
            "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
            "feature_names": names,
            "groups": groups,
            "top_k": _top_features(every, np.append(user[row], item[row])),
            "dataset": dataset,
            "split": split,
            **dict.fromkeys(["y_true", "user_id", "user_label"]),
        }
        for row, position in enumerate(pairs.items)
    ]


def _top_features(names: list[str], values: Array) -> dict[str, float]:
    return {names[index]: float(values[index]) for index in np.argsort(-np.abs(values))[:_TOP_FEATURES]}

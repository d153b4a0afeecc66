"""The server's explanations. It has no user's data, so it explains synthetic personas."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from fedlens.arrays import Array, Rng, seeded
from fedlens.data import TRAIN
from fedlens.explain.explainers import Explainers
from fedlens.explain.tsk import FIXED_RULES, RuleBase, fit_rules, fit_sums, fixed_memberships, r_squared, tsk_score
from fedlens.federation import Federation, Measured, Site, Sizes, Sum, stage, step
from fedlens.reading import Table
from fedlens.recommender.pairs import Pairs, best_pairs, mixed_pairs
from fedlens.recommender.ranking import Recommender
from fedlens.recommender.training import TowerModel
from fedlens.recommender.users import UserInputs
from fedlens.results.folder import WEIGHTS_FILE
from fedlens.results.summary import Fidelity, by_size

_FITTED_USERS, _SITE_USERS = 1000, 400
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
    return pd.DataFrame(grid, columns=["location", "gender", "age"])[["gender", "age", "location"]]


def persona_pairs(recommender: Recommender, inputs: UserInputs, explainers: Explainers) -> tuple[Pairs, list[str]]:
    """Return each persona's two top items, and for each pair the persona in words."""
    people = personas(inputs)
    nothing = histories_of([np.zeros(0)] * len(people), len(recommender.items))
    pairs = best_pairs(recommender, inputs.encode(Table(people)), nothing, 2)
    labels = [", ".join(str(cell) for cell in row if pd.notna(cell)) for row in people.to_numpy()[pairs.users]]
    return replace(pairs, explainer=explainers.grad_times_input), labels


def synthetic_pairs(recommender: Recommender, inputs: UserInputs, rng: Rng) -> Pairs:
    """Return random personas. Half of them have a history, drawn from the items that the model would offer them."""
    count, places = _FITTED_USERS, inputs.locations or ("",)
    people = pd.DataFrame({"gender": rng.choice(["F", "M"], count), "age": rng.uniform(*inputs.ages, count)})
    x = inputs.encode(Table(people.assign(location=rng.choice(places, count))))
    seeds = histories_of([rng.integers(len(recommender.items), size=2) for _ in x], len(recommender.items))
    offered = recommender.best(x, seeds, 200).clip(0)
    liked = [rng.choice(row, rng.integers(3, 60) * (user % 2)) for user, row in enumerate(offered)]
    return mixed_pairs(recommender, x, histories_of(liked, len(recommender.items)), rng)


def _fitted_rules(recommender: Recommender, inputs: UserInputs, rng: Rng) -> tuple[Any, float | None]:
    """Return the rules as plain values, and their R² on pairs that they were not fitted on."""
    seen, unseen = (synthetic_pairs(recommender, inputs, rng) for _ in range(2))
    rules = fit_rules(seen.matches, seen.similarities)
    return rules.model_dump(), r_squared(fit_sums(rules.predict(unseen.matches), unseen.similarities))


@step(
    "sums over users of each feature group's contribution to their top items, and of the rules' errors",
    {"groups": Measured("groups"), "users": Sizes(), "fit": Measured("4")},
)
def explanation_sums(site: Site, *, model: TowerModel, rules: RuleBase) -> Sum:
    recommender, audience = model.at(site)
    active = audience.active(TRAIN)
    users = site.rng.permutation(active)[: max(_SITE_USERS, site.policy.min_group)]
    x, histories = audience.x[users], audience.liked[TRAIN][users]
    sizes = [np.abs(values).mean() for values in best_pairs(recommender, x, histories, 5).contributions.values()]
    mixed = mixed_pairs(recommender, x, histories, site.rng)
    fit = fit_sums(rules.predict(mixed.matches), mixed.similarities) * len(active) / len(users)
    groups = np.multiply(sizes, len(active))
    # Every user has as many pairs. The count of those is exact with the number of users, so it needs no blur.
    one_person = {"groups": groups / len(users), "fit": np.array([0, np.sqrt(fit[0] * fit[2]), *fit[2:]]) / len(users)}
    return Sum({"groups": groups, "users": len(active), "fit": fit}, len(users), one_person)


@stage("rules", [explanation_sums], title="Explaining")
def explain_towers(
    federation: Federation, recommender: Recommender, *, model: TowerModel, groups: list[str]
) -> tuple[RuleBase, dict[str, float], Fidelity]:
    rng = seeded("rules", federation.seed)
    fitted, r2 = federation.once("rules", lambda: _fitted_rules(recommender, model.users.inputs, rng))
    totals = federation.sum(explanation_sums(model=model, rules=(rules := RuleBase(**fitted))))
    fidelity = Fidelity(relative_error=None, rules_r2=r2, rules_r2_users=r_squared(totals["fit"]))
    return rules, by_size(groups, totals["groups"] / totals["users"]), fidelity


def log_records(pairs: Pairs, inputs: UserInputs, rules: RuleBase, dataset: str, split: str) -> list[dict[str, Any]]:
    """Return one record for each pair, with the fields of the paper's Table 2. The three about a user are null."""
    items, values = pairs.recommender.items, pairs.of_prediction()
    learnt = range(values[1].shape[1])
    of_items = [
        f"{field}:{name}"
        for field, width in items.about.widths.items()
        for name in (items.about.genres if field == "genres" else range(width))
    ]
    names = {
        "user": [*inputs.names, *(f"history:{n}" for n in learnt)],
        "item": [*of_items, *(f"audience:{n}" for n in learnt)],
    }
    groups = {name: [block.start, block.stop] for name, block in items.groups.items()}
    groups |= {"audience": [len(of_items), len(names["item"])]} if learnt else {}
    user, item, every = np.hstack(values[:2]).round(7), np.hstack(values[2:]).round(7), [*names["user"], *names["item"]]
    absolute, strengths = pairs.by_group([np.abs(part) for part in values]), rules.strengths(pairs.matches)
    memberships, scores, predictions = fixed_memberships(pairs.cosines), tsk_score(pairs.cosines), pairs.predictions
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

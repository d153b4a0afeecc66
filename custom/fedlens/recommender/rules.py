"""Fuzzy rules over checkable facts: fitted on synthetic users, and judged on real ones beside two controls."""

from typing import Any

import numpy as np
import pandas as pd

from fedlens.arrays import Array, Rng, seeded
from fedlens.data import TEST, TRAIN
from fedlens.explain.tsk import RuleBase, fit_rules, r_squared
from fedlens.federation import Federation, Measured, Site, Sizes, Sum, stage, step
from fedlens.learning.networks import weights_of
from fedlens.privacy.cells import one_persons_part
from fedlens.reading import Table
from fedlens.recommender.explanations import histories_of
from fedlens.recommender.facts import POPULARITY
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.pairs import MIXED, Pairs, best_pairs, mixed_pairs
from fedlens.recommender.site_users import site_items
from fedlens.recommender.training import TERM, TowerModel
from fedlens.results.summary import Fidelity, by_size

_FITTED_USERS, _SITE_USERS = 600, 400
_GROWTH = 3  # times that a synthetic history is extended by what the model offers
JUDGED = ("rules", "popularity alone", "random weights")
"""The rules; rules that know only the popularity; and rules fitted in the same way to an untrained model."""


def _untrained(model: TowerModel, items: Items) -> TowerModel:
    popularity = {f"{TERM}popularity": model.weights[f"{TERM}popularity"]}
    return model.with_weights(weights_of(model.build(items, model.users.seed)) | popularity)


def _synthetic_users(model: TowerModel, items: Items, length: float, rng: Rng) -> tuple[Array, Any]:
    """Each begins with two items drawn by popularity, and takes offers, to about the real users' mean `length`."""
    inputs = model.users.inputs
    recommender = model.recommender(items)
    count = _FITTED_USERS
    people = pd.DataFrame({"gender": rng.choice(["F", "M"], count), "age": rng.uniform(*inputs.ages, count)})
    people = people.assign(location=rng.choice(inputs.locations or ("",), count)).drop(columns=list(inputs.absent))
    x = inputs.encode(Table(people))
    chances = recommender.popularity.astype(np.float64) + 1
    liked = list(rng.choice(len(items), (count, 2), p=chances / chances.sum()))
    steps = np.ceil(rng.exponential(length, count) / _GROWTH).astype(int)
    for _ in range(_GROWTH):
        offered = recommender.best(x, histories_of(liked, len(items)), 6 * steps.max()).clip(0)
        liked = [np.append(own, rng.choice(row[: 6 * n], n)) for own, row, n in zip(liked, offered, steps, strict=True)]
    return x, histories_of([own[: 0 if user % 10 == 0 else None] for user, own in enumerate(liked)], len(items))


def _fit_terms(rules: RuleBase, pairs: Pairs) -> Array:
    """Return for each user the four sums of `r_squared`, and the share of their pairs of items that is in order."""
    target, predicted = (values.reshape(-1, MIXED) for values in (pairs.similarities, rules.predict(pairs.facts)))
    first, second = (np.sign(values[:, :, None] - values[:, None]) for values in (target, predicted))
    agreement = (1 + np.sum(first * second, axis=(1, 2)) / np.maximum(np.count_nonzero(first, axis=(1, 2)), 1)) / 2
    target, errors = target - 0.5, predicted - target  # about the middle, so that one user's part is small
    return np.column_stack([np.ones(len(target)), *np.mean([target, target**2, errors**2], axis=2), agreement])


def _fitted_rules(model: TowerModel, items: Items, length: float, rng: Rng) -> tuple[list[Any], float | None]:
    """Return the `JUDGED` as plain values, and the rules' R² on synthetic pairs that they were not fitted on."""
    x, histories = _synthetic_users(model, items, length, rng)
    inputs = model.users.inputs
    half = _FITTED_USERS * 2 // 3
    seen, random, unseen = (
        mixed_pairs(one.recommender(items), inputs, x[some], histories[some], rng)
        for one, some in ((model, np.s_[:half]), (_untrained(model, items), np.s_[:half]), (model, np.s_[half:]))
    )
    fitted = [
        fit_rules(seen.facts, seen.similarities),
        fit_rules({POPULARITY: seen.facts[POPULARITY]}, seen.similarities),
        fit_rules(random.facts, random.similarities),
    ]
    return [rules.model_dump() for rules in fitted], r_squared(_fit_terms(fitted[0], unseen).sum(axis=0)[:4])


@step(
    "sums over users of each feature group's contribution to their top items, and of the rules' errors",
    {"groups": Measured("groups"), "users": Sizes(), "fit": Measured("3 4")},
)
def explanation_sums(site: Site, *, model: TowerModel, judged: list[RuleBase]) -> Sum:
    recommender, audience = model.at(site)
    active, inputs = audience.active(TRAIN), model.users.inputs
    users = site.rng.permutation(active)[: max(_SITE_USERS, site.policy.min_group)]
    x = audience.x[users]
    histories = audience.history(TEST)[users]
    factor = len(active) / len(users)
    best = best_pairs(recommender, inputs, x, histories, 5, audience.met(TEST)[users])
    groups = np.array([np.abs(values).mean() for values in best.contributions.values()]) * len(active)
    mixed = mixed_pairs(recommender, inputs, x, histories, site.rng)
    random = mixed_pairs(
        _untrained(model, site_items(site)).recommender(site_items(site)), inputs, x, histories, site.rng
    )
    terms = [
        factor * _fit_terms(rules, pairs)[:, 1:] for rules, pairs in zip(judged, (mixed, mixed, random), strict=True)
    ]
    one_person = {"groups": groups / len(users), "fit": np.array(list(map(one_persons_part, terms)))}
    return Sum({"groups": groups, "users": len(active), "fit": np.sum(terms, axis=1)}, len(users), one_person)


@stage("rules", [explanation_sums], title="Explaining")
def explain_towers(
    federation: Federation, *, model: TowerModel, items: Items, length: float, groups: list[str]
) -> tuple[RuleBase, dict[str, float], Fidelity]:
    rng = seeded("rules", federation.seed)
    fitted, r2 = federation.once("rules", lambda: _fitted_rules(model, items, length, rng))
    totals = federation.sum(explanation_sums(model=model, judged=(judged := [RuleBase(**one) for one in fitted])))
    users = float(totals["users"])
    found = {
        name: {
            "r2": r_squared(np.array([users, *fit[:2], max(fit[2], 0)])),
            "agreement": float(np.clip(fit[3] / users, 0, 1)),
        }
        for name, fit in zip(JUDGED, totals["fit"], strict=True)
    }
    fidelity = Fidelity(relative_error=None, rules_r2=r2, rules_r2_users=found["rules"]["r2"], rules_on_users=found)
    return judged[0], by_size(groups, totals["groups"] / users), fidelity

"""Facts about a user and an item that a person can check without the model. The fitted rules are written in them."""

from typing import Any

import numpy as np

from fedlens.arrays import Array
from fedlens.recommender.item_vectors import Items
from fedlens.recommender.users import UserInputs

POPULARITY = "popularity"
MEANINGS = {
    "share of the history in its genres": "The mean over the item's genres of the share of liked items that have it.",
    "likeness to liked items": "The mean cosine of its texts and further columns with those of the liked items.",
    "likeness in people": "The greatest cosine of its directors and cast with those of a liked item.",
    "distance in years": "From its year to the mean year of the liked items.",
    POPULARITY: "The common logarithm of one more than the number of users who liked it.",
    "length of the history": "The common logarithm of one more than the number of items that the user liked.",
    "age": "The user's age in years.",
    "being a man": "It is 1 for a man, 0 for a woman, and ½ if unknown.",
}


def pair_facts(
    items: Items, popularity: Array, inputs: UserInputs, x: Array, histories: Any, users: Array, offered: Array
) -> dict[str, Array]:
    """Return the `MEANINGS` that this catalogue and these users have, for row `users[n]` with item `offered[n]`."""
    lengths = histories.sum(axis=1)
    means = histories / np.maximum(lengths, 1)[:, None]
    genre, likeness, people, years, _, length, age, man = MEANINGS
    facts = {POPULARITY: np.log10(1 + popularity[offered]), length: np.log10(1 + lengths[users])}
    if (flags := items.genre_flags).size:
        facts[genre] = np.sum((means @ flags)[users] * flags[offered], axis=1) / np.maximum(
            flags[offered].sum(axis=1), 1
        )
    if (texts := _directions(items, ("title", "summary", "keywords", *(one.name for one in items.about.further)))).size:
        facts[likeness] = np.sum((means @ texts)[users] * texts[offered], axis=1)
    if (names := _directions(items, ("directors", "cast"))).size:
        liked = np.split(histories.indices, histories.indptr[1:-1])
        nearest = [
            np.max(names[liked[user]] @ names[item], initial=0) for user, item in zip(users, offered, strict=True)
        ]
        facts[people] = np.array(nearest)
    if "year" in items.groups:
        year = items.vectors[:, items.groups["year"].start] * (items.about.years[1] - items.about.years[0])
        facts[years] = np.abs((means @ year)[users] - year[offered])
    gender, older = (x[users, 0] / 2 + 0.5, x[users, 1] / 4 + 0.5) if inputs.centred else x[users, :2].T
    of_users = {"age": (age, inputs.ages[0] + older * (inputs.ages[1] - inputs.ages[0])), "gender": (man, gender)}
    facts |= dict(fact for field, fact in of_users.items() if field not in inputs.absent)
    return {name: np.asarray(values, np.float64) for name, values in facts.items()}


def _directions(items: Items, fields: tuple[str, ...]) -> Array:
    vectors = np.hstack([items.vectors[:, items.groups.get(name, slice(0))] for name in fields])
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))

"""Explaining pairs of a user and an item, on the server for personas and at a site for its own users."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, Rng
from fedlens.explain.grad_times_input import grad_times_input
from fedlens.explain.tsk import RuleBase, similarity
from fedlens.recommender.ranking import Recommender
from fedlens.report.words import listed

MATCHES = {
    "genre match": ("genres",),
    "story match": ("title", "summary", "keywords"),
    "people match": ("directors", "cast"),
    "era match": ("year",),
    "audience match": ("audience",),
}
"""The features that the fitted rules name, and the groups whose contributions each adds up."""

_IN_WORDS = {name: f"the user's {name}" for name in ("gender", "age", "location")}
_IN_WORDS |= {"history": "what the user liked before", "audience": "who else liked it"}
_FIRED = 0.1  # the strength from which a rule is listed
_NAMED = 0.2  # of an item's greatest contribution: smaller ones are left out of its sentence


@dataclass(frozen=True)
class Pairs:
    """Row `users[n]` of `x` and of the sparse `histories`, with item `items[n]`."""

    recommender: Recommender
    x: Array
    histories: Any
    users: Array
    items: Array
    explainer: Callable[..., list[Array]] = grad_times_input

    @cached_property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        recommender, users, items = self.recommender, hardware.tensor(self.users), hardware.tensor(self.items)
        x, summaries = hardware.tensor(self.x), recommender.summaries(self.histories)
        return x[users], summaries[users], recommender.vectors[items], recommender.own[items]

    @cached_property
    def cosines(self) -> Array:
        return self.recommender.pair_cosines(self.x, self.histories, self.users, self.items).double().cpu().numpy()

    @property
    def predictions(self) -> Array:
        return self.recommender.towers.logits(hardware.tensor(self.cosines)).sigmoid().detach().cpu().numpy()

    def of_prediction(self) -> list[Array]:
        """Return the paper's Grad×Input (Eq. 4 and 5), for each of `inputs`."""
        return self.explainer(self.recommender.towers, *self.inputs)

    @cached_property
    def of_match(self) -> list[Array]:
        """Grad×Input of the towers' inner product, over their lengths.

        Scaling a unit-length tower's input hardly turns it, so the prediction's Grad×Input gives next to nothing to
        the very input that dominates. This form gives each input its share of the cosine.
        """

        def match(x: Tensor, summary: Tensor, vectors: Tensor, own: Tensor) -> Tensor:
            user, item = self.recommender.towers.users(x, summary), self.recommender.towers.items(vectors, own)
            lengths: Tensor = (user.norm(dim=1) * item.norm(dim=1)).detach().clamp_min(1e-12)
            return (user * item).sum(1) / lengths

        return self.explainer(match, *self.inputs)

    def by_group(self, values: Sequence[Array]) -> dict[str, Array]:
        x, summary, vectors, own = values
        groups = {"gender": x[:, :1], "age": x[:, 1:2], "location": x[:, 2:], "history": summary}
        groups |= {name: vectors[:, block] for name, block in self.recommender.items.groups.items()} | {"audience": own}
        return {name: block.sum(axis=1) for name, block in groups.items() if block.shape[1]}

    @cached_property
    def contributions(self) -> dict[str, Array]:
        return self.by_group(self.of_match)

    @property
    def matches(self) -> dict[str, Array]:
        own = self.contributions
        present = {name: [own[group] for group in groups if group in own] for name, groups in MATCHES.items()}
        return {name: np.sum(values, axis=0) for name, values in present.items() if values}

    @property
    def similarities(self) -> Array:
        return similarity(self.cosines)

    @property
    def by_genre(self) -> Array:
        return self.of_match[2][:, self.recommender.items.groups.get("genres", slice(0))]

    def fired(self, rules: RuleBase) -> list[str]:
        """List, for each pair, the rules that fired, the strongest first."""
        texts = []
        for row in rules.strengths(self.matches):
            strongest = [rule for rule in np.argsort(-row)[:3] if row[rule] >= min(_FIRED, row.max())]
            texts.append("; ".join(f"{rules.rules[rule]} (strength {row[rule]:.2f})" for rule in strongest))
        return texts

    def sentences(self, rules: RuleBase) -> list[str]:
        strongest = rules.strengths(self.matches).argmax(axis=1)
        return [self._sentence(row, rules.rules[rule].conditions) for row, rule in enumerate(strongest)]

    def _sentence(self, row: int, conditions: dict[str, bool]) -> str:
        values = {name: float(column[row]) for name, column in self.contributions.items()}
        words = {name: _IN_WORDS.get(name, f"its {name}") for name in values}
        if self.by_genre[row].max(initial=0) > 0:
            words["genres"] = f"being {self.recommender.items.about.genres[self.by_genre[row].argmax()]}"
        ranked = sorted(values, key=lambda name: -values[name])
        of_user = [name for name in ranked if name in ("gender", "age", "location", "history")]
        of_item = [name for name in ranked if name not in of_user]
        size = max(abs(values[name]) for name in of_item)
        pro, con = ([words[name] for name in of_item if sign * values[name] > _NAMED * size] for sign in (1, -1))
        sentence = f"Chosen for {listed(pro[:2])}" if pro else "Nothing speaks much for it"
        if values[of_user[0]] > 0:
            sentence += f", given {words[of_user[0]]}"
        if con:
            sentence += f", and in spite of {con[-1]}"
        levels = [f"the {name} is {'high' if high else 'low'}" for name, high in conditions.items()]
        return f"{sentence}. In the strongest rule, {listed(levels)}." if levels else f"{sentence}."


def mixed_pairs(recommender: Recommender, x: Array, histories: Any, rng: Rng) -> Pairs:
    """Give each user two items from their top 50 and two from anywhere, to fit and judge rules on."""
    best = recommender.best(x, histories, 50).clip(0)
    picked = np.take_along_axis(best, rng.integers(best.shape[1], size=(len(x), 2)), axis=1)
    items = np.hstack([picked, rng.integers(len(recommender.items), size=(len(x), 2))])
    return Pairs(recommender, x, histories, np.repeat(np.arange(len(x)), 4), items.ravel())


def best_pairs(recommender: Recommender, x: Array, histories: Any, count: int) -> Pairs:
    best = recommender.best(x, histories, count)
    return Pairs(recommender, x, histories, np.nonzero(best >= 0)[0], best[best >= 0])

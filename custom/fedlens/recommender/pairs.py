"""Explaining pairs of a user and an item, on the server for personas and at a site for its own users."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, Rng
from fedlens.explain.grad_times_input import grad_times_input
from fedlens.explain.tsk import RuleBase, similarity
from fedlens.recommender.facts import pair_facts
from fedlens.recommender.ranking import Recommender
from fedlens.recommender.users import UserInputs
from fedlens.report.words import listed

MATCHES = {
    "genre match": ("genres",),
    "story match": ("title", "summary", "keywords"),
    "people match": ("directors", "cast"),
    "era match": ("year",),
    "audience match": ("audience",),
}
"""The features that the rules of a result of format 1 name, and the groups whose contributions each adds up."""

TOGETHER = "liked together"
_IN_WORDS = {"history": "what the user liked before", "audience": "who else liked it"}
_IN_WORDS[TOGETHER] = "being liked together with the user's items"
_OF_ITEM = "item's "  # before a column's name that users have too
_FIRED = 0.1  # the strength from which a rule is listed
_NAMED = 0.2  # of an item's greatest contribution: smaller ones are left out of its sentence


@dataclass(frozen=True)
class Pairs:
    """Row `users[n]` of `x` and of the sparse `histories`, with item `items[n]`."""

    recommender: Recommender
    inputs: UserInputs
    x: Array
    histories: Any
    users: Array
    items: Array
    explainer: Callable[..., list[Array]] = grad_times_input

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        recommender = self.recommender
        users = hardware.tensor(self.users)
        items = hardware.tensor(self.items)
        x, summaries = hardware.tensor(self.x), recommender.summaries(self.histories)
        return x[users], summaries[users], recommender.vectors[items], recommender.own[items]

    @cached_property
    def cosines(self) -> Array:
        return self.recommender.pair_cosines(self.x, self.histories, self.users, self.items).double().cpu().numpy()

    @cached_property
    def gains(self) -> Array:
        return self.recommender.pair_gains(self.histories, self.users, self.items)

    @property
    def scores(self) -> Array:
        return np.asarray(self.cosines + self.gains)

    @property
    def scaled_scores(self) -> Array:
        """The scores on the scale of a cosine."""
        return np.asarray(self.scores / (1 + self.recommender.term.get("blend", np.zeros(1))[0]))

    @cached_property
    def facts(self) -> dict[str, Array]:
        items, popularity = self.recommender.items, self.recommender.popularity
        return pair_facts(items, popularity, self.inputs, self.x, self.histories, self.users, self.items)

    @property
    def predictions(self) -> Array:
        return self.recommender.towers.logits(hardware.tensor(self.scores)).sigmoid().detach().cpu().numpy()

    def of_prediction(self) -> list[Array]:
        """Return the paper's Grad×Input (Eq. 4 and 5), for each of `tensors`."""
        return self.explainer(self.recommender.towers, *self.tensors)

    @cached_property
    def of_match(self) -> list[Array]:
        """Grad×Input of the towers' inner product, over their lengths.

        Scaling a unit-length tower's input hardly turns it, so the prediction's Grad×Input gives next to nothing to
        the very input that dominates. This form gives each input its share of the cosine.
        """
        return self.explainer(self._match, *self.tensors)

    def _match(self, x: Tensor, summary: Tensor, vectors: Tensor, own: Tensor) -> Tensor:
        user = self.recommender.towers.users(x, summary)
        item = self.recommender.towers.items(vectors, own)
        lengths: Tensor = (user.norm(dim=1) * item.norm(dim=1)).detach().clamp_min(1e-12)
        return (user * item).sum(1) / lengths

    @cached_property
    def liked_shares(self) -> list[tuple[Array, Array]]:
        """For each pair, the items that the user liked and their shares, the greatest first.

        The history's summary and the item-to-item term are both sums over those items, so the shares add up exactly
        to the contributions of the two.
        """
        x, summary, vectors, own = (part.detach() for part in self.tensors)
        if not summary.numel():
            return [(np.zeros(0, int), np.zeros(0))] * len(x)
        with torch.enable_grad():
            slopes = torch.autograd.grad(self._match(x, summary.requires_grad_(), vectors, own).sum(), summary)[0]
        liked = np.split(self.histories.indices, self.histories.indptr[1:-1])
        echoes = self.recommender.echoes.cpu().numpy()
        gains = self.recommender.gains.tocsc()
        found = []
        for user, item, slope in zip(self.users, self.items, slopes.double().cpu().numpy(), strict=True):
            own_items = liked[user]
            column = np.zeros(len(echoes))
            entries = slice(*gains.indptr[item : item + 2])
            column[gains.indices[entries]] = gains.data[entries]
            shares = echoes[own_items] @ slope / np.sqrt(max(len(own_items), 1)) + column[own_items]
            found.append((own_items[order := np.argsort(-shares, kind="stable")], shares[order]))
        return found

    def by_group(self, values: Sequence[Array]) -> dict[str, Array]:
        x, summary, vectors, own = values
        groups = {name: x[:, places] for name, places in self.inputs.groups.items()} | {"history": summary}
        for name, block in self.recommender.items.groups.items():
            groups[_OF_ITEM + name if name in (*groups, "audience") else name] = vectors[:, block]
        groups["audience"] = own
        return {name: block.sum(axis=1) for name, block in groups.items() if block.shape[1]}

    @cached_property
    def contributions(self) -> dict[str, Array]:
        """Those of the item, with the item-to-item term, add up to the score."""
        return self.by_group(self.of_match) | ({TOGETHER: self.gains} if "gain" in self.recommender.term else {})

    @property
    def matches(self) -> dict[str, Array]:
        own = self.contributions
        present = {name: [own[group] for group in groups if group in own] for name, groups in MATCHES.items()}
        return {name: np.sum(values, axis=0) for name, values in present.items() if values}

    @property
    def similarities(self) -> Array:
        return similarity(self.scaled_scores)

    @property
    def by_genre(self) -> Array:
        return self.of_match[2][:, self.recommender.items.groups.get("genres", slice(0))]

    def fired(self, rules: RuleBase) -> list[str]:
        """List, for each pair, the rules that fired, the strongest first."""
        texts = []
        for row in self.strengths(rules):
            strongest = [rule for rule in np.argsort(-row)[:3] if row[rule] >= min(_FIRED, row.max())]
            texts.append("; ".join(f"{rules.rules[rule]} (strength {row[rule]:.2f})" for rule in strongest))
        return texts

    def strengths(self, rules: RuleBase) -> Array:
        return rules.strengths(self.matches if rules.ramps.keys() <= MATCHES.keys() else self.facts)

    def sentences(self, rules: RuleBase) -> list[str]:
        strongest = self.strengths(rules).argmax(axis=1)
        return [self._sentence(row, rules.rules[rule].conditions) for row, rule in enumerate(strongest)]

    def _sentence(self, row: int, conditions: dict[str, bool]) -> str:
        values = {name: float(column[row]) for name, column in self.contributions.items()}
        items = self.recommender.items
        words = {name: f"the user's {name}" for name in self.inputs.groups} | _IN_WORDS
        words = {name: words.get(name, f"its {name.removeprefix(_OF_ITEM)}") for name in values}
        if self.by_genre[row].max(initial=0) > 0:
            words["genres"] = f"being {items.about.genres[self.by_genre[row].argmax()]}"
        ranked = sorted(values, key=lambda name: -values[name])
        of_user = [name for name in ranked if name in (*self.inputs.groups, "history")]
        of_item = [name for name in ranked if name not in of_user]
        size = max(abs(values[name]) for name in of_item)
        pro, con = ([words[name] for name in of_item if sign * values[name] > _NAMED * size] for sign in (1, -1))
        sentence = f"Chosen for {listed(pro[:2])}" if pro else "Nothing speaks much for it"
        liked, shares = self.liked_shares[row]
        if len(liked) and shares[0] > 0:
            sentence += f", because the user liked {listed([items.name(item) for item in liked[:2][shares[:2] > 0]])}"
        elif of_user and values[of_user[0]] > 0:
            sentence += f", given {words[of_user[0]]}"
        if con:
            sentence += f", and in spite of {con[-1]}"
        levels = [f"{name} is {'high' if high else 'low'}" for name, high in conditions.items()]
        return f"{sentence}. In the strongest rule, {listed(levels)}." if levels else f"{sentence}."


MIXED = 8  # items for each user


def mixed_pairs(recommender: Recommender, inputs: UserInputs, x: Array, histories: Any, rng: Rng) -> Pairs:
    """Give each user as many items from their top 50 as from anywhere, to fit and judge rules on."""
    best = recommender.best(x, histories, 50).clip(0)
    picked = np.take_along_axis(best, rng.integers(best.shape[1], size=(len(x), MIXED // 2)), axis=1)
    items = np.hstack([picked, rng.integers(len(recommender.items), size=picked.shape)])
    return Pairs(recommender, inputs, x, histories, np.repeat(np.arange(len(x)), MIXED), items.ravel())


def best_pairs(
    recommender: Recommender, inputs: UserInputs, x: Array, histories: Any, count: int, met: Any = None
) -> Pairs:
    best = recommender.best(x, histories, count, met)
    return Pairs(recommender, inputs, x, histories, np.nonzero(best >= 0)[0], best[best >= 0])

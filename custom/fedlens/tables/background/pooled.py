"""What the features of synthetic probes gain against the rows of all sites, without pooling one.

Shapley values are linear in the background, so the sites' gains, with their own rows as the background, add up to the
pooled ones. The sites and the server walk the same orders of the features, so only their rows make them differ.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import ConfigDict, Field
from scipy.sparse import csr_array

from fedlens import hardware
from fedlens.arrays import Array, Rng, seeded
from fedlens.config import Section
from fedlens.data import TRAIN, Encoded, Output, Plan, count_people, person_shares, row_blocks, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.data.site_rows import Part
from fedlens.explain.game import Background, Game, quickest_game
from fedlens.explain.orders import order_gains
from fedlens.federation import BY_RECORD, WITHOUT_DP, Federation, Measured, Site, Sizes, Sum, site_cache, step
from fedlens.federation.steps import Step
from fedlens.privacy.cells import one_persons_part
from fedlens.tables.models.model import Predictor, Study, TableModel

_GAINS_AT_ONCE, _CELLS_AT_ONCE = 1 << 20, 1 << 14
_FEW_FEATURES = 8  # with fewer, a walk is hardly quicker


class Question(Section):
    """What every site is asked. Each probe has one order of the features, which follows from the `seed`."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    probes: Array  # encoded
    output: Output
    seed: str
    share: float = 1.0  # of a site's rows, that each probe meets
    clip: float = Field(0.0, ge=0)  # under differential privacy, the norm of one row's gains; else 0
    exact: bool = False  # the model gives whole Shapley values against any rows, so no order is walked

    def walker(self, predictor: Predictor) -> "Walker":
        return Walker(predictor, self)


class Walker:
    """Answers a question for any rows. Gains are in the target's standard deviations for a regression."""

    @torch.inference_mode()
    def __init__(self, predictor: Predictor, question: Question) -> None:
        self.predictor = predictor
        self.question = question
        self._function = predictor.function(question.output)
        self.shape = len(question.probes), len(predictor.schema.features), predictor.schema.target.outputs
        self._ranks = hardware.tensor(seeded("orders", question.seed).random(self.shape[:2]).argsort(axis=1))
        game = self._game(predictor.inputs(question.probes)[:])
        self._probes = game.prepared(game.points)

    @torch.inference_mode()
    def gains(self, inputs: Array, rows: Array, probes: Array) -> Array:
        """Return `(walks, features, outputs)`: from each of the `rows` of the model's `inputs` to one of `probes`."""
        ends = hardware.tensor(probes)
        gains = order_gains(self._game(inputs), self._probes, ends, hardware.tensor(rows), self._ranks[ends])
        return (gains / self.predictor.schema.target.unit).float().cpu().numpy()

    def of_all_probes(self, rows: Encoded | Array) -> Iterator[tuple[slice, Array]]:
        """Yield blocks of encoded `rows` with their gains, as `(rows, probes, features, outputs)`."""
        inputs = self.predictor.inputs(rows)
        for block in row_blocks(inputs, max(_GAINS_AT_ONCE // math.prod(self.shape), 1)):
            starts, ends = np.indices((len(x := inputs[block]), self.shape[0]))
            yield block, self.gains(x, starts.ravel(), ends.ravel()).reshape(-1, *self.shape)

    def of_points(self, points: Array) -> Array:
        return np.concatenate([gains for _, gains in self.of_all_probes(points)])

    def _game(self, inputs: Array) -> Game:
        return quickest_game(self._function, Background.evenly(inputs), self.predictor.owners)


@dataclass(frozen=True)
class OwnGains:
    total: Array  # (probes, features, outputs), summed over this site's rows
    one_person: Array | float
    rows: int  # that they count for


def own_gains(site: Site, plan: Plan, model: TableModel, question: Question) -> OwnGains:
    rows = site_part(site, plan, TRAIN)
    walker = Walker(model.predictor_at(site, plan.columns), question)
    if question.clip or not len(rows):
        return OwnGains(_clipped_total(walker, rows), 0.0, rows.people)
    if question.exact:
        exact = walker.predictor.against_rows(question.probes, rows.x, question.output)
        assert exact is not None
        means = exact / plan.columns.target.unit
        # One row's values are larger than their mean over the rows, in which their signs partly cancel.
        one_row = 2 * np.sqrt(np.square(means).mean())
        return OwnGains(means * len(rows), one_row * rows_per_person(rows.persons), len(rows))
    samples = list(_samples(walker, rows, site.policy.min_group, site.rng))
    totals, blurs = np.zeros((2, *walker.shape))
    for probe, gains in enumerate(_sampled_gains(walker, rows, [chosen for chosen, _ in samples])):
        chosen, weights = samples[probe]
        persons = np.unique(rows.persons[chosen], return_inverse=True)[1]
        by_person = csr_array((weights, (persons, np.arange(len(chosen))))) @ gains.reshape(len(chosen), -1)
        totals[probe].flat, blurs[probe].flat = by_person.sum(axis=0), one_persons_part(by_person)
    return OwnGains(totals, blurs, len(rows))


def _sampled_gains(walker: Walker, rows: Part, samples: list[Array]) -> list[Array]:
    """Return each probe's gains against the rows of its sample. A row is prepared once for all its probes."""
    sizes = list(map(len, samples))
    probes = np.repeat(np.arange(len(samples)), sizes)
    met, starts = np.unique(np.concatenate(samples), return_inverse=True)
    inputs = walker.predictor.inputs(rows.x.among(met))
    gains = np.empty((len(probes), *walker.shape[1:]), np.float32)
    for block in row_blocks(inputs, max(_CELLS_AT_ONCE // walker.shape[1], 1)):
        walks = np.flatnonzero((starts >= block.start) & (starts < block.stop))
        gains[walks] = walker.gains(inputs[block], starts[walks] - block.start, probes[walks])
    return np.split(gains, np.cumsum(sizes)[:-1])


def _clipped_total(walker: Walker, rows: Part) -> Array:
    shares = person_shares(rows.persons)
    clip = walker.question.clip
    total = np.zeros(walker.shape)
    for block, gains in walker.of_all_probes(rows.x):
        norms = np.sqrt(np.square(gains, dtype=np.float64).sum(axis=(1, 2, 3)))
        total += np.tensordot(shares[block] * clip / np.maximum(norms, clip), gains, 1)
    return total


def _samples(walker: Walker, rows: Part, min_group: int, rng: Rng) -> Iterator[tuple[Array, Array]]:
    """Draw each probe's rows and their weights, evenly along the model's output, and more where that is unusual."""
    question, target = walker.question, walker.predictor.schema.target
    outputs = target.link(torch.from_numpy(walker.predictor.margin(rows.x)), question.output).numpy()
    distance = np.linalg.norm(outputs - np.median(outputs, axis=0), axis=1) + 1e-30
    order = np.argsort(outputs[:, -1], kind="stable")
    wanted = max(question.share * len(rows), 4 * min_group)
    chances = np.minimum(wanted / len(rows) * (2 + distance / distance.mean()) / 3, 1)[order]
    if wanted >= len(rows):
        chances[:] = 1
    ends, probes = np.append(0, chances.cumsum()), len(question.probes)
    for offset in (rng.permutation(probes) + rng.random()) / probes:  # so that all rows are met about equally often
        drawn = np.diff(np.floor(ends + offset)) > 0
        if count_people(rows.persons[order[drawn]]) >= 2 * min_group:
            yield order[drawn], 1 / chances[drawn]
        else:
            chosen = rows.sample(round(wanted), min_group, rng)
            yield chosen, np.full(len(chosen), len(rows) / len(chosen))


audited_gains = site_cache(own_gains)
"""Kept, since a site later measures its own rows' distance from the pooled ones."""

_CELLS = {"values": Measured("probes features outputs"), "rows": Sizes()}


@step("the Shapley values of further synthetic probes against samples of this site's rows, summed", _CELLS)
def fit_sums(site: Site, *, plan: Plan, model: TableModel, question: Question) -> Sum:
    return _as_sum(own_gains(site, plan, model, question), site_part(site, plan, TRAIN))


@step(
    "the Shapley values of synthetic probes against this site's rows, summed over the rows",
    _CELLS,
    under=WITHOUT_DP | BY_RECORD,
    sensitivity=lambda arguments: math.sqrt(clip**2 + 1) if (clip := arguments["question"]["clip"]) else 0.0,
    reads="train",
)
def audit_sums(site: Site, *, plan: Plan, model: TableModel, question: Question) -> Sum:
    return _as_sum(audited_gains(site, plan, model, question), site_part(site, plan, TRAIN))


def _as_sum(own: OwnGains, rows: Part) -> Sum:
    return Sum({"values": own.total, "rows": own.rows}, rows.people, {"values": own.one_person})


@dataclass(frozen=True)
class Pooled:
    question: Question
    gains: Array  # (probes, features, outputs)


def ask_sites(federation: Federation, asking: Step[...], study: Study, question: Question) -> Pooled:
    sums = federation.sum(asking(plan=study.plan, model=study.predictor.model, question=question))
    return Pooled(question, sums["values"] / (study.rows if question.clip else sums["rows"]))


def share_of_rows(study: Study, probes: int, evaluations: int) -> float:
    """Return the share of the rows that each of so many probes can meet, for so many `evaluations` at all sites."""
    walks = evaluations / (2 * max(len(study.plan.columns.features), _FEW_FEATURES))
    return min(walks / (probes * study.rows), 1.0)

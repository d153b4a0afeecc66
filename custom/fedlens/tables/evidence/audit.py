"""The fidelity audit: how far a background's explanations are from those of the pooled rows, without pooling one.

Shapley values are linear in the background, so the sites' values for public probes, with their own rows as the
background, add up to the pooled answer. Everything is estimated twice, independently. The product of two
independent estimates has no bias from their noise, be it sampling error or privacy noise.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import Field

from fedlens import hardware
from fedlens.arrays import Array, Rng
from fedlens.config import Section
from fedlens.data import TRAIN, Encoded, Output, Plan, person_shares, row_blocks, site_part
from fedlens.evaluation.metrics import relative_error
from fedlens.explain.game import Background, Game
from fedlens.explain.sampling import order_gains, orders_in_a_block
from fedlens.explain.shapley import ShapleySettings
from fedlens.federation import BY_RECORD, WITHOUT_DP, Federation, Measured, Site, Sizes, Sum, site_cache, stage, step
from fedlens.privacy.budget import AUDIT
from fedlens.results.summary import Fidelity, TriedSize
from fedlens.tables.background.building import BackgroundSettings, Builder
from fedlens.tables.background.copies import copy_counts
from fedlens.tables.background.fcm import membership_sums
from fedlens.tables.background.sketch import Sketch
from fedlens.tables.models.model import Predictor, Study, TableModel

PROBES = 32
_EVALUATIONS = 2_000_000  # of the model, over all sites, for each of the two estimates
_MOST_PASSES, _LEAST_WHOLE_PASS = 8.0, 0.7  # over a site's rows; for less than that, they are sampled
_SAMPLES = 4  # groups of probes, each of which meets its own sample of a large site's rows
_OF_BACKGROUND = ShapleySettings(exact_up_to=9, evaluations=25_000)


@torch.inference_mode()
def summed_values(
    predictor: Predictor, output: Output, probes: Array, points: Encoded, weights: Array, clip: float, rng: Rng
) -> Array:
    """Return `(probes, features, outputs)`: Σ weight × a point's values along one order, clipped point by point."""
    function, features, inputs = predictor.function(output), len(predictor.schema.features), predictor.inputs(points)
    x = hardware.tensor(predictor.inputs(probes)[:])
    total = torch.zeros(len(x), features, function(x).shape[1], dtype=torch.float64, device=x.device)
    for block in row_blocks(inputs, orders_in_a_block(features)):
        game = Game(function, Background(inputs[block], weights[block]), predictor.owners)
        every = torch.arange(len(game.points), device=x.device)
        gains, factors = torch.cat([gains for _, gains in order_gains(game, x, every, rng)]), game.weights
        if clip:
            factors = factors * clip / gains.square().sum((0, 2, 3)).sqrt().clamp_min(clip)
        total += torch.einsum("p,rpfo->rfo", factors, gains)
    return total.cpu().numpy()


class Question(Section):
    """What the audit asks of every site."""

    probes: list[list[float]]
    output: Output
    passes: float  # over a site's rows, for each estimate; below 1, a sample
    clip: float = Field(ge=0)  # under differential privacy, the norm of one row's values; else 0


@site_cache
def own_values(site: Site, plan: Plan, model: TableModel, question: Question) -> tuple[Array, int]:
    """Return two estimates of the sum of the probes' values over this site's rows, and how many those count for."""
    rows, predictor, output = site_part(site, plan, TRAIN), model.predictor_at(site, plan.columns), question.output
    unit, probes = plan.columns.target.unit, np.array(question.probes, np.float32)
    if len(rows) and not question.clip and (exact := predictor.against_rows(probes, rows.x, output)) is not None:
        return np.stack([exact, exact]) * len(rows) / unit, len(rows)

    def estimate() -> Array:
        if question.clip:
            shares = person_shares(rows.persons)
            return summed_values(predictor, output, probes, rows.x, shares, question.clip * unit, site.rng)
        estimates = []
        for some in np.array_split(probes, _SAMPLES):
            if question.passes >= _LEAST_WHOLE_PASS:
                chosen = np.tile(np.arange(len(rows)), round(question.passes))
            else:
                chosen = rows.sample(round(question.passes * len(rows)), site.policy.min_group, site.rng)
            weights = np.full(len(chosen), len(rows) / len(chosen))
            estimates.append(summed_values(predictor, output, some, rows.x.among(chosen), weights, 0.0, site.rng))
        return np.concatenate(estimates)

    return np.stack([estimate(), estimate()]) / unit, rows.people if question.clip else len(rows)


@step(
    "the Shapley values of synthetic probes against this site's rows, summed over the rows",
    {"values": Measured("2 probes features outputs"), "rows": Sizes()},
    under=WITHOUT_DP | BY_RECORD,
    sensitivity=lambda arguments: math.sqrt(2 * clip**2 + 1) if (clip := arguments["question"]["clip"]) else 0.0,
    reads="train",
)
def audit_sums(site: Site, *, plan: Plan, model: TableModel, question: Question) -> Sum:
    values, rows = own_values(site, plan, model, question)
    people = site_part(site, plan, TRAIN).people
    # One row's values are larger than their mean over the rows, in which their signs partly cancel.
    one_person = 2 * np.sqrt(np.square(values).mean()) / max(people * min(question.passes, 1), site.policy.min_group)
    return Sum({"values": values, "rows": rows}, people, {"values": one_person})


@dataclass(frozen=True)
class Audit:
    question: Question
    pooled: Array  # (2, probes, features, outputs), in the target's standard deviations for a regression

    def error(self, predictor: Predictor, background: Background) -> float | None:
        probes = np.array(self.question.probes, np.float32)
        return relative_error(_two_estimates(predictor, self.question.output, probes, background), self.pooled)

    def counted_error(self, predictor: Predictor, background: Background) -> float | None:
        probes, output = np.array(self.question.probes, np.float32), self.question.output
        values = predictor.explain(probes, background, output, _OF_BACKGROUND, 1).values
        return relative_error(np.stack([values, values]) / predictor.schema.target.unit, self.pooled)

    @property
    def noise(self) -> float:
        """The relative error of one estimate of the pooled values, which `error` corrects for."""
        gap, size = np.linalg.norm(self.pooled[0] - self.pooled[1]), np.linalg.norm(self.pooled.mean(0))
        return float(gap / math.sqrt(2) / max(size, 1e-30))


def _two_estimates(predictor: Predictor, output: Output, probes: Array, background: Background) -> Array:
    first = second = predictor.shapley(probes, background, output, _OF_BACKGROUND, 1)
    if first.errors.any():
        second = predictor.shapley(probes, background, output, _OF_BACKGROUND, 2)
    return np.asarray(np.stack([first.values, second.values]) / predictor.schema.target.unit)


@stage("audit", [audit_sums], title="Asking for the explanations of pooled data", share=AUDIT)
def run_audit(federation: Federation, *, study: Study, sketch: Sketch | None) -> Audit:
    plan, predictor, output, noised = study.plan, study.predictor, study.output, bool(federation.allot())

    def ask() -> dict[str, Any]:
        probes, clip = Builder(federation, plan, sketch, study.people).probes(PROBES), 0.0
        if noised:  # three times the typical norm of one row's values, judged on the probes, clips few rows
            alone = (_two_estimates(predictor, output, probes, Background.evenly(one[None])) for one in probes[:4])
            clip = 3 * float(np.mean([np.linalg.norm(values[0]) for values in alone])) + 1e-6
        walk = 2 * max(len(plan.columns.features) - 1, 1)
        passes = min(_EVALUATIONS / (PROBES * walk * study.rows), _MOST_PASSES)
        passes = 1.0 if predictor.counted(output) else passes
        return {"probes": probes.tolist(), "output": output, "passes": passes, "clip": clip}

    question = Question(**federation.once("question", ask))
    sums = federation.sum(audit_sums(plan=plan, model=predictor.model, question=question))
    return Audit(question, sums["values"] / (study.rows if noised else sums["rows"]))


@stage("background", [membership_sums, copy_counts], title="Building the background")
def choose_background(
    federation: Federation, *, study: Study, sketch: Sketch | None, audit: Audit | None, settings: BackgroundSettings
) -> tuple[Background, Fidelity]:
    builder = Builder(federation, study.plan, sketch, study.people)
    size, largest = min(settings.size, builder.largest), min(settings.max_size, builder.largest)
    # A sketch with privacy noise in it does not hold the detail for more points.
    may_grow = settings.method != "fcm" and federation.allows(copy_counts)
    background = candidate = builder.build(settings.method, size)
    error, tried = None, []
    while audit and (found := audit.error(study.predictor, candidate)) is not None:
        tried.append(TriedSize(size=len(candidate.points), relative_error=found))
        federation.progress.say(f"With {len(candidate.points)} points, the background's error is {found:.3f}.")
        if error is None or found < error:
            background, error = candidate, found
        if found <= settings.tolerance or size >= largest or not may_grow:
            break
        size = min(2 * size, largest)
        candidate = builder.build(settings.method, size)
    points = len(background.points)
    if builder.largest <= size and (size < settings.size or (error or 0) > settings.tolerance):
        federation.progress.note(f"The background has {points} points; the number of rows allows no more.")
    fidelity = Fidelity(relative_error=error, background_size=points)
    if audit:
        fidelity.update({"probes": PROBES, "audit_noise": audit.noise, "tried": tried})
    if study.predictor.counted(study.output):
        counted = audit.counted_error(study.predictor, background) if audit else None
        fidelity.update({"relative_error": counted, "background_error": error})
    return background, fidelity

"""The fidelity audit: how far a background's explanations are from those of the pooled rows, without pooling one.

Shapley values are linear in the background, so the sites' values for public probes, with their own rows as the
background, add up to the pooled answer. Everything is estimated twice, independently. The product of two
independent estimates has no bias from their noise, be it sampling error or privacy noise.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import PositiveFloat

from fedlens import hardware
from fedlens.arrays import Array, Arrays
from fedlens.config import Section
from fedlens.data.encoded import Encoded, row_blocks
from fedlens.data.holdout import TRAIN
from fedlens.data.site_rows import Plan, person_shares, site_part
from fedlens.explain.game import Background, Function, Game
from fedlens.explain.sampling import order_gains, orders_in_a_block
from fedlens.explain.shapley import ShapleySettings, shapley_values
from fedlens.federation.answers import Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.model import Model, Output, site_model
from fedlens.learning.networks import Architecture

PROBES = 32
_EVALUATIONS = 2_000_000  # of the model, over all sites, for each of the two estimates
_SAMPLES = 4  # groups of probes, each of which meets its own sample of a large site's rows
_OF_BACKGROUND = ShapleySettings(exact_up_to=9, evaluations=25_000)


@torch.inference_mode()
def summed_values(
    function: Function,
    probes: Array,
    points: Encoded,
    weights: Array,
    owners: Array,
    clip: float | None,
    rng: np.random.Generator,
) -> Array:
    """`(probes, features, outputs)`: Σ weight × a point's values along one order, each point's clipped to a norm."""
    x, features = hardware.tensor(probes), int(owners.max()) + 1
    total = torch.zeros(len(x), features, function(x).shape[1], dtype=torch.float64, device=x.device)
    for block in row_blocks(points, orders_in_a_block(features)):
        game = Game(function, Background(points[block], weights[block]), owners)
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
    clip: PositiveFloat | None  # under differential privacy, the norm of one row's values


def own_values(site: Site, model: Model, plan: Plan, question: Question) -> Array:
    """Two estimates of the sum of the probes' values over this site's rows."""
    rows, function, rng = site_part(site, plan, TRAIN), model.function(question.output), site.rng
    owners, unit, probes = plan.columns.owners, plan.columns.target.unit, np.array(question.probes, np.float32)

    def estimate() -> Array:
        if question.clip:
            return summed_values(
                function, probes, rows.x, person_shares(rows.persons), owners, question.clip * unit, rng
            )
        parts = []
        for some in np.array_split(probes, _SAMPLES):
            if question.passes >= 0.7:
                chosen = np.tile(np.arange(len(rows)), round(question.passes))
            else:
                chosen = rows.sample(round(question.passes * len(rows)), site.policy.min_group, rng)
            weights = np.full(len(chosen), len(rows) / len(chosen))
            parts.append(summed_values(function, some, rows.x.among(chosen), weights, owners, None, rng))
        return np.concatenate(parts)

    values: Array = site.cached(
        "audit", (plan, question, model.logits(probes)), lambda: np.stack([estimate(), estimate()]) / unit
    )
    return values


@step(
    "the Shapley values of synthetic probes against this site's rows, summed over the rows",
    {"values": "2 probes features outputs", "rows": ""},
)
def audit_sums(site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays, question: Question) -> Sum:
    model, rows = site_model(site, plan.columns, architecture, weights), site_part(site, plan, TRAIN)
    sums = {"values": own_values(site, model, plan, question), "rows": rows.people if question.clip else len(rows)}
    return Sum(sums, rows.people, sensitivity=question.clip and math.sqrt(2 * question.clip**2 + 1))


def distance(values: Array, pooled: Array) -> float | None:
    """The relative error, from two independent estimates of each side. None if noise has drowned the pooled values.

    It is never less than the audit can resolve: the standard error that their noise gives the product.
    """
    size, (first, second) = np.vdot(pooled[0], pooled[1]), np.asarray(values - pooled, np.float64)
    resolution = math.sqrt(np.sum((first - second) ** 4) / 12)
    return math.sqrt(max(np.vdot(first, second), resolution) / size) if size > 0 else None


@dataclass(frozen=True)
class Audit:
    model: Model
    question: Question
    pooled: Array  # (2, probes, features, outputs), in the target's standard deviations for a regression

    def error(self, background: Background) -> float | None:
        probes = np.array(self.question.probes, np.float32)
        return distance(background_values(self.model, self.question.output, probes, background), self.pooled)

    @property
    def noise(self) -> float:
        """The relative error of one estimate of the pooled values, which `error` corrects for."""
        return float(
            np.linalg.norm(self.pooled[0] - self.pooled[1])
            / math.sqrt(2)
            / max(np.linalg.norm(self.pooled.mean(0)), 1e-30)
        )


def background_values(model: Model, output: Output, probes: Array, background: Background) -> Array:
    function, schema = model.function(output), model.schema
    first = shapley_values(function, probes, background, schema.owners, _OF_BACKGROUND, 1)
    second = (
        shapley_values(function, probes, background, schema.owners, _OF_BACKGROUND, 2) if first.errors.any() else first
    )
    return np.asarray(np.stack([first.values, second.values]) / schema.target.unit)


def run_audit(
    federation: Federation,
    plan: Plan,
    architecture: Architecture,
    weights: Arrays,
    model: Model,
    output: Output,
    probes: Array,
    rows: int,
    noise: float | None,
) -> Audit:
    walk = 2 * max(len(plan.columns.features) - 1, 1)
    passes, clip = min(_EVALUATIONS / (len(probes) * walk * rows), 8.0), None
    if noise:
        # Three times the typical norm of one row's values, judged on the probes, clips few rows.
        alone = (Background(probe[None], np.ones(1)) for probe in probes[:4])
        clip = (
            3 * float(np.mean([np.linalg.norm(background_values(model, output, probes, one)[0]) for one in alone]))
            + 1e-6
        )
    question = Question(probes=probes.tolist(), output=output, passes=passes, clip=clip)
    sums = federation.sum(
        audit_sums(plan=plan, architecture=architecture, weights=weights, question=question), noise=noise
    )
    return Audit(model, question, sums["values"] / (rows if noise else sums["rows"]))

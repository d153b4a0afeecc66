"""The sketch: the mean of random Fourier features over all rows, which one masked sum gives."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fedlens import hardware
from fedlens.arrays import Array, Rng, seeded
from fedlens.data import TRAIN, Encoded, Plan, Schema, person_shares, row_blocks, site_part
from fedlens.federation import BY_RECORD, WITHOUT_DP, Blurred, Federation, Site, Sum, stage, step
from fedlens.privacy.budget import SKETCH
from fedlens.tables.models.model import Study

_BLOCK = 512
_MOST_FEATURES = 4
_SLOPES, _EXPECTED_ROWS = 64, 4096  # random rows: for the model's gradients, and for the sketch that knows no data
_SHORTEST, _LEAST_TRUST = 64, 0.1  # under privacy noise


def frequencies(schema: Schema, slopes: Array, count: int, seed: int) -> Array:
    """Return float32 `(inputs, count)`, drawn alike by the server and every site.

    `slopes` are gradients of the model at synthetic rows, so the sketch looks where the model does. Half of the
    frequencies involve a few features, as most interactions do. The others follow a gradient on a random coalition,
    which is the direction in which a wide table's many small effects add up.
    """
    rng, features, few = seeded("frequencies", seed), len(schema.features), count // 2
    response = np.sqrt(np.bincount(schema.owners, np.square(slopes).mean(axis=0)) / np.bincount(schema.owners))
    emphasis = response / max(response.sum(), 1e-30) + 0.2 / features
    sizes = rng.integers(1, min(_MOST_FEATURES, features) + 1, few)
    # Gumbel keys draw without replacement in proportion to the emphasis.
    involved = _greatest(np.log(emphasis) + rng.gumbel(size=(few, features)), sizes)[:, schema.owners]
    sparse = rng.normal(size=(few, schema.inputs)) * involved
    sparse *= (_log_uniform(rng, 0.3, 2, few) / np.sqrt(sizes))[:, None]
    rest = count - few
    coalitions = _greatest(rng.random((rest, features)), rng.integers(1, features + 1, rest))[:, schema.owners]
    aligned = slopes[rng.integers(len(slopes), size=rest)] * coalitions
    aligned *= (_log_uniform(rng, 0.3, 4, rest) / np.maximum(np.linalg.norm(aligned, axis=1), 1e-20))[:, None]
    return np.ascontiguousarray(np.vstack([sparse, aligned]).T, np.float32)


def _greatest(keys: Array, sizes: Array) -> Array:
    return np.asarray((-keys).argsort(axis=1).argsort(axis=1) < sizes[:, None])


def _log_uniform(rng: Rng, low: float, high: float, count: int) -> Array:
    return np.exp(rng.uniform(np.log(low), np.log(high), count))


@step(
    "sums of sines and cosines of random projections of the training rows",
    {"sketch": Blurred("2 frequencies", by=math.sqrt(0.5)), "rows": Blurred()},
    under=WITHOUT_DP | BY_RECORD,
    sensitivity=lambda arguments: math.sqrt(arguments["count"] + 1),  # a sine and a cosine have norm 1 together
    reads="train",
)
def sketch_sums(site: Site, *, plan: Plan, slopes: Array, count: int, seed: int) -> Sum:
    rows = site_part(site, plan, TRAIN)
    shares = person_shares(rows.persons)
    if not site.mechanism.bounded:  # rows count alike, except that no person may weigh as much as a background point
        shares = np.minimum(shares * max(site.policy.min_group / 2, 1) * len(rows) / rows.people, 1)
    total = sketch_of(rows.x, shares, frequencies(plan.columns, slopes, count, seed))
    each = shares.sum() / max(rows.people, 1)
    return Sum({"sketch": total, "rows": shares.sum()}, rows.people, {"sketch": each, "rows": each})


def sketch_of(x: Encoded | Array, weights: Array, waves: Array) -> Array:
    """Return `(2, frequencies)`: the weighted sums of cosines and of sines."""
    projection = hardware.tensor(waves)
    total = torch.zeros(2, waves.shape[1], dtype=torch.float64)
    for block in row_blocks(x, _BLOCK):
        phases = hardware.tensor(x[block]) @ projection
        shares = hardware.tensor(weights[block].astype(np.float32))
        total += torch.stack([shares @ phases.cos(), shares @ phases.sin()]).cpu()
    return total.numpy()


@dataclass(frozen=True)
class Sketch:
    slopes: Array
    mean: Array  # (2, frequencies)


@stage("sketch", [sketch_sums], title="Sketching the rows", share=SKETCH)
def measure_sketch(federation: Federation, *, study: Study, count: int) -> Sketch:
    """Where the sites may release nothing, the sketch describes the public rows."""
    schema = study.plan.columns
    people = study.people
    rng = seeded("sketch", federation.seed)
    at = schema.random_rows(_SLOPES, rng)
    outputs = rng.integers(schema.target.outputs, size=_SLOPES)
    slopes = federation.once("slopes", lambda: study.predictor.gradient(at, outputs))

    def without_the_sites(count: int) -> Array:
        rows = schema.random_rows(_EXPECTED_ROWS, rng) if study.public is None else study.public
        return sketch_of(rows, np.full(len(rows), 1 / len(rows)), frequencies(schema, slopes, count, federation.seed))

    if not federation.allows(sketch_sums):
        return Sketch(slopes, without_the_sites(count))
    # The noise in the mean sketch, for each root of its length.
    if noise := federation.allot() * federation.noise_growth / people:
        count = min(count, max(round(1 / noise), _SHORTEST))
    sums = federation.sum(sketch_sums(plan=study.plan, slopes=slopes, count=count, seed=federation.seed))
    if not noise:
        return Sketch(slopes, sums["sketch"] / (sums["rows"] if study.plan.source.group else study.rows))
    # Shrink towards what is known without the sites, as far as the noise accounts for the difference.
    expected = without_the_sites(count)
    surprise = sums["sketch"] / people - expected
    trust = max(1 - noise**2 * (count + 1) / np.square(surprise).mean(), _LEAST_TRUST)
    return Sketch(slopes, expected + trust * surprise)

"""A site's training on its resampled rows."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from fedlens import hardware
from fedlens.arrays import Array, Rng, seeded
from fedlens.config import Section, Several
from fedlens.data import TEST, TRAIN, Categorical, Plan, Schema, site_part, site_parts, site_table
from fedlens.federation import WEIGHTS, Site, Update, site_cache, step
from fedlens.learning import BY_ROWS, LocalTraining, as_update, drawn_rows, train_locally
from fedlens.learning.lone_rows import watching
from fedlens.tables.models.layers import Autoencoder, Stacked
from fedlens.tables.models.network import Architecture, Network
from fedlens.tables.models.rare_rows import effort_on_rows, people_by_input

_MOST_COPIES = 1000  # new rows for each real fraud, so that a site with two does not fill half of its batches
_META_SHARE = 0.2
_EVENLY, _BY_ERROR, _FRAUDS = 0.4, 0.4, 0.2  # how a focused round draws its rows
_FEW_FRAUDS = 50  # a site with fewer gives them less than their whole share


class ResamplingSettings(Section):
    ratios: Several[Annotated[float, Field(ge=0, le=1)]] = Field(
        (0, 0.02, 0.2), min_length=1, description="Frauds for each legitimate row, to choose from; 0 is no resampling."
    )
    cluster: Literal["minority", "all"] = Field("minority", description="Which rows k-means clusters.")
    clusters: int = Field(8, ge=1, description="The most clusters.")
    correct: bool = Field(True, description="Shift each site's logit in training by what resampling did to its odds.")


class Recipe(Section):
    ratio: float
    resampling: ResamplingSettings
    focus: bool
    seed: int


def resample(schema: Schema, x: Array, y: Array, recipe: Recipe, seed: int) -> tuple[Array, Array]:
    frauds = int(y.sum())
    wanted = min(round(recipe.ratio * (len(y) - frauds)), _MOST_COPIES * frauds)
    if wanted <= frauds:
        return x, y
    from fedlens.learning.resampling import KMeansSMOTEENN

    values = [block.start for feature, block in schema.blocks if not isinstance(feature, Categorical)]
    sampler = KMeansSMOTEENN(
        sampling_strategy={1: wanted},
        cluster=recipe.resampling.cluster,
        n_clusters=recipe.resampling.clusters,
        categorical_features=[index for index in range(schema.inputs) if index not in values],
        random_state=seed,
    )
    x, y = sampler.fit_resample(x, y.astype(int))
    for feature, block in schema.blocks:
        if not isinstance(feature, Categorical):
            x[:, block.start] *= (1 - x[:, block.start + 1 : block.stop]).prod(axis=1)
    return x, y


def meta_rows(site: Site, plan: Plan) -> Array:
    """Return which training rows are kept from a stack's members, for its meta-learner. Duplicates stay together."""
    inner = plan.holdout.model_copy(update={"seed": plan.holdout.seed + 1, "test": _META_SHARE, "time": None})
    return np.asarray(inner.parts(site_table(site, plan.source), site.name)[site_parts(site, plan) == TRAIN] == TEST)


@dataclass(frozen=True)
class _Resampled:
    x: Tensor
    y: Tensor
    offset: float  # what resampling added to the log-odds
    meta: tuple[Tensor, Tensor]
    people_by_input: Array  # in the real rows


@site_cache
def _resampled_rows(site: Site, plan: Plan, recipe: Recipe, stacked: bool) -> _Resampled:
    real = site_part(site, plan, TRAIN)
    apart = meta_rows(site, plan) if stacked else np.zeros(len(real), bool)
    base = real[~apart]
    seed = int(seeded("resampling", recipe.seed, site.name).integers(2**32))
    x, y = resample(plan.columns, base.x[:], base.y, recipe, seed)
    offset = math.log((y.sum() + 1) / (len(y) - y.sum() + 1) * (len(base) - base.y.sum() + 1) / (base.y.sum() + 1))
    tensors = [hardware.tensor(part).float() for part in (x, y, real.x[apart], real.y[apart])]
    offset = offset if recipe.resampling.correct else 0.0
    by_input = people_by_input(base.x.__getitem__, base.persons)
    return _Resampled(tensors[0], tensors[1], offset, (tensors[2], tensors[3]), by_input)


def _losses(network: nn.Module, x: Tensor, y: Tensor, offset: float) -> Tensor:
    """Return each row's loss."""
    if isinstance(network, Autoencoder):
        logits, error = network.scored(x)
        return cross_entropy(logits[:, 0] + offset, y, reduction="none") + 0.1 * error.log1p() * (1 - y)
    logits = network.votes(x) if isinstance(network, Stacked) else network(x)
    return cross_entropy(logits + offset, y[:, None].expand_as(logits), reduction="none").mean(1)


def _hard_rows(network: nn.Module, rows: _Resampled, count: int, rng: Rng) -> tuple[Tensor, Tensor]:
    """Return rows for one round and their weights, which undo half of the preference for frauds and for rows in error.

    Precision is decided by a few legitimate rows that look like fraud, which even batches would hardly ever meet.
    """
    with torch.inference_mode():
        logits = torch.cat([network(block)[:, 0] for block in rows.x.split(8192)])
        y, errors = (
            part.double().cpu().numpy() for part in (rows.y, ((logits + rows.offset).sigmoid() - rows.y).abs().sqrt())
        )
    chances = _EVENLY / len(y) + _BY_ERROR * errors / (errors.sum() + 1e-30) + _FRAUDS * y / max(y.sum(), _FEW_FRAUDS)
    chosen = rng.choice(len(y), count, p=np.nan_to_num(chances, nan=1) / np.nan_to_num(chances, nan=1).sum())
    weights = chances[chosen] ** -0.5
    return hardware.tensor(chosen), hardware.tensor(weights / weights.mean()).float()


@step("the change of the weights after training on resampled rows, times the number of real rows", ring=WEIGHTS)
def resampled_update(site: Site, *, plan: Plan, model: Network, local: LocalTraining, recipe: Recipe) -> Update:
    network, real = model.network_at(site), site_part(site, plan, TRAIN)
    rows = _resampled_rows(site, plan, recipe, isinstance(network, Stacked))
    trained = network.members if isinstance(network, Stacked) else network
    if recipe.focus:
        count = len(rows.y) if local.epochs else local.steps * local.batch_size
        used, shares = _hard_rows(network, rows, count, site.rng)
    else:
        used, shares = torch.arange(len(rows.y), device=rows.y.device), torch.ones_like(rows.y)

    def loss(batch: Tensor) -> Tensor:
        return (_losses(network, rows.x[used[batch]], rows.y[used[batch]], rows.offset) * shares[batch]).mean()

    with watching(network, measure=local.optimiser == "sgd") as watch:
        steps = train_locally(trained, loss, len(used), local, site.rng, watch.stepped)
    drawn = used[drawn_rows(steps)].unique()

    def by_input() -> Array:
        """Resampling makes many rows of one person's, so no input counts more people than it has at the site."""
        in_batches = people_by_input(lambda at: rows.x[drawn[at]].cpu().numpy(), np.arange(len(drawn)))
        return np.asarray(np.minimum(in_batches, rows.people_by_input))

    effort = effort_on_rows(watch, steps, min(len(drawn), real.people), local, by_input)
    if isinstance(network, Stacked) and len(rows.meta[1]):
        with torch.no_grad():
            votes, truth = network.votes(rows.meta[0]), rows.meta[1]
        whole = LocalTraining(steps=10, batch_size=50_000, optimiser="adam", learning_rate=0.005)
        meta = network.meta
        train_locally(meta, lambda at: cross_entropy(meta(votes[at])[:, 0], truth[at]), len(truth), whole, site.rng)
    return as_update(network, model.weights, effort, real.people, {BY_ROWS: len(real)})


NetworkName = Literal["dnn", "fnn", "cnn", "lstm", "autoencoder", "stacked"]


def named_network(name: NetworkName, dnn: Architecture) -> Network:
    changes = {"dnn": {}, "fnn": {"hidden": (64,), "dropout": 0.0}}.get(name, {"kind": name})
    return Network(architecture=Architecture.model_validate(dnn.model_dump() | cast(dict[str, Any], changes)))

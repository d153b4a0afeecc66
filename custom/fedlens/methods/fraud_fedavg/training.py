"""A site's training on its resampled rows."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from fedlens import hardware
from fedlens.arrays import Array, Arrays, seeded
from fedlens.config import Section
from fedlens.data.holdout import TEST, TRAIN
from fedlens.data.schema import Categorical, Schema
from fedlens.data.site_rows import Plan, site_part, site_parts, site_table
from fedlens.federation.answers import Update
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.fedavg import BY_ROWS
from fedlens.learning.local_training import LocalTraining, train_locally
from fedlens.learning.model import site_model
from fedlens.learning.networks import Architecture, change_since
from fedlens.learning.table_networks import Autoencoder, Stacked
from fedlens.methods.fraud_fedavg.settings import ResamplingSettings
from fedlens.privacy.ring import WEIGHTS

_MOST_COPIES = 1000  # new rows for each real fraud, so that a site with two does not fill half of its batches
_META_SHARE = 0.2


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
        if not isinstance(feature, Categorical) and feature.missing:
            x[:, block.start] *= 1 - x[:, block.start + 1]
    return x, y


def meta_rows(site: Site, plan: Plan) -> Array:
    """Which training rows are kept from a stack's members, for its meta-learner. Duplicates stay together."""
    inner = plan.holdout.model_copy(update={"seed": plan.holdout.seed + 1, "test": _META_SHARE, "time": None})
    return np.asarray(inner.parts(site_table(site, plan.source))[site_parts(site, plan) == TRAIN] == TEST)


@dataclass(frozen=True)
class _Rows:
    x: Tensor
    y: Tensor
    offset: float  # what resampling added to the log-odds
    meta: tuple[Tensor, Tensor]


def _rows(site: Site, plan: Plan, recipe: Recipe, stacked: bool) -> _Rows:
    real = site_part(site, plan, TRAIN)
    apart = meta_rows(site, plan) if stacked else np.zeros(len(real), bool)
    base, seed = real[~apart], int(seeded("resampling", recipe.seed, site.name).integers(2**32))
    x, y = resample(plan.columns, base.x[:], base.y, recipe, seed)
    offset = math.log((y.sum() + 1) / (len(y) - y.sum() + 1) * (len(base) - base.y.sum() + 1) / (base.y.sum() + 1))
    tensors = [hardware.tensor(part).float() for part in (x, y, real.x[apart], real.y[apart])]
    return _Rows(tensors[0], tensors[1], offset * recipe.resampling.correct, (tensors[2], tensors[3]))


def _losses(network: nn.Module, x: Tensor, y: Tensor, offset: float) -> Tensor:
    """Of each row."""
    if isinstance(network, Autoencoder):
        logits, error = network.scored(x)
        return cross_entropy(logits[:, 0] + offset, y, reduction="none") + 0.1 * error.log1p() * (1 - y)
    logits = network.votes(x) if isinstance(network, Stacked) else network(x)
    return cross_entropy(logits + offset, y[:, None].expand_as(logits), reduction="none").mean(1)


def _hard_rows(network: nn.Module, rows: _Rows, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Rows for one round and their weights, which undo half of the preference for frauds and for rows in error.

    Precision is decided by a few legitimate rows that look like fraud, which even batches would hardly ever meet.
    """
    with torch.inference_mode():
        logits = torch.cat([network(block)[:, 0] for block in rows.x.split(8192)])
        y, errors = (
            part.double().cpu().numpy() for part in (rows.y, ((logits + rows.offset).sigmoid() - rows.y).abs().sqrt())
        )
    chances = 0.4 / len(y) + 0.4 * errors / (errors.sum() + 1e-30) + 0.2 * y / max(y.sum(), 50)
    drawn = rng.choice(len(y), count, p=np.nan_to_num(chances, nan=1) / np.nan_to_num(chances, nan=1).sum())
    weights = chances[drawn] ** -0.5
    return hardware.tensor(drawn), hardware.tensor(weights / weights.mean()).float()


@step("the change of the weights after training on resampled rows, times the number of real rows", ring=WEIGHTS)
def resampled_update(
    site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays, local: LocalTraining, recipe: Recipe
) -> Update:
    network, real = site_model(site, plan.columns, architecture, weights).network, site_part(site, plan, TRAIN)
    stacked = isinstance(network, Stacked)
    rows = site.cached("resampled", (plan, recipe, stacked), lambda: _rows(site, plan, recipe, stacked))
    trained = network.members if isinstance(network, Stacked) else network
    if recipe.focus:
        count = len(rows.y) if local.epochs else local.steps * local.batch_size
        used, shares = _hard_rows(network, rows, count, site.rng)
    else:
        used, shares = torch.arange(len(rows.y), device=rows.y.device), torch.ones_like(rows.y)

    def loss(batch: Tensor) -> Tensor:
        return (_losses(network, rows.x[used[batch]], rows.y[used[batch]], rows.offset) * shares[batch]).mean()

    steps = train_locally(trained, loss, len(used), local, site.rng)
    if isinstance(network, Stacked) and len(rows.meta[1]):
        with torch.no_grad():
            votes, truth = network.votes(rows.meta[0]), rows.meta[1]
        whole = LocalTraining(steps=10, batch_size=50_000, optimiser="adam", learning_rate=0.005)
        meta = network.meta
        train_locally(
            meta, lambda batch: cross_entropy(meta(votes[batch])[:, 0], truth[batch]), len(truth), whole, site.rng
        )
    return Update(change_since(network, weights), real.people, {BY_ROWS: len(real)}, steps)

"""The federated GAN: each round averages the sites' generators and discriminators, BatchNorm's buffers too."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import softplus

from fedlens import hardware
from fedlens.arrays import Array, Arrays, Rng, seeded
from fedlens.config import Section
from fedlens.data import TRAIN, count_people
from fedlens.federation import WEIGHTS, Call, Federation, Site, Update, stage, step
from fedlens.images.audit import RealFeatures
from fedlens.images.groups import Groups, image_groups
from fedlens.images.networks import GAN, LATENT, GeneratorKind
from fedlens.images.site_images import ImagePlan, as_pixels, image_part
from fedlens.learning import (
    BY_ROWS,
    Criterion,
    Effort,
    LocalTraining,
    RowMean,
    Trained,
    TrainingSettings,
    as_update,
    drawn_rows,
)
from fedlens.learning.fedavg import fedavg
from fedlens.learning.local_training import batches, seeded_torch
from fedlens.learning.networks import NetworkModel, OwnNetwork, load_weights
from fedlens.learning.optimisers import Adam, flatten_parameters

_BETAS = (0.5, 0.999)
_JUDGED, _SHOWN = 512, 10  # images in each round
_ROUNDS_SHOWN = 6
_NEAREST = Criterion("frechet_distance")


class GanSettings(Section):
    generator: GeneratorKind | None = Field(None, description="By default dense for grey images, else convolutional.")
    rounds: int = Field(40, ge=1, description="The most rounds.")
    patience: int | None = Field(15, ge=1, description="Stop after this many rounds without a lower Fréchet distance.")
    steps: int = Field(20, ge=1, description="Local steps in each round.")
    epochs: int | None = Field(None, ge=1, description="Passes over a site's images in each round, in place of steps.")
    batch_size: int = Field(64, ge=2, description="Images in each local step.")
    generator_rate: float = Field(0.001, gt=0, description="Adam's learning rate for the generator.")
    discriminator_rate: float = Field(0.0005, gt=0, description="Adam's learning rate for the discriminator.")
    share: float = Field(1.0, gt=0, le=1, description="The share of each site's training images that it sees.")
    matching: float = Field(2, ge=0, description="The weight of the energy distance in the generator's loss.")
    conditional: bool = Field(True, description="Generate by class, starting from each class's mean image.")


class GanModel(NetworkModel):
    family: str = "gan"
    plan: ImagePlan
    settings: GanSettings
    group_of_class: list[int]

    def build(self, own: OwnNetwork | None) -> GAN:
        kind = self.settings.generator or ("dense" if self.plan.shape[2] == 1 else "convolutional")
        return GAN(kind, self.plan.shape, max(self.group_of_class) + 1)


@step("the change of the GAN's weights after training, times the number of images", ring=WEIGHTS)
def gan_update(site: Site, *, model: GanModel) -> Update:
    images = image_part(site, model.plan, TRAIN)
    settings = model.settings
    gan = cast(GAN, model.network_at(site))
    count = max(round(settings.share * len(images)), min(len(images), 2 * site.policy.min_group))
    used = hardware.tensor(seeded("gan share", model.plan.seed).permutation(len(images))[:count])
    local = LocalTraining(steps=settings.steps, epochs=settings.epochs, batch_size=settings.batch_size)
    steps = [used[batch] for batch in batches(count, local, site.rng)]
    groups = image_groups(site, model.plan, model.group_of_class)
    hardware.reuse_freed_memory()
    generator = _Player(gan.generator.train())
    discriminator = _Player(gan.discriminator.train())
    with seeded_torch(site.rng):
        for batch in steps:
            real = images.batch(batch)
            labels = groups[batch]
            fake = gan.generate(torch.randn(len(batch), LATENT, device=batch.device), labels)
            loss = softplus(-gan.judge(real, labels)).mean() + softplus(gan.judge(fake.detach(), labels)).mean()
            discriminator.lower(loss, settings.discriminator_rate)
            loss = softplus(-gan.judge(fake, labels)).mean() + settings.matching * _energy_distance(fake, real, labels)
            generator.lower(loss, settings.generator_rate)
    effort = Effort(len(steps), count_people(images.persons[drawn_rows(steps)]))
    return as_update(gan, model.weights, effort, images.people, {BY_ROWS: len(images)})


def _energy_distance(fake: Tensor, real: Tensor, labels: Tensor) -> Tensor:
    """Return the batches' energy distance class by class (Székely and Rizzo 2013), less its constant term."""
    same = (labels[:, None] == labels).float().fill_diagonal_(0)
    weights, fake = same / same.sum(1, keepdim=True).clamp_min(1), fake.flatten(1)
    across, within = (
        (fake.square().sum(1, keepdim=True) + other.square().sum(1) - 2 * fake @ other.T).clamp_min(1e-4).sqrt()
        for other in (real.flatten(1), fake)
    )
    return (weights * (2 * across - within)).sum(1).mean()


class _Player:
    def __init__(self, network: nn.Module) -> None:
        flat, self._gradient = flatten_parameters(network)
        self._parameters, self._adam = list(network.parameters()), Adam(flat, _BETAS)

    def lower(self, loss: Tensor, rate: float) -> None:
        self._gradient.zero_()
        loss.backward(inputs=self._parameters)
        self._adam.step(self._gradient, rate)


@dataclass(frozen=True)
class TrainedGan:
    trained: Trained[GanModel]  # it keeps a few images from the same noise for each round
    shares: Array  # of the groups of classes

    def sample(self, count: int, rng: Rng) -> Array:
        return _sample(cast(GAN, self.trained.model.network(None)), self.shares, count, rng)

    @property
    def by_round(self) -> dict[int, Array]:
        rounds = np.unique(np.geomspace(1, self.trained.best_round, _ROUNDS_SHOWN).round().astype(int)).tolist()
        return {number: self.trained.kept[str(number)] for number in rounds}


@torch.no_grad()
def _sample(gan: GAN, shares: Array, count: int, rng: Rng) -> Array:
    noise = hardware.tensor(rng.normal(size=(count, LATENT))).float()
    labels = hardware.tensor(rng.permutation(np.searchsorted(shares.cumsum(), (np.arange(count) + 0.5) / count)))
    blocks = zip(noise.split(128), labels.split(128), strict=True)
    return np.concatenate([as_pixels(gan.eval().generate(*block)) for block in blocks])


@stage("gan", [gan_update], title="Training the GAN")
def train_gan(
    federation: Federation,
    judge: nn.Module,
    *,
    plan: ImagePlan,
    groups: Groups,
    settings: GanSettings,
    real: RealFeatures,
) -> TrainedGan:
    """The round is kept whose images are nearest to the `real` ones, in the features of the classifier `judge`."""
    of_class = groups.of_class if settings.conditional else [0] * len(plan.classes)
    shares = np.ones(1)
    start = GanModel(plan=plan, settings=settings, group_of_class=of_class).initialised(None, federation.seed)
    if settings.conditional:
        shares = groups.rows / groups.rows.sum()
        start.weights["start"][:] = np.arctanh(np.clip(2 * groups.means - 1, -0.98, 0.98)).transpose(0, 3, 1, 2)
    gan = cast(GAN, start.network(None))

    def update(model: GanModel, _pace: float) -> Call:
        return gan_update(model=model)

    def validate(model: GanModel, kept: Arrays) -> dict[str, float]:
        images = _sample(load_weights(gan, model.weights), shares, _JUDGED, seeded("judged", federation.seed))
        kept[str(federation.position.round)] = images[:_SHOWN]
        return {"frechet_distance": real.distance(judge, images)}

    loop = TrainingSettings(rounds=settings.rounds, patience=settings.patience, server_optimiser="average")
    trained = fedavg(federation, start, loop, RowMean(), update=update, validate=validate, best_by=_NEAREST)
    return TrainedGan(trained, shares)

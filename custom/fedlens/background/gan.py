"""The federated GAN: each round averages the sites' generators and discriminators, BatchNorm's buffers too."""

from dataclasses import dataclass

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import softplus

from fedlens import hardware
from fedlens.arrays import Array, Arrays, seeded
from fedlens.background.image_quality import Quality
from fedlens.config import Section
from fedlens.data.holdout import TRAIN
from fedlens.data.site_images import ImagePlan, as_pixels, image_part, scaled
from fedlens.federation.answers import Sum, Update
from fedlens.federation.federation import Federation
from fedlens.federation.protocols import Means
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.fedavg import BY_ROWS, RowMean, Training, TrainingSettings, fedavg
from fedlens.learning.image_networks import GAN, LATENT, GeneratorKind
from fedlens.learning.local_training import LocalTraining, batches, seeded_torch
from fedlens.learning.networks import change_since, drawn, load_weights, weights_of
from fedlens.learning.optimisers import Adam, flatten_parameters
from fedlens.privacy.ring import WEIGHTS

_BETAS = (0.5, 0.999)
_JUDGED, _SHOWN = 512, 10  # images in each round


class GanSettings(Section):
    generator: GeneratorKind | None = Field(None, description="By default dense for grey images, else convolutional.")
    rounds: int = Field(40, ge=1, description="The most rounds.")
    patience: int | None = Field(15, ge=1, description="Stop after this many rounds without a lower Fréchet distance.")
    steps: int = Field(40, ge=1, description="Local steps in each round.")
    epochs: int | None = Field(None, ge=1, description="Passes over a site's images in each round, in place of steps.")
    batch_size: int = Field(64, ge=2, description="Images in each local step.")
    generator_rate: float = Field(0.001, gt=0, description="Adam's learning rate for the generator.")
    discriminator_rate: float = Field(0.0005, gt=0, description="Adam's learning rate for the discriminator.")
    share: float = Field(1.0, gt=0, le=1, description="The share of each site's training images that it sees.")
    from_mean: bool = Field(True, description="Start the generator at the mean image.")

    def kind(self, plan: ImagePlan) -> GeneratorKind:
        return self.generator or ("dense" if plan.shape[2] == 1 else "convolutional")


@step("the sum of the training images", {"total": "height width channels", "rows": ""})
def image_sum(site: Site, *, plan: ImagePlan) -> Sum:
    images = image_part(site, plan, TRAIN)
    total = sum(block.sum(0) for block in images.pixels.split(1024))
    return Sum({"total": torch.as_tensor(total).cpu().numpy() / 255, "rows": len(images)}, images.people)


@step("the change of the GAN's weights after training, times the number of images", ring=WEIGHTS)
def gan_update(site: Site, *, plan: ImagePlan, weights: Arrays, settings: GanSettings) -> Update:
    kind, images = settings.kind(plan), image_part(site, plan, TRAIN)
    gan = load_weights(site.cached("gan", (kind, plan), lambda: drawn(lambda: GAN(kind, plan.shape), 0)), weights)
    count = max(round(settings.share * len(images)), min(len(images), 2 * site.policy.min_group))
    used = torch.from_numpy(seeded("gan share", plan.seed).permutation(len(images))[:count]).to(hardware.device())
    local = LocalTraining(steps=settings.steps, epochs=settings.epochs, batch_size=settings.batch_size)
    steps = [images.pixels[used[batch]] for batch in batches(count, local, site.rng)]
    with seeded_torch(site.rng):
        _train(gan.train(), steps, settings)
    return Update(change_since(gan, weights), images.people, {BY_ROWS: len(images)}, len(steps))


def _train(gan: GAN, steps: list[Tensor], settings: GanSettings) -> None:
    hardware.reuse_freed_memory()
    generator, discriminator = _Player(gan.generator), _Player(gan.discriminator)
    for pixels in steps:
        fake = gan.generate(torch.randn(len(pixels), LATENT, device=pixels.device))
        loss = softplus(-gan.judge(scaled(pixels))).mean() + softplus(gan.judge(fake.detach())).mean()
        discriminator.lower(loss, settings.discriminator_rate)
        generator.lower(softplus(-gan.judge(fake)).mean(), settings.generator_rate)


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
    gan: GAN
    training: Training
    by_round: dict[int, Array]  # a few images from the same noise

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        return _sample(self.gan, count, rng)


@torch.no_grad()
def _sample(gan: GAN, count: int, rng: np.random.Generator) -> Array:
    noise = torch.tensor(rng.normal(size=(count, LATENT)), dtype=torch.float32, device=hardware.device())
    return np.concatenate([as_pixels(gan.eval().generate(block)) for block in noise.split(128)])


def train_gan(
    federation: Federation, plan: ImagePlan, settings: GanSettings, quality: Quality, seed: int
) -> TrainedGan:
    """The round with the lowest Fréchet distance is kept."""
    gan = drawn(lambda: GAN(settings.kind(plan), plan.shape), seed)
    if settings.from_mean:
        sums = federation.sum(image_sum(plan=plan))
        mean = np.clip(2 * sums["total"] / sums["rows"] - 1, -0.98, 0.98)
        gan.start.copy_(torch.from_numpy(np.arctanh(mean)).permute(2, 0, 1))

    def train(state: Training) -> Means:
        return federation.average(gan_update(plan=plan, weights=state.weights, settings=settings))

    def validate(state: Training) -> dict[str, float]:
        images = _sample(load_weights(gan, state.weights), _JUDGED, seeded("judged", seed))
        state.kept[str(len(state.history) + 1)] = images[:_SHOWN]
        return {"frechet_distance": quality.distance(images)}

    loop = TrainingSettings(rounds=settings.rounds, patience=settings.patience, server_optimiser="average")
    training = fedavg(federation, weights_of(gan), train, validate, loop, RowMean(), "gan", "frechet_distance")
    shown = np.unique(np.geomspace(1, training.best_round, 6).round().astype(int)).tolist()
    return TrainedGan(
        load_weights(gan, training.best), training, {number: training.kept[str(number)] for number in shown}
    )

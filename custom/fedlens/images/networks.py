"""The FedSHAP paper's classifiers and generators, for any image size. Images are `(n, channels, h, w)` in [0, 1]."""

import math
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.data import Target
from fedlens.data.targets import Multiclass
from fedlens.images.site_images import ImagePlan
from fedlens.learning import NetworkModel, OwnNetwork
from fedlens.learning.networks import own_network

Shape = tuple[int, int, int]  # height, width, channels
ClassifierKind = Literal["cnn", "resnet20", "own"]
GeneratorKind = Literal["dense", "convolutional"]
LATENT = 100


class CNN(nn.Module):
    """421,642 parameters on MNIST."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        height, width, channels = shape
        self.first, self.second = nn.Conv2d(channels, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)
        self.dense, self.head = nn.Linear(64 * (height // 4) * (width // 4), 128), nn.Linear(128, classes)
        for layer in (self.first, self.second, self.dense):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def features(self, x: Tensor) -> Tensor:
        for layer in (self.first, self.second):
            # Channels last, without which pooling on a CPU takes longer than convolving.
            x = functional.conv2d(x, layer.weight.to(memory_format=torch.channels_last), layer.bias, padding=1)
            x = functional.max_pool2d(x, 2).relu()
        return functional.relu(self.dense(x.permute(0, 2, 3, 1).flatten(1)))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(functional.dropout(self.features(x), 0.25, self.training))
        return logits


def _normed(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.added = outputs // inputs, outputs - inputs
        self.body = nn.Sequential(*_normed(inputs, outputs, self.stride), nn.ReLU(True), *_normed(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.added:
            shortcut = functional.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.added))
        return functional.relu(self.body(x) + shortcut)


class ResNet20(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        blocks = [_Block(a, b) for a, b in pairwise([16] * 4 + [32] * 3 + [64] * 3)]
        self.body, self.head = nn.Sequential(*_normed(shape[2], 16), nn.ReLU(True), *blocks), nn.Linear(64, classes)

    def features(self, x: Tensor) -> Tensor:
        features: Tensor = self.body(x).mean((2, 3))
        return features

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(x))
        return logits


class Classifier(NetworkModel):
    family: str = "image classifier"
    plan: ImagePlan
    kind: ClassifierKind

    @property
    def target(self) -> Target:
        return Multiclass(name="class", classes=self.plan.classes)

    def build(self, own: OwnNetwork | None) -> nn.Module:
        (height, width, channels), classes = self.plan.shape, len(self.plan.classes)
        if self.kind == "own":
            return own_network(own, (channels, height, width), classes)
        return (CNN if self.kind == "cnn" else ResNet20)(self.plan.shape, classes)


class GAN(nn.Module):
    """Table D.1's or D.2's generator, and a discriminator that mirrors it.

    With more than one of `classes` it is conditional: each class shifts the noise by a fixed code, and has an output
    of its own in the discriminator. Sites that hold different classes then no longer pull against each other.
    """

    def __init__(self, kind: GeneratorKind, shape: Shape, classes: int) -> None:
        super().__init__()
        self.generator, self.discriminator = (_dense if kind == "dense" else _convolutional)(shape, 1 + classes)
        spread = 0.5 if classes > 1 else 0.0
        self.codes = nn.Parameter(spread * torch.randn(classes, LATENT), requires_grad=False)
        self.start = nn.Parameter(torch.zeros(classes, shape[2], *shape[:2]), requires_grad=False)

    def generate(self, noise: Tensor, labels: Tensor) -> Tensor:
        """`start` is added before the tanh. Set from the mean images, it spares the first rounds of training."""
        images: Tensor = ((self.generator(noise + self.codes[labels]) + self.start[labels]).tanh() + 1) / 2
        return images

    def judge(self, images: Tensor, labels: Tensor) -> Tensor:
        logits: Tensor = self.discriminator(2 * images - 1)
        return logits[:, 0] + logits.gather(1, 1 + labels[:, None])[:, 0]


def _dense(shape: Shape, verdicts: int) -> tuple[nn.Module, nn.Module]:
    pixels = math.prod(shape)
    generator = [nn.Linear(LATENT, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, pixels)]
    discriminator = [nn.Flatten(), nn.Linear(pixels, 512), nn.LeakyReLU(0.2), nn.Linear(512, 512), nn.LeakyReLU(0.2)]
    as_image = nn.Unflatten(1, (shape[2], *shape[:2]))
    return nn.Sequential(*generator, as_image), nn.Sequential(*discriminator, nn.Linear(512, verdicts))


def _convolutional(shape: Shape, verdicts: int) -> tuple[nn.Module, nn.Module]:
    """Start from 4×4, and double until the image is covered, with 64 channels next to the pixels."""
    doublings = max(math.ceil(math.log2(max(shape[:2]) / 4)), 1)
    widths, side = [min(64 << level, 512) for level in range(doublings)], 4 << doublings
    generator: list[nn.Module] = [nn.Unflatten(1, (LATENT, 1, 1)), nn.ConvTranspose2d(LATENT, widths[-1], 4)]
    for a, b in pairwise([*widths[::-1], shape[2]]):
        generator += [nn.BatchNorm2d(a), nn.ReLU(True), nn.ConvTranspose2d(a, b, 4, 2, 1)]
    discriminator: list[nn.Module] = [nn.Conv2d(shape[2], widths[0], 4, 2, 1), nn.LeakyReLU(0.2, True)]
    for a, b in pairwise(widths):
        discriminator += [nn.Conv2d(a, b, 4, 2, 1), nn.BatchNorm2d(b), nn.LeakyReLU(0.2, True)]
    if shape[:2] != (side, side):
        generator.append(nn.Upsample(shape[:2], mode="bilinear"))
        discriminator.insert(0, nn.Upsample((side, side), mode="bilinear"))
    return nn.Sequential(*generator), nn.Sequential(*discriminator, nn.Conv2d(widths[-1], verdicts, 4), nn.Flatten())

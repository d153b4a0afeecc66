"""The FedSHAP paper's classifiers and generators, for any image size. Images are `(n, channels, h, w)` in [0, 1]."""

import math
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.arrays import Array, slices
from fedlens.data import TRAIN, Target
from fedlens.data.targets import Multiclass
from fedlens.explain.expected_gradients import Logits, logits_of
from fedlens.federation import Site
from fedlens.images.pictures import BLOCK_VALUES
from fedlens.images.site_images import ImagePlan, image_part, scaled
from fedlens.learning import NetworkModel, OwnNetwork
from fedlens.learning.networks import own_network

Shape = tuple[int, int, int]  # height, width, channels
ClassifierKind = Literal["cnn", "resnet20", "own", "backbone"]
GeneratorKind = Literal["dense", "convolutional"]
LATENT = 100
WORKING_SIDE = 64
"""The paper's networks work at no more than this many pixels a side, or their memory would grow with the image."""


def in_blocks(network: Logits, pixels: Tensor | Array) -> Array:
    """Return the outputs for uint8 images, of which only a block is held as floats. Without images it is empty."""
    size = max(BLOCK_VALUES // math.prod(pixels.shape[1:]), 1)
    outputs = np.zeros((0, 0))
    for some in slices(len(pixels), size):
        block = logits_of(network, scaled(pixels[some])).flatten(1).cpu().numpy()
        if not some.start:  # filled in place, as a list of small blocks would fragment the memory
            outputs = np.empty((len(pixels), block.shape[1]))
        outputs[some] = block
    return outputs


def features_of(network: nn.Module, pixels: Tensor | Array) -> Array:
    """Return the last hidden layer; of a network without a `features` method, the logits."""
    return in_blocks(getattr(network, "features", network), pixels)


def stride_for(shape: Shape) -> int:
    return min(math.ceil(max(shape[:2]) / WORKING_SIDE), min(shape[:2]) // 4)


def _first_layer(channels: int, outputs: int, stride: int, *, bias: bool) -> nn.Conv2d:
    """With a stride, it is wide enough to see every pixel."""
    return nn.Conv2d(channels, outputs, 2 * stride + 1, stride, stride, bias=bias)


class CNN(nn.Module):
    """421,642 parameters on MNIST."""

    def __init__(self, shape: Shape, classes: int, stride: int = 1) -> None:
        super().__init__()
        height, width = (math.ceil(side / stride) for side in shape[:2])
        self.first = _first_layer(shape[2], 32, stride, bias=True)
        self.second = nn.Conv2d(32, 64, 3, padding=1)
        self.dense = nn.Linear(64 * (height // 4) * (width // 4), 128)
        self.head = nn.Linear(128, classes)
        for layer in (self.first, self.second, self.dense):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def features(self, x: Tensor) -> Tensor:
        for layer in (self.first, self.second):
            # Channels last, without which pooling on a CPU takes longer than convolving.
            weight = layer.weight.to(memory_format=torch.channels_last)
            x = functional.conv2d(x, weight, layer.bias, layer.stride, layer.padding)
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
    def __init__(self, shape: Shape, classes: int, stride: int = 1) -> None:
        super().__init__()
        blocks = [_Block(a, b) for a, b in pairwise([16] * 4 + [32] * 3 + [64] * 3)]
        first = [_first_layer(shape[2], 16, stride, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)]
        self.body, self.head = nn.Sequential(*first, *blocks), nn.Linear(64, classes)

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
    stride: int = 1  # of the first layer of the paper's networks

    @property
    def target(self) -> Target:
        return Multiclass(name="class", classes=self.plan.classes)

    def build(self, own: OwnNetwork | None) -> nn.Module:
        (height, width, channels), classes = self.plan.shape, len(self.plan.classes)
        if self.kind == "own":
            return own_network(own, (channels, height, width), classes)
        return (CNN if self.kind == "cnn" else ResNet20)(self.plan.shape, classes, self.stride)

    def logits_at(self, site: Site, part: int) -> Array:
        return in_blocks(self.network_at(site), image_part(site, self.plan, part).pixels)

    def features_at(self, site: Site, rows: Array) -> Array:
        """Return the `features_of` these training images."""
        network, pixels = self.network_at(site), image_part(site, self.plan, TRAIN).pixels
        return np.concatenate(
            [features_of(network, pixels[torch.from_numpy(rows[some])]) for some in slices(len(rows), 256)]
        )


class GAN(nn.Module):
    """Table D.1's or D.2's generator, and a discriminator that mirrors it.

    With more than one of `classes` it is conditional: each class shifts the noise by a fixed code, and has an output
    of its own in the discriminator. Sites that hold different classes then no longer pull against each other.
    """

    def __init__(self, kind: GeneratorKind, shape: Shape, classes: int) -> None:
        super().__init__()
        small = (math.ceil(shape[0] / stride_for(shape)), math.ceil(shape[1] / stride_for(shape)), shape[2])
        self.generator, self.discriminator = (_dense if kind == "dense" else _convolutional)(small, 1 + classes)
        if small != shape:
            self.generator.append(nn.Upsample(shape[:2], mode="bilinear"))
            self.discriminator.insert(0, nn.AdaptiveAvgPool2d(small[:2]))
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


def _dense(shape: Shape, verdicts: int) -> tuple[nn.Sequential, nn.Sequential]:
    pixels = math.prod(shape)
    generator = [nn.Linear(LATENT, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, pixels)]
    discriminator = [nn.Flatten(), nn.Linear(pixels, 512), nn.LeakyReLU(0.2), nn.Linear(512, 512), nn.LeakyReLU(0.2)]
    as_image = nn.Unflatten(1, (shape[2], *shape[:2]))
    return nn.Sequential(*generator, as_image), nn.Sequential(*discriminator, nn.Linear(512, verdicts))


def _convolutional(shape: Shape, verdicts: int) -> tuple[nn.Sequential, nn.Sequential]:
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

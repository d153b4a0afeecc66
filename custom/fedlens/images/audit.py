"""How near a background is to the sites' own images: in the classifier's features, and in its explanations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlens.arrays import Array, Rng
from fedlens.data import TRAIN
from fedlens.explain.expected_gradients import expected_gradients
from fedlens.federation import Federation, Measured, Site, Sizes, Sum, site_cache, stage, step
from fedlens.images.networks import Classifier, features_of
from fedlens.images.site_images import image_part, scaled

_MOST_IMAGES = 2000  # at a site


@step(
    "sums and products of the classifier's features of training images",
    {"first": Measured("a"), "second": Measured("a a"), "rows": Sizes()},
)
def feature_moments(site: Site, *, model: Classifier) -> Sum:
    images = image_part(site, model.plan, TRAIN)
    sample = site.rng.permutation(len(images))[:_MOST_IMAGES]
    features, factor = model.features_at(site, sample), len(images) / len(sample)
    sums = {"first": factor * features.sum(axis=0), "second": factor * features.T @ features, "rows": len(images)}
    # A feature that few images have varies as much as those make it.
    having = np.maximum(np.count_nonzero(features, axis=0), 1)
    spread = np.sqrt(features.var(axis=0) * len(features) / having)
    each = factor * len(images) / images.people
    return Sum(sums, images.people, {"first": each * spread, "second": each * np.outer(spread, spread)})


def frechet_distance(mean: Array, covariance: Array, features: Array) -> float:
    values, vectors = np.linalg.eigh(covariance)
    root = vectors * np.sqrt(values.clip(0)) @ vectors.T
    other = np.cov(features, rowvar=False, bias=True)
    overlap = np.sqrt(np.linalg.eigvalsh(root @ other @ root).clip(0)).sum()
    return float(np.square(mean - features.mean(axis=0)).sum() + np.trace(covariance + other) - 2 * overlap)


@dataclass(frozen=True)
class RealFeatures:
    """The mean and the covariance of the classifier's features of the sites' images."""

    mean: Array
    covariance: Array

    def distance(self, network: nn.Module, pixels: Array) -> float:
        return frechet_distance(self.mean, self.covariance, features_of(network, pixels))


@stage("features", [feature_moments])
def measure_features(federation: Federation, *, model: Classifier) -> RealFeatures:
    sums = federation.sum(feature_moments(model=model))
    mean = sums["first"] / sums["rows"]
    second = (sums["second"] + sums["second"].T) / 2
    return RealFeatures(mean, second / sums["rows"] - np.outer(mean, mean))


_FEWEST_GROUPS = 8  # of the smallest size, in a site's sample
_MOST_VALUES = 25_000_000


def most_images(shape: Sequence[int]) -> int:
    """Return how many images of this shape a background holds by default."""
    return int(np.clip(_MOST_VALUES // math.prod(shape), 100, 2000))


def two_estimates(network: nn.Module, probes: Array, pixels: Tensor, samples: int, rng: Rng) -> Array:
    most = most_images(pixels.shape[1:])

    def estimate() -> Array:
        background = scaled(pixels[torch.from_numpy(rng.permutation(len(pixels))[: min(samples, most)])])
        return expected_gradients(network, scaled(probes), background, samples, int(rng.integers(2**32))).values

    return np.stack([estimate(), estimate()])


@site_cache
def own_maps(site: Site, model: Classifier, probes: Array, fraction: float) -> Array:
    """Return the probes' values against this site's images, of which it samples the `fraction`."""
    images = image_part(site, model.plan, TRAIN)
    return two_estimates(model.network_at(site), probes, images.pixels, _samples(site, len(images), fraction), site.rng)


def _samples(site: Site, images: int, fraction: float) -> int:
    return max(math.ceil(fraction * images), _FEWEST_GROUPS * site.policy.min_group)


@step(
    "the expected gradients of synthetic probes against this site's images, summed over the images",
    {"values": Measured("2 probes channels height width"), "rows": Sizes()},
)
def image_audit_sums(site: Site, *, model: Classifier, probes: Array, fraction: float) -> Sum:
    images = image_part(site, model.plan, TRAIN)
    values = len(images) * own_maps(site, model, probes, fraction)
    # One image's values are larger than their mean over the images, in which their signs partly cancel.
    one_person = 2 * np.sqrt(np.square(values).mean()) / min(_samples(site, len(images), fraction), images.people)
    return Sum({"values": values, "rows": len(images)}, images.people, {"values": one_person})


@dataclass(frozen=True)
class ImageAudit:
    probes: Array
    fraction: float  # of a site's images
    pooled: Array

    @property
    def noise_floor(self) -> float:
        """The relative distance between two estimates from the real images, which errors are corrected for."""
        return float(np.linalg.norm(self.pooled[0] - self.pooled[1]) / (np.linalg.norm(self.pooled[0]) + 1e-30))


def audit_images(federation: Federation, model: Classifier, probes: Array, fraction: float) -> ImageAudit:
    sums = federation.sum(image_audit_sums(model=model, probes=probes, fraction=fraction))
    return ImageAudit(probes, fraction, sums["values"] / sums["rows"])

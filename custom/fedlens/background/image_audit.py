"""The fidelity audit for images. Expected gradients are linear in the background, as Shapley values are."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlens.arrays import Array, Arrays
from fedlens.background.audit import distance
from fedlens.data.holdout import TRAIN
from fedlens.data.site_images import image_part, scaled
from fedlens.explain.expected_gradients import expected_gradients
from fedlens.federation.answers import Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.image_training import Classifier


def two_estimates(network: nn.Module, probes: Array, pixels: Tensor, samples: int, rng: np.random.Generator) -> Array:
    def estimate() -> Array:
        background = scaled(pixels[torch.from_numpy(rng.permutation(len(pixels))[:samples])])
        return expected_gradients(network, scaled(probes), background, samples, int(rng.integers(2**32))).values

    return np.stack([estimate(), estimate()])


def own_maps(site: Site, classifier: Classifier, weights: Arrays, probes: Array, fraction: float) -> Array:
    """The probes' values against this site's images, of which it samples the `fraction`."""
    images = image_part(site, classifier.plan, TRAIN)
    samples = max(math.ceil(fraction * len(images)), 8 * site.policy.min_group)
    maps: Array = site.cached(
        "audit",
        (weights, probes),
        lambda: two_estimates(classifier.at(site, weights), probes, images.pixels, samples, site.rng),
    )
    return maps


@step(
    "the expected gradients of synthetic probes against this site's images, summed over the images",
    {"values": "2 probes channels height width", "rows": ""},
)
def image_audit_sums(site: Site, *, classifier: Classifier, weights: Arrays, probes: Array, fraction: float) -> Sum:
    images = image_part(site, classifier.plan, TRAIN)
    return Sum(
        {"values": len(images) * own_maps(site, classifier, weights, probes, fraction), "rows": len(images)},
        images.people,
    )


@dataclass(frozen=True)
class ImageAudit:
    network: nn.Module
    probes: Array
    samples: int
    fraction: float
    pooled: Array

    def error(self, pixels: Array, rng: np.random.Generator) -> float | None:
        return distance(
            two_estimates(self.network, self.probes, torch.from_numpy(pixels), self.samples, rng), self.pooled
        )

    @property
    def noise_floor(self) -> float:
        """The relative distance between two estimates from the real images, which `error` is corrected for."""
        return float(np.linalg.norm(self.pooled[0] - self.pooled[1]) / (np.linalg.norm(self.pooled[0]) + 1e-30))


def audit_images(
    federation: Federation,
    classifier: Classifier,
    weights: Arrays,
    network: nn.Module,
    probes: Array,
    samples: int,
    rows: int,
) -> ImageAudit:
    call = image_audit_sums(classifier=classifier, weights=weights, probes=probes, fraction=samples / rows)
    sums = federation.sum(call)
    return ImageAudit(network, probes, samples, samples / rows, sums["values"] / sums["rows"])

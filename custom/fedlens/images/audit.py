"""The fidelity audit for images. Expected gradients are linear in the background, as Shapley values are."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlens.arrays import Array
from fedlens.data import TRAIN
from fedlens.evaluation.fidelity import relative_error
from fedlens.explain.expected_gradients import expected_gradients
from fedlens.federation import Federation, Site, Sum, site_cache, step
from fedlens.files import Files
from fedlens.images.networks import Classifier
from fedlens.images.site_images import image_part, scaled
from fedlens.images.training import own_image_metrics
from fedlens.results.delivery import DELIVERY, store_copy

_FEWEST_GROUPS = 8  # of the smallest size, in a site's sample


def two_estimates(network: nn.Module, probes: Array, pixels: Tensor, samples: int, rng: np.random.Generator) -> Array:
    def estimate() -> Array:
        background = scaled(pixels[torch.from_numpy(rng.permutation(len(pixels))[:samples])])
        return expected_gradients(network, scaled(probes), background, samples, int(rng.integers(2**32))).values

    return np.stack([estimate(), estimate()])


@site_cache
def own_maps(site: Site, model: Classifier, probes: Array, fraction: float) -> Array:
    """Return the probes' values against this site's images, of which it samples the `fraction`."""
    images = image_part(site, model.plan, TRAIN)
    samples = max(math.ceil(fraction * len(images)), _FEWEST_GROUPS * site.policy.min_group)
    return two_estimates(model.network_at(site), probes, images.pixels, samples, site.rng)


@step(
    "the expected gradients of synthetic probes against this site's images, summed over the images",
    {"values": "2 probes channels height width", "rows": ""},
)
def image_audit_sums(site: Site, *, model: Classifier, probes: Array, fraction: float) -> Sum:
    images = image_part(site, model.plan, TRAIN)
    return Sum({"values": len(images) * own_maps(site, model, probes, fraction), "rows": len(images)}, images.people)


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


@step(DELIVERY)
def keep_image_result(site: Site, *, model: Classifier, audit: ImageAudit, files: Files) -> None:
    error = relative_error(own_maps(site, model, audit.probes, audit.fraction), audit.pooled)
    store_copy(site, files, own_image_metrics(site, model), error)

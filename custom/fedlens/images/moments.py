"""The moments background: one round sums each class's first and second moments, and the server samples from them.

Covariances are kept for the lowest frequencies of the cosine transform, which is all of them in a small image.
The rest of each pixel's variance is independent. A pixel is bounded, so each Gaussian is then bent into the Beta
distribution with that pixel's own mean and variance.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fedlens.arrays import Array, Rng
from fedlens.data import TRAIN
from fedlens.errors import FedlensError
from fedlens.federation import COUNTS, Federation, Site, Sum, stage, step
from fedlens.images.site_images import ImagePlan, image_part

_PRODUCTS = 1_000_000  # over all classes: about 8 MB a site
_SPOTS = np.linspace(-3.5, 3.5, 29)  # standard deviations, at which the bend is tabulated


class Basis:
    """The lowest frequencies of the cosine transform of an image of `plan`'s shape."""

    def __init__(self, plan: ImagePlan) -> None:
        self._sides, channels = plan.shape[:2], plan.shape[2]
        share = min(math.sqrt(math.sqrt(2 * _PRODUCTS / len(plan.classes)) / math.prod(plan.shape)), 1)
        self._shape = (*(max(int(side * share), 1) for side in self._sides), channels)
        self.rank = math.prod(self._shape)

    def analyse(self, images: Array) -> Array:
        from scipy.fft import dctn

        lowest = dctn(images, axes=(1, 2), norm="ortho")[:, : self._shape[0], : self._shape[1]]
        return np.reshape(lowest, (len(images), self.rank))

    def compose(self, coefficients: Array) -> Array:
        from scipy.fft import idctn

        return np.asarray(idctn(coefficients.reshape(-1, *self._shape), s=self._sides, axes=(1, 2), norm="ortho"))


@step(
    "for each class, the sums and squares of the pixels and the products of their low frequencies",
    {"pixels": "classes 2 height width channels", "products": "classes pairs", "rows": "classes"},
    COUNTS,
)
def class_moments(site: Site, *, plan: ImagePlan) -> Sum:
    images, basis = image_part(site, plan, TRAIN), Basis(plan)
    pixels, products = np.zeros((len(plan.classes), 2, *plan.shape)), []
    for label in range(len(plan.classes)):
        product = np.zeros((basis.rank, basis.rank))
        for block in images.pixels[images.y == label].split(512):
            x = block.cpu().numpy() / 255
            pixels[label] += x.sum(axis=0), np.square(x).sum(axis=0)
            product += (low := basis.analyse(x)).T @ low
        products.append(product[np.triu_indices(basis.rank)])
    rows = torch.bincount(images.y, minlength=len(plan.classes)).cpu().numpy()
    return Sum({"pixels": pixels, "products": products, "rows": rows}, images.by_class)


@dataclass(frozen=True)
class Moments:
    plan: ImagePlan
    rows: Array  # by class
    pixels: Array
    products: Array

    def sample(self, count: int, rng: Rng) -> Array:
        """Draw uint8 images, of each class in its share."""
        counts = np.diff(np.floor(np.cumsum([0, *self.rows]) / self.rows.sum() * count + rng.uniform(0.01, 0.99)))
        images = [self._of_class(label, int(number), rng) for label, number in enumerate(counts) if number]
        return rng.permutation((np.concatenate(images) * 255).round().astype(np.uint8))

    def _of_class(self, label: int, count: int, rng: Rng) -> Array:
        basis, (mean, square) = Basis(self.plan), self.pixels[label] / self.rows[label]
        variance, centre = (square - mean**2).clip(0), basis.analyse(mean[None])[0]
        covariance = np.zeros((basis.rank, basis.rank))
        covariance[np.triu_indices(basis.rank)] = self.products[label] / self.rows[label]
        values, vectors = np.linalg.eigh(covariance - np.outer(centre, centre), "U")
        modes = basis.compose((vectors * np.sqrt(values.clip(0))).T)
        smooth = np.square(modes).sum(axis=0)
        rest = (variance - smooth).clip(1e-12)
        draws = np.tensordot(rng.normal(size=(count, len(modes))), modes, 1)
        draws += np.sqrt(rest) * rng.normal(size=draws.shape)
        return _as_beta(draws / np.sqrt(smooth + rest), mean, variance)


def _as_beta(standard: Array, mean: Array, variance: Array) -> Array:
    from scipy.special import betaincinv, ndtr

    mean = mean.ravel().clip(1e-4, 1 - 1e-4)
    sharpness = (mean * (1 - mean) / variance.ravel().clip(1e-9) - 1).clip(1e-2, 1e4)
    table = betaincinv(mean * sharpness, (1 - mean) * sharpness, ndtr(_SPOTS)[:, None])
    place = np.interp(standard.reshape(len(standard), -1), _SPOTS, np.arange(len(_SPOTS)))
    below, pixel = np.minimum(place.astype(int), len(_SPOTS) - 2), np.arange(len(mean))
    bent: Array = table[below, pixel] + (place - below) * (table[below + 1, pixel] - table[below, pixel])
    return bent.reshape(standard.shape)


@stage("moments", [class_moments], title="Summing the moments")
def gather_moments(federation: Federation, *, plan: ImagePlan) -> Moments:
    sums = federation.sum(class_moments(plan=plan))
    if not sums["rows"].any():
        raise FedlensError("No site has enough training images of any one class to release its moments.")
    return Moments(plan, sums["rows"], sums["pixels"], sums["products"])

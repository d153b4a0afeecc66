"""The moments background: the sites sum each group's second moments, and the server samples from them.

Covariances are kept for the lowest frequencies of the cosine transform: for far fewer than a group has people, or
they would determine those. The rest of each pixel's variance is independent. A pixel is bounded, so each Gaussian is
then bent into the Beta distribution with that pixel's own mean and variance.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array, Rng, slices, symmetric
from fedlens.federation import COUNTS, Blurred, Federation, Measured, Site, Sum, stage, step
from fedlens.images.groups import PIXEL_SPREAD, Groups, group_members, member_blocks
from fedlens.images.pictures import BLOCK_VALUES
from fedlens.images.site_images import ImagePlan

_PRODUCTS = 1_000_000  # over all groups: about 8 MB a site
_SPOTS = np.linspace(-3.5, 3.5, 29)  # standard deviations, at which the bend is tabulated


class Basis:
    """The lowest frequencies of the cosine transform of an image of `plan`'s shape."""

    def __init__(self, plan: ImagePlan, most: int) -> None:
        """There are no more than `most`, unless one for each channel is more."""
        self._sides, channels = plan.shape[:2], plan.shape[2]
        share = min(math.sqrt(most / math.prod(plan.shape)), 1)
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
    "for each group of classes, the squares of the pixels and the products of their low frequencies, about the mean",
    {"squares": Blurred("groups height width channels", by=PIXEL_SPREAD**2), "products": Measured("pairs")},
    COUNTS,
)
def group_moments(site: Site, *, plan: ImagePlan, groups: Groups, ranks: list[int]) -> Sum:
    members, people, copies = group_members(site, plan, groups.of_class)
    squares, products, one_person = np.zeros_like(groups.means), [], []
    for group, (rows, mean, rank) in enumerate(zip(members, groups.means, ranks, strict=True)):
        basis = Basis(plan, rank)
        product, pairs = np.zeros((basis.rank, basis.rank)), np.triu_indices(basis.rank)
        for block in member_blocks(site, plan, rows):
            x = block - mean
            squares[group] += np.square(x).sum(axis=0)
            product += (low := basis.analyse(x)).T @ low
        products.append(product[pairs])
        one_person.append(np.sqrt(np.outer(product.diagonal(), product.diagonal()))[pairs] / max(people[group], 1))
    return Sum(
        {"squares": squares, "products": np.concatenate(products)},
        people,
        one_person={"squares": copies[:, None, None, None], "products": np.concatenate(one_person)},
        behind={"products": np.repeat(people, list(map(len, products)))},
    )


@dataclass(frozen=True)
class Moments:
    plan: ImagePlan
    groups: Groups
    ranks: list[int]
    squares: Array
    products: list[Array]

    def sample(self, count: int, rng: Rng) -> Array:
        """Draw uint8 images, of each group in its share."""
        rows = self.groups.rows
        counts = np.diff(np.floor(np.cumsum([0, *rows]) / rows.sum() * count + rng.uniform(0.01, 0.99)))
        images = [self._of_group(group, int(number), rng) for group, number in enumerate(counts) if number]
        return rng.permutation(np.concatenate(images))

    def _of_group(self, group: int, count: int, rng: Rng) -> Array:
        basis = Basis(self.plan, self.ranks[group])
        mean = self.groups.means[group]
        rows = self.groups.rows[group]
        variance = (self.squares[group] / rows).clip(0)
        values, vectors = np.linalg.eigh(symmetric(self.products[group] / rows), "U")
        modes, size = (vectors * np.sqrt(values.clip(0))).T, max(BLOCK_VALUES // mean.size, 1)
        smooth = sum(np.square(basis.compose(modes[some])).sum(axis=0) for some in slices(len(modes), size))
        rest, table = (variance - smooth).clip(1e-12), _beta_quantiles(mean, variance)
        images = np.empty((count, *mean.shape), np.uint8)
        for some in slices(count, size):
            draws = basis.compose(rng.normal(size=(len(images[some]), len(modes))) @ modes)
            draws += np.sqrt(rest) * rng.normal(size=draws.shape)
            images[some] = np.round(255 * _bent(draws / np.sqrt(smooth + rest), table))
        return images


def _beta_quantiles(mean: Array, variance: Array) -> Array:
    """Return `(spots, pixels)`. Pixels whose distributions are nearly equal share the work."""
    from scipy.special import betaincinv, ndtr

    mean = mean.ravel().round(3).clip(1e-4, 1 - 1e-4)
    sharpness = (mean * (1 - mean) / variance.ravel().clip(1e-9) - 1).clip(1e-2, 1e4)
    kinds, of_pixel = np.unique(mean + 1j * np.exp(np.round(20 * np.log(sharpness)) / 20), return_inverse=True)
    table: Array = betaincinv(kinds.real * kinds.imag, (1 - kinds.real) * kinds.imag, ndtr(_SPOTS)[:, None])
    return table[:, of_pixel]


def _bent(standard: Array, table: Array) -> Array:
    place = np.interp(standard.reshape(len(standard), -1), _SPOTS, np.arange(len(_SPOTS)))
    below = np.minimum(place.astype(int), len(_SPOTS) - 2)
    pixel = np.arange(table.shape[1])
    bent: Array = table[below, pixel] + (place - below) * (table[below + 1, pixel] - table[below, pixel])
    return bent.reshape(standard.shape)


@stage("moments", [group_moments], title="Summing the moments")
def gather_moments(federation: Federation, *, plan: ImagePlan, groups: Groups) -> Moments:
    affordable = math.sqrt(2 * _PRODUCTS / len(groups.rows))
    ranks = np.minimum(groups.people / federation.min_group, affordable).astype(int).tolist()
    sums = federation.sum(group_moments(plan=plan, groups=groups, ranks=ranks))
    pairs = [math.comb(Basis(plan, rank).rank + 1, 2) for rank in ranks]
    return Moments(plan, groups, ranks, sums["squares"], np.split(sums["products"], np.cumsum(pairs)[:-1]))

"""Expected gradients (Erion et al. 2021): gradients along paths from background images, averaged.

Every image meets the same draws, so its values do not depend on its batch or on where it is explained.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, seeded
from fedlens.progress import Advance, unwatched

Logits = Callable[[Tensor], Tensor]
"""From images to `(images, classes)` logits."""

_GROUPS = 8  # independent estimates, whose spread gives the error
_CELLS = 32  # of a path, for the density of its samples
_EVEN = 0.4  # the share of samples that is spread evenly along it
_PIXELS = 100_000  # in one batch on a CPU, so that activations stay in its cache
_MOST_PIXELS = 400_000  # to which a batch of large images may grow


@dataclass(frozen=True)
class Maps:
    values: Array  # like the images
    errors: Array  # their standard errors
    base: Array  # (images,)
    classes: Array  # (images,): the one explained

    @property
    def relative_errors(self) -> Array:
        """The size of each image's standard errors against that of its values."""
        errors, values = (np.linalg.norm(part.reshape(len(part), -1), axis=1) for part in (self.errors, self.values))
        return np.asarray(errors / values.clip(1e-30))


def block_size(network: Logits, images: Tensor) -> int:
    """A network that enlarges its images says so with `values_in_use`."""
    values = getattr(network, "values_in_use", images[0].numel())
    return max(_PIXELS * (20 if images.is_cuda else 1) // values, min(8, _MOST_PIXELS // values), 1)


@torch.no_grad()
def logits_of(network: Logits, images: Tensor) -> Tensor:
    hardware.reuse_freed_memory()
    return torch.cat([network(block) for block in images.split(block_size(network, images))])


def margin(logits: Tensor, label: int) -> Tensor:
    """Return the log-odds of one class against the rest."""
    return logits[:, label] - torch.cat([logits[:, :label], logits[:, label + 1 :]], dim=1).logsumexp(1)


def expected_gradients(
    network: Logits,
    images: Tensor,
    background: Tensor,
    samples: int,
    seed: int,
    log_odds: bool = False,
    advance: Advance = unwatched,
    *,
    at_background: Array | None = None,
) -> Maps:
    """Explain each image's predicted class. With the base value, they add up to its probability or its log-odds.

    `at_background` are the background's logits, where they are known already.
    """
    rng, size = seeded("expected gradients", seed), -(-samples // _GROUPS)
    # Each background image is used equally often, and each group covers the path evenly.
    passes = [rng.permutation(len(background)) for _ in range(-(-size * _GROUPS // len(background)))]
    chosen = torch.from_numpy(np.concatenate(passes)[: size * _GROUPS]).to(background.device)
    places = ((np.arange(size) + rng.random((_GROUPS, size))) / size).ravel()
    spots = torch.tensor(places, dtype=torch.float32, device=background.device)
    known = logits_of(network, background) if at_background is None else hardware.tensor(at_background).float()
    values, errors = np.zeros(images.shape), np.zeros(images.shape)
    base, classes = np.zeros(len(images)), np.zeros(len(images), int)
    for number, image in enumerate(one.to(background.device) for one in images):
        advance(number, len(images))
        at_image = logits_of(network, image[None])
        label = int(at_image.argmax())
        start, end = margin(known, label), margin(at_image, label)
        along, weights = (spots, torch.ones_like(spots)) if log_odds else _importance_samples(start[chosen], end, spots)
        groups = torch.zeros(_GROUPS, image.numel(), device=background.device)
        for block in torch.arange(len(chosen), device=background.device).split(block_size(network, background)):
            baselines = background[chosen[block]]
            gap = image - baselines
            with torch.enable_grad():
                way = along[block].view(-1, *[1] * image.ndim)
                between = torch.addcmul(baselines, gap, way).requires_grad_()
                odds = margin(network(between), label)
                slope = torch.autograd.grad((odds if log_odds else odds.sigmoid()) @ weights[block], between)[0]
            groups.index_add_(0, block // size, (slope * gap).flatten(1))
        if not log_odds:
            start, end = start.double().sigmoid(), end.double().sigmoid()
        base[number], classes[number] = float(start.double().mean()), label
        estimates = groups.double().cpu().numpy() / size
        values[number], errors[number] = _mean_with_total(estimates, float(end) - base[number], image.shape)
    return Maps(values, errors, base, classes)


def _importance_samples(start: Tensor, end: Tensor, spots: Tensor) -> tuple[Tensor, Tensor]:
    """Return places on each path, and their importance weights.

    A probability has a gradient only where the class is in doubt. Samples gather where that would be if the
    log-odds ran straight from one end to the other.
    """
    middles = (torch.arange(_CELLS, device=spots.device) + 0.5) / _CELLS
    doubt = (-torch.lerp(start[:, None], end[:, None], middles).abs() / 3).softmax(1)
    mass = _EVEN / _CELLS + (1 - _EVEN) * doubt
    reached = mass.cumsum(1)
    cell = torch.searchsorted(reached, spots[:, None]).clamp_max(_CELLS - 1)
    share = mass.gather(1, cell)[:, 0]
    return (cell[:, 0] + 1 - (reached.gather(1, cell)[:, 0] - spots) / share) / _CELLS, 1 / (_CELLS * share)


def _mean_with_total(groups: Array, total: float, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the estimates' mean and its error. What it lacks of the known `total` goes to the least sure pixels."""
    errors = groups.std(axis=0, ddof=1) / np.sqrt(len(groups))
    values = groups.mean(axis=0)
    values += (total - values.sum()) * (errors + 1e-30) / (errors + 1e-30).sum()
    return values.reshape(shape), errors.reshape(shape)

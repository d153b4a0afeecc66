"""Checking synthetic images for copies of real ones, auditing them, and keeping the closest background."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedlens import hardware
from fedlens.arrays import Array, seeded, slices
from fedlens.config import Section
from fedlens.data import TRAIN
from fedlens.errors import FedlensError
from fedlens.evaluation.metrics import relative_error
from fedlens.federation import COUNTS, Federation, Site, Sum, Votes, stage, step
from fedlens.images.audit import ImageAudit, RealFeatures, audit_images, image_audit_sums, most_images, two_estimates
from fedlens.images.gan import TrainedGan
from fedlens.images.moments import Moments
from fedlens.images.networks import Classifier
from fedlens.images.pictures import BLOCK_VALUES
from fedlens.images.site_images import ImagePlan, image_part
from fedlens.results.summary import Fidelity, TriedMethod

NEAR = 1 / 3
"""An image copies a real one if it is this much nearer to it than to any image of the site's fifth nearest person."""

_NEIGHBOURS = 5
_DECOYS = 4  # for each near copy
_CHANCE = 0.02  # the share of flagged images above which their source has memorised


def _centred(pixels: Tensor) -> Tensor:
    return pixels.to(hardware.device()).flatten(1).float().sub_(128)


def near_copies(synthetic: Tensor, real: Tensor, persons: Array) -> Array:
    """Both are uint8 images. `persons` says whose each real one is."""
    owners = hardware.tensor(np.unique(persons, return_inverse=True)[1])
    size = max(BLOCK_VALUES // real[0].numel(), 16)
    flagged = []
    for some in synthetic.split(min(8 * size, 256)):
        points = _centred(some)
        # It is filled in place, since small results between the large blocks would keep their memory from being reused.
        squares = points.norm(dim=1, keepdim=True).square().repeat(1, len(real))
        for rows in slices(len(real), size):
            block = _centred(real[rows])
            squares[:, rows] += block.norm(dim=1).square() - 2 * (points @ block.T)
        distances = squares.clamp_min(0).sqrt()
        by_person = distances.new_full((len(some), int(owners.max()) + 1), torch.inf)
        by_person.scatter_reduce_(1, owners.expand_as(distances), distances, "amin")
        nearest = by_person.topk(min(_NEIGHBOURS, by_person.shape[1]), largest=False).values
        flagged.append(nearest[:, 0] <= NEAR * nearest[:, -1])
    return torch.cat(flagged).cpu().numpy()


@step(
    "for each synthetic image, whether it is a near copy of one of this site's or is a decoy",
    {"flagged": Votes("images")},
    COUNTS,
)
def image_copies(site: Site, *, plan: ImagePlan, pixels: Array) -> Sum:
    """A flag alone would tell the server that it holds nearly a real image, so each comes with decoys."""
    images = image_part(site, plan, TRAIN)
    flagged = near_copies(torch.as_tensor(pixels), images.pixels, images.persons)
    flagged[site.rng.permutation(np.flatnonzero(~flagged))[: _DECOYS * flagged.sum()]] = True
    return Sum({"flagged": flagged}, images.people)


def without_image_copies(federation: Federation, plan: ImagePlan, pixels: Array, source: str) -> Array:
    """Return which of `pixels` may be published. A few that are near by chance may not; more than that ends the job."""
    flagged: Array = federation.sum(image_copies(plan=plan, pixels=pixels))["flagged"] > 0.5
    if (copies := math.ceil(flagged.sum() / (1 + _DECOYS))) > _CHANCE * len(pixels):
        raise FedlensError(
            f"Of {len(pixels):,} images from {source}, {copies:,} or more are near copies of a site's own, so nothing "
            "was published. Give the sites more images, lower gan.rounds, or choose another background.method."
        )
    if copies:
        federation.progress.note(
            f"Withheld: {flagged.sum():,} images from {source}, of which about {copies:,} lay too near a real one."
        )
    return ~flagged


_IN_WORDS = {"moments": "the moments", "gan": "the GAN"}
_SHOWN, _JUDGED = 10, 2000  # images


class ImageBackgroundSettings(Section):
    method: Literal["best", "gan", "moments"] | None = Field(
        None, description="`best` builds both and keeps the closer. It is the default, and `moments` with a backbone."
    )
    size: int | None = Field(
        None, ge=50, le=20_000, description="Its images: 2,000, fewer if large, 200 with a backbone."
    )
    probes: int | None = Field(
        None, ge=1, le=64, description="The synthetic images of the audit: 8; 4 with a backbone."
    )
    audit_samples: int | None = Field(
        None, ge=16, description="Gradients for each probe, in each of the audit's estimates: 600; 96 with a backbone."
    )

    def filled(self, shape: Sequence[int], *, backbone: bool) -> "BackgroundPlan":
        """A backbone's gradient costs about a hundred times that of the paper's networks."""
        usual = ("moments", min(most_images(shape), 200), 4, 96) if backbone else ("best", most_images(shape), 8, 600)
        return BackgroundPlan(*(own or default for (_, own), default in zip(self, usual, strict=True)))  # type: ignore[arg-type]


@dataclass(frozen=True)
class BackgroundPlan:
    method: str
    size: int
    probes: int
    audit_samples: int


@dataclass(frozen=True)
class ImageBackground:
    pixels: Array
    audit: ImageAudit
    fidelity: Fidelity
    samples: dict[str, Array]  # for the report, by label
    audit_samples: int


@stage("background", [image_copies, image_audit_sums], title="Checking for copies, and auditing")
def choose_image_background(
    federation: Federation,
    network: nn.Module,
    *,
    model: Classifier,
    sources: dict[str, Moments | TrainedGan],
    real: RealFeatures,
    rows: int,
    settings: BackgroundPlan,
) -> ImageBackground:
    backgrounds, probes, samples = {}, [], dict[str, Array]()
    for name, source in sources.items():
        rng = seeded("background", federation.seed, name)
        rounds = source.by_round if isinstance(source, TrainedGan) else {}
        images = federation.once("images", partial(source.sample, settings.size + 2 * settings.probes, rng))
        sets = [*np.split(images, [settings.size]), *rounds.values()]
        cleared = without_image_copies(federation, model.plan, np.concatenate(sets), _IN_WORDS[name])
        flags = np.split(cleared, np.cumsum([len(some) for some in sets]))
        backgrounds[name], own_probes, *early = (some[kept] for some, kept in zip(sets, flags, strict=False))
        probes.append(own_probes[: math.ceil(settings.probes / len(sources))])
        samples |= {f"GAN, round {number}": some for number, some in zip(rounds, early, strict=True)}
        samples[f"from {_IN_WORDS[name]}"] = backgrounds[name][:_SHOWN]
    audit = audit_images(federation, model, np.concatenate(probes), settings.audit_samples / rows)
    tried = {}
    for name, pixels in backgrounds.items():
        rng = seeded("audit", federation.seed, name)
        values = two_estimates(network, audit.probes, torch.from_numpy(pixels), settings.audit_samples, rng)
        error = relative_error(values, audit.pooled)
        tried[name] = TriedMethod(relative_error=error, frechet_distance=real.distance(network, pixels[:_JUDGED]))
        found = "nothing above its own noise" if error is None else f"a relative error of {error:.3f}"
        federation.progress.say(f"For {_IN_WORDS[name]}, the audit finds {found}.")
    best = min(tried, key=lambda name: (tried[name]["relative_error"] or 0, tried[name]["frechet_distance"]))
    fidelity = Fidelity(
        relative_error=tried[best]["relative_error"], method=best, tried=tried, probes=len(audit.probes)
    )
    fidelity.update({"background_size": len(backgrounds[best]), "noise_floor": audit.noise_floor})
    return ImageBackground(backgrounds[best], audit, fidelity, samples, settings.audit_samples)

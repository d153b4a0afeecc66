"""Keeping near copies of real images out of all that is published."""

import torch
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array
from fedlens.data.holdout import TRAIN
from fedlens.errors import FedlensError
from fedlens.federation.answers import Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.images.site_images import ImagePlan, distinct_images, image_part
from fedlens.privacy.ring import COUNTS

NEAR = 1 / 3
"""An image copies a real one if it is this much nearer to it than to the site's fifth nearest distinct image."""

_NEIGHBOURS = 5
_CHANCE = 0.02  # the share of flagged images above which their source has memorised


def near_copies(synthetic: Tensor, real: Tensor) -> Array:
    """Both are uint8 images, and those in `real` are distinct."""
    points, nearest = synthetic.flatten(1) / 255, torch.empty(len(synthetic), 0, device=synthetic.device)
    for block in real.split(2048):
        nearest = torch.cat([nearest, torch.cdist(points, block.flatten(1) / 255)], dim=1)
        nearest = nearest.topk(min(_NEIGHBOURS, nearest.shape[1]), largest=False).values
    return (nearest[:, 0] <= NEAR * nearest[:, -1]).cpu().numpy()


@step("for each synthetic image, whether it is a near copy of one of this site's", {"copies": "images"}, COUNTS)
def image_copies(site: Site, *, plan: ImagePlan, pixels: Array) -> Sum:
    images = image_part(site, plan, TRAIN)
    distinct = distinct_images(images.pixels.cpu().numpy())
    flags = near_copies(hardware.tensor(pixels), images.pixels[torch.from_numpy(distinct)])
    return Sum({"copies": flags}, images.people)


def without_image_copies(federation: Federation, plan: ImagePlan, pixels: Array, source: str) -> Array:
    """Which of `pixels` may be published. A few that are near by chance may not; more than that ends the job."""
    flagged: Array = federation.sum(image_copies(plan=plan, pixels=pixels))["copies"] > 0.5
    if flagged.mean() > _CHANCE:
        raise FedlensError(
            f"Of {len(pixels):,} images from {source}, {flagged.sum():,} are near copies of a site's own, so nothing "
            "was published. Give the sites more images, lower gan.rounds, or choose another background.method."
        )
    if flagged.any():
        federation.progress.note(f"Withheld: {flagged.sum():,} images from {source} that lay too near a real one.")
    return ~flagged

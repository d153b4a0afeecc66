"""Groups of classes with enough images to be described, and each group's mean image.

The moments of a small class give back its images, and synthetic images of it would lie near them. So the backgrounds
know only groups: a large class is one, and the small classes form one together.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, slices
from fedlens.data import TRAIN, count_people
from fedlens.data.holdout import rows_per_person
from fedlens.errors import FedlensError
from fedlens.federation import Blurred, Federation, Site, Sum, stage, step
from fedlens.images.pictures import BLOCK_VALUES
from fedlens.images.site_images import ImagePlan, image_part
from fedlens.images.training import class_counts

_LEAST_GROUPS = 10  # of the smallest size, in a group of classes
PIXEL_SPREAD = 0.5  # how far one image's pixel may lie from the mean, where pixels go from 0 to 1


def image_groups(site: Site, plan: ImagePlan, of_class: list[int]) -> Tensor:
    """Return the group of each training image."""
    return hardware.tensor(np.array(of_class))[image_part(site, plan, TRAIN).y]


def group_members(site: Site, plan: ImagePlan, of_class: list[int]) -> tuple[list[Tensor], Array, Array]:
    """Return the rows of each group's training images, the people behind them, and how many images each has."""
    images, groups = image_part(site, plan, TRAIN), image_groups(site, plan, of_class)
    chosen = [groups == group for group in range(max(of_class) + 1)]
    persons = [images.persons[some.cpu().numpy()] for some in chosen]
    people = np.array(list(map(count_people, persons)))
    copies = np.array(list(map(rows_per_person, persons)))
    return [torch.nonzero(some)[:, 0] for some in chosen], people, copies


def member_blocks(site: Site, plan: ImagePlan, rows: Tensor) -> Iterator[Array]:
    """Yield these training images a few at a time, in [0, 1]."""
    pixels = image_part(site, plan, TRAIN).pixels
    for some in slices(len(rows), max(BLOCK_VALUES // math.prod(plan.shape), 1)):
        yield pixels[rows[some].cpu()].numpy() / 255


@step(
    "for each large class, and for the small ones together, the sum of the training images",
    {"total": Blurred("groups height width channels", by=PIXEL_SPREAD), "rows": Blurred("groups")},
)
def group_totals(site: Site, *, plan: ImagePlan, of_class: list[int]) -> Sum:
    members, people, copies = group_members(site, plan, of_class)
    totals = [sum((x.sum(axis=0) for x in member_blocks(site, plan, rows)), np.zeros(plan.shape)) for rows in members]
    one_person = {"total": copies[:, None, None, None], "rows": copies}
    return Sum({"total": totals, "rows": list(map(len, members))}, people, one_person)


@dataclass(frozen=True)
class Groups:
    of_class: list[int]
    rows: Array  # 0 for a group that the sites have withheld
    people: Array
    means: Array  # (groups, height, width, channels)


def _merged(counts: Array, least: float) -> list[int]:
    """Return each class's group. If the small classes are too few even together, the next smallest join them."""
    order = np.argsort(counts, kind="stable")
    together = max(np.sum(counts < least), np.searchsorted(np.maximum(counts[order], 0).cumsum(), least) + 1)
    groups = np.arange(len(counts))
    groups[order[:together]] = order[0]
    return list(np.unique(groups, return_inverse=True)[1].tolist())


@stage("groups", [class_counts, group_totals])
def describe_groups(federation: Federation, *, plan: ImagePlan) -> Groups:
    least = _LEAST_GROUPS * federation.min_group
    counts = federation.sum(class_counts(plan=plan))["counts"]
    of_class = _merged(counts, least)
    people = np.bincount(of_class, counts).clip(0)
    sums = federation.sum(group_totals(plan=plan, of_class=of_class))
    if not (rows := np.where(np.minimum(sums["rows"], people) >= least / 2, sums["rows"], 0)).any():
        raise FedlensError(f"The sites have too few training images for a background. It takes about {least} people's.")
    means = np.clip(sums["total"] / np.maximum(rows, 1)[:, None, None, None], 0, 1)
    return Groups(of_class, rows, np.minimum(people, rows), means)

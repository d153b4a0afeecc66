"""Sites agree on the size and the classes of their images, and hold some out."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array
from fedlens.config import Section, Several
from fedlens.data import TEST, TRAIN, VALIDATION
from fedlens.data.holdout import parts_by, row_totals, uniform_draws
from fedlens.data.labels import MAX_CLASSES, label_counts, united
from fedlens.errors import FedlensError, Refusal, quoted
from fedlens.federation import (
    COUNTS,
    Blurred,
    Federation,
    Labels,
    Measured,
    Site,
    Sizes,
    Sum,
    Votes,
    site_cache,
    stage,
    step,
)
from fedlens.images.reading import MAX_SIDE, Images, read_images
from fedlens.reading import positions

_DEFAULT_SIDE, _LEAST_SIDE = 64, 4


class ImageSettings(Section):
    dataset: str = Field("default", description="The name that each site's own config maps to its images.")
    size: Several[int] = Field((), max_length=2, description="HEIGHT,WIDTH to scale to; by default the mean, up to 64.")
    validation: float = Field(0.1, ge=0, le=0.45, description="The share of images that chooses the best round.")
    test: float = Field(0.1, ge=0, le=0.45, description="The share of images that scores the model.")


class ImagePlan(Section):
    shape: tuple[int, int, int]  # height, width, channels
    classes: tuple[str, ...]
    seed: int
    validation: float
    test: float

    def codes(self, images: Images) -> Array:
        """Return each image's position in `classes`, or -1."""
        return images.labels.mapped(positions(self.classes, images.labels.names), -1)

    def labelled(self, images: Images) -> tuple[Array, Array]:
        """Return the pixels and the classes of those `images` that have one of ours."""
        if not (known := self.codes(images) >= 0).any():
            raise FedlensError(f"No image has one of the classes {quoted(self.classes)}.")
        return images.shaped(self.shape)[known], self.codes(images)[known]

    def parts(self, pixels: Array, codes: Array) -> Array:
        """Assign by a hash of the pixels, so that copies of an image stay together. One without a class gets -1."""
        draws = uniform_draws(image_hashes(pixels), self.seed)
        return np.where(codes < 0, -1, parts_by(draws, self.validation, self.test))


@dataclass(frozen=True)
class ImagePart:
    """Kept on the site's device between rounds."""

    pixels: Tensor  # uint8 (images, height, width, channels)
    y: Tensor
    by_class: Array  # how many distinct images each class has
    persons: Array  # equal for the copies of an image

    def __len__(self) -> int:
        return len(self.y)

    @property
    def people(self) -> int:
        return int(self.by_class.sum())


def image_hashes(pixels: Iterable[Array]) -> Array:
    return np.frombuffer(b"".join(hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in pixels), "<u8")


def distinct_images(pixels: Iterable[Array]) -> Array:
    """Return the position of one copy of each image."""
    return np.unique(image_hashes(pixels), return_index=True)[1]


def scaled(pixels: Tensor | Array) -> Tensor:
    """Return the networks' input: `(images, channels, height, width)` in [0, 1], with channels last in memory."""
    tensor = pixels if isinstance(pixels, Tensor) else torch.tensor(pixels)
    return tensor.to(hardware.device()).permute(0, 3, 1, 2) / 255


def as_pixels(images: Tensor) -> Array:
    return (images.detach().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


@site_cache
def site_images(site: Site) -> Images:
    return read_images(site.path)


def image_part(site: Site, plan: ImagePlan, part: int) -> ImagePart:
    return _image_parts(site, plan)[part]


@site_cache
def _image_parts(site: Site, plan: ImagePlan) -> list[ImagePart]:
    pixels, codes = site_images(site).shaped(plan.shape), plan.codes(site_images(site))
    parts, distinct = plan.parts(pixels, codes), np.isin(np.arange(len(codes)), distinct_images(pixels))
    found, persons = [], np.unique(image_hashes(pixels), return_inverse=True)[1]
    for chosen in (parts == number for number in (TRAIN, VALIDATION, TEST)):
        by_class = np.bincount(codes[chosen & distinct], minlength=len(plan.classes))
        found.append(
            ImagePart(hardware.tensor(pixels[chosen]), hardware.tensor(codes[chosen]), by_class, persons[chosen])
        )
    return found


@step(
    "the images' median height and width, and how many have colour",
    {"sites": Votes(), "sides": Measured("2"), "coloured": Blurred()},
    COUNTS,
)
def image_sizes(site: Site) -> Sum:
    images = site_images(site)
    if len(images) < site.policy.min_group:
        raise Refusal("too_few_rows")
    shapes = np.array([image.shape for image in images.pixels])
    sums = {"sites": 1, "sides": np.median(shapes[:, :2], axis=0), "coloured": np.sum(shapes[:, 2] == 3)}
    return Sum(sums, len(images), {"sides": shapes[:, :2].std(axis=0) / len(images)})


@step("the classes of which this site has at least the smallest group of images")
def image_classes(site: Site) -> Labels:
    images = site_images(site)
    return Labels({"class": label_counts(images.labels, distinct_images(images.pixels))}, len(images))


@step("counts of images by part", {"parts": Sizes("4")}, COUNTS)
def image_counts(site: Site, *, plan: ImagePlan) -> Sum:
    parts = [image_part(site, plan, part) for part in range(3)]
    if parts[TRAIN].people < site.policy.min_group:
        raise Refusal("too_few_rows")
    left_out = len(site_images(site)) - sum(map(len, parts))
    return Sum({"parts": [*map(len, parts), left_out]}, np.array([*(part.people for part in parts), left_out]))


def _new_plan(federation: Federation, settings: ImageSettings) -> ImagePlan:
    sums = federation.sum(image_sizes())
    size: Array = sums["sides"] / sums["sites"]
    size = np.resize(settings.size, 2) if settings.size else np.round(size * min(_DEFAULT_SIDE / size.max(), 1))
    if size.min() < _LEAST_SIDE or size.max() > MAX_SIDE:
        raise FedlensError(f"Images are used at {_LEAST_SIDE} to {MAX_SIDE} pixels a side. Set data.size within that.")
    classes = united(federation.each(image_classes()), "class")
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise FedlensError(
            f"The sites have {len(classes)} classes with enough images, and the job takes 2 to {MAX_CLASSES}. Give "
            "labels as y, as an IDX file of labels, or as a folder for each class."
        )
    shape, seed = (int(size[0]), int(size[1]), 3 if federation.enough(sums["coloured"]) else 1), federation.seed
    return ImagePlan(shape=shape, classes=classes, seed=seed, validation=settings.validation, test=settings.test)


@stage("images", [image_sizes, image_classes, image_counts], title="Agreeing on images")
def agree_on_images(
    federation: Federation, *, settings: ImageSettings, earlier: ImagePlan | None = None, tested_outside: bool = False
) -> tuple[ImagePlan, dict[str, int]]:
    """Return the plan and the counts by part. An `earlier` result keeps its size, its classes and its hold-out."""
    plan = earlier or _new_plan(federation, settings)
    if tested_outside:
        plan = plan.model_copy(update={"test": 0.0})
    rows, (height, width, channels) = row_totals(federation.sum(image_counts(plan=plan))["parts"]), plan.shape
    kind = "colour" if channels == 3 else "grey"
    federation.progress.say(f"The task has {len(plan.classes)} classes of {kind} images, at {height}×{width} pixels.")
    if left_out := rows["without_target"]:
        federation.progress.note(f"Left out: {left_out:,} images without a class, or of one too rare to name.")
    return plan, rows

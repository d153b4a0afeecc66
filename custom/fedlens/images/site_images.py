"""Sites agree on the size, the depth and the classes of their images, and hold some out."""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array
from fedlens.config import Section, Several
from fedlens.data import TEST, TRAIN, VALIDATION, count_people
from fedlens.data.holdout import parts_by, people_by_code, row_totals, uniform_draws
from fedlens.data.labels import MAX_CLASSES, united
from fedlens.data.site_rows import check_group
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
from fedlens.images.patients import NO_GROUP, owners, refuse_repeats
from fedlens.images.pictures import MAX_SIDE, ImageSource, resized
from fedlens.images.reading import Images, check_room, read_images
from fedlens.reading import positions
from fedlens.report.words import counted

_DEFAULT_SIDE, _LEAST_SIDE = 64, 4
_MOST_BITS, _MOST_ON_BACKBONE = 16, 1024
NEARLY_BLACK = 4  # bits short of white


class ImageSettings(Section):
    dataset: str = Field("default", description="The name that each site's own config maps to its images.")
    target: str | None = Field(None, description="Where a table lists the images, its column of classes.")
    group: str | None = Field(
        None, description="Whose each image is: a column, `folder`, `PatientID`, a pattern for the names, or `none`."
    )
    size: Several[int] = Field(
        (), max_length=2, description="HEIGHT,WIDTH to scale to; by default the mean, up to 64 or a backbone's size."
    )
    bits: int | None = Field(
        None,
        ge=8,
        le=_MOST_BITS,
        description="How many bits of a 16-bit file are used, such as 12; by default found from the files.",
    )
    window: Several[float] = Field((), description="CENTRE,WIDTH for DICOM files, in place of each file's own.")
    validation: float = Field(0.1, ge=0, le=0.45, description="The share of people held out to pick the best round.")
    test: float = Field(0.1, ge=0, le=0.45, description="The share of people held out to score the model.")

    @field_validator("group")
    @classmethod
    def _is_a_pattern(cls, group: str | None) -> str | None:
        try:
            re.compile(group or "")
        except re.error as error:
            raise ValueError(f"it is no regular expression ({error})") from None
        return group or None

    @field_validator("window")
    @classmethod
    def _is_a_window(cls, window: tuple[float, ...]) -> tuple[float, ...]:
        if window and (len(window) != 2 or not window[1] >= 1):
            raise ValueError("it is a centre and a width of at least 1, such as 40,400")
        return window

    def source(self, side: int = MAX_SIDE) -> ImageSource:
        return ImageSource(group=self.group, target=self.target, side=side, bits=self.bits, window=self.window)


class ImagePlan(Section):
    shape: tuple[int, int, int]  # height, width, channels
    classes: tuple[str, ...]
    seed: int
    validation: float
    test: float
    source: ImageSource = ImageSource(bits=_MOST_BITS)

    @property
    def grouped(self) -> bool:
        return self.source.group not in (None, NO_GROUP)

    def codes(self, images: Images) -> Array:
        """Return each image's position in `classes`, or -1."""
        return images.labels.mapped(positions(self.classes, images.labels.names), -1)

    def read_labelled(self, path: Path) -> tuple[Images, int]:
        """Return the images to score that have one of our classes, and the number of the others."""
        images = read_images(path, self.source, testing=True)
        if not len(known := np.flatnonzero(self.codes(images) >= 0)):
            raise FedlensError(f"No image has one of the classes {quoted(self.classes)}.")
        return images if len(known) == len(images) else images[known], len(images) - len(known)

    def persons(self, images: Images, *, strict: bool = True) -> Array:
        """Return a hash for each image, which its patient's other images and its copies share."""
        return owners(images, self.source.group, self.shape, strict=strict)

    def parts(self, images: Images, persons: Array) -> Array:
        """Assign by the person's hash. An image without a class gets -1.

        Where the files come with a test set, it is the test part, with all other images of its people.
        """
        labelled = self.codes(images) >= 0
        own_test = np.isin(persons, persons[images.tested & labelled])
        parts = parts_by(uniform_draws(persons, self.seed), self.validation, 0 if own_test.any() else self.test)
        return np.where(labelled, np.where(own_test, TEST, parts), -1)


@dataclass(frozen=True)
class ImagePart:
    """The pixels stay in main memory, and go to the device a block at a time."""

    pixels: Tensor  # uint8 (images, height, width, channels)
    y: Tensor
    by_class: Array  # how many people each class has
    persons: Array  # equal for a patient's images, and for the copies of an image
    names: list[str]  # of the files, or the images' numbers

    def __len__(self) -> int:
        return len(self.y)

    @property
    def people(self) -> int:
        return count_people(self.persons)

    def batch(self, rows: Tensor) -> Tensor:
        return scaled(self.pixels[rows.cpu()])


def scaled(pixels: Tensor | Array) -> Tensor:
    """Return the networks' input: `(images, channels, height, width)` in [0, 1], with channels last in memory."""
    tensor = pixels if isinstance(pixels, Tensor) else torch.tensor(pixels)
    return tensor.to(hardware.device()).permute(0, 3, 1, 2) / 255


def as_pixels(images: Tensor) -> Array:
    return (images.detach().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


@site_cache
def site_images(site: Site, source: ImageSource) -> Images:
    check_group(site, source.group)
    images = read_images(site.path, source)
    if source.group is None:
        refuse_repeats(images)
    return images


def _bits_in_use(by_person: Array, least: int) -> list[int]:
    """Return the bits that the smallest group of people reaches, and those that half of them stay within."""
    deep = np.sort(by_person[by_person > 0])
    return [deep[-least], deep[min(max(len(deep) // 2, least - 1), len(deep) - least)]] if len(deep) >= least else []


def _numbered(hashes: Array) -> Array:
    return np.asarray(np.unique(hashes, return_inverse=True)[1])


def image_part(site: Site, plan: ImagePlan, part: int) -> ImagePart:
    return _holdings(site, plan).parts[part]


@dataclass(frozen=True)
class _Holdings:
    parts: list[ImagePart]
    left_out: Array  # the person of each image that is in no part
    skipped: int  # files


@site_cache
def _holdings(site: Site, plan: ImagePlan) -> _Holdings:
    """The images as they were read are then let go, so that the site does not hold them twice."""
    images = site_images(site, plan.source)
    check_room(len(images), plan.shape)
    codes, hashes, found = plan.codes(images), plan.persons(images), []
    parts, persons = plan.parts(images, hashes), _numbered(hashes)
    for rows in (np.flatnonzero(parts == number) for number in (TRAIN, VALIDATION, TEST)):
        pixels = np.empty((len(rows), *plan.shape), np.uint8)
        for number, row in enumerate(rows.tolist()):
            pixels[number] = resized(images.pixels[row], plan.shape)
        by_class = people_by_code(codes[rows], persons[rows], len(plan.classes))
        names = [images.names[row] if images.names else f"image {row + 1}" for row in rows.tolist()]
        found.append(ImagePart(torch.from_numpy(pixels), hardware.tensor(codes[rows]), by_class, persons[rows], names))
    del site.cache[inspect.unwrap(site_images)]
    return _Holdings(found, persons[parts < 0], len(images.skipped))


@step(
    "the images' median height and width, how many people have colour, and the bits that deep images use",
    {"sites": Votes(), "sides": Measured("2"), "coloured": Blurred(), "bits": Votes("bits")},
    COUNTS,
)
def image_sizes(site: Site, *, source: ImageSource) -> Sum:
    images, least = site_images(site, source), site.policy.min_group
    persons = _numbered(owners(images, source.group))
    if (people := count_people(persons)) < least:
        raise Refusal("too_few_rows")
    shapes = np.array([image.shape for image in images.pixels])
    bits = np.zeros(people, int)
    np.maximum.at(bits, persons, images.bits)
    sums = {
        "sites": 1,
        "sides": np.median(shapes[:, :2], axis=0),
        "coloured": count_people(persons[shapes[:, 2] == 3]),
        "bits": np.isin(np.arange(_MOST_BITS + 1), _bits_in_use(bits, least)),
    }
    return Sum(sums, people, {"sides": shapes[:, :2].std(axis=0) / people})


@step("the classes that at least the smallest group of this site's people have")
def image_classes(site: Site, *, source: ImageSource) -> Labels:
    images = site_images(site, source)
    persons, codes = _numbered(owners(images, source.group)), images.labels.codes
    counts = people_by_code(codes[codes >= 0], persons[codes >= 0], len(images.labels.names))
    return Labels({"class": dict(zip(images.labels.names, counts.tolist(), strict=True))}, count_people(persons))


@step(
    "counts of images by part, of training people, and of files that were not read",
    {"parts": Sizes("4"), "people": Sizes(), "skipped": Sizes()},
    COUNTS,
)
def image_counts(site: Site, *, plan: ImagePlan) -> Sum:
    held = _holdings(site, plan)
    if (people := held.parts[TRAIN].people) < site.policy.min_group:
        raise Refusal("too_few_rows")
    by_part = [*(part.people for part in held.parts), count_people(held.left_out)]
    counts = {"parts": [*map(len, held.parts), len(held.left_out)], "people": people, "skipped": held.skipped}
    return Sum(counts, people, behind={"parts": by_part})


def _new_plan(federation: Federation, settings: ImageSettings, backbone_side: int | None) -> ImagePlan:
    most = _MOST_ON_BACKBONE if backbone_side else MAX_SIDE
    source = settings.source(min(max(MAX_SIDE, backbone_side or 0, *settings.size), most))
    sums = federation.sum(image_sizes(source=source))
    size: Array = sums["sides"] / sums["sites"]
    size = np.round(size * min((backbone_side or _DEFAULT_SIDE) / size.max(), 1))
    size = np.resize(settings.size, 2) if settings.size else size
    if size.min() < _LEAST_SIDE or size.max() > most:
        raise FedlensError(f"Images are used at {_LEAST_SIDE} to {most} pixels a side. Set data.size within that.")
    classes = united(federation.each(image_classes(source=source)), "class")
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise FedlensError(
            f"The sites have {len(classes)} classes with enough images, and the job takes 2 to {MAX_CLASSES}. Give "
            "labels as y, as an IDX file of labels, as a folder for each class, or in a table of paths. The class "
            "folders must lie directly in the folder that is given."
        )
    return ImagePlan(
        shape=(int(size[0]), int(size[1]), 3 if federation.enough(sums["coloured"]) else 1),
        classes=classes,
        seed=federation.seed,
        validation=settings.validation,
        test=settings.test,
        source=source.model_copy(update={"bits": settings.bits or _shared_bits(federation, sums["bits"])}),
    )


def _shared_bits(federation: Federation, votes: Array) -> int | None:
    if not (used := [bits for bits, sites in enumerate(votes) if bits and sites > 0.5]):
        return None
    if used[-1] - used[0] >= NEARLY_BLACK:
        raise FedlensError(
            f"Many images use {used[0]} bits and others {used[-1]}, so on one scale the first would be nearly "
            "black. Export them alike or, if some are just dark, set data.bits."
        )
    federation.progress.note(f"Images of more than 8 bits are scaled so that {2 ** used[-1] - 1:,} is white.")
    return used[-1]


@dataclass(frozen=True)
class ImageAgreement:
    plan: ImagePlan
    rows: dict[str, int]  # by part
    people: int  # who train


@stage("images", [image_sizes, image_classes, image_counts], title="Agreeing on images")
def agree_on_images(
    federation: Federation,
    *,
    settings: ImageSettings,
    earlier: ImagePlan | None = None,
    tested_outside: bool = False,
    backbone_side: int | None = None,
) -> ImageAgreement:
    """An `earlier` result keeps its size, its classes and its hold-out, unless people are named anew."""
    plan = earlier or _new_plan(federation, settings, backbone_side)
    note = federation.progress.note
    named = {name: value for name in ("group", "target") if (value := getattr(settings, name))}
    plan = plan.model_copy(update={"source": plan.source.model_copy(update=named)})
    if tested_outside:
        plan = plan.model_copy(update={"test": 0.0})
    sums, (height, width, channels) = federation.sum(image_counts(plan=plan)), plan.shape
    rows = row_totals(sums["parts"])
    people = round(float(sums["people"]))
    kind = "colour" if channels == 3 else "grey"
    federation.progress.say(f"The task has {len(plan.classes)} classes of {kind} images, at {height}×{width} pixels.")
    if plan.grouped:
        note(f"The training images are of {people:,} people. Each person's images are held out together.")
    if left_out := rows["without_target"]:
        note(f"Left out: {left_out:,} images without a class, or of one too rare to name.")
    if skipped := round(float(sums["skipped"])):
        note(f"Not read: {counted(skipped, 'file')} that held no image, or that the table did not list.")
    return ImageAgreement(plan, rows, people)

"""Whose each image is, and the signs that people repeat where data.group does not say so."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from fedlens.arrays import Array, seeded
from fedlens.errors import Refusal, quoted
from fedlens.images.listing import FOLDER, fewest_patients
from fedlens.images.pictures import resized
from fedlens.images.reading import PERSON, Images, names_people
from fedlens.reading import cells, find, label_key

NO_GROUP = "none"
"""The value of data.group which says that every image is another person's."""

_NAMED = rf"(?i)(?<![a-z])(?:{PERSON}|uid|p)[-_ ]?(?:id)?[-_ ]?\d+"
_LEADING = r"^\D*\d+(?=[-_ ])"  # 1016042 in CNV-1016042-3.jpeg, or 10 in 10_left.jpeg
_ANY, _MANY = 0.0, 0.2  # shares of images that repeat a name: where it says patient, and where it is a guess
_SIDE = 32
_SHIFT = 2
_QUERIES = 100
_NEIGHBOURS = 40
_GAP, _ALIKE = 0.5, 0.3  # how much nearer than the next a person's images are, and the share that has such


def image_hashes(pixels: Iterable[Array]) -> Array:
    return np.frombuffer(b"".join(hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in pixels), "<u8")


def owners(
    images: Images, group: str | None, shape: tuple[int, int, int] | None = None, *, strict: bool = True
) -> Array:
    """Return a hash of each image's patient or, without a `group`, of its pixels at that `shape`.

    Unless `strict`, as for new images, those that name no patient go by their pixels too.
    """
    patients = _patients(images, group) if group not in (None, NO_GROUP) else None
    unknown = np.flatnonzero(patients.codes < 0) if patients else np.arange(len(images))
    if strict and patients and len(unknown):
        name = images.names[unknown[0]] if images.names else f"image {unknown[0] + 1}"
        usable = [name for name, fact in images.facts.items() if (fact.codes >= 0).all()]
        known = f" Besides a pattern for the names, it can be {quoted(usable)}." if usable else ""
        raise Refusal(
            "no_patient",
            detail=f"data.group={group} finds no patient for {len(unknown):,} images, such as {name}.{known}",
        )
    hashes = np.zeros(len(images), np.uint64)
    if patients:
        hashes = patients.mapped(pd.util.hash_array(np.array([label_key(one) for one in patients.names], object)), 0)
    pixels = (images.pixels[row] for row in unknown.tolist())
    hashes[unknown] = image_hashes(resized(image, shape or image.shape) for image in pixels)
    return hashes


def _patients(images: Images, group: str) -> cells.LabelColumn:
    """A pattern is tried on the file's name, and then on its path. The patient is its first group, or all of it."""
    if fact := find(group, list(images.facts)):
        return images.facts[fact]
    found: list[str | None] = [None] * len(images)
    for row, name in enumerate(images.names):
        if match := re.search(group, PurePosixPath(name).name) or re.search(group, name):
            found[row] = match[1 if match.re.groups else 0]
    return cells.labels(pd.Series(found, dtype=object))


def refuse_repeats(images: Images) -> None:
    """Stop where one person's images could both train and score the model."""
    opt_out = f"If every image is another person's, set data.group={NO_GROUP}."
    for sign, group, share in _signs(images):
        if _repeats(images, _patients(images, group), share):
            raise Refusal(
                "repeated_people",
                detail=f"{sign} that people have several images, which could then both train and score the model. "
                f"Set data.group='{group}' to keep them together. {opt_out}",
            )
    if (share := alike_share(images)) >= _ALIKE:
        raise Refusal(
            "repeated_people",
            detail=f"About {share:.0%} of the images are nearly identical to others, as one person's slices or "
            "augmented copies are, so they could both train and score the model. Say whose each is with data.group: a "
            f"column, '{FOLDER}', or a pattern for the names. {opt_out}",
        )


def _signs(images: Images) -> Iterator[tuple[str, str, float]]:
    for name, fact in images.facts.items():
        if names_people(name):
            yield f"'{name}' shows", name, _ANY
        elif name == FOLDER and len(fact.names) > len(images.labels.names):
            yield "The folders show", name, _MANY
    if images.names:
        yield "The files' names show", _NAMED, _ANY
        yield "The files' names suggest", _LEADING, _MANY


def _repeats(images: Images, patients: cells.LabelColumn, share: float) -> bool:
    """Where files are numbered anew in each class's folder, equal names are no sign of one person."""
    known = patients.codes >= 0
    names = [PurePosixPath(name).name for name in images.names] or range(len(images))
    rows = pd.DataFrame({"patient": patients.codes, "name": names})[known]
    by_name = not any(patients is fact for fact in images.facts.values())
    counts = (rows.drop_duplicates() if by_name else rows)["patient"].value_counts()
    enough = len(counts) >= (2 if share == _ANY else fewest_patients(len(images.labels.names)))
    return enough and counts[counts > 1].sum() > share * len(images)


def alike_share(images: Images) -> float:
    """Return the share of a sample that has a few images much nearer to it than all others, but for exact copies.

    Images are compared in grey, whatever their brightness and contrast, and at the best of a few shifts.
    """
    distinct = np.sort(np.unique(image_hashes(images.pixels), return_index=True)[1])
    if len(distinct) <= _NEIGHBOURS:
        return 0.0
    side = min(_SIDE, max(images.pixels[0].shape[:2]))
    small = torch.from_numpy(np.stack([resized(images.pixels[row], (side, side, 1))[..., 0] for row in distinct]))
    asked = torch.from_numpy(seeded("alike").permutation(len(small))[:_QUERIES])
    distances = _distances(small[asked], small)
    distances[torch.arange(len(asked)), asked] = torch.inf
    nearest = distances.topk(_NEIGHBOURS, largest=False)
    return float(np.mean([_is_apart(small[rows], gaps) for gaps, rows in zip(*nearest, strict=True)]))


def _is_apart(neighbours: Tensor, distances: Tensor) -> bool:
    """Where the nearest lead on to the next, as with one shape in many places, they are no person's own."""
    if not len(gaps := torch.nonzero(distances[:-1] < _GAP * distances[1:])):
        return False
    own = int(gaps[0]) + 1
    reached = _distances(neighbours[:own], neighbours[own:]).amin(0) < _GAP * distances[own]
    return bool(reached.float().mean() < 0.5)


def _distances(some: Tensor, others: Tensor) -> Tensor:
    side = some.shape[1]
    margin = min((side + 4) // 12, _SHIFT)
    inner, shifts = side - 2 * margin, product(range(2 * margin + 1), repeat=2)
    shifted = torch.stack([_standard(some[:, y : y + inner, x : x + inner]) for y, x in shifts])
    middles = others[:, margin : margin + inner, margin : margin + inner]
    likeness = torch.cat([(shifted @ _standard(block).T).amax(0) for block in middles.split(1024)], dim=1)
    return (2 - 2 * likeness).clamp_min(1e-4).sqrt()


def _standard(images: Tensor) -> Tensor:
    """Blur a little, since noise differs between copies."""
    flat = functional.avg_pool2d(images[:, None].float(), 2, 1).flatten(1)
    return functional.normalize(flat - flat.mean(dim=1, keepdim=True))

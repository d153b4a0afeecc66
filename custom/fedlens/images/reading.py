"""The one reader of images: .npz, MNIST's files, folders of pictures, and tables that list them."""

import gzip
import hashlib
import json
import math
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.arrays import Array, fingerprint
from fedlens.errors import FedlensError, Refusal, quoted
from fedlens.images.listing import TABLES, Listing, label_column, list_folder, list_table, lists_files, read_list
from fedlens.images.pictures import ImageSource, eight_bits, is_picture, read_picture, resized
from fedlens.reading import Table, cells

MAX_BYTES = 8 << 30
PERSON = r"patient|subject|person|participant|case|lesion|study|mrn|subj|sub|pat|pid|pt"
PATIENT_ID = "PatientID"
SHARE = ".share"
"""The suffix of a simulated site's file, which holds the path of the pooled images and which are its own."""

_SAMPLE_FILES = 500  # files, whose sizes stand for those of the rest
_PARTS = ("train", "val", "test")  # of a MedMNIST file


@dataclass(frozen=True)
class Images:
    pixels: Sequence[Array] | Array  # each uint8 (height, width, 1 or 3); their sizes may differ
    labels: cells.LabelColumn
    tested: Array  # whether each is in the test set that the files come with
    bits: Array  # how many each uses, if it is stored with more than 8; else 0
    names: Sequence[str] = ()  # of the files
    facts: dict[str, cells.LabelColumn] = field(default_factory=dict)  # that may name each image's patient
    skipped: Sequence[str] = ()  # files that were not read

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: Array) -> "Images":
        """`rows` are numbers."""
        pixels = self.pixels[rows] if isinstance(self.pixels, np.ndarray) else [self.pixels[row] for row in rows]
        names = [self.names[row] for row in rows] if self.names else []
        facts = {name: _some(fact, rows) for name, fact in self.facts.items()}
        return Images(pixels, _some(self.labels, rows), self.tested[rows], self.bits[rows], names, facts, self.skipped)

    @property
    def digest(self) -> str:
        return fingerprint(self.labels, [hashlib.sha256(image.tobytes()).digest() for image in self.pixels])

    def shaped(self, shape: tuple[int, int, int]) -> Array:
        """Return the images as uint8 `(images, *shape)`."""
        if isinstance(self.pixels, np.ndarray) and self.pixels.shape[1:] == shape:
            return self.pixels
        check_room(len(self), shape)
        shaped = np.empty((len(self), *shape), np.uint8)
        for number, image in enumerate(self.pixels):
            shaped[number] = resized(image, shape)
        return shaped


def _some(column: cells.LabelColumn, rows: Array) -> cells.LabelColumn:
    return cells.LabelColumn(column.codes[rows], column.names)


def check_room(images: int, shape: tuple[int, int, int]) -> None:
    if images * math.prod(shape) > MAX_BYTES:
        raise Refusal("too_many_pixels")


def as_images(x: object, y: Sequence[object] | Array | None = None, bits: int | None = None) -> Images:
    x = np.asarray(x)
    if (
        x.dtype not in (np.uint8, np.uint16)
        or x.ndim not in (3, 4)
        or x.shape[3:] not in ((), (1,), (3,))
        or not x.size
    ):
        raise FedlensError(
            f"Images must be uint8 or uint16 of shape [N,H,W] or [N,H,W,3], not {x.dtype} {list(x.shape)}"
        )
    if x.shape[2:] == (3,):
        raise FedlensError("That is one colour image. Give several, or this one as image[None]")
    given = np.asarray([None] * len(x) if y is None else y)
    if given.ndim == 2 and len(given) == len(x) and given.shape[1] > 1:
        raise FedlensError(f"Each image has {given.shape[1]} labels, and the job takes one class for each")
    labels = pd.Series(given.ravel())
    if len(labels) != len(x):
        raise FedlensError(f"There are {len(x):,} images and {len(labels):,} labels")
    used = np.zeros(len(x), int)
    if x.dtype == np.uint16:
        pictures = [eight_bits(image, bits) for image in x]
        x = np.stack([one.pixels for one in pictures])
        used = np.array([one.bits for one in pictures])
    return Images(x.reshape(*x.shape[:3], -1), cells.labels(labels), np.zeros(len(x), bool), used)


def read_images(path: Path, source: ImageSource = ImageSource(), *, testing: bool = False) -> Images:  # noqa: B008
    """For `testing`, files that come with a labelled test set mean that set."""
    try:
        if path.suffix == SHARE:
            share = json.loads(path.read_bytes())
            found = _find(path := Path(share["path"]), source, testing)
            own = (
                _read_pictures(found, source, set(share["own"]))
                if isinstance(found, Listing)
                else found[np.array(share["own"])]
            )
            return replace(own, skipped=share["skipped"])
        found = _find(path, source, testing)
        images = _read_pictures(found, source, set(found.names)) if isinstance(found, Listing) else found
        tested = np.flatnonzero(images.tested & (images.labels.codes >= 0))
        return images[tested] if testing and len(tested) else images
    except (FileNotFoundError, PermissionError) as error:
        raise Refusal("no_file", detail=f"Cannot open {error.filename}: {error.strerror}.") from None
    except (FedlensError, ValueError, OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise Refusal("bad_images", detail=f"Cannot read {path} as images: {str(error).rstrip('.')}.") from None


def write_share(path: Path, pooled: Path, images: Images, rows: Array, *, first: bool) -> None:
    """The `first` site counts the files that were skipped."""
    own = [images.names[row] for row in rows] if images.names else rows.tolist()
    share = {"path": str(pooled.resolve()), "own": own, "skipped": list(images.skipped) if first else []}
    path.write_text(json.dumps(share), "utf-8")


def _find(path: Path, source: ImageSource, testing: bool) -> Images | Listing:
    if path.is_dir():
        pairs = [file for pattern in ("", "*/") for file in sorted(path.glob(f"{pattern}*images?idx3*"))]
        if pairs := [file for file in pairs if file.is_file() and not file.name.startswith(".")]:
            return _read_idx_pair(min(pairs, key=lambda file: ("train" in file.name) == testing))
        return list_folder(path, source)
    if path.suffix.lower() in TABLES:
        table = read_list(path, source)
        return list_table(path, table, source) if lists_files(table) else _read_pixel_table(table, source)
    if is_picture(path):
        return Listing(path.parent, [path.name], cells.labels(pd.Series([None])), np.zeros(1, bool))
    return _read_npz(path, source) if path.suffix.lower() == ".npz" else _read_idx_pair(path)


def _read_npz(path: Path, source: ImageSource) -> Images:
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
    with np.load(path) as arrays:
        if "x" in arrays:
            images = as_images(arrays["x"], arrays.get("y"), source.bits)
            others = {name: arrays[name] for name in arrays if name not in ("x", "y") and _is_plain(arrays.zip, name)}
            for name in set(arrays) - {"x", "y", *others}:
                if names_people(name) or name == source.group:
                    raise FedlensError(
                        f"its array '{name}' is a pickle, which is not opened. Save it with .astype(str)"
                    )
            facts = {
                name: one.ravel() for name, one in others.items() if one.shape in ((len(images),), (len(images), 1))
            }
            return replace(images, facts={name: cells.labels(pd.Series(one)) for name, one in facts.items()})
        for x, y in (("{}_images", "{}_labels"), ("x_{}", "y_{}")):
            if parts := [part for part in _PARTS if x.format(part) in arrays and y.format(part) in arrays]:
                labels = [arrays[y.format(part)] for part in parts]
                pixels = np.concatenate([arrays[x.format(part)] for part in parts])
                tested = np.repeat([part == "test" for part in parts], list(map(len, labels)))
                return replace(as_images(pixels, np.concatenate(labels), source.bits), tested=tested)
        raise FedlensError(f"it has the arrays {quoted(arrays)}, and needs x and y, or train_images and train_labels")


def names_people(column: str) -> bool:
    return bool(re.fullmatch(rf"({PERSON}|group)s?[-_ .]?(ids?|n[or]|num|number|name|code|key|uid)?", column, re.I))


def _is_plain(archive: zipfile.ZipFile, name: str) -> bool:
    """An array of Python objects is a pickle, which is never opened."""
    with archive.open(f"{name}.npy") as member:
        return b"'|O'" not in member.read(64)


def _read_pixel_table(table: Table, source: ImageSource) -> Images:
    """Kaggle's MNIST has a row for each image, in columns such as pixel0 or 1x1."""
    columns = [name for name in table.names if re.fullmatch(r"pixel_?\d+|\d+x\d+", name, re.I)]
    if not columns or (side := math.isqrt(len(columns))) ** 2 != len(columns):
        raise FedlensError("it has no column 'path' that lists the files")
    values = table.frame[columns].astype(float).to_numpy()
    if not np.isin(values, np.arange(256)).all():
        raise FedlensError("its pixels are not all whole numbers from 0 to 255")
    images = as_images(values.astype(np.uint8).reshape(-1, side, side))
    target = label_column(table, source)
    return replace(images, labels=table.labels(target)) if target else images


def _read_idx_pair(path: Path) -> Images:
    """Kaggle puts each of the two files in a folder of its own name."""
    nested = path.parent.name == path.name
    name = path.name.replace("images", "labels").replace("idx3", "idx1")
    labels = path.parent.with_name(name) / name if nested else path.with_name(name)
    return as_images(_read_idx(path), _read_idx(labels) if labels != path and labels.exists() else None)


def _read_idx(path: Path) -> Array:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08":
            raise FedlensError("it is no .npz file, IDX file of bytes, picture, table or folder")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
        _check_size(math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape).copy()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise FedlensError(f"it holds about {size / 2**30:,.0f} GiB of pixels, and the limit is {MAX_BYTES >> 30} GiB")


def _read_pictures(listing: Listing, source: ImageSource, chosen: set[str]) -> Images:
    wanted = [row for row, name in enumerate(listing.names) if name in chosen]
    pictures = {}
    size = 0
    skipped = list(listing.skipped)
    for passed, row in enumerate(wanted, 1):
        if picture := read_picture(listing.root, listing.names[row], source):
            pictures[row], size = picture, size + picture.pixels.size
        else:
            skipped.append(listing.names[row])
        if passed >= _SAMPLE_FILES:
            _check_size(size * len(wanted) // passed)
    if not pictures:
        raise FedlensError("none of its files holds an image")
    kept, read = np.array(list(pictures)), list(pictures.values())
    facts = {name: _some(fact, kept) for name, fact in listing.facts.items()}
    if any(picture.patient for picture in read):
        facts.setdefault(PATIENT_ID, cells.labels(pd.Series([picture.patient for picture in read])))
    pixels = [picture.pixels for picture in read]
    bits = np.array([picture.bits for picture in read])
    names = [listing.names[row] for row in kept]
    return Images(pixels, _some(listing.labels, kept), listing.tested[kept], bits, names, facts, skipped)

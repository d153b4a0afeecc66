"""The one reader of images: .npz, MNIST's IDX files, and folders of PNG or JPEG files."""

import gzip
import hashlib
import math
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.arrays import Array, fingerprint
from fedlens.errors import FedlensError, Refusal
from fedlens.reading import cells

MAX_SIDE = 256
"""Of what is kept in memory: a larger picture file is scaled down as it is read."""
MAX_BYTES = 8 << 30
_MAX_FILE_PIXELS = 80_000_000
_SAMPLE_FILES = 500  # files, whose sizes stand for those of the rest
_SPLIT_FOLDERS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_PICTURES, _OTHER_PICTURES = {".png", ".jpg", ".jpeg"}, {".tif", ".tiff", ".bmp", ".gif", ".webp", ".heic", ".dcm"}


@dataclass(frozen=True)
class Images:
    pixels: Sequence[Array] | Array  # each uint8 (height, width, 1 or 3); their sizes may differ
    labels: cells.LabelColumn
    names: Sequence[str] = ()  # of the files

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def digest(self) -> str:
        return fingerprint(self.labels, [hashlib.sha256(image.tobytes()).digest() for image in self.pixels])

    def shaped(self, shape: tuple[int, int, int]) -> Array:
        """Return the images as uint8 `(images, *shape)`."""
        if isinstance(self.pixels, np.ndarray) and self.pixels.shape[1:] == shape:
            return self.pixels
        if len(self) * math.prod(shape) > MAX_BYTES:
            raise Refusal("too_many_pixels")
        shaped = np.empty((len(self), *shape), np.uint8)
        for number, image in enumerate(self.pixels):
            shaped[number] = _resized(image, shape)
        return shaped


def as_images(x: object, y: Sequence[object] | Array | None = None) -> Images:
    x = np.asarray(x)
    if x.dtype != np.uint8 or x.ndim not in (3, 4) or x.shape[3:] not in ((), (1,), (3,)) or not x.size:
        raise FedlensError(f"Images must be uint8 of shape [N,H,W] or [N,H,W,3], not {x.dtype} {list(x.shape)}")
    if x.shape[2:] == (3,):
        raise FedlensError("That is one colour image. Give several, or this one as image[None]")
    labels = pd.Series([None] * len(x) if y is None else np.ravel(np.asarray(y)))
    if len(labels) != len(x):
        raise FedlensError(f"There are {len(x):,} images and {len(labels):,} labels")
    return Images(x.reshape(*x.shape[:3], -1), cells.labels(labels))


def read_images(path: Path) -> Images:
    """A folder of IDX files means its training pair."""
    try:
        if path.is_dir():
            pairs = sorted(path.glob("*images?idx3*"), key=lambda file: ("train" not in file.name, file.name))
            if pairs:
                return _read_idx_pair(pairs[0])
            return _read_pictures(path, sorted(file.relative_to(path) for file in path.rglob("*")))
        if path.suffix.lower() in _PICTURES:
            return _read_pictures(path.parent, [Path(path.name)])
        return _read_npz(path) if path.suffix.lower() == ".npz" else _read_idx_pair(path)
    except (FileNotFoundError, PermissionError) as error:
        raise Refusal("no_file", detail=f"Cannot open {error.filename}: {error.strerror}.") from None
    except (FedlensError, ValueError, OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise Refusal("bad_images", detail=f"Cannot read {path} as images: {str(error).rstrip('.')}.") from None


def _read_npz(path: Path) -> Images:
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
    with np.load(path) as arrays:
        if "x" not in arrays:
            raise FedlensError("it has no array called x")
        return as_images(arrays["x"], arrays.get("y"))


def _read_idx_pair(path: Path) -> Images:
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    return as_images(_read_idx(path), _read_idx(labels) if labels != path and labels.exists() else None)


def _read_idx(path: Path) -> Array:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08":
            raise FedlensError("it is no .npz file, IDX file of bytes, PNG, JPEG or folder")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
        _check_size(math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape).copy()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise FedlensError(f"it holds about {size / 2**30:,.0f} GiB of pixels, and the limit is {MAX_BYTES >> 30} GiB")


def _read_pictures(root: Path, names: Sequence[Path]) -> Images:
    """A file's class is the folder just below `root` that holds it. Hidden files are no images."""
    names = [name for name in names if not any(part.startswith((".", "__MACOSX")) for part in name.parts)]
    if other := [name for name in names if name.suffix.lower() in _OTHER_PICTURES]:
        raise FedlensError(f"{other[0]} is neither PNG nor JPEG. Convert it, or move it out")
    if not (names := [name for name in names if name.suffix.lower() in _PICTURES]):
        raise FedlensError("it has no PNG or JPEG file")
    if nested := [name for name in names if len(name.parts) > 2 and name.parts[0].lower() in _SPLIT_FOLDERS]:
        raise FedlensError(f"{nested[0].parts[0]} is no class. Give the folder that holds a folder for each class")
    labels = pd.Series([name.parts[0] if len(name.parts) > 1 else None for name in names])
    pictures, size = [], 0
    for name in names:
        pictures.append(_read_picture(root, name))
        size += pictures[-1].size
        if len(pictures) >= _SAMPLE_FILES:
            _check_size(size * len(names) // len(pictures))
    return Images(pictures, cells.labels(labels), [name.as_posix() for name in names])


def _read_picture(root: Path, name: Path) -> Array:
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(root / name, formats=["PNG", "JPEG"]) as file:
            if file.width * file.height > _MAX_FILE_PIXELS:
                raise ValueError(f"it has more than {_MAX_FILE_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FedlensError(f"{name} is unreadable ({error}). Replace it, or move it out") from None
    if image.mode.startswith("I"):  # 16 bits, which a plain conversion would clip
        if 0 < np.asarray(image).max() < 4096:
            raise FedlensError(f"{name} has 16 bits and uses at most 12, so it would be black. Save it with 8 bits")
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.BILINEAR)
    pixels = np.asarray(image)
    return pixels[..., :1].copy() if (pixels == pixels[..., :1]).all() else pixels


def _resized(pixels: Array, shape: tuple[int, int, int]) -> Array:
    from PIL import Image

    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)).reshape(shape)

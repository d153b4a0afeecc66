"""One picture file as 8-bit pixels: PNG, JPEG, TIFF, BMP, WebP or DICOM."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.errors import FedlensError

MAX_SIDE = 256
BLOCK_VALUES = 2_000_000  # of images, that are held as floats at a time
_MAX_FILE_PIXELS = 80_000_000
_FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "WEBP"]
_PICTURES = {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp"}
_DICOM = {".dcm", ".dicom"}
_AIR = -1024  # Hounsfield units
_BRIGHT = 0.999  # of an image's pixels fit its bits; the rest may be hot pixels or a marker


class ImageSource(Section):
    """How a site's images are read."""

    group: str | None = None
    target: str | None = None
    side: int = MAX_SIDE  # a larger file is scaled down as it is read
    bits: int | None = None  # white is 2 to this power in an image of more than 8 bits; None goes by each image
    window: tuple[float, ...] = ()

    @property
    def unlabelled(self) -> "ImageSource":
        """The same for new images, which need neither a class nor a patient."""
        return self.model_copy(update={"group": None, "target": None})


@dataclass(frozen=True)
class Picture:
    pixels: Array  # uint8 (height, width, 1 or 3)
    bits: int = 0  # how many it uses, if it is stored with more than 8 and has no window
    patient: str = ""


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in _PICTURES or _is_dicom(path)


def _is_dicom(path: Path) -> bool:
    """Scanners often write files without a suffix."""
    if path.suffix.lower() in _PICTURES or path.name.upper() == "DICOMDIR":
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in _DICOM or file.read(132)[128:] == b"DICM"


def read_picture(root: Path, name: str, source: ImageSource) -> Picture | None:
    """Return None for a DICOM file without an image, such as a report."""
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = _read_dicom(root / name, source) if _is_dicom(root / name) else _read_file(root / name, source)
    except Exception as error:  # the decoders fail on a damaged file in many ways
        reason = " ".join(str(error).split()).replace(str(root / name), name)
        raise FedlensError(f"{name} is unreadable ({reason}). Replace it, or move it out") from None
    return picture and Picture(_reduced(picture.pixels, source.side), picture.bits, picture.patient)


def eight_bits(values: Array, bits: int | None) -> Picture:
    """Scale an image of more than 8 bits so that white is 2 to the power of `bits`."""
    if not np.isfinite(values).all() or values.min() < 0 or values.max() >= 1 << 16:
        raise ValueError("its values are not within 0 to 65,535")
    used = max(int(np.quantile(values, _BRIGHT, method="higher")).bit_length(), 8)
    return Picture(np.minimum(values.astype(np.uint16) >> ((bits or used) - 8), 255).astype(np.uint8), used)


def _read_file(path: Path, source: ImageSource) -> Picture:
    with Image.open(path, formats=_FORMATS) as file:
        _check_file(file.width * file.height, getattr(file, "n_frames", 1) if file.format == "TIFF" else 1)
        deep_colour = any("RGB;16" in str(tile.args) or "RGBA;16" in str(tile.args) for tile in file.tile)
        image = ImageOps.exif_transpose(file)
    if image.mode == "F":
        raise ValueError("it holds floating-point numbers, where 8 to 16 bits are read")
    if image.mode.startswith("I"):
        return eight_bits(np.asarray(image), source.bits)
    if deep_colour:
        return eight_bits((np.asarray(image, np.uint16) << 8 | _low_bytes(path))[..., :3], source.bits)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Picture(np.asarray(image.convert("RGB")))


def _low_bytes(path: Path) -> Array:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one."""

    def swapped(mode: str) -> str:
        return mode[:-1] + ("L" if mode.endswith("B") else "B")

    with Image.open(path, formats=_FORMATS) as file:
        for number, tile in enumerate(file.tile):
            arguments = swapped(tile.args) if isinstance(tile.args, str) else (swapped(tile.args[0]), *tile.args[1:])  # type: ignore[index]
            file.tile[number] = tile._replace(args=arguments)
        return np.asarray(ImageOps.exif_transpose(file))


def _read_dicom(path: Path, source: ImageSource) -> Picture | None:
    import pydicom
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut, apply_voi

    file = pydicom.dcmread(path)
    if "Rows" not in file and "Storage" in file.SOPClassUID.name and "Image" not in file.SOPClassUID.name:
        return None
    if "PixelData" not in file:
        raise ValueError("it has no pixel data")
    _check_file(file.Rows * file.Columns, int(file.get("NumberOfFrames") or 1))
    values, kind, bits = file.pixel_array, file.PhotometricInterpretation, 0
    if kind == "PALETTE COLOR":
        values = apply_color_lut(values, file)
    if values.ndim == 3:
        pixels = (
            values if values.dtype == np.uint8 else eight_bits(values, 16 if "PAL" in kind else file.BitsStored).pixels
        )
        return Picture(pixels, 0, str(file.get("PatientID") or ""))
    values = apply_modality_lut(values, file)
    if source.window:
        pixels = _windowed(values, *source.window)
    elif file.get("WindowWidth") and file.get("WindowCenter") is not None:
        centre = float(np.ravel(file.WindowCenter)[0])
        width = float(np.ravel(file.WindowWidth)[0])
        pixels = _windowed(values, centre, width, sigmoid=file.get("VOILUTFunction") == "SIGMOID")
    elif file.get("VOILUTSequence"):
        pixels = eight_bits(apply_voi(values.astype(int), file), file.VOILUTSequence[0].LUTDescriptor[2]).pixels
    else:
        values = np.clip(values.astype(float) - (_AIR if file.get("Modality") == "CT" else 0), 0, (1 << 16) - 1)
        picture = eight_bits(values, source.bits if file.BitsStored > 8 else 8)
        pixels, bits = picture.pixels, picture.bits if file.BitsStored > 8 else 0
    return Picture(255 - pixels if kind == "MONOCHROME1" else pixels, bits, str(file.get("PatientID") or ""))


def _windowed(values: Array, centre: float, width: float, *, sigmoid: bool = False) -> Array:
    """The functions of DICOM's part 3, C.11.2.1.2."""
    if sigmoid:
        shades = (1 + np.tanh(2 * (values - centre) / width)) / 2
    else:
        shades = np.clip((values - (centre - 0.5)) / max(width - 1, 1e-9) + 0.5, 0, 1)
    return np.asarray(np.round(255 * shades), np.uint8)


def _check_file(pixels: int, frames: int) -> None:
    if pixels > _MAX_FILE_PIXELS:
        raise ValueError(f"it has more than {_MAX_FILE_PIXELS:,} pixels")
    if frames > 1:
        raise ValueError(f"it has {frames} frames, and each needs a file of its own")


def _reduced(pixels: Array, side: int) -> Array:
    image = Image.fromarray(pixels)
    image.thumbnail((side, side), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image))
    return pixels[..., :1].copy() if (pixels == pixels[..., :1]).all() else pixels


def resized(pixels: Array, shape: tuple[int, int, int]) -> Array:
    if pixels.shape == shape:
        return pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)).reshape(shape)

"""The image job's result."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from fedlens.arrays import Array
from fedlens.explain.expected_gradients import Maps, expected_gradients
from fedlens.files import Files
from fedlens.images.backbone import Backbone, Features
from fedlens.images.networks import Classifier, in_blocks
from fedlens.images.pretrained import Pretrained
from fedlens.images.reading import Images, as_images, read_images
from fedlens.images.scores import outcomes_of
from fedlens.images.site_images import NEARLY_BLACK, scaled
from fedlens.learning import OwnNetwork
from fedlens.progress import Advance, unwatched
from fedlens.reading.cells import typed_labels
from fedlens.report.words import counted, percent
from fedlens.results.result import Card, EvaluatedFile, ExplainedFile, Options
from fedlens.results.summary import Summary

if TYPE_CHECKING:
    import shap

BACKGROUND = "background.npz"


class ImageCard(Card):
    model: Classifier
    samples: int
    seed: int


def npz(**arrays: Any) -> bytes:
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    return content.getvalue()


def image_files(card: ImageCard, background: Array, logits: Array) -> Files:
    """The background's `logits` are kept, since on a backbone they take as long as explaining an image."""
    pixels = background[..., 0] if background.shape[3] == 1 else background
    return card.files() | {BACKGROUND: npz(x=pixels, logits=logits)}


def read_background(files: Files) -> tuple[Array, Array | None]:
    arrays = np.load(io.BytesIO(files[BACKGROUND]))
    return arrays["x"].reshape(*arrays["x"].shape[:3], -1), arrays.get("logits")


class _GreyImages(np.ndarray[Any, Any]):
    """`[N,H,W]` that `shap.plots.image` can draw.

    It takes three axes for one colour image, and puts an axis in front of them. Here that axis goes behind.
    """

    def reshape(self, *shape: Any, **options: Any) -> Any:
        plain = np.asarray(self)
        return plain[..., None] if self.ndim == 3 and shape == (1, *self.shape) else plain.reshape(*shape, **options)

    def __array_wrap__(self, array: Any, _context: Any = None, return_scalar: bool = False, /) -> Any:
        """What is computed from it is a plain array."""
        return array[()] if return_scalar else np.asarray(array)


class ImageResult:
    """Images are uint8 or uint16, `[N,H,W]` or `[N,H,W,3]`. `background` holds synthetic ones."""

    def __init__(self, summary: Summary, files: Files, network: OwnNetwork | None = None) -> None:
        self.summary, self.card = summary, ImageCard.read(files)
        own = Features(Backbone.read(files)) if isinstance(self.card.model, Pretrained) else network
        self.plan, self.network = self.card.model.plan, self.card.model.network(own)
        pixels, self._at_background = read_background(files)
        self.background: Array = pixels[..., 0] if pixels.shape[3] == 1 else pixels
        self.features: list[str] = []  # pixels have no names
        self.classes = typed_labels(self.plan.classes)

    def predict(self, images: Array | Images) -> Array:
        """Return `(images, classes)` probabilities."""
        return self.card.model.target.predictions(in_blocks(self.network, self._pixels(images)))

    def attribute(
        self,
        images: Array | Images,
        background: Array | None = None,
        output: str | None = None,
        advance: Advance = unwatched,
    ) -> Maps:
        """Return heat maps at the model's size, as `(images, channels, height, width)`."""
        self.card.model.target.check_output(output or "probability")
        baselines = scaled(self._pixels(self.background if background is None else background))
        pixels, card, log_odds = self._pixels(images), self.card, output == "log_odds"
        known = self._at_background if background is None else None
        x = torch.tensor(pixels).permute(0, 3, 1, 2) / 255  # they go to the device one by one
        return expected_gradients(
            self.network, x, baselines, card.samples, card.seed, log_odds, advance, at_background=known
        )

    def explain(self, images: Array, background: Array | None = None, *, output: str | None = None) -> shap.Explanation:
        """Return values in the images' own shape, for the predicted class. `error_std` holds their standard errors."""
        import shap

        maps, shape = self.attribute(images, background, output), np.shape(images)
        values = _resized_values(maps.values, shape)
        errors = _resized_values(maps.errors, shape)
        kind = _GreyImages if len(shape) == 3 else np.ndarray
        return shap.Explanation(values.view(kind), maps.base, np.asarray(images).view(kind), error_std=errors)

    def explain_file(self, path: Path, options: Options, advance: Advance) -> ExplainedFile:
        from fedlens.images.report import heat_map_png, maps_page

        options.allow(self.summary["job"], "output")
        images = read_images(path, self.plan.source.unlabelled)
        pixels = self._pixels(images)
        maps = self.attribute(images, None, options.output, advance)
        stems = [re.sub(r"[^\w-]+", "_", Path(name).stem)[:80] for name in images.names] or ["image"] * len(images)
        names = [f"{number}_{stem}.png" for number, stem in enumerate(stems, 1)]
        table = self._predictions(images).assign(
            base_value=maps.base, heat_map=names, sampling_error=maps.relative_errors
        )
        beside = {name: heat_map_png(image, heat) for name, image, heat in zip(names, pixels, maps.values, strict=True)}
        beside["values.npz"] = npz(values=maps.values.transpose(0, 2, 3, 1), errors=maps.errors.transpose(0, 2, 3, 1))
        error = percent(maps.relative_errors.mean())
        done = f"Explained {counted(len(images), 'image')}, with a sampling error of {error}"
        return ExplainedFile(
            [table], done, lambda: maps_page(self.summary, pixels, maps), beside, lambda: self._warnings(images)
        )

    def predict_file(self, path: Path, options: Options) -> tuple[pd.DataFrame, list[str]]:
        options.allow(self.summary["job"])
        images = read_images(path, self.plan.source.unlabelled)
        return self._predictions(images), self._warnings(images)

    def evaluate_file(self, path: Path, options: Options) -> EvaluatedFile:
        options.allow(self.summary["job"])
        images, others = self.plan.read_labelled(path)
        found = outcomes_of(self.card.model, self.network, images).metrics()
        figures = {"rows": len(images), "without_target": others, **found["metrics"], "intervals": found["intervals"]}
        return EvaluatedFile(figures, self._warnings(images))

    def _predictions(self, images: Images) -> pd.DataFrame:
        predicted = self.predict(images)
        columns: dict[str, Any] = {"row": np.arange(1, len(images) + 1)}
        if images.names:
            columns["file"] = images.names
        columns |= {"prediction": [self.classes[label] for label in predicted.argmax(axis=1)]}
        return pd.DataFrame(columns | {f"probability:{name}": predicted[:, at] for at, name in enumerate(self.classes)})

    def _warnings(self, images: Images) -> list[str]:
        found, bits = [], self.plan.source.bits
        if images.skipped:
            found.append(f"Not read: {counted(len(images.skipped), 'file')}, such as {images.skipped[0]}.")
        if bits and (dark := np.count_nonzero((images.bits > 0) & (images.bits <= bits - NEARLY_BLACK))):
            found.append(f"Nearly black on the model's scale of {bits} bits: {counted(int(dark), 'image')}.")
        if bits and (bright := np.count_nonzero(images.bits > bits)):
            found.append(f"Cut off at white on the model's scale of {bits} bits: {counted(int(bright), 'image')}.")
        return found

    def _pixels(self, images: Array | Images) -> Array:
        return (images if isinstance(images, Images) else as_images(images, None, self.plan.source.bits)).shaped(
            self.plan.shape
        )


def _resized_values(values: Array, shape: tuple[int, ...]) -> Array:
    """Bring values from the model's size and channels to those of the user's images, keeping each image's sum."""
    channels = shape[3] if len(shape) == 4 else 1
    if values.shape[1] != channels:
        values = np.repeat(values.sum(axis=1, keepdims=True) / channels, channels, axis=1)
    rows, columns = (_overlaps(have, want) for have, want in zip(values.shape[2:], shape[1:3], strict=True))
    return np.asarray(rows.T @ values @ columns).transpose(0, 2, 3, 1).reshape(shape)


def _overlaps(have: int, want: int) -> Array:
    """Return `(have, want)`: the share of each of our pixels that lies in each of theirs."""
    return np.diff((np.arange(want + 1) * have / want - np.arange(have)[:, None]).clip(0, 1))

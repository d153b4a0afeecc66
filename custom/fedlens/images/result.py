"""The image job's result."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.evaluation.metrics import metrics_from, rows_in
from fedlens.explain.expected_gradients import Maps, expected_gradients
from fedlens.files import Files
from fedlens.images.networks import Classifier
from fedlens.images.reading import Images, as_images, read_images
from fedlens.images.site_images import scaled
from fedlens.images.training import image_logits, image_sums
from fedlens.learning import OwnNetwork
from fedlens.progress import Advance, unwatched
from fedlens.reading.cells import typed_labels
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


def image_files(card: ImageCard, background: Array) -> Files:
    return card.files() | {BACKGROUND: npz(x=background[..., 0] if background.shape[3] == 1 else background)}


class ImageResult:
    """Images are uint8 `[N,H,W]` or `[N,H,W,3]`. `background` holds synthetic ones."""

    def __init__(self, summary: Summary, files: Files, network: OwnNetwork | None = None) -> None:
        self.summary, self.card = summary, ImageCard.read(files)
        self.plan, self.network = self.card.model.plan, self.card.model.network(network)
        self.background: Array = np.load(io.BytesIO(files[BACKGROUND]))["x"]
        self.features: list[str] = []  # pixels have no names
        self.classes = typed_labels(self.plan.classes)

    def predict(self, images: Array | Images) -> Array:
        """Return `(images, classes)` probabilities."""
        return self.card.model.target.predictions(image_logits(self.network, self._pixels(images), len(self.classes)))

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
        x = scaled(self._pixels(images))
        card, log_odds = self.card, output == "log_odds"
        return expected_gradients(self.network, x, baselines, card.samples, card.seed, log_odds, advance)

    def explain(self, images: Array, background: Array | None = None, *, output: str | None = None) -> shap.Explanation:
        """Return values in the images' own shape, for the predicted class. `error_std` holds their standard errors."""
        import shap

        maps, shape = self.attribute(images, background, output), np.shape(images)
        values, errors = _resized_values(maps.values, shape), _resized_values(maps.errors, shape)
        return shap.Explanation(values, maps.base, np.asarray(images), error_std=errors)

    def explain_file(self, path: Path, options: Options, advance: Advance) -> ExplainedFile:
        from fedlens.images.report import heat_map_png, maps_page

        options.allow(self.summary["job"], "output")
        images = read_images(path)
        pixels, predicted = self._pixels(images), self.predict(images)
        maps = self.attribute(images, None, options.output, advance)
        stems = [re.sub(r"[^\w-]+", "_", Path(name).stem)[:80] for name in images.names] or ["image"] * len(images)
        names = [f"{number}_{stem}.png" for number, stem in enumerate(stems, 1)]
        values, errors = (part.reshape(len(images), -1) for part in (maps.values, maps.errors))
        columns: dict[str, Any] = {"row": np.arange(1, len(images) + 1)}
        if images.names:
            columns["file"] = images.names
        columns |= {"prediction": [self.classes[label] for label in maps.classes]}
        columns |= {f"probability:{name}": predicted[:, index] for index, name in enumerate(self.classes)}
        columns |= {"base_value": maps.base, "heat_map": names}
        columns["sampling_error"] = np.linalg.norm(errors, axis=1) / np.linalg.norm(values, axis=1).clip(1e-30)
        beside = {name: heat_map_png(image, heat) for name, image, heat in zip(names, pixels, maps.values, strict=True)}
        beside["values.npz"] = npz(values=maps.values.transpose(0, 2, 3, 1), errors=maps.errors.transpose(0, 2, 3, 1))
        done = f"Explained {len(images):,} images"
        return ExplainedFile(pd.DataFrame(columns), done, lambda: maps_page(self.summary, pixels, maps), beside)

    def evaluate_file(self, path: Path, options: Options) -> EvaluatedFile:
        options.allow(self.summary["job"])
        images = read_images(path)
        rows = rows_in(sums := image_sums(self.network, self.plan, images))
        return EvaluatedFile({"rows": rows, "without_target": len(images) - rows, **metrics_from(sums)})

    def _pixels(self, images: Array | Images) -> Array:
        return (images if isinstance(images, Images) else as_images(images)).shaped(self.plan.shape)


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

"""The few images of --public on which the shared report draws heat maps."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.images.pictures import ImageSource
from fedlens.images.reading import Images, read_images
from fedlens.images.result import npz

_SHOWN = 8


def shown_images(path: Path, source: ImageSource) -> Images:
    """Take them from the classes in turn."""
    images = read_images(path, source.unlabelled)
    turns = pd.Series(images.labels.codes).groupby(images.labels.codes).cumcount()
    return images[np.argsort(turns.to_numpy(), kind="stable")[:_SHOWN]]


def packed_images(path: Path, source: ImageSource) -> bytes:
    """Return them as one .npz file for a job folder. Deep images stay deep, as their scale is not yet agreed."""
    images = shown_images(path, source.model_copy(update={"bits": None}))
    height, width, channels = np.max([image.shape for image in images.pixels], axis=0).tolist()
    pixels = images.shaped((height, width, channels))
    if images.bits.all():
        return npz(x=pixels.astype(np.uint16) << (images.bits - 8).astype(np.uint16)[:, None, None, None])
    return npz(x=pixels)

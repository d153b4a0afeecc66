"""Sheets of images, and heat maps of their attributions."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from fedlens.arrays import Array
from fedlens.report.drawing import drawing, short
from fedlens.report.page import Plot

_RED, _BLUE = np.array([200, 55, 79]), np.array([31, 111, 178])


def _rgb(image: Array) -> Array:
    return np.broadcast_to(image, (*image.shape[:2], 3))


def heat_map(image: Array, values: Array) -> Array:
    """RGB: the image in pale grey, under red for its class and blue against it. `values` has channels first."""
    heat = values.sum(axis=0)[..., None]
    strength = np.minimum(np.abs(heat) / max(np.quantile(np.abs(heat), 0.995), 1e-30), 1)
    pale = 215 + image.mean(axis=2, keepdims=True) * (40 / 255)
    return np.asarray(pale * (1 - strength) + np.where(heat > 0, _RED, _BLUE) * strength, np.uint8)


def heat_map_png(image: Array, values: Array) -> bytes:
    """The image beside its heat map, enlarged to about 256 pixels."""
    pair, zoom = np.hstack([_rgb(image), heat_map(image, values)]), max(256 // len(image), 1)
    content = io.BytesIO()
    Image.fromarray(pair.repeat(zoom, axis=0).repeat(zoom, axis=1)).save(content, "PNG")
    return content.getvalue()


def sheet(rows: Mapping[str, Sequence[Array] | Array], caption: str, titles: Sequence[str] = ()) -> Plot:
    columns = max(map(len, rows.values()))
    height, width = next(image for images in rows.values() for image in images).shape[:2]
    zoom = max(64 // max(height, width), 1)
    tall, wide = height * zoom + 4, width * zoom + 4
    page = np.full((len(rows) * tall, columns * wide, 3), 255, np.uint8)
    for row, images in enumerate(rows.values()):
        for column, image in enumerate(images):
            tile = _rgb(image).repeat(zoom, axis=0).repeat(zoom, axis=1)
            page[row * tall + 2 : (row + 1) * tall - 2, column * wide + 2 : (column + 1) * wide - 2] = tile
    with drawing(8, 0.45 + min(6.6 / columns * tall / wide, 1.3) * len(rows)) as canvas:
        canvas.axes.imshow(page, interpolation="none")
        canvas.axes.set_yticks((np.arange(len(rows)) + 0.5) * tall, rows)
        canvas.axes.set_xticks((np.arange(len(titles)) + 0.5) * wide, [short(title, 14) for title in titles])
        canvas.axes.tick_params(length=0)
        canvas.axes.spines[:].set_visible(False)
    return Plot(canvas.svg, caption, wide=True)

"""Splitting images among simulated sites."""

from pathlib import Path

import numpy as np

from fedlens.images.reading import read_images
from fedlens.images.site_images import image_hashes
from fedlens.reading.cells import label_key
from fedlens.simulation.splitting import Cut, assign


def split_images(cut: Cut) -> dict[str, Path]:
    """The feature by which skewed sites differ is brightness. Copies of an image go to one site."""
    images = read_images(cut.path)
    shapes = np.array([image.shape for image in images.pixels])
    height, width = np.median(shapes[:, :2], axis=0).round().astype(int).tolist()
    pixels = images.shaped((height, width, int(shapes[:, 2].max())))
    names = np.array(images.labels.names, str)
    order = images.labels.mapped(np.argsort(np.argsort([label_key(name) for name in names])), -1)
    assigned = assign(image_hashes(pixels), order, lambda: pixels.mean(axis=(1, 2, 3)), cut)
    files = {site: cut.folder / f"{site}.npz" for site in cut.sites}
    for number, path in enumerate(files.values()):
        np.savez(path, x=pixels[assigned == number], y=np.append(names, "")[images.labels.codes[assigned == number]])
    return files

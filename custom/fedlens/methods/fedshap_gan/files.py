"""What the commands do with images before a job runs: split them into sites, check them, or write a demo's share."""

from pathlib import Path

import numpy as np

from fedlens.arrays import seeded
from fedlens.data.cells import label_key
from fedlens.data.images import read_images
from fedlens.data.site_images import agree_on_images, count_images, demo_images, image_hashes
from fedlens.data.splitting import assign
from fedlens.federation.federation import Federation
from fedlens.federation.site import DemoShare
from fedlens.methods.base import Cut, Inputs
from fedlens.methods.fedshap_gan.settings import Settings


def split_images(settings: Settings, cut: Cut, inputs: Inputs) -> tuple[dict[str, Path], Inputs]:
    """The feature by which skewed sites differ is brightness. Copies of an image go to one site."""
    images = read_images(cut.path)
    shapes = np.array([image.shape for image in images.pixels])
    height, width = np.median(shapes[:, :2], axis=0).round().astype(int).tolist()
    pixels = images.shaped((height, width, int(shapes[:, 2].max())))
    names = np.array(images.labels.names, str)
    order = images.labels.mapped(np.argsort(np.argsort([label_key(name) for name in names])), -1)
    brightness, rng = pixels.mean(axis=(1, 2, 3)), seeded("split", settings.seed)
    assigned = assign(image_hashes(pixels), order, lambda: brightness, len(cut.sites), cut.split, rng)
    files = {site: cut.folder / f"{site}.npz" for site in cut.sites}
    for number, path in enumerate(files.values()):
        np.savez(path, x=pixels[assigned == number], y=np.append(names, "")[images.labels.codes[assigned == number]])
    return files, inputs


def check_images(federation: Federation, settings: Settings, path: Path) -> list[dict[str, str]]:
    labels = read_images(path).labels
    plan = agree_on_images(federation, settings.data, settings.seed)
    rows = count_images(federation, plan)
    federation.progress.say(
        f"{rows['train']:,} images to train, {rows['validation']:,} to validate, {rows['test']:,} to test."
    )
    return [
        {
            "Class": name,
            "Images": f"{np.sum(labels.codes == code):,}",
            "Named to the server": "yes" if name in plan.classes else "no",
        }
        for code, name in enumerate(labels.names)
    ]


def write_demo_images(path: Path, share: DemoShare) -> Path:
    x, y = demo_images(share)
    np.savez(path.with_suffix(".npz"), x=x, y=y)
    return path.with_suffix(".npz")

"""The image job's report, with its sheets of images and their heat maps."""

import io
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from PIL import Image

from fedlens.arrays import Array, Arrays, slices
from fedlens.explain.expected_gradients import Maps
from fedlens.report.drawing import drawing, short
from fedlens.report.page import Block, Chapter, Grid, Page, Plot
from fedlens.report.performance_plots import calibration_plot, history_plots, ranking_plots
from fedlens.report.words import counted, figure
from fedlens.results import chapters
from fedlens.results.summary import Summary, TriedMethod

_RED, _BLUE = np.array([200, 55, 79]), np.array([31, 111, 178])
_SHOWN = ("accuracy", "auroc", "auprc", "precision", "recall", "f1")


def _rgb(image: Array) -> Array:
    return np.broadcast_to(image, (*image.shape[:2], 3))


def heat_map(image: Array, values: Array) -> Array:
    """Draw the image in pale grey, under red for its class and blue against it. `values` has channels first."""
    heat = values.sum(axis=0)[..., None]
    strength = np.minimum(np.abs(heat) / max(np.quantile(np.abs(heat), 0.995), 1e-30), 1)
    pale = 215 + image.mean(axis=2, keepdims=True) * (40 / 255)
    return np.asarray(pale * (1 - strength) + np.where(heat > 0, _RED, _BLUE) * strength, np.uint8)


def heat_map_png(image: Array, values: Array) -> bytes:
    """Return the image beside its heat map, enlarged to about 256 pixels."""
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


_HEADLINE = ("accuracy", "f1")
_NETWORKS = {"cnn": "A convolutional network", "resnet20": "A ResNet-20", "own": "A neural network"}
_BACKGROUNDS = {"gan": "Federated GAN", "moments": "Class moments"}
_READING = "Red pixels speak for the predicted class, which is named below, and blue ones against it."


def image_page(summary: Summary, sums: Arrays, samples: Mapping[str, Array], probes: Array, maps: Maps) -> Page:
    verb = chapters.trained_on(summary)
    opening = [
        f"{_NETWORKS[summary['network']]} {verb} {counted(summary['rows']['train'], 'image')} at "
        f"{counted(len(summary['participation']), 'site')}. It tells {len(summary['classes'])} classes apart. "
        + chapters.quality_sentence(summary, _HEADLINE),
        f"Heat maps show which pixels drive each prediction. {chapters.fidelity_sentence(summary)}",
    ]
    drivers: list[Block] = [
        "These are synthetic images, which are no one's data. A site draws its own with fedlens explain.",
        _heat_maps(summary, probes, maps),
    ]
    by_site = chapters.sites_chapter(summary, _SHOWN)
    own = [_performance(summary, sums), by_site, Chapter("What drives it", *drivers), _backgrounds(summary, samples)]
    return chapters.whole_page(summary, "A federated image classifier", opening, _HEADLINE, own)


def maps_page(summary: Summary, pixels: Array, maps: Maps) -> Page:
    """Return the page that `fedlens explain --report` draws of a site's own images."""
    return Page(
        "What drives each prediction",
        chapters.subtitle(summary),
        [f"This page shows {min(len(pixels), 64)} of {len(pixels):,} images. {chapters.fidelity_sentence(summary)}"],
        [Chapter("Heat maps", _heat_maps(summary, pixels[:64], maps))],
        warnings=["It shows real images. Keep it wherever their files may be kept."],
    )


def _heat_maps(summary: Summary, pixels: Array, maps: Maps) -> list[Plot]:
    heat = [heat_map(image, values) for image, values in zip(pixels, maps.values, strict=False)]
    titles = [summary["classes"][label] for label in maps.classes[: len(pixels)]]
    rows = slices(len(pixels), 8)
    return [sheet({"image": pixels[row], "heat map": heat[row]}, _READING, titles[row]) for row in rows]


def _performance(summary: Summary, sums: Arrays) -> Chapter:
    blocks: list[Block] = []
    if summary["metrics"]:
        least = summary["privacy"]["min_group"]
        blocks = [
            "Metrics with 95% intervals, on images that neither trained the model nor chose its round.",
            chapters.metrics_grid("Group", {"Everyone": chapters.overall_group(summary)}, _SHOWN, "image"),
            ranking_plots(sums["scores"], summary["classes"], least) + calibration_plot(sums["scores"], least),
        ]
    return Chapter("How good the model is", *blocks, history_plots(summary["history"], summary["best_round"]))


def _backgrounds(summary: Summary, samples: Mapping[str, Array]) -> Chapter:
    fidelity, gan = summary["fidelity"], summary.get("gan")
    rows = []
    for name, tried in cast(dict[str, TriedMethod], fidelity["tried"]).items():
        label = f"{_BACKGROUNDS[name]} (kept)" if name == fidelity["method"] else _BACKGROUNDS[name]
        error = "–" if tried["relative_error"] is None else f"{tried['relative_error']:.1%}"
        rows.append([label, error, figure(tried["frechet_distance"])])
    return Chapter(
        "How faithful the explanations are",
        f"Explanations are measured against one shared background of {fidelity['background_size']:,} synthetic "
        f"images. For the audit, each site explained {fidelity['probes']} synthetic probes against its own images. "
        f"Two such estimates differ by {fidelity['noise_floor']:.1%} through sampling alone, and the errors are "
        "corrected for that. The Fréchet distance is in this classifier's own features.",
        Grid(["Background", "Relative error", "Fréchet distance"], rows),
        [sheet(samples, "Synthetic images. Every site checked that none is a near copy of one of its own.")],
        history_plots(gan["history"], gan["best_round"]) if gan else [],
    )

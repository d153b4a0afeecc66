"""The image job's report, with its sheets of images and their heat maps."""

import io
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from PIL import Image

from fedlens.arrays import Array, Arrays, slices
from fedlens.evaluation.intervals import GroupMetrics
from fedlens.explain.expected_gradients import Maps
from fedlens.report.drawing import drawing, short
from fedlens.report.page import Block, Chapter, Grid, Page, Plot
from fedlens.report.performance_plots import calibration_plot, history_plots, ranking_plots
from fedlens.report.words import counted, figure, listed, percent
from fedlens.results import chapters
from fedlens.results.summary import Summary, TriedMethod

_RED, _BLUE = np.array([200, 55, 79]), np.array([31, 111, 178])
_SHOWN = ("accuracy", "auroc", "auprc", "precision", "recall", "f1", "brier")


def _rgb(image: Array) -> Array:
    return np.broadcast_to(image, (*image.shape[:2], 3))


def heat_map(image: Array, values: Array) -> Array:
    """Draw the image in pale grey, under red for its class and blue against it. `values` has channels first."""
    from scipy.ndimage import gaussian_filter

    # Single pixels of a large image are too small to see, and mostly noise.
    heat = gaussian_filter(values.sum(axis=0), max(len(image) - 32, 0) / 64)[..., None]
    strength = np.minimum(np.abs(heat) / max(np.quantile(np.abs(heat), 0.995), 1e-30), 1)
    pale = 215 + image.mean(axis=2, keepdims=True) * (40 / 255)
    return np.asarray(pale * (1 - strength) + np.where(heat > 0, _RED, _BLUE) * strength, np.uint8)


def heat_map_png(image: Array, values: Array) -> bytes:
    """Return the image beside its heat map, enlarged to about 256 pixels."""
    pair = np.hstack([_rgb(image), heat_map(image, values)])
    zoom = max(256 // len(image), 1)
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
        canvas.axes.set_xticks((np.arange(len(titles)) + 0.5) * wide, titles)
        canvas.axes.tick_params(length=0)
        canvas.axes.spines[:].set_visible(False)
    return Plot(canvas.svg, caption, wide=True)


_CALIBRATION = ("calibration_slope", "observed_expected", "brier")
_HEADLINE = ("accuracy", "f1")
_NETWORKS = {"cnn": "A convolutional network", "resnet20": "A ResNet-20", "own": "A neural network"}
_FAR = 0.25  # the audit's error from which it is named as a worry
_WEAK = 0.5  # the recall below which a class is named as a worry
_BACKGROUNDS = {"gan": "Federated GAN", "moments": "Class moments"}
_SYNTHETIC = "These are synthetic images, which are no one's data. Give images with --public to see heat maps of those."
_READING = "Red pixels speak for the predicted class, which is named below, and blue ones against it."


def image_page(
    summary: Summary, sums: Arrays, samples: Mapping[str, Array], shown: Array, maps: Maps, *, public: bool
) -> Page:
    """The images `shown` with heat maps are `public` ones, or else synthetic."""
    network = _NETWORKS.get(summary["network"]) or f"A classifier on the pretrained {summary['backbone']}"
    fitted = summary["network"] == "backbone" and summary["settings"]["training"]["rounds"] != 0
    verb = "was trained on" if fitted else chapters.trained_on(summary)
    quality = chapters.quality_sentence(summary, _HEADLINE)
    if baseline := summary["baselines"].get("constant"):
        quality += f" Always naming the commonest class has an accuracy of {figure(baseline['accuracy'])}."
    opening = [
        f"{network} {verb} {counted(summary['rows']['train'], 'image')} at "
        f"{counted(len(summary['participation']), 'site')}. It tells {len(summary['classes'])} classes apart. "
        + quality,
        f"Heat maps show which pixels drive each prediction. {chapters.fidelity_sentence(summary)}",
    ]
    drivers: list[Block] = [
        ("These images were given as public." if public else _SYNTHETIC)
        + " Each site's copy of this report also shows its own images, with its worst errors.",
        heat_maps(summary["classes"], shown, maps),
    ]
    by_site = chapters.sites_chapter(summary, _SHOWN)
    own = [_performance(summary, sums), by_site, Chapter("What drives it", *drivers), _backgrounds(summary, samples)]
    return chapters.whole_page(summary, "A federated image classifier", opening, _HEADLINE, own, _worries(summary))


def _worries(summary: Summary) -> list[str]:
    found, baseline = [], summary["baselines"].get("constant")
    if baseline and summary["intervals"]["accuracy"][0] <= (baseline["accuracy"] or 0):
        found.append("The accuracy is not surely above that of always naming the commonest class.")
    if (error := summary["fidelity"]["relative_error"] or 0) > _FAR:
        found.append(f"The heat maps are {percent(error)} from those of pooled data. Rely only on their broad regions.")
    recalls = {name: group["metrics"].get("recall") for name, group in summary["by_class"].items()}
    if weak := [f"“{name}”" for name, recall in recalls.items() if recall is not None and recall < _WEAK]:
        named = listed(weak) if len(weak) <= 5 else f"{len(weak)} classes"
        found.append(f"The model finds fewer than half of the images of {named}.")
    return found


def maps_page(summary: Summary, pixels: Array, maps: Maps) -> Page:
    """Return the page that `fedlens explain --report` draws of a site's own images."""
    return Page(
        "What drives each prediction",
        chapters.subtitle(summary),
        [f"This page shows {min(len(pixels), 64)} of {len(pixels):,} images. {chapters.fidelity_sentence(summary)}"],
        [Chapter("Heat maps", heat_maps(summary["classes"], pixels[:64], maps))],
        warnings=["It shows real images. Keep it wherever their files may be kept."],
    )


def heat_maps(classes: Sequence[str], pixels: Array, maps: Maps, true: Array | None = None) -> list[Plot]:
    heat = [heat_map(image, values) for image, values in zip(pixels, maps.values, strict=False)]
    titles = [short(classes[label], 14) for label in maps.classes[: len(pixels)]]
    for number, label in enumerate(() if true is None else true):
        titles[number] += "" if label == maps.classes[number] else f"\n(is {short(classes[label], 10)})"
    plots = []
    for row in slices(len(pixels), 8):
        caption = f"{_READING} Their sampling error is {percent(maps.relative_errors[: len(pixels)][row].mean())}."
        plots.append(sheet({"image": pixels[row], "heat map": heat[row]}, caption, titles[row]))
    return plots


def _performance(summary: Summary, sums: Arrays) -> Chapter:
    blocks: list[Block] = []
    if summary["metrics"]:
        least, overall = summary["privacy"]["min_group"], chapters.overall_group(summary)
        baseline = GroupMetrics(rows=overall["rows"], metrics=summary["baselines"]["constant"], intervals={})
        blocks = [
            "Metrics with 95% intervals, on images that neither trained the model nor chose its round.",
            chapters.metrics_grid("Model", {"This model": overall, "The commonest class": baseline}, _SHOWN, "image"),
            ranking_plots(sums["scores"], summary["classes"], least) + calibration_plot(sums["scores"], least),
        ]
        if len(summary["classes"]) == 2:
            blocks[0] = f"{blocks[0]} Precision and recall are of the class “{summary['classes'][1]}”."
            blocks.append(chapters.metrics_grid("Calibration", {"This model": overall}, _CALIBRATION, "image"))
        blocks.append(chapters.metrics_grid("Class", summary["by_class"], ("recall", "precision", "auroc"), "image"))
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

"""A site's own copy of the image job's result, with heat maps of its own images."""

import numpy as np

from fedlens.data import TEST, VALIDATION
from fedlens.evaluation.metrics import relative_error
from fedlens.explain.expected_gradients import expected_gradients
from fedlens.federation import Site, step
from fedlens.files import Files
from fedlens.images.audit import ImageAudit, own_maps
from fedlens.images.networks import Classifier
from fedlens.images.result import ImageCard, read_background
from fedlens.images.scores import held_out, own_image_metrics
from fedlens.images.site_images import image_part, scaled
from fedlens.report.page import Block, Grid
from fedlens.report.words import percent
from fedlens.results.delivery import DELIVERY, store_copy

_SHOWN, _ON_BACKBONE = 8, 4  # images that are explained, of which a quarter are not errors
_LISTED = 20


@step(DELIVERY)
def keep_image_result(site: Site, *, model: Classifier, audit: ImageAudit, samples: int, files: Files) -> None:
    error = relative_error(own_maps(site, model, audit.probes, audit.fraction), audit.pooled)
    store_copy(site, files, own_image_metrics(site, model), error, _own_images(site, model, samples, files))


def _own_images(site: Site, model: Classifier, samples: int, files: Files) -> list[Block]:
    from fedlens.images.report import heat_maps

    part = TEST if len(image_part(site, model.plan, TEST)) else VALIDATION
    images = image_part(site, model.plan, part)
    rows = held_out(site, model, part)
    classes = model.plan.classes
    if not len(images):
        return []
    probabilities = rows.target.predictions(rows.margins)
    order = np.argsort(probabilities[np.arange(len(images)), rows.y], kind="stable")
    wrong = probabilities.argmax(axis=1)[order] != rows.y[order]
    errors, right = order[wrong], order[~wrong]
    count = _ON_BACKBONE if model.kind == "backbone" else _SHOWN
    shown = np.append(errors[: count * 3 // 4], site.rng.permutation(right))[:count]
    pixels, (background, logits) = images.pixels.numpy()[shown], read_background(files)
    network, seed = model.network_at(site), ImageCard.read(files).seed
    maps = expected_gradients(network, scaled(pixels), scaled(background), samples, seed, at_background=logits)
    listed = [
        [
            images.names[row],
            classes[rows.y[row]],
            classes[probabilities[row].argmax()],
            percent(probabilities[row].max()),
        ]
        for row in errors[:_LISTED]
    ]
    return [
        f"The model gets {len(errors):,} of this site's {len(images):,} held-out images wrong. The maps show its "
        "worst errors first, and then images that it gets right. They are real images, so keep this copy where their "
        "files may be kept.",
        heat_maps(classes, pixels, maps, rows.y[shown]),
        *([Grid(["Worst errors", "Class", "Predicted", "Probability"], listed, 3)] if listed else []),
    ]

"""FedAvg's site steps for an image classifier, and its scores."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedlens import hardware
from fedlens.arrays import Array, Arrays, slices
from fedlens.data import TEST, TRAIN, VALIDATION, count_people
from fedlens.data.score_cells import SCORE_CELLS, ScoredRows, score_cells
from fedlens.data.score_sums import class_sums
from fedlens.evaluation.held_out import gather_scores
from fedlens.evaluation.intervals import flat_metrics, group_metrics
from fedlens.evaluation.metrics import Metrics
from fedlens.explain.expected_gradients import logits_of
from fedlens.federation import (
    COUNTS,
    WEIGHTS,
    Blurred,
    Call,
    Federation,
    Figures,
    Site,
    Sum,
    Update,
    stage,
    stage_cache,
    step,
)
from fedlens.images.networks import Classifier
from fedlens.images.reading import Images
from fedlens.images.site_images import ImagePlan, image_part, scaled
from fedlens.learning import (
    BY_ROWS,
    Components,
    LocalTraining,
    Trained,
    TrainingSettings,
    as_update,
    drawn_rows,
    train_locally,
)
from fedlens.learning.fedavg import VALIDATION_CELLS, fedavg, validation_answer, validation_means
from fedlens.learning.lone_rows import watching
from fedlens.results.summary import Scores

_PSEUDO_COUNT = 0.1  # images, so that a class that a site lacks has a finite shift


def image_logits(network: nn.Module, pixels: Tensor | Array, classes: int) -> Array:
    blocks = [logits_of(network, scaled(pixels[some])).cpu() for some in slices(len(pixels), 4096)]
    return torch.cat(blocks).double().numpy() if blocks else np.zeros((0, classes))


@stage_cache
def _logits_of_part(site: Site, model: Classifier, part: int) -> tuple[Array, Array, Array]:
    """Return the logits, the classes and the persons of a part's images."""
    images = image_part(site, model.plan, part)
    logits = image_logits(model.network_at(site), images.pixels, len(model.plan.classes))
    return logits, images.y.cpu().numpy(), images.persons


@step("counts of training images by class", {"counts": Blurred("classes")}, COUNTS)
def class_counts(site: Site, *, plan: ImagePlan) -> Sum:
    images = image_part(site, plan, TRAIN)
    return Sum({"counts": images.by_class}, images.people)


@step("the change of the classifier's weights after training, times the number of images", ring=WEIGHTS)
def classifier_update(site: Site, *, model: Classifier, local: LocalTraining, shares: Array | None) -> Update:
    """With the federation's class `shares`, logits are shifted by how this site's differ (Menon et al. 2021).

    The site then has no reason to unlearn the classes that it lacks.
    """
    network, images = model.network_at(site), image_part(site, model.plan, TRAIN)
    own = (images.by_class + _PSEUDO_COUNT) / images.people
    shift = hardware.tensor(np.zeros_like(own) if shares is None else np.log(own / shares)).float()

    def loss(batch: Tensor) -> Tensor:
        return cross_entropy(network(scaled(images.pixels[batch])) + shift, images.y[batch])

    with watching(network, measure=local.optimiser == "sgd") as watch:
        steps = train_locally(network, loss, len(images), local, site.rng, watch.stepped)
    effort = watch.effort(steps, count_people(images.persons[drawn_rows(steps)]))
    return as_update(network, model.weights, effort, images.people, {BY_ROWS: len(images)})


@step("the loss and the number of right answers on validation images", VALIDATION_CELLS)
def image_validation(site: Site, *, model: Classifier) -> Sum:
    logits, y, persons = _logits_of_part(site, model, VALIDATION)
    return validation_answer(model.target.validation_sums(logits, y), count_people(persons))


@step("counts of outcomes on test images, and of the images above a few scores", SCORE_CELLS, COUNTS)
def image_scores(site: Site, *, model: Classifier, edges: Array | None) -> Sum:
    logits, y, persons = _logits_of_part(site, model, TEST)
    return score_cells(ScoredRows.of_classes(logits, y), persons, edges)


def own_image_metrics(site: Site, model: Classifier) -> Metrics:
    logits, y, _ = _logits_of_part(site, model, TEST)
    sizes = {"train_rows": len(image_part(site, model.plan, TRAIN)), "test_rows": len(y)}
    return {**sizes, **flat_metrics(group_metrics(class_sums(logits, y)))}


@step("this site's own image counts and metrics, only if its policy has site_figures")
def image_figures(site: Site, *, model: Classifier) -> Figures:
    return Figures(own_image_metrics(site, model), image_part(site, model.plan, TEST).people)


@stage("training", [class_counts, classifier_update, image_validation], title="Training the classifier")
def train_classifier(
    federation: Federation, components: Components, *, start: Classifier, settings: TrainingSettings, balance: bool
) -> Trained[Classifier]:
    shares = None
    if balance:
        counts = federation.sum(class_counts(plan=start.plan))["counts"].clip(federation.min_group)
        shares = counts / counts.sum()

    def update(model: Classifier, pace: float) -> Call:
        return classifier_update(model=model, local=settings.local(pace=pace), shares=shares)

    def validate(model: Classifier, _kept: Arrays) -> dict[str, float]:
        return validation_means(federation.sum(image_validation(model=model), training=True))

    start = start.initialised(components.network, federation.seed)
    return fedavg(federation, start, settings, components.aggregator, update=update, validate=validate)


def image_sums(network: nn.Module, plan: ImagePlan, images: Images) -> Arrays:
    pixels, y = plan.labelled(images)
    return class_sums(image_logits(network, pixels, len(plan.classes)), y)


@stage("scores", [image_scores, image_figures], title="Scoring")
def score_classifier(federation: Federation, network: nn.Module, *, model: Classifier, test: Images | None) -> Scores:
    if test:
        return Scores(sums := image_sums(network, model.plan, test), group_metrics(sums))
    (found,) = gather_scores(federation, lambda edges: image_scores(model=model, edges=edges))
    return Scores(
        found.sums, group_metrics(found.sums, noisy=found.noisy), federation.figures(image_figures(model=model))
    )

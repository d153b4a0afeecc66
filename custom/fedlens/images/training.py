"""FedAvg's site steps for an image classifier, and its scores."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedlens import hardware
from fedlens.arrays import Array, Arrays, slices
from fedlens.data import TEST, TRAIN, VALIDATION
from fedlens.data.score_sums import class_sums
from fedlens.evaluation.intervals import flat_metrics, group_metrics
from fedlens.evaluation.metrics import Metrics
from fedlens.explain.expected_gradients import logits_of
from fedlens.federation import COUNTS, WEIGHTS, Call, Federation, Figures, Site, Sum, Update, stage, step
from fedlens.images.networks import Classifier
from fedlens.images.reading import Images
from fedlens.images.site_images import ImagePlan, image_part, scaled
from fedlens.learning import BY_ROWS, Components, LocalTraining, Trained, TrainingSettings, change_since, train_locally
from fedlens.learning.fedavg import fedavg, validation_means
from fedlens.results.summary import Scores

_PSEUDO_COUNT = 0.1  # images, so that a class that a site lacks has a finite shift


def image_logits(network: nn.Module, pixels: Tensor | Array, classes: int) -> Array:
    blocks = [logits_of(network, scaled(pixels[some])).cpu() for some in slices(len(pixels), 4096)]
    return torch.cat(blocks).double().numpy() if blocks else np.zeros((0, classes))


def _logits_of_part(site: Site, model: Classifier, part: int) -> tuple[Array, Array, int]:
    """Return the logits and the classes of a part's images, and the number of people."""
    images = image_part(site, model.plan, part)
    logits = image_logits(model.network_at(site), images.pixels, len(model.plan.classes))
    return logits, images.y.cpu().numpy(), images.people


@step("counts of training images by class", {"counts": "classes"}, COUNTS)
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

    steps = train_locally(network, loss, len(images), local, site.rng)
    return Update(change_since(network, model.weights), images.people, {BY_ROWS: len(images)}, steps)


@step("the loss and the number of right answers on validation images", {"rows": "", "loss": "", "right": ""})
def image_validation(site: Site, *, model: Classifier) -> Sum:
    logits, y, people = _logits_of_part(site, model, VALIDATION)
    return Sum(model.target.validation_sums(logits, y), people)


@step(
    "the confusion matrix and histograms of scores on test images",
    {"confusion": "classes classes", "scores": "classes 2 bins"},
    COUNTS,
)
def image_scores(site: Site, *, model: Classifier) -> Sum:
    logits, y, people = _logits_of_part(site, model, TEST)
    return Sum(class_sums(logits, y), people)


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
    sums = image_sums(network, model.plan, test) if test else federation.sum(image_scores(model=model))
    return Scores(sums, group_metrics(sums), {} if test else federation.figures(image_figures(model=model)))

"""FedAvg's site steps for an image classifier, and its scores."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedlens.arrays import Array, Arrays, slices
from fedlens.config import Section
from fedlens.data.holdout import TEST, TRAIN, VALIDATION
from fedlens.data.schema import Target
from fedlens.data.site_images import ImagePlan, image_part, scaled
from fedlens.explain.expected_gradients import logits_of
from fedlens.federation.answers import Figures, Sum, Update
from fedlens.federation.federation import Federation
from fedlens.federation.protocols import Means
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.fedavg import BY_ROWS, Aggregator, Training, TrainingSettings, fedavg, validation_means
from fedlens.learning.figures import with_intervals
from fedlens.learning.image_networks import ClassifierKind, build_classifier
from fedlens.learning.local_training import LocalTraining, train_locally
from fedlens.learning.metrics import Metrics, class_sums
from fedlens.learning.networks import OwnNetwork, change_since, load_weights
from fedlens.privacy.ring import COUNTS, WEIGHTS


class Classifier(Section):
    plan: ImagePlan
    kind: ClassifierKind

    @property
    def target(self) -> Target:
        return Target(name="class", task="multiclass", classes=self.plan.classes)

    def build(self, own: OwnNetwork | None, seed: int = 0) -> nn.Module:
        return build_classifier(self.kind, self.plan.shape, len(self.plan.classes), own, seed)

    def at(self, site: Site, weights: Arrays) -> nn.Module:
        return load_weights(site.cached("network", self, lambda: self.build(site.network)), weights).eval()


def image_logits(network: nn.Module, pixels: Tensor | Array, classes: int) -> Array:
    blocks = [logits_of(network, scaled(pixels[some])).cpu() for some in slices(len(pixels), 4096)]
    return torch.cat(blocks).double().numpy() if blocks else np.zeros((0, classes))


def _sums(site: Site, classifier: Classifier, weights: Arrays, part: int) -> tuple[Array, Array, int]:
    images = image_part(site, classifier.plan, part)
    logits = image_logits(classifier.at(site, weights), images.pixels, len(classifier.plan.classes))
    return logits, images.y.cpu().numpy(), images.people


@step("counts of training images by class", {"counts": "classes"}, COUNTS)
def class_counts(site: Site, *, plan: ImagePlan) -> Sum:
    images = image_part(site, plan, TRAIN)
    return Sum({"counts": images.by_class}, images.people)


@step("the change of the classifier's weights after training, times the number of images", ring=WEIGHTS)
def classifier_update(
    site: Site, *, classifier: Classifier, weights: Arrays, local: LocalTraining, shares: Array | None
) -> Update:
    """With the federation's class `shares`, logits are shifted by how this site's differ (Menon et al. 2021).

    The site then has no reason to unlearn the classes that it lacks.
    """
    network, images = classifier.at(site, weights), image_part(site, classifier.plan, TRAIN)
    own = (images.by_class + 0.1) / images.people
    shift = torch.tensor(
        0 * own if shares is None else np.log(own / shares), dtype=torch.float32, device=images.y.device
    )

    def loss(batch: Tensor) -> Tensor:
        return cross_entropy(network(scaled(images.pixels[batch])) + shift, images.y[batch])

    steps = train_locally(network, loss, len(images), local, site.rng)
    return Update(change_since(network, weights), images.people, {BY_ROWS: len(images)}, steps)


@step("the loss and the number of right answers on validation images", {"rows": "", "loss": "", "right": ""})
def image_validation(site: Site, *, classifier: Classifier, weights: Arrays) -> Sum:
    logits, y, people = _sums(site, classifier, weights, VALIDATION)
    loss = cross_entropy(torch.from_numpy(logits), torch.from_numpy(y), reduction="sum").item()
    return Sum({"rows": len(y), "loss": loss, "right": np.sum(logits.argmax(axis=1) == y)}, people)


@step(
    "the confusion matrix and histograms of scores on test images",
    {"confusion": "classes classes", "scores": "classes 2 bins"},
    COUNTS,
)
def image_scores(site: Site, *, classifier: Classifier, weights: Arrays) -> Sum:
    logits, y, people = _sums(site, classifier, weights, TEST)
    return Sum(class_sums(logits, y), people)


def own_image_figures(site: Site, classifier: Classifier, weights: Arrays) -> Metrics:
    logits, y, _ = _sums(site, classifier, weights, TEST)
    sizes = {"train_rows": len(image_part(site, classifier.plan, TRAIN)), "test_rows": len(y)}
    return {**sizes, **with_intervals(classifier.target, class_sums(logits, y))}


@step("this site's own image counts and metrics, only if its policy has site_figures")
def image_figures(site: Site, *, classifier: Classifier, weights: Arrays) -> Figures:
    return Figures(own_image_figures(site, classifier, weights), image_part(site, classifier.plan, TEST).people)


def train_classifier(
    federation: Federation,
    classifier: Classifier,
    start: Arrays,
    settings: TrainingSettings,
    aggregator: Aggregator,
    balance: bool,
) -> Training:
    counts = (
        federation.sum(class_counts(plan=classifier.plan))["counts"].clip(federation.min_group) if balance else None
    )
    shares = None if counts is None else counts / counts.sum()

    def train(state: Training) -> Means:
        local = settings.local(pace=state.pace)
        return federation.average(
            classifier_update(classifier=classifier, weights=state.weights, local=local, shares=shares)
        )

    def validate(state: Training) -> dict[str, float]:
        sums = federation.sum(image_validation(classifier=classifier, weights=state.weights), training=True)
        return validation_means(sums, classified=True)

    return fedavg(federation, start, train, validate, settings, aggregator)

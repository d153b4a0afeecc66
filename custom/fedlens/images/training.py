"""FedAvg's site steps for an image classifier."""

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedlens import hardware
from fedlens.arrays import Array, Arrays
from fedlens.data import TRAIN, VALIDATION, count_people
from fedlens.federation import (
    COUNTS,
    WEIGHTS,
    Blurred,
    Call,
    Federation,
    Site,
    Sum,
    Update,
    stage,
    step,
)
from fedlens.images.networks import Classifier
from fedlens.images.site_images import ImagePlan, image_part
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

_PSEUDO_COUNT = 0.1  # images, so that a class that a site lacks has a finite shift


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
    own = (images.by_class + _PSEUDO_COUNT) / images.by_class.sum()
    shift = hardware.tensor(np.zeros_like(own) if shares is None else np.log(own / shares)).float()

    def loss(batch: Tensor) -> Tensor:
        return cross_entropy(network(images.batch(batch)) + shift, images.y[batch])

    with watching(network, measure=local.optimiser == "sgd") as watch:
        steps = train_locally(network, loss, len(images), local, site.rng, watch.stepped)
    effort = watch.effort(steps, count_people(images.persons[drawn_rows(steps)]))
    return as_update(network, model.weights, effort, images.people, {BY_ROWS: len(images)})


@step("the loss and the number of right answers on validation images", VALIDATION_CELLS)
def image_validation(site: Site, *, model: Classifier) -> Sum:
    images = image_part(site, model.plan, VALIDATION)
    logits = model.logits_at(site, VALIDATION).reshape(len(images), len(model.plan.classes))
    return validation_answer(model.target.validation_sums(logits, images.y.cpu().numpy()), images.people)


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
    trained = fedavg(federation, start, settings, components.aggregator, update=update, validate=validate)
    if start.kind == "backbone" and trained.history and (before := validate(start, {})):
        best = trained.history[trained.best_round - 1]["validation_loss"]
        if before["validation_loss"] <= best:
            federation.progress.note("Tuning did not lower the validation loss, so the backbone is kept as it was.")
            return Trained(start, 0, trained.history)
    return trained

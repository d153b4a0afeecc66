"""The head on a backbone, from three sums: linear discriminant analysis with a ridge, as in Fed3R (Fanì et al. 2024).

It needs no rounds, and sites that hold different classes do not pull against each other. The covariance of few
people's features would give those features away, so it is summed in far fewer directions than there are people.
"""

import numpy as np

from fedlens.arrays import Array, seeded
from fedlens.data import TRAIN, VALIDATION
from fedlens.data.holdout import rows_per_person
from fedlens.evaluation.calibration import calibration_terms
from fedlens.federation import Blurred, Federation, Measured, Site, Sizes, Sum, stage, step
from fedlens.images.pretrained import Pretrained, part_features
from fedlens.images.site_images import ImagePlan, image_part
from fedlens.privacy.cells import one_persons_part

_MOST_DIRECTIONS = 1024
_PENALTIES = np.geomspace(0.01, 10, 7)  # times the mean variance
_SCALES = np.geomspace(1 / 16, 4, 13)  # of the logits
_UNVALIDATED = 4, 6  # the positions in those that are taken without validation images


def _by_person(values: Array, persons: Array) -> Array:
    """Add up each person's rows."""
    owners = np.unique(persons, return_inverse=True)[1]
    totals = np.zeros((owners.max(initial=-1) + 1, values.shape[1]))
    np.add.at(totals, owners, values)
    return totals


@step(
    "for each class, the sum of the backbone's features of the training images",
    {"total": Measured("classes features"), "rows": Blurred("classes")},
)
def class_features(site: Site, *, plan: ImagePlan) -> Sum:
    images, features = image_part(site, plan, TRAIN), part_features(site, plan, TRAIN)
    members = [images.y.cpu().numpy() == label for label in range(len(plan.classes))]
    parts = [_by_person(features[some], images.persons[some]) for some in members]
    sums = {"total": [part.sum(axis=0) for part in parts], "rows": np.sum(members, axis=1)}
    each = [rows_per_person(images.persons[some]) for some in members]
    return Sum(sums, images.by_class, {"total": np.array(list(map(one_persons_part, parts))), "rows": np.array(each)})


@step("sums of products of the backbone's features about their class's mean", {"products": Measured("left right")})
def feature_products(site: Site, *, plan: ImagePlan, means: Array, right: Array, both_sides: bool) -> Sum:
    """The features are taken along the directions `right`, on one side of each product or on both."""
    images = image_part(site, plan, TRAIN)
    centred = part_features(site, plan, TRAIN) - means.astype(np.float32)[images.y.cpu().numpy()]
    along = centred @ right.astype(np.float32)
    left = along if both_sides else centred
    sizes = (np.sqrt(np.square(side).mean(axis=0)) for side in (left, along))
    one_person = np.outer(*sizes) * rows_per_person(images.persons)
    return Sum({"products": left.T @ along}, images.people, {"products": one_person})


@step(
    "the squared errors of a few heads on validation images",
    {"errors": Measured("heads scales"), "rows": Sizes()},
)
def head_errors(site: Site, *, model: Pretrained, weights: Array, biases: Array, priors: Array) -> Sum:
    images, errors = image_part(site, model.plan, VALIDATION), []
    features = part_features(site, model.plan, VALIDATION).reshape(len(images), weights.shape[2])
    y = images.y.cpu().numpy()
    for weight, bias in zip(weights, biases, strict=True):
        logits = features @ weight.T + bias
        errors += [calibration_terms(model.target.predictions(scale * logits + priors), y)[:, 0] for scale in _SCALES]
    parts = _by_person(np.column_stack(errors), images.persons)
    shape = (len(weights), len(_SCALES))
    sums = {"errors": parts.sum(axis=0).reshape(shape), "rows": len(images)}
    return Sum(sums, images.people, {"errors": one_persons_part(parts).reshape(shape)})


@stage("head", [class_features, feature_products, head_errors], title="Computing the features, and fitting the head")
def fit_head(federation: Federation, *, plan: ImagePlan, people: int, backbone: str) -> Pretrained:
    """`backbone` is its digest, which keys the journal."""
    from scipy.ndimage import gaussian_filter

    sums = federation.sum(class_features(plan=plan))
    # A class that every site has withheld is never predicted.
    rows = np.where(sums["rows"] >= federation.min_group / 2, sums["rows"], 0)
    centre = sums["total"].sum(axis=0) / rows.sum()
    means = np.where(rows[:, None] > 0, sums["total"] / np.maximum(rows, 1)[:, None], centre)
    basis = _directions(federation, plan, means, centre, people // federation.min_group)
    products = federation.sum(feature_products(plan=plan, means=means, right=basis, both_sides=True))["products"]
    variances, axes = np.linalg.eigh((products + products.T) / (2 * rows.sum()))
    variances, axes = variances.clip(0), basis @ axes
    floors = _PENALTIES * max(variances.sum() / len(centre), 1e-12)
    weights = np.stack([(means - centre) @ axes / (variances + floor) @ axes.T for floor in floors])
    biases = -np.sum(weights * (means + centre) / 2, axis=2)
    priors = np.log(rows / rows.sum() + 1e-9)
    model = Pretrained(plan=plan)
    tried = federation.sum(head_errors(model=model, weights=weights, biases=biases, priors=priors))
    # Neighbours are alike, so smoothing takes out most of the blur.
    errors = gaussian_filter(tried["errors"], 0.7, mode="nearest")
    head, scale = np.unravel_index(errors.argmin(), errors.shape) if tried["rows"] else _UNVALIDATED
    weight, bias = _SCALES[scale] * weights[head], _SCALES[scale] * biases[head] + priors
    return model.with_weights({"head.weight": weight.astype(np.float32), "head.bias": bias.astype(np.float32)})


def _directions(federation: Federation, plan: ImagePlan, means: Array, centre: Array, most: int) -> Array:
    """Return an orthonormal basis of the differences between the classes, and of about the `most` widest directions."""
    count = min(most, len(centre), _MOST_DIRECTIONS)
    random = seeded("directions", federation.seed).normal(size=(len(centre), count))
    random[:, : len(means)] = (means - centre).T[:, :count]
    sketch = federation.sum(feature_products(plan=plan, means=means, right=random, both_sides=False))["products"]
    widest = np.linalg.svd(sketch / np.linalg.norm(random, axis=0).clip(1e-12), full_matrices=False)[0]
    return np.asarray(np.linalg.qr(np.column_stack([widest, (means - centre).T]))[0])

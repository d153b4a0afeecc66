"""The Fréchet distance between synthetic images and the sites' own, in the classifier's features, from sums."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedlens.arrays import Array
from fedlens.data import TRAIN
from fedlens.explain.expected_gradients import logits_of
from fedlens.federation import Federation, Site, Sum, stage, step
from fedlens.images.networks import Classifier
from fedlens.images.site_images import image_part, scaled

_MOST_IMAGES = 2000  # at a site


def features_of(network: nn.Module, pixels: Tensor | Array) -> Array:
    """The last hidden layer; of a network of the user's own without a `features` method, the logits."""
    return logits_of(getattr(network, "features", network), scaled(pixels)).flatten(1).double().cpu().numpy()


@step("sums and products of the classifier's features of training images", {"first": "a", "second": "a a", "rows": ""})
def feature_moments(site: Site, *, model: Classifier) -> Sum:
    images = image_part(site, model.plan, TRAIN)
    sample = torch.from_numpy(site.rng.permutation(len(images))[:_MOST_IMAGES])
    features, factor = features_of(model.network_at(site), images.pixels[sample]), len(images) / len(sample)
    sums = {"first": factor * features.sum(axis=0), "second": factor * features.T @ features, "rows": len(images)}
    return Sum(sums, images.people)


def frechet_distance(mean: Array, covariance: Array, features: Array) -> float:
    values, vectors = np.linalg.eigh(covariance)
    root, other = vectors * np.sqrt(values.clip(0)) @ vectors.T, np.cov(features, rowvar=False, bias=True)
    overlap = np.sqrt(np.linalg.eigvalsh(root @ other @ root).clip(0)).sum()
    return float(np.square(mean - features.mean(axis=0)).sum() + np.trace(covariance + other) - 2 * overlap)


@dataclass(frozen=True)
class RealFeatures:
    """The mean and the covariance of the classifier's features of the sites' images."""

    mean: Array
    covariance: Array

    def distance(self, network: nn.Module, pixels: Array) -> float:
        return frechet_distance(self.mean, self.covariance, features_of(network, pixels))


@stage("features", [feature_moments])
def measure_features(federation: Federation, *, model: Classifier) -> RealFeatures:
    sums = federation.sum(feature_moments(model=model))
    mean = sums["first"] / sums["rows"]
    return RealFeatures(mean, sums["second"] / sums["rows"] - np.outer(mean, mean))

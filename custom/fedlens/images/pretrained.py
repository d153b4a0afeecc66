"""A classifier on a backbone. Its own weights are the head and the blocks that are tuned; the rest travels once."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from fedlens import hardware
from fedlens.arrays import Array
from fedlens.data import TRAIN
from fedlens.errors import FedlensError, Refusal
from fedlens.federation import Site, site_cache, step
from fedlens.files import Files
from fedlens.images.backbone import Backbone, Features
from fedlens.images.networks import Classifier, ClassifierKind, in_blocks
from fedlens.images.site_images import ImagePlan, image_part
from fedlens.learning import OwnNetwork
from fedlens.learning.networks import build_seeded, load_weights


class Headed(nn.Module):
    def __init__(self, features: Features, classes: int, tuned: int) -> None:
        super().__init__()
        if tuned > len(blocks := features.blocks()):
            raise FedlensError(f"The backbone has {len(blocks)} blocks. Lower network.tune.")
        self._features = (features.to(hardware.device()),)  # in a tuple, so that it is no part of the state
        self.values_in_use = features.values_in_use
        self.tuned = nn.ModuleList(blocks[len(blocks) - tuned :]).requires_grad_()
        self.head = nn.Linear(features(torch.zeros(1, 3, 32, 32, device=hardware.device())).shape[1], classes)

    def train(self, mode: bool = True) -> "Headed":
        """The backbone always runs as in use, with the statistics that it came with."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self._features[0](images))
        return logits


class Pretrained(Classifier):
    """Where others take the job's own network, this takes the backbone's `Features`."""

    family: str = "pretrained image classifier"
    kind: ClassifierKind = "backbone"
    tuned: int = 0  # blocks

    def build(self, own: OwnNetwork | None) -> nn.Module:
        return Headed(cast(Features, own), len(self.plan.classes), self.tuned)

    def network_at(self, site: Site) -> nn.Module:
        return load_weights(_site_network(site, self.with_weights({})), self.weights)

    def logits_at(self, site: Site, part: int) -> Array:
        if self.tuned:
            return super().logits_at(site, part)
        weight = self.weights["head.weight"]
        features = part_features(site, self.plan, part).reshape(-1, weight.shape[1])
        return np.asarray(features @ weight.T + self.weights["head.bias"], np.float64)

    def features_at(self, site: Site, rows: Array) -> Array:
        """They are the logits, as for any network without a `features` method."""
        return super().features_at(site, rows) if self.tuned else self.logits_at(site, TRAIN)[rows]


@step("nothing: the site receives the backbone")
def receive_backbone(site: Site, *, files: Files) -> None:
    site.public = Features(Backbone.read(files))


def _site_features(site: Site) -> Features:
    if not isinstance(site.public, Features):
        raise Refusal("protocol", "a step before the backbone")
    return site.public


@site_cache
def _site_network(site: Site, model: Pretrained) -> nn.Module:
    return build_seeded(lambda: model.build(_site_features(site)))


def part_features(site: Site, plan: ImagePlan, part: int) -> Array:
    """Return the backbone's features of a part's images, which are computed once."""
    known = _known_features(site, plan)
    if part not in known:
        features = _site_features(site).to(hardware.device())
        known[part] = in_blocks(features, image_part(site, plan, part).pixels).astype(np.float32)
    return known[part]


@site_cache
def _known_features(_site: Site, _plan: ImagePlan) -> dict[int, Array]:
    return {}

"""The swappable components of a job."""

from dataclasses import dataclass

from fedlens.explain.explainers import Explainers
from fedlens.learning.fedavg import Aggregator
from fedlens.learning.networks import OwnNetwork


@dataclass(frozen=True)
class Components:
    """Under NVFLARE each is a component of the server's config."""

    aggregator: Aggregator
    explainer: Explainers
    network: OwnNetwork | None = None

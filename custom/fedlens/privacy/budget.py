"""How a job divides its privacy budget among its stages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from fedlens.config import Section
from fedlens.privacy.ledger import allowance
from fedlens.privacy.policy import Promise, Reads


class PrivacySettings(Section):
    epsilon: float | None = Field(None, gt=0, le=100, description="The whole job's ε; null for no privacy noise.")
    delta: float = Field(1e-5, gt=0, le=0.01, description="The whole job's δ.")
    unit: Literal["record", "site"] = Field(
        "record", description="What is protected. A record is one row, or one person if data.group is set."
    )
    clip: float = Field(1.0, gt=0, description="The norm to which a row's gradient, or a site's update, is clipped.")
    learning_rate: float | None = Field(None, gt=0, description="Of private training; by default set by the noise.")
    audit: float = Field(0.0, ge=0, le=0.2, description="The share of the budget for the fidelity audit.")

    def promise(self, grouped: bool) -> Promise | None:
        if self.epsilon is None:
            return None
        return Promise(
            epsilon=self.epsilon, delta=self.delta, unit="person" if grouped and self.unit == "record" else self.unit
        )


@dataclass(frozen=True)
class Share:
    """One use of the budget. It gets what it asks for within these bounds, or else the most that is left for it."""

    name: str
    least: float = 0.0
    most: float = 1.0
    per_column: float = 0.0
    reads: Reads = "all"


TYPES = Share("types", least=0.015, most=0.08, per_column=0.005)
CATEGORIES = Share("categories", most=0.15, per_column=0.05)
COUNTS_SHARE = Share("counts", per_column=0.02)
SCALING = Share("scaling", least=0.05, most=0.4)
TRAINING = Share("training", reads="train")
SCORES = Share("metrics", reads="test")
SKETCH = Share("background", reads="train")
AUDIT = Share("audit", reads="train")

_ORDER = (TYPES, CATEGORIES, COUNTS_SHARE, SCALING, TRAINING, SCORES, SKETCH, AUDIT)
_KEPT_FOR_TRAINING, _KEPT_FOR_SKETCH = 0.3, 0.08  # the audit's share comes out of training's


class Accountant:
    """The server's books under differential privacy. The sites keep their own, and refuse a job that overspends."""

    def __init__(self, promise: Promise) -> None:
        self._by_record = promise.protection == "record"
        self._whole = allowance(promise, promise.risk)
        self._kept: dict[Share, float] = {}

    def keep_back(self, *, audit: float) -> None:
        """Hold back what the later stages need. Where whole sites are protected, only training releases anything."""
        if self._by_record:
            self._kept = {TRAINING: _KEPT_FOR_TRAINING - audit, SKETCH: _KEPT_FOR_SKETCH, AUDIT: audit}

    def grant(self, share: Share, wanted: float, granted: Mapping[str, float]) -> float:
        """Return the part of the budget that `share` gets, beside those `granted` earlier, by name.

        Shares that read the training rows take nothing from those that read the test rows.
        """
        rivals = [other for other in _ORDER if {other.reads, share.reads} != {"train", "test"}]
        spent = sum(granted.get(other.name, 0.0) for other in rivals)
        later = sum(self._kept.get(other, 0.0) for other in rivals[rivals.index(share) + 1 :])
        return min(max(wanted, share.least), share.most, 1 - spent - later)

    def noise(self, part: float, releases: int) -> float:
        """Return the multiplier at which `releases` releases together spend this `part` of the budget."""
        return math.sqrt(releases / (part * self._whole))


def published_noise(epsilon: float, delta: float, rounds: int) -> float:
    """FedXAI-DP's σ (Table 4): the classic conversion of Rényi privacy at whole orders. Exact accounting needs less."""
    slack = {order: epsilon - math.log(1 / delta) / (order - 1) for order in range(2, 4097)}
    return min((math.sqrt(rounds * order / (2 * rest)) for order, rest in slack.items() if rest > 0), default=math.inf)

"""How a job divides its privacy budget among its stages."""

import math
from typing import Literal

from pydantic import Field

from fedlens.config import Section
from fedlens.privacy.ledger import allowance
from fedlens.privacy.policy import Promise


class PrivacySettings(Section):
    epsilon: float | None = Field(
        None, gt=0, le=100, description="The whole job's ε; null for no differential privacy."
    )
    delta: float = Field(1e-5, gt=0, le=0.01, description="The whole job's δ.")
    unit: Literal["record", "site"] = Field(
        "record", description="What is protected; with data.group, a record is a person."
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


class Spending:
    """Hands out noise multipliers. The sites keep their own books, and refuse a job that overspends."""

    def __init__(self, promise: Promise, sites: int) -> None:
        self.unit, self._sites = promise.unit, sites
        self.risk = 0.0 if promise.unit == "site" else promise.delta / 10  # for naming categories
        self._whole = allowance(promise, self.risk)
        self.shares: dict[str, float] = {}

    @property
    def left(self) -> float:
        return 1 - sum(self.shares.values())

    def take(self, stage: str, share: float, releases: int = 1) -> float:
        """The multiplier at which `releases` releases together spend `share` of the budget."""
        self.shares[stage] = self.shares.get(stage, 0.0) + share
        return math.sqrt(releases / (share * self._whole))

    def share_for(self, deviation: float, sensitivity: float) -> float:
        """The share at which one release's total has noise of this `deviation`."""
        return self._sites * (sensitivity / deviation) ** 2 / self._whole

    def in_total(self, noise: float, sensitivity: float = 1.0) -> float:
        """The deviation of a total's noise. Each site adds all of its own, and so relies on no other site."""
        return noise * sensitivity * math.sqrt(self._sites)


def published_noise(epsilon: float, delta: float, rounds: int) -> float:
    """FedXAI-DP's σ (Table 4): the classic conversion of Rényi privacy at whole orders. Exact accounting needs less."""
    slack = {order: epsilon - math.log(1 / delta) / (order - 1) for order in range(2, 4097)}
    return min((math.sqrt(rounds * order / (2 * rest)) for order, rest in slack.items() if rest > 0), default=math.inf)

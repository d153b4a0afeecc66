"""A site's lasting record of the privacy that each data set has spent."""

import fcntl
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedlens.errors import Refusal
from fedlens.files import append_line
from fedlens.privacy.noise import affordable_cost, epsilon_of
from fedlens.privacy.policy import Budget, Promise

_FORMAT = 1


@dataclass(frozen=True)
class Charge:
    dataset: str
    run: str
    step: str
    unit: str
    cost: float  # 1/σ², for one `unit`
    risk: float = 0.0  # the chance of naming one person's category

    @property
    def record_cost(self) -> float:
        """One changed record can move a site's clipped update across the whole ball, twice its radius."""
        return 4 * self.cost if self.unit == "site" else self.cost


def allowance(budget: Budget, risk: float) -> float:
    """Return the greatest cost within `budget` beside `risk`, which adds itself to δ and −ln(1 − risk) to ε."""
    return affordable_cost(budget.epsilon + math.log1p(-risk), budget.delta - risk) if risk < budget.delta else 0.0


def _epsilon(cost: float, risk: float, delta: float) -> float:
    return epsilon_of(cost, delta - risk) - math.log1p(-risk) if risk < delta else math.inf


def _exceeds(budget: Budget, cost: float, risk: float) -> bool:
    return cost > allowance(budget, risk) * (1 + 1e-9)


class Ledger:
    """One JSON line for each charge, on disk before its release. Jobs that run at once share it under a lock."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def charges(self, dataset: str) -> list[Charge]:
        if not self._path.exists():
            return []
        try:
            lines = [json.loads(line) for line in self._path.read_text("utf-8").splitlines()]
            if any(line["format"] != _FORMAT for line in lines):
                raise ValueError("it is of a newer format")
            return [Charge(**line["charge"]) for line in lines if line["charge"]["dataset"] == dataset]
        except (ValueError, KeyError, TypeError) as error:
            raise Refusal("ledger", detail=f"The privacy ledger {self._path} cannot be read: {error}.") from None

    def spent(self, dataset: str, delta: float) -> float:
        """Return the ε at `delta` of all jobs so far, for one record."""
        charges = self.charges(dataset)
        return _epsilon(sum(charge.record_cost for charge in charges), sum(charge.risk for charge in charges), delta)

    def check_room(self, dataset: str, run: str, promise: Promise, budget: Budget) -> None:
        """Refuse a job at its start that the budget would stop half-way."""
        others = [charge for charge in self.charges(dataset) if charge.run != run]
        whole_job = Charge(dataset, run, "", promise.unit, allowance(promise, 0.0))
        cost = sum(charge.record_cost for charge in [*others, whole_job])
        if _exceeds(budget, cost, sum(charge.risk for charge in others)):
            raise Refusal("budget")

    def charge(self, charge: Charge, promise: Promise, budget: Budget | None) -> float:
        """Record `charge` unless it breaks the job's promise or the site's budget. Returns the job's ε so far."""
        with self._locked():
            charges = [*self.charges(charge.dataset), charge]
            own = [entry for entry in charges if entry.run == charge.run]
            cost, risk = sum(entry.cost for entry in own), sum(entry.risk for entry in own)
            total = sum(entry.record_cost for entry in charges), sum(entry.risk for entry in charges)
            if _exceeds(promise, cost, risk) or (budget and _exceeds(budget, *total)):
                raise Refusal("budget")
            line = {"format": _FORMAT, "time": datetime.now(UTC).isoformat(), "charge": asdict(charge)}
            append_line(self._path, json.dumps(line), durable=True)
        return _epsilon(cost, risk, promise.delta)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

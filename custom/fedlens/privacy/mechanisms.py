"""How a site protects its answers. Having no differential privacy is one mechanism, and Gaussian noise another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedlens.arrays import Array, Arrays, Rng, pack, seeded, unpack
from fedlens.errors import Refusal
from fedlens.files import write_file
from fedlens.privacy.ledger import Charge, Ledger
from fedlens.privacy.noise import gaussian, naming_threshold
from fedlens.privacy.policy import Policy, Promise, Protection

LabelCounts = Mapping[str, Mapping[str, float]]
LogEntry = dict[str, Any]

_ANSWERS_KEPT = 4  # the server journals each total, so a resumed job asks again for the latest only


@dataclass(frozen=True)
class Request:
    step: str
    identity: str  # the same when a resumed job asks again
    noise: float  # the multiplier on the sensitivity
    sensitivity: float
    risk: float  # the chance that is allowed of naming one person's category


class Mechanism:
    """Without differential privacy: figures are exact, and those of small groups are withheld."""

    protection: Protection = "none"
    promise: Promise | None = None
    bounded = False
    """Whether each person must count once, and no single row may change how a file is read or make a step fail."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def admit(self) -> None:
        """Hold the job against the site's policy before any row is read."""
        if self._policy.require_dp or self._policy.budget:
            raise Refusal("policy", "require_dp" if self._policy.require_dp else "budget")

    def generator(self, *address: str | int) -> Rng:
        return seeded(*address)

    def protect(self, request: Request, values: Mapping[str, Any]) -> tuple[Any, LogEntry]:
        """Return the values that may leave, and what the disclosure log adds about them."""
        return values, {}

    def protect_labels(self, request: Request, counts: LabelCounts) -> tuple[LabelCounts, LogEntry]:
        return counts, {}

    def withholds(self, people: int | Array) -> Array:
        return np.asarray(people) < self._policy.min_group

    def forget(self) -> None:
        """Delete what was kept for resuming the job."""


class Gaussian(Mechanism):
    """Differential privacy: the ledger is charged, and then noise is added in proportion to the sensitivity."""

    promise: Promise
    bounded = True

    def __init__(self, policy: Policy, promise: Promise, state: Path, dataset: str, run: str) -> None:
        super().__init__(policy)
        self.promise, self.protection, self._dataset, self._run = promise, promise.protection, dataset, run
        self._ledger, self._answers = Ledger(state / "ledger.jsonl"), state / "noised" / f"{run}.msgpack"

    def admit(self) -> None:
        if self._policy.budget:
            self._ledger.check_room(self._dataset, self._run, self.promise, self._policy.budget)

    def generator(self, *address: str | int) -> Rng:
        """Draws that the server could repeat would depend visibly on the rows' positions."""
        return np.random.default_rng()

    def protect(self, request: Request, values: Mapping[str, Any]) -> tuple[Any, LogEntry]:
        def add_noise(deviation: float) -> Arrays:
            return {name: np.asarray(value + gaussian(np.shape(value), deviation)) for name, value in values.items()}

        return self._release(replace(request, risk=0.0), add_noise)

    def protect_labels(self, request: Request, counts: LabelCounts) -> tuple[LabelCounts, LogEntry]:
        def common(column: Mapping[str, float], deviation: float) -> dict[str, float]:
            noised = np.fromiter(column.values(), float) + gaussian((len(column),), deviation)
            threshold = naming_threshold(deviation, len(counts), request.risk)
            return {label: count for label, count in zip(column, noised, strict=True) if count > threshold}

        if not 0 < request.risk < 1:
            raise Refusal("no_mechanism", request.step)
        return self._release(request, lambda deviation: {name: common(counts[name], deviation) for name in counts})

    def withholds(self, people: int | Array) -> Array:
        """Under noise a small group is safe, and withholding it would itself depend on one person."""
        return np.zeros(np.shape(people), bool)

    def forget(self) -> None:
        self._answers.unlink(missing_ok=True)

    def _release(self, request: Request, add_noise: Callable[[float], Any]) -> tuple[Any, LogEntry]:
        """A repeated request gets its old answer, and is not charged again."""
        if not (request.noise > 0 and request.sensitivity > 0):
            raise Refusal("no_mechanism", request.step)
        deviation = request.noise * request.sensitivity
        kept = unpack(self._answers.read_bytes()) if self._answers.exists() else {}
        resent = request.identity in kept
        if not resent:
            charge = Charge(self._dataset, self._run, request.step, self.promise.unit, request.noise**-2, request.risk)
            spent = self._ledger.charge(charge, self.promise, self._policy.budget)
            kept[request.identity] = add_noise(deviation), spent
            write_file(self._answers, pack(dict(list(kept.items())[-_ANSWERS_KEPT:])))
        noised, spent = kept[request.identity]
        return noised, {"noise": deviation, "epsilon_so_far": spent, "resent": resent}

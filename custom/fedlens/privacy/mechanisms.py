"""How a site protects its answers. Blurring is one mechanism, and the noise of differential privacy another."""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedlens.arrays import Array, Arrays, Rng, fingerprint, pack, seeded, unpack
from fedlens.errors import Refusal
from fedlens.files import days_since_change, sealed, unsealed, write_file
from fedlens.privacy.cells import Blurred, Exposure, Measured, Noised
from fedlens.privacy.ledger import Charge, Ledger, allowance
from fedlens.privacy.noise import naming_threshold, with_noise
from fedlens.privacy.policy import Policy, Promise, Protection, Reads

LabelCounts = Mapping[str, Mapping[str, float]]
LogEntry = dict[str, Any]

DISCLOSURES = "disclosures.jsonl"
_ANSWERS_KEPT = 4  # the server journals each total, so a resumed job asks again for the latest only
_ANSWER_DAYS = 30  # for which an unfinished run's are kept: longer than the server keeps its journal


@dataclass(frozen=True)
class Request:
    step: str
    address: tuple[str | int, ...]  # where the job is; the same when a resumed job asks again
    arguments: Mapping[str, Any]
    roster: Sequence[str]  # the sites in whose total the answer is hidden
    noise: float  # the multiplier on the sensitivity
    sensitivity: float
    reads: Reads


class Mechanism(ABC):
    protection: Protection = "none"
    promise: Promise | None = None
    bounded = False
    """Whether each person must count once, and no single row may change how a file is read or make a step fail."""
    trusted = 0
    """How many other sites' noise this site's guarantee counts on."""
    secret = ""
    """Seeds what a step draws alike in every call, and the server must not foresee."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @abstractmethod
    def admit(self) -> None:
        """Hold the job against the site's policy before any row is read."""

    @abstractmethod
    def generator(self, request: Request) -> Rng:
        """Return the source of a step's own draws, such as its batches."""

    @abstractmethod
    def protect(self, request: Request, values: Arrays, exposures: Mapping[str, Exposure]) -> tuple[Arrays, LogEntry]:
        """Return the values that may leave, and what the disclosure log adds about them."""

    def protect_labels(self, request: Request, counts: LabelCounts) -> tuple[LabelCounts, LogEntry]:
        return counts, {}

    def withholds(self, people: int | Array) -> Array:
        return np.asarray(people) < self._policy.min_group

    def lasting_blur(self, name: str, count: int) -> Array:
        """Return one person's blur for so many counts, alike in every call.

        A step adds it to a count that comes in many cells or rounds, over which the gate's own blur would average out.
        """
        return np.zeros(count)

    def close(self, *, finished: bool) -> None:  # noqa: B027
        """Let go of what the job held. If it has `finished`, also delete what was kept for resuming it."""


class Blur(Mechanism):
    """Without differential privacy: small groups are withheld, and about one person's contribution is added as noise.

    A `strength` of 0 is for a site's own look at its file, from which nothing leaves.
    """

    def __init__(self, policy: Policy, secret: str, strength: float = 1.0) -> None:
        super().__init__(policy)
        self.secret, self._strength = secret, strength

    def admit(self) -> None:
        if self._policy.require_dp or self._policy.budget:
            raise Refusal("policy", "require_dp" if self._policy.require_dp else "budget")

    def lasting_blur(self, name: str, count: int) -> Array:
        return self._strength * seeded(self.secret, "lasting", name).standard_normal(count)

    def generator(self, request: Request, purpose: str = "step") -> Rng:
        """A question that is asked again, in any job, gets the same answer, so the blur cannot be averaged away.

        A simulation goes by the address, since the last bits of the arguments differ with the number of threads.
        """
        if self._policy.seeded_blur:
            return seeded(self.secret, purpose, *request.address)
        return seeded(self.secret, purpose, fingerprint(request.step, request.arguments, list(request.roster)))

    def protect(self, request: Request, values: Arrays, exposures: Mapping[str, Exposure]) -> tuple[Arrays, LogEntry]:
        rng, safe, withheld = self.generator(request, "blur"), {}, 0
        for name, value in values.items():
            cells, one_person = exposures[name].cells, exposures[name].one_person
            if isinstance(cells, Noised):
                raise Refusal("undeclared", request.step)
            few = np.broadcast_to(self.withholds(exposures[name].people), value.shape)
            safe[name], withheld = np.where(few, 0.0, value), withheld + int(few.sum())
            if isinstance(cells, Blurred):  # also a site that withholds adds its share, on which the others count
                deviation = np.where(few, 1.0, one_person) * cells.by / math.sqrt(len(request.roster))
            elif isinstance(cells, Measured):
                deviation = np.where(few, 0.0, one_person)
            else:
                continue
            safe[name] = np.asarray(safe[name] + self._strength * deviation * rng.standard_normal(value.shape))
        return safe, {"withheld": withheld}


@dataclass(frozen=True)
class Account:
    """Where a site keeps its books, and what a job's charges are entered under."""

    state: Path
    run: str
    dataset: str
    aliases: Sequence[str]


class Gaussian(Mechanism):
    """Differential privacy: noise is added in proportion to the sensitivity, and the ledger is charged for it."""

    promise: Promise
    bounded = True

    def __init__(self, policy: Policy, promise: Promise, account: Account, trusted: int = 0) -> None:
        super().__init__(policy)
        self.promise = promise
        self.protection = promise.protection
        self.trusted = trusted
        self._account = account
        self._ledger = Ledger(account.state / "ledger.jsonl")
        self._answers = account.state / "noised" / f"{account.run}.msgpack"
        self._reservation: IO[str] | None = None

    def admit(self) -> None:
        if not 0 <= self.trusted <= self._policy.trusted_sites:
            raise Refusal("policy", "trusted_sites")
        self._ledger.check_complete(self._account.state / DISCLOSURES)
        if self._policy.budget:
            whole_job = self._charge("", allowance(self.promise, self.promise.risk), self.promise.risk)
            self._reservation = self._ledger.reserve(whole_job, self._policy.budget)
        for path in self._answers.parent.glob("*.msgpack"):
            if path != self._answers and days_since_change(path) > _ANSWER_DAYS:
                path.unlink(missing_ok=True)

    def generator(self, request: Request) -> Rng:
        """Draws that the server could repeat would depend visibly on the rows' positions."""
        return np.random.default_rng()

    def protect(self, request: Request, values: Arrays, exposures: Mapping[str, Exposure]) -> tuple[Arrays, LogEntry]:
        deviation = request.noise * request.sensitivity / math.sqrt(self.trusted + 1)

        def add_noise() -> Arrays:
            return {name: with_noise(value, deviation) for name, value in values.items()}

        noised, log = self._release(request, add_noise, risk=0.0)
        return noised, {"noise": deviation} | log

    def protect_labels(self, request: Request, counts: LabelCounts) -> tuple[LabelCounts, LogEntry]:
        """Labels leave by site, so no other site's noise can hide them."""
        deviation, risk = request.noise * request.sensitivity, self.promise.risk

        def common(column: Mapping[str, float]) -> dict[str, float]:
            noised = with_noise(np.fromiter(column.values(), float), deviation)
            threshold = naming_threshold(deviation, len(counts), risk)
            return {label: count for label, count in zip(column, noised, strict=True) if count > threshold}

        named, log = self._release(request, lambda: {name: common(counts[name]) for name in counts}, risk)
        return named, {"noise": deviation} | log

    def withholds(self, people: int | Array) -> Array:
        """Under noise a small group is safe, and withholding it would itself depend on one person."""
        return np.zeros(np.shape(people), bool)

    def close(self, *, finished: bool) -> None:
        if self._reservation:
            self._reservation.close()
        if finished:
            self._answers.unlink(missing_ok=True)

    def _release(self, request: Request, add_noise: Callable[[], Any], risk: float) -> tuple[Any, LogEntry]:
        """The noised answer is stored first and paid for second, and each only once for a place in the job.

        Wherever a crash or a full disk cuts in, the resumed job gets that answer, and it is charged once.
        """
        if not (request.noise > 0 and request.sensitivity > 0):
            raise Refusal("no_mechanism", request.step)
        try:
            kept = unpack(unsealed(self._answers.read_bytes())) if self._answers.exists() else {}
        except ValueError:
            raise Refusal("stored_answer", detail=f"The stored answer {self._answers} is damaged.") from None
        if (place := fingerprint(request.address)) not in kept:
            kept[place] = add_noise(), secrets.token_hex(8)
            write_file(self._answers, sealed(pack(dict(list(kept.items())[-_ANSWERS_KEPT:]))))
        noised, draw = kept[place]
        charge = self._charge(request.step, request.noise**-2, risk, request.reads, draw)
        spent, resent = self._ledger.charge(charge, self.promise, self._policy.budget)
        return noised, {"epsilon_so_far": spent, "resent": resent}

    def _charge(self, step: str, cost: float, risk: float, reads: Reads = "all", draw: str = "") -> Charge:
        account = self._account
        return Charge(account.dataset, account.run, step, self.promise.unit, cost, risk, reads, draw, account.aliases)

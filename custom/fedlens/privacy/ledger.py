"""A site's lasting record of the privacy that each data set has spent, and of what running jobs may still spend."""

import fcntl
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from fedlens.errors import Refusal
from fedlens.files import append_line
from fedlens.privacy.noise import affordable_cost, epsilon_of
from fedlens.privacy.policy import Budget, Promise, Reads

_FORMAT = 2  # a charge of format 1 lacks the last three fields


@dataclass(frozen=True)
class Charge:
    dataset: str
    run: str
    step: str
    unit: str
    cost: float  # 1/σ², for one `unit`
    risk: float = 0.0  # the chance of naming one person's category
    reads: Reads = "all"
    draw: str = ""  # names the noise that is paid for, so that sending it again is free
    aliases: Sequence[str] = ()  # what else the data set is known by: other names, its path and its digest


def allowance(budget: Budget, risk: float) -> float:
    """Return the greatest cost within `budget` beside `risk`, which adds itself to δ and −ln(1 − risk) to ε."""
    return affordable_cost(budget.epsilon + math.log1p(-risk), budget.delta - risk) if risk < budget.delta else 0.0


def _epsilon(cost: float, risk: float, delta: float) -> float:
    return epsilon_of(cost, delta - risk) - math.log1p(-risk) if risk < delta else math.inf


def _exceeds(budget: Budget, cost: float, risk: float) -> bool:
    return cost > allowance(budget, risk) * (1 + 1e-9)


def _of_one_run(charges: Sequence[Charge]) -> tuple[float, float]:
    """Return the cost and the risk. A run has one hold-out, so its training and test rows compose in parallel."""
    costs = {reads: sum(one.cost for one in charges if one.reads == reads) for reads in ("all", "train", "test")}
    return costs["all"] + max(costs["train"], costs["test"]), sum(charge.risk for charge in charges)


def _for_one_record(charges: Iterable[Charge]) -> tuple[float, float]:
    """Return the cost and the risk of all runs."""
    runs = defaultdict(list)
    for charge in charges:
        runs[charge.run, charge.unit].append(charge)
    cost = risk = 0.0
    for (_, unit), own in runs.items():
        own_cost, own_risk = _of_one_run(own)
        # One changed record can move a site's clipped update across the whole ball, twice its radius.
        cost, risk = cost + (4 if unit == "site" else 1) * own_cost, risk + own_risk
    return cost, risk


def _of_same_data(charges: Sequence[Charge], names: Iterable[str]) -> list[Charge]:
    """Keep the charges that share a name with `names`, directly or through other charges."""
    known = set(names)
    linked = {frozenset([charge.dataset, *charge.aliases]) for charge in charges}
    while further := [some for some in linked if some & known and not some <= known]:
        known = known.union(*further)
    return [charge for charge in charges if charge.dataset in known]


class Ledger:
    """One JSON line for each charge, on disk before its release. Jobs that run at once share it under a lock."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def charges(self, dataset: str, aliases: Sequence[str] = ()) -> list[Charge]:
        return _of_same_data(self._all_charges(), [dataset, *aliases])

    def spent(self, dataset: str, delta: float, aliases: Sequence[str] = ()) -> float:
        """Return the ε at `delta` of all jobs so far, for one record."""
        return _epsilon(*_for_one_record(self.charges(dataset, aliases)), delta)

    def check_complete(self, disclosures: Path) -> None:
        """Refuse a ledger that has fewer charges for a run than the disclosure log has noised releases."""
        if not disclosures.exists():
            return
        with disclosures.open(encoding="utf-8") as log:
            released = Counter(json.loads(line)["run"] for line in log if '"resent": false}' in line)
        with self._locked():
            lost = released - Counter(charge.run for charge in self._all_charges())
        if lost:
            detail = f"The privacy ledger {self._path} has lost {lost.total():,} charges that {disclosures.name} lists"
            raise Refusal("ledger", detail=f"{detail}, first of the run {next(iter(lost))}. Restore it from a backup.")

    def reserve(self, whole_job: Charge, budget: Budget) -> IO[str]:
        """Set aside all that a job may spend until the returned file is closed, or its process ends.

        A job that the budget would stop half-way is refused here, at its start.
        """
        folder = self._path.with_name("reserved")
        folder.mkdir(exist_ok=True)
        with self._locked():
            running = {charge.run: charge for charge in _held_reservations(folder)} | {whole_job.run: whole_job}
            charges = [*(charge for charge in self._all_charges() if charge.run not in running), *running.values()]
            if _exceeds(budget, *_for_one_record(_of_same_data(charges, [whole_job.dataset, *whole_job.aliases]))):
                raise Refusal("budget")
            reservation = (folder / f"{whole_job.run}.json").open("w")
            fcntl.flock(reservation, fcntl.LOCK_SH)
            print(json.dumps(asdict(whole_job)), file=reservation, flush=True)
        return reservation

    def charge(self, charge: Charge, promise: Promise, budget: Budget | None) -> tuple[float, bool]:
        """Record `charge` once, unless it breaks the job's promise or the site's budget.

        Returns the job's ε so far, and whether the charge had been recorded before.
        """
        with self._locked():
            charges = self.charges(charge.dataset, charge.aliases)
            paid = charge.draw in {earlier.draw for earlier in charges if earlier.draw}
            if not paid:
                charges.append(charge)
            cost, risk = _of_one_run([entry for entry in charges if entry.run == charge.run])
            if not paid:
                if _exceeds(promise, cost, risk) or (budget and _exceeds(budget, *_for_one_record(charges))):
                    raise Refusal("budget")
                line = {"format": _FORMAT, "time": datetime.now(UTC).isoformat(), "charge": asdict(charge)}
                append_line(self._path, json.dumps(line), durable=True)
        return _epsilon(cost, risk, promise.delta), paid

    def _all_charges(self) -> list[Charge]:
        if not self._path.exists():
            return []
        try:
            lines = [json.loads(line) for line in self._path.read_text("utf-8").splitlines()]
            if any(line["format"] > _FORMAT for line in lines):
                raise ValueError("it is of a newer format")
            return [Charge(**line["charge"]) for line in lines]
        except (ValueError, KeyError, TypeError) as error:
            raise Refusal("ledger", detail=f"The privacy ledger {self._path} cannot be read: {error}.") from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _held_reservations(folder: Path) -> Iterator[Charge]:
    """A job holds a lock on its reservation. One that can be locked is left over, and is deleted."""
    for path in folder.glob("*.json"):
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if content := file.read():  # a full disk leaves it empty, and stops that job
                    yield Charge(**json.loads(content))
            else:
                path.unlink()

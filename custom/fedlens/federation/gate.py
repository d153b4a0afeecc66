"""The gate: everything that leaves a site, errors included, is checked, noised, masked and logged here."""

import json
import math
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from fedlens.arrays import Array, Arrays, pack, plain, unpack
from fedlens.errors import Refusal
from fedlens.federation.answers import Answer, Factors, Figures, Header, Labels, Sum, Update
from fedlens.federation.site import Site
from fedlens.federation.steps import Step
from fedlens.files import append_line, write_file
from fedlens.privacy.ledger import Charge, Ledger
from fedlens.privacy.masks import Masker
from fedlens.privacy.noise import gaussian, naming_threshold
from fedlens.privacy.policy import Promise

Message = dict[str, Any]
_ANSWERS_KEPT = 4  # the server journals each total, so a resumed job asks again for the latest only


@dataclass(frozen=True)
class Draft:
    """A step's answer on its way out, after any noise and before the site's own filters and the masks."""

    step: Step[...]
    answer: Answer
    ticket: int
    log: dict[str, Any] = field(default_factory=dict)


class Gate:
    def __init__(self, site: Site, dataset: str) -> None:
        self._site, self._dataset = site, dataset
        self._ledger = Ledger(site.state / "ledger.jsonl")
        self.masker: Masker | None = None

    def admit(self, promise: Promise | None) -> None:
        """Hold the job against the site's policy before any row is read."""
        policy = self._site.policy
        if promise is None and (policy.require_dp or policy.budget):
            raise Refusal("policy", "require_dp" if policy.require_dp else "budget")
        if promise and policy.budget:
            self._ledger.check_room(self._dataset, self._site.run, promise, policy.budget)

    def check_roster(self, sites: int) -> None:
        if sites < self._site.policy.min_sites:
            raise Refusal("policy", "min_sites")

    def protect(self, draft: Draft, request: str, noise: float | None, risk: float) -> Draft:
        """Under differential privacy, charge the ledger and add noise; a repeated `request` gets its old answer.

        This comes before the site's own filters, which could otherwise break the bound on the sensitivity.
        """
        promise, answer = self._site.promise, draft.answer
        if promise is None or answer is None or isinstance(answer, Header):
            return draft
        if isinstance(answer, Figures) or not noise or not noise > 0:
            raise Refusal("no_mechanism", draft.step.name)
        sensitivity = math.sqrt(len(answer.counts)) if isinstance(answer, Labels) else answer.sensitivity
        if not sensitivity or (isinstance(answer, Labels) and not 0 < risk < 1):
            raise Refusal("no_mechanism", draft.step.name)
        if (promise.unit == "site") != (isinstance(answer, Update) and answer.whole_site):
            raise Refusal("no_mechanism", draft.step.name)
        deviation = noise * sensitivity
        stored = self._site.state / "noised" / f"{self._site.run}.msgpack"
        kept = unpack(stored.read_bytes()) if stored.exists() else {}
        resent = request in kept
        if not resent:
            risk = risk if isinstance(answer, Labels) else 0.0
            charge = Charge(self._dataset, self._site.run, draft.step.name, promise.unit, noise**-2, risk)
            spent = self._ledger.charge(charge, promise, self._site.policy.budget)
            kept[request] = {"noised": _noised(answer, deviation, risk), "epsilon": spent}
            write_file(stored, pack(dict(list(kept.items())[-_ANSWERS_KEPT:])))
        noised = kept[request]["noised"]
        answer = replace(answer, counts=noised) if isinstance(answer, Labels) else replace(answer, values=noised)
        log = {"noise": deviation, "epsilon_so_far": kept[request]["epsilon"], "resent": resent}
        return replace(draft, answer=answer, log=log)

    def release(self, draft: Draft) -> Message:
        """The reply to the server. Nothing is returned that is not in the disclosure log."""
        answer, policy = draft.answer, self._site.policy
        reply: Message
        match answer:
            case None:
                return {}
            case Sum() | Update():
                return self._release_sum(draft, answer)
            case Header():
                reply = {"names": answer.names}
                shape, people = {"names": [len(answer.names)]}, 0
            case Labels():
                reply = {
                    column: sorted(label for label, count in counts.items() if count >= policy.min_group)
                    for column, counts in answer.counts.items()
                }
                shape, people = {column: [len(labels)] for column, labels in reply.items()}, answer.people
            case Figures():
                if not policy.site_figures:
                    raise Refusal("policy", "site_figures")
                reply = dict(answer.values) if answer.people >= policy.min_group else {}
                if not all(value is None or math.isfinite(value) for value in reply.values()):
                    raise Refusal("not_finite", draft.step.name)
                shape, people = {name: [] for name in reply}, answer.people
        self._disclose(draft, shape=shape, rows=people, masked=False)
        return {"answer": plain(reply)}

    def _release_sum(self, draft: Draft, answer: Sum | Update) -> Message:
        step = draft.step
        values = {name: np.asarray(value, np.float64) for name, value in answer.values.items()}
        if isinstance(answer, Update):
            values = _weighted(values, answer.weightings(values) if callable(answer.weightings) else answer.weightings)
        elif not _has_shape(values, step.shape):
            raise Refusal("wrong_shape", step.name)
        # A small group answers with zeros. Under noise it need not, and that very choice would depend on one person.
        withheld = (np.asarray(answer.people) < self._site.policy.min_group) & (self._site.promise is None)
        values = {name: np.where(withheld, 0.0, value.T).T for name, value in values.items()}
        flat = np.concatenate([value.ravel() for value in values.values()])
        if not np.isfinite(flat).all():
            raise Refusal("not_finite", step.name)
        try:
            encoded = step.ring.encode(flat)
        except OverflowError:
            raise Refusal("out_of_range", step.name) from None
        self.check_roster(len(self.masker.roster) if self.masker else 1)
        if self.masker:
            encoded = self.masker.mask(encoded, draft.ticket)
        shape = {name: list(value.shape) for name, value in values.items()}
        rows = int(np.max(answer.people, initial=0))
        self._disclose(draft, shape=shape, rows=rows, masked=bool(self.masker), withheld=int(withheld.sum()))
        return {"shape": shape, "sum": encoded}

    def _disclose(self, draft: Draft, **facts: object) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        entry = {"time": now, "run": self._site.run, "dataset": self._dataset, "step": draft.step.name}
        append_line(self._site.state / "disclosures.jsonl", json.dumps(entry | facts | draft.log))


def _noised(answer: Sum | Update | Labels, deviation: float, risk: float) -> dict[str, Any]:
    if not isinstance(answer, Labels):
        return {name: np.asarray(value + gaussian(np.shape(value), deviation)) for name, value in answer.values.items()}
    threshold = naming_threshold(deviation, len(answer.counts), risk)
    noised = {}
    for column, counts in answer.counts.items():
        noisy = np.fromiter(counts.values(), float) + gaussian((len(counts),), deviation)
        noised[column] = {label: count for label, count in zip(counts, noisy, strict=True) if count > threshold}
    return noised


def _has_shape(values: Arrays, declared: Mapping[str, str]) -> bool:
    if values.keys() != declared.keys() or any(values[n].ndim != len(axes.split()) for n, axes in declared.items()):
        return False
    sizes = {pair for name, axes in declared.items() for pair in zip(axes.split(), values[name].shape, strict=True)}
    return len(sizes) == len(dict(sizes))


def _weighted(change: Arrays, weightings: Factors) -> Arrays:
    """The numerator and the denominator of each weighted mean."""
    products = {}
    for weighting, factors in weightings.items():
        for name, value in change.items():
            factor: Array = np.asarray(factors[name] if isinstance(factors, Mapping) else factors, np.float64)
            products[f"{weighting}*{name}"], products[f"{weighting}/{name}"] = np.asarray(factor * value), factor
    return products


def error_reply(error: BaseException, doing: str, log: Path) -> Message:
    """Reduce any exception to a code and a subject. Its text goes to the file `log`, outside `logging`."""
    if isinstance(error, Refusal):
        code, subject = error.code, error.subject
    else:
        code, subject = ("disk", "") if isinstance(error, OSError) else ("internal", doing)
    entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "step": doing, "code": code}
    entry |= {"detail": str(error), "traceback": "".join(traceback.format_exception(error))}
    with suppress(OSError):
        log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        append_line(log, json.dumps(entry))
    return {"error": code, "subject": subject}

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

from fedlens.arrays import Array, Arrays, plain
from fedlens.errors import Refusal
from fedlens.federation.answers import Answer, Factors, Figures, Header, Labels, Sum, Update
from fedlens.federation.site import Site
from fedlens.federation.steps import Step
from fedlens.files import append_line
from fedlens.privacy.masks import Masker
from fedlens.privacy.mechanisms import Request

Message = dict[str, Any]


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
        self.masker: Masker | None = None

    def check_roster(self, sites: int) -> None:
        if sites < self._site.policy.min_sites:
            raise Refusal("policy", "min_sites")

    def protect(self, draft: Draft, request: Request) -> Draft:
        """Apply the job's mechanism. That comes before the site's own filters, which could break the sensitivity."""
        answer, mechanism = draft.answer, self._site.mechanism
        match answer:
            case Labels():
                counts, log = mechanism.protect_labels(request, answer.counts)
                return replace(draft, answer=replace(answer, counts=counts), log=log)
            case Sum() | Update():
                values, log = mechanism.protect(request, answer.values)
                return replace(draft, answer=replace(answer, values=values), log=log)
            case Figures() if mechanism.promise:
                raise Refusal("no_mechanism", draft.step.name)
        return draft

    def release(self, draft: Draft) -> Message:
        """Return the reply to the server. Nothing is returned that is not in the disclosure log."""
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
            values = _weighted_products(
                values, answer.weightings(values) if callable(answer.weightings) else answer.weightings
            )
        elif not _has_shape(values, step.shape):
            raise Refusal("wrong_shape", step.name)
        withheld = self._site.mechanism.withholds(answer.people)  # such a group answers with zeros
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


def _has_shape(values: Arrays, declared: Mapping[str, str]) -> bool:
    """Tell whether each value is declared, with as many axes, and axes of one name have one length."""
    if any(name not in declared or value.ndim != len(declared[name].split()) for name, value in values.items()):
        return False
    sizes = {pair for name, value in values.items() for pair in zip(declared[name].split(), value.shape, strict=True)}
    return len(sizes) == len(dict(sizes))


def _weighted_products(change: Arrays, weightings: Factors) -> Arrays:
    """Return the numerator and the denominator of each weighted mean."""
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

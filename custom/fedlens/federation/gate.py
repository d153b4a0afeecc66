"""The gate: everything that leaves a site, errors included, is checked, blurred or noised, masked and logged here."""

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

from fedlens.arrays import Array, Arrays, fingerprint, plain
from fedlens.errors import Refusal
from fedlens.federation.answers import Answer, Factors, Figures, Header, Labels, Sum, Update
from fedlens.federation.site import Site
from fedlens.federation.steps import Step
from fedlens.files import append_line
from fedlens.privacy.cells import Blurred, Cells, Exposure, Measured, Noised, Sizes, Votes
from fedlens.privacy.masks import Masker
from fedlens.privacy.mechanisms import DISCLOSURES, Request

Message = dict[str, Any]


@dataclass(frozen=True)
class Draft:
    """A step's answer on its way out, after the blur or the noise and before the site's own filters and the masks."""

    step: Step[...]
    answer: Answer
    ticket: int
    log: dict[str, Any] = field(default_factory=dict)


class Gate:
    def __init__(self, site: Site, dataset: str) -> None:
        self._site, self._dataset = site, dataset
        self.masker: Masker | None = None

    @property
    def roster(self) -> list[str]:
        """The sites among whose answers this site's is hidden."""
        return self.masker.roster if self.masker else [self._site.name]

    def check_roster(self, sites: int) -> None:
        if sites < self._site.policy.min_sites:
            raise Refusal("policy", "min_sites")
        if sites <= self._site.mechanism.trusted:
            raise Refusal("untrusted")

    def protect(self, draft: Draft, request: Request) -> Draft:
        """Apply the job's mechanism. That comes before the site's own filters, which could break the sensitivity."""
        answer, step, mechanism = draft.answer, draft.step, self._site.mechanism
        match answer:
            case Labels():
                counts, log = mechanism.protect_labels(request, answer.counts)
                return replace(draft, answer=replace(answer, counts=counts), log=log)
            case Sum() | Update():
                values = {name: np.asarray(value, np.float64) for name, value in answer.values.items()}
                values, log = mechanism.protect(request, values, _exposures(step, answer, values))
                if isinstance(answer, Update) and mechanism.trusted:
                    log = {"digest": fingerprint(values)} | log
                return replace(draft, answer=replace(answer, values=values), log=log)
            case Figures() if mechanism.promise:
                raise Refusal("no_mechanism", step.name)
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
                reply = {"names": answer.names, **answer.described}
                shape, people = {name: [len(words)] for name, words in reply.items()}, 0
            case Labels():
                reply = {
                    column: sorted(label for label, count in counts.items() if count >= policy.min_group)
                    for column, counts in answer.counts.items()
                }
                shape = {column: [len(labels)] for column, labels in reply.items()}
                people = answer.people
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
            values = self._weighted(draft, answer, values)
        flat = np.concatenate([value.ravel() for value in values.values()])
        if not np.isfinite(flat).all():
            raise Refusal("not_finite", step.name)
        try:
            encoded = step.ring.encode(flat)
        except OverflowError:
            raise Refusal("out_of_range", step.name) from None
        self.check_roster(len(self.roster))
        if self.masker:
            encoded = self.masker.mask(encoded, draft.ticket)
        shape = {name: list(value.shape) for name, value in values.items()}
        rows = int(np.max(answer.people, initial=0))
        self._disclose(draft, shape=shape, rows=rows, masked=bool(self.masker))
        return {"shape": shape, "sum": encoded}

    def _weighted(self, draft: Draft, answer: Update, change: Arrays) -> Arrays:
        """A share of the noise protects only in a plain sum with the other shares, so then nothing may bend it."""
        mechanism, weightings = self._site.mechanism, answer.weightings
        if mechanism.trusted and (callable(weightings) or fingerprint(change) != draft.log["digest"]):
            raise Refusal("bent_noise", draft.step.name)
        products = _weighted_products(change, weightings(change) if callable(weightings) else weightings)
        withheld = mechanism.withholds(answer.people)
        return {name: np.where(withheld, 0.0, value) for name, value in products.items()}

    def _disclose(self, draft: Draft, **facts: object) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        entry = {"time": now, "run": self._site.run, "dataset": self._dataset, "step": draft.step.name}
        append_line(self._site.state / DISCLOSURES, json.dumps(entry | facts | draft.log))


def _exposures(step: Step[...], answer: Sum | Update, values: Arrays) -> dict[str, Exposure]:
    """Hold each value against its declaration. An answer with a value that has none does not leave."""
    exposures = {}
    for name, value in values.items():
        cells = step.cells.get(name)
        if isinstance(answer, Update):
            cells = Measured() if name in answer.one_person else Noised()
        if not isinstance(cells, Sizes | Votes | Blurred | Measured | Noised):
            raise Refusal("undeclared", step.name)
        if isinstance(cells, Measured) and name not in answer.one_person:
            raise Refusal("undeclared", step.name)
        if isinstance(cells, Votes) and not np.isin(value, (0, 1)).all():
            raise Refusal("undeclared", step.name)
        exposures[name] = Exposure(cells, _people_behind(answer, name, value), np.abs(answer.one_person.get(name, 1.0)))
    if isinstance(answer, Sum) and not _has_shape(values, step.cells):
        raise Refusal("wrong_shape", step.name)
    return exposures


def _people_behind(answer: Sum | Update, name: str, value: Array) -> Array:
    if name in answer.behind:
        return np.asarray(answer.behind[name])
    people = np.asarray(answer.people)
    return people.reshape(people.shape + (1,) * (value.ndim - people.ndim))


def _has_shape(values: Arrays, declared: Mapping[str, Cells]) -> bool:
    """Tell whether each value has as many axes as declared, and axes of one name have one length."""
    axes = {name: declared[name].axes.split() for name in values}
    if any(value.ndim != len(axes[name]) for name, value in values.items()):
        return False
    sizes = {pair for name, value in values.items() for pair in zip(axes[name], value.shape, strict=True)}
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

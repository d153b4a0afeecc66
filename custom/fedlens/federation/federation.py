"""The interface that every algorithm is written against: run a step at all sites, get the sum."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
from pydantic import Field

from fedlens import __version__
from fedlens.arrays import Array, Arrays, fingerprint, plain
from fedlens.config import Section
from fedlens.errors import FedlensError, SitesLost, quoted
from fedlens.federation.gate import Message
from fedlens.federation.journal import JOB, OF_SITE, SPENDING, Grant, Journal, Loss, Release, RunRecord
from fedlens.federation.steps import Call, Step
from fedlens.federation.summing import Means, Summer, Transport, ask
from fedlens.federation.transcript import Transcript
from fedlens.privacy.budget import Accountant, Share
from fedlens.privacy.policy import Promise, Protection
from fedlens.privacy.ring import MAX_SITES
from fedlens.progress import Progress

T = TypeVar("T")

_MARGIN = 2.0  # deviations of the blur: a count just under the smallest group passes about once in 700


class FederationSettings(Section):
    min_sites: int | None = Field(
        None, ge=1, description="Allows a job to start and train without some sites, while this many remain."
    )
    timeout: float = Field(30, gt=0, description="Seconds without a sign of life after which a site is lost.")
    step_timeout: float = Field(3600, gt=0, description="Seconds that a live site may spend on one step.")
    secure: bool = Field(True, description="Mask sums, so that the server sees totals only.")


@dataclass
class Position:
    """Where a job is. A call's address is the stage, the round, the step, and how often that step has come in them."""

    stage: str = "outside a stage"
    key: str = "outside"
    title: str = ""
    steps: set[str] | None = None  # those that the stage declares
    share: Share | None = None
    noise: float | None = None  # the multiplier, once it has been granted
    round: int = 0
    occurrences: Counter[str] = field(default_factory=Counter)

    def next_entry(self, name: str) -> str:
        """Count one more occurrence of `name`, and return the name of its entry in the journal."""
        self.occurrences[name] += 1
        return f"{self.key}.{self.round}.{name}.{self.occurrences[name]}"


class Federation:
    """Results are journalled by their address, so running the same job again replays it to where it was."""

    def __init__(
        self,
        transport: Transport,
        sites: list[str],
        journal: Journal,
        progress: Progress,
        settings: FederationSettings,
        transcript: Transcript | None = None,
        absent: Sequence[str] = (),
    ) -> None:
        """The `absent` sites were meant to take part, and the user has allowed the job to start without them."""
        if len(sites) > MAX_SITES:
            raise FedlensError(f"A job takes at most {MAX_SITES} sites, and this one has {len(sites)}.")
        self._transport, self._journal, self._settings = transport, journal, settings
        self._transcript, self._policies = transcript, dict[str, Message]()
        self.progress, self.invited, self.absent = progress, sorted(sites), sorted(absent)
        self.masked, self._resting = settings.secure and len(sites) > 1, ""

    @property
    def sites(self) -> list[str]:
        return [site for site in self.invited if site not in self.record.tally.lost and site != self._resting]

    @property
    def publishing(self) -> list[str]:
        """The sites whose policy lets their own figures be published."""
        return [site for site in self.sites if self._policies[site]["site_figures"]]

    @property
    def fewest_sites(self) -> int:
        """The strictest of the sites' policies on how many a sum must hide them among."""
        return int(max(policy["min_sites"] for policy in self._policies.values()))

    @property
    def min_group(self) -> int:
        """The strictest of the sites' policies, which binds all that is published."""
        return int(max(policy["min_group"] for policy in self._policies.values()))

    def enough(self, people: float | Array, by: float = 1.0) -> Array:
        """Tell whether a count of people, declared as blurred `by` so much, surely reaches the smallest group."""
        return np.asarray(people) >= self.min_group + _MARGIN * self.blur * by

    @property
    def seeded_blur(self) -> bool:
        return any(policy["seeded_blur"] for policy in self._policies.values())

    @property
    def noise_growth(self) -> float:
        """How many times the noise that the guarantee needs is in a total, since sites do not count on all others."""
        return math.sqrt(len(self.sites) / (self.trusted + 1))

    def begin(
        self,
        job: str,
        dataset: str,
        seed: int,
        promise: Promise | None = None,
        given: Mapping[str, object] | None = None,
    ) -> None:
        """Greet the sites and open the journal. `given` names all that determines the model besides the sites' data."""
        hello = {"op": "hello", "version": __version__, "job": job, "dataset": dataset, "sites": self.invited}
        replies = ask(self._transport, self.invited, hello)
        for site, reply in replies.items():
            if reply["version"] != __version__:
                raise FedlensError(
                    f"Site '{site}' has fedlens {reply['version']} and the server has {__version__}. "
                    "Install the same version on both."
                )
        without_data = [site for site, reply in replies.items() if reply["demo"]]
        if 0 < len(without_data) < len(replies):
            raise FedlensError(f"Site {quoted(without_data)} has no data configured, while other sites have.")
        self.demo, self.seed, self.position = bool(without_data), seed, Position()
        self.protection: Protection = promise.protection if promise else "none"
        self.accountant = Accountant(promise) if promise else None
        self._summer = Summer(self._transport, self.masked)
        self._policies = {site: reply["policy"] for site, reply in replies.items()}
        self.blur = 0.0 if promise else float(max(reply["blur"] for reply in replies.values()))
        # The noise is shared only as far as every site's policy allows.
        self.trusted = int(min(policy["trusted_sites"] for policy in self._policies.values())) if promise else 0
        self.devices = {site: reply["device"] for site, reply in replies.items()}
        facts = {JOB: job, "the setting seed": seed, **(given or {})}
        for site, reply in replies.items():
            facts[f"the presence{OF_SITE}'{site}'"] = True
            facts |= {f"the data{OF_SITE}'{site}'": reply["identity"], f"the policy{OF_SITE}'{site}'": reply["policy"]}
        self.progress.warn(self._journal.open({name: fingerprint(value) for name, value in facts.items()}))
        self.record = RunRecord(self._journal)
        if self.record.tally.writes:
            self.progress.say("Resuming from the last checkpoint.")
        self.record.write("run")
        begin = {
            "op": "begin",
            "run": self.record.tally.run,
            "seed": seed,
            "promise": plain(promise),
            "trusted": self.trusted,
        }
        ask(self._transport, self.invited, begin | {"masked_among": len(self.invited) if self.masked else 1})

    def end(self) -> None:
        """Forget the checkpoints of a job whose result is safe."""
        self._journal.clear()
        with suppress(SitesLost):  # nothing but tidying up is left undone
            ask(self._transport, self.sites, {"op": "end"})

    @contextmanager
    def at(self, position: Position) -> Iterator[None]:
        outer, self.position = self.position, position
        try:
            yield
        finally:
            self.position = outer

    @contextmanager
    def without(self, site: str) -> Iterator[None]:
        """Leave a site out of the stages within. Their arguments must tell that, since they key the journal."""
        self._resting = site
        try:
            yield
        finally:
            self._resting = ""

    def allows(self, step: Step[...]) -> bool:
        """Tell whether the sites run `step` under this job's protection."""
        return self.protection in step.under

    def allot(self, releases: int = 1, *, columns: int = 0, wanted: float = 1.0, least_noise: float = 0.0) -> float:
        """Return the stage's noise multiplier, which is 0 without differential privacy.

        The first call takes the stage's share of the budget for all its `releases`: so much for each of `columns`, or
        else the part `wanted`. A stage with one release, which takes what is left for it, need not call this.
        """
        position, granted = self.position, self.record.tally.granted
        if position.noise is None and self.accountant and (share := position.share):
            if share.name not in granted:
                parts = {name: grant["part"] for name, grant in granted.items()}
                part = self.accountant.grant(share, share.per_column * columns if columns else wanted, parts)
                noise = max(self.accountant.noise(part, releases), least_noise)
                granted[share.name] = Grant(key=position.key, part=part, noise=noise)
                self.record.write(SPENDING)
            if granted[share.name]["key"] != position.key:
                raise FedlensError(
                    f"This run has spent its privacy budget for the {share.name} under other settings. Resume it with "
                    "those, or choose another seed for a new run, which spends a whole budget again."
                )
            position.noise = granted[share.name]["noise"]
        return position.noise or 0.0

    def deviation(self, call: Call) -> float:
        """Return the deviation of the noise in each cell of a total."""
        return self.allot() * call.step.sensitivity(call.arguments) * self.noise_growth

    def sum(self, call: Call, *, training: bool = False) -> Arrays:
        """Return the total of a `Sum` step.

        A `training` step that loses a site is repeated without it, if `min_sites` allows. No other step is,
        since the difference of two totals of the same statistic would be the lost site's own.
        """
        return self._journalled(call, lambda message: self._total(call, message, training))

    def average(self, call: Call) -> Means:
        """Return the weighted means of an `Update` step."""
        total = self._journalled(call, lambda message: self._total(call, message | {"update": True}, training=True))
        means: Means = {}
        for key, numerator in total.items():
            weighting, product, name = key.partition("*")
            if product:
                weight = total[f"{weighting}/{name}"]
                mean = np.divide(numerator, weight, out=np.zeros_like(numerator), where=weight > 0)
                means.setdefault(weighting, {})[name] = mean
        return self._transport.filter_means(means)

    def each(self, call: Call) -> dict[str, Any]:
        """Return every site's own answer to a `Header` or `Labels` step."""
        return self._journalled(call, lambda message: self._answers(call, message, self.sites))

    def figures(self, call: Call, only: str | None = None) -> dict[str, Any]:
        """Return the answers to a `Figures` step, from the sites whose policy publishes them, or from `only` one."""
        willing = [site for site in self.publishing if only in (None, site)]
        if not willing or not self.allows(call.step):
            return {}
        return self._journalled(call, lambda message: self._answers(call, message, willing))

    def tell(self, call: Call) -> None:
        """Run a step that releases nothing. It is not journalled, so it runs again on resuming."""
        ask(self._transport, self.sites, self._message(call))

    def once(self, name: str, compute: Callable[[], T]) -> T:
        """Journal a plain value that the server computes and will send, since its last bits differ between machines."""
        entry = self.position.next_entry(name)
        if (value := self.record.read(entry)) is None:
            self.record.write(entry, value := compute())
        return cast(T, value)

    def restore(self) -> Any:
        """Return the state of the stage's loop at its last `checkpoint`, or None."""
        return self.record.read(f"{self.position.key}.checkpoint")

    def begin_round(self, number: int) -> None:
        self.position.round, self.position.occurrences = number, Counter()

    def checkpoint(self, state: object) -> None:
        """Store the loop's state in place of this round's totals."""
        self.record.write(f"{self.position.key}.checkpoint", state)
        if self.position.round:
            self._journal.remove(f"{self.position.key}.{self.position.round}.")

    def archive(self, name: str, content: bytes) -> None:
        """Keep a file on the server beyond the job's end, outside the result and the admin's download."""
        self._journal.archive(f"{self.record.tally.run}/{name}", content)

    def _message(self, call: Call) -> Message:
        position, name = self.position, call.step.name
        address = {"stage": position.stage, "round": position.round, "occurrence": position.occurrences[name]}
        return {"op": "step", "step": name, "arguments": call.arguments, "ticket": 0, "noise": self.allot(), **address}

    def _journalled(self, call: Call, fetch: Callable[[Message], T]) -> T:
        if self.position.steps is not None and call.step.name not in self.position.steps:
            raise TypeError(f"The stage '{self.position.stage}' does not declare the step '{call.step.name}'.")
        name, message = self.position.next_entry(call.step.name), self._message(call)
        entry, request = self.record.read(name), fingerprint(message)
        # A noised total is paid for, so it is kept even if the request has come out otherwise in its last bits.
        if not entry or (entry["request"] != request and not message["noise"]):
            with self.progress.waiting_for_sites():
                entry = {"request": request, "answer": fetch(message)}
            self.record.write(name, entry)
        return cast(T, entry["answer"])

    def _answers(self, call: Call, message: Message, sites: list[str]) -> dict[str, Any]:
        answers = {site: reply["answer"] for site, reply in ask(self._transport, sites, message).items()}
        self._record_release(call.step, message, {}, answers)
        return answers

    def _total(self, call: Call, message: Message, training: bool) -> Arrays:
        while True:
            try:
                total, by_site = self._summer.total(self.sites, message, call.step.ring)
            except SitesLost as loss:
                remaining = len(self.sites) - len(loss.sites)
                floor = max(self._settings.min_sites or len(self.invited), 2 if self.masked else 1, self.trusted + 1)
                if not training or remaining < max(floor, self.fewest_sites):
                    raise
                where = Loss(stage=self.position.title, round=self.position.round)
                self.record.tally.lost |= dict.fromkeys(loss.sites, where)
                self.progress.say(f"Lost site {quoted(loss.sites)}: training goes on with {remaining} sites.")
            else:
                self._record_release(call.step, message, total, by_site)
                return total

    def _record_release(self, step: Step[...], message: Message, total: Arrays, by_site: dict[str, Any]) -> None:
        if self._transcript:
            self._transcript.record(step, message, total, by_site)
        released, masked = self.record.tally.released, self.masked and step.summed
        first = Release(what=step.releases, times=0, summed=step.summed, masked=masked, noised=bool(message["noise"]))
        released.setdefault(step.name, first)["times"] += 1

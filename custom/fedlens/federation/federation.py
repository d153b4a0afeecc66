"""The interface that every algorithm is written against: run a step at all sites, get the sum."""

import secrets
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
from pydantic import Field

from fedlens import __version__
from fedlens.arrays import Arrays, fingerprint, plain
from fedlens.config import Section
from fedlens.errors import FedlensError, SitesLost, quoted
from fedlens.federation.gate import Message
from fedlens.federation.protocols import Journal, Means, Transport
from fedlens.federation.steps import Call
from fedlens.federation.summing import Summer, ask
from fedlens.privacy.policy import Promise
from fedlens.privacy.ring import MAX_SITES
from fedlens.progress import Progress

# Fixed, so that a checkpoint outlasts an upgrade. A step whose answer changes its meaning needs a new name.
_JOURNAL_SALT = "0.1.0"


class FederationSettings(Section):
    min_sites: int | None = Field(None, ge=1, description="Training goes on while this many sites remain.")
    timeout: float = Field(30, gt=0, description="Seconds without a sign of life after which a site is lost.")
    step_timeout: float = Field(3600, gt=0, description="Seconds that a live site may spend on one step.")
    secure: bool = Field(True, description="Mask sums, so that the server sees totals only.")


class Federation:
    """Calls are numbered and their results journalled, so running the same job again replays it to where it was."""

    def __init__(
        self,
        transport: Transport,
        sites: Sequence[str],
        journal: Journal,
        progress: Progress,
        settings: FederationSettings,
    ) -> None:
        if len(sites) > MAX_SITES:
            raise FedlensError(f"A job takes at most {MAX_SITES} sites, and this one has {len(sites)}.")
        self._transport, self._journal, self._settings = transport, journal, settings
        self._summer = Summer(transport, masked=settings.secure and len(sites) > 1)
        self._calls = self._loop_start = 0
        self._policies: dict[str, Message] = {}
        self.progress = progress
        self.invited = sorted(sites)
        self.lost: dict[str, Message] = {}  # the stage and round in which each lost site fell silent
        self.released: dict[str, Message] = {}  # by step: what left each site, and how often
        self.run = ""
        self.demo = False

    @property
    def sites(self) -> list[str]:
        return [site for site in self.invited if site not in self.lost]

    @property
    def masked(self) -> bool:
        return self._summer.masked

    @property
    def min_group(self) -> int:
        """The strictest of the sites' policies, which binds all that is published."""
        return int(max(policy["min_group"] for policy in self._policies.values()))

    def begin(self, job: str, dataset: str, seed: int, promise: Promise | None = None, given: object = None) -> None:
        """Greet the sites and open the journal. `given` is all that determines the run besides the sites' data."""
        self._summer = Summer(self._transport, self.masked)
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
        self.demo = bool(without_data)
        self._policies = {site: reply["policy"] for site, reply in replies.items()}
        identities = {site: reply["identity"] for site, reply in replies.items()}
        self._journal.open(fingerprint(_JOURNAL_SALT, job, given, identities))
        self.run = self._journal.read("run")
        if self.run:
            self.progress.say("Resuming from the last checkpoint.")
        else:
            self.run = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
            self._journal.write("run", self.run)
        begin = {"op": "begin", "run": self.run, "seed": seed, "promise": plain(promise)}
        ask(self._transport, self.invited, begin | {"masked_among": len(self.invited) if self.masked else 1})

    def end(self) -> None:
        """Forget the checkpoints of a job whose result is safe."""
        self._journal.clear()
        try:
            ask(self._transport, self.sites, {"op": "end"})
        except SitesLost:
            return  # nothing but tidying up is left undone

    def sum(self, call: Call, *, noise: float | None = None, training: bool = False) -> Arrays:
        """The total of a `Sum` step. `noise` is the multiplier on its sensitivity under differential privacy.

        A `training` step that loses a site is repeated without it, if `min_sites` allows. No other step is,
        since the difference of two totals of the same statistic would be the lost site's own.
        """
        total: Arrays = self._journalled(call, noise, 0.0, lambda message: self._total(call, message, training))
        return total

    def average(self, call: Call, *, noise: float | None = None) -> Means:
        """The weighted means of an `Update` step."""
        total = self._journalled(call, noise, 0.0, lambda message: self._total(call, message | {"update": True}, True))
        means: Means = {}
        for key, numerator in total.items():
            weighting, product, name = key.partition("*")
            if product:
                weight = total[f"{weighting}/{name}"]
                mean = np.divide(numerator, weight, out=np.zeros_like(numerator), where=weight > 0)
                means.setdefault(weighting, {})[name] = mean
        return self._transport.filter_means(means)

    def each(self, call: Call, *, noise: float | None = None, risk: float = 0.0) -> dict[str, Any]:
        """Every site's own answer to a `Header` or `Labels` step."""
        answers: dict[str, Any] = self._journalled(call, noise, risk, lambda m: self._answers(call, m, self.sites))
        return answers

    def figures(self, call: Call) -> dict[str, Any]:
        """The answers to a `Figures` step, from the sites whose policy publishes them."""
        willing = [site for site in self.sites if self._policies[site]["site_figures"]]
        answers: dict[str, Any] = self._journalled(call, None, 0.0, lambda m: self._answers(call, m, willing))
        return answers

    def tell(self, call: Call) -> None:
        """Run a step that releases nothing. It is not journalled, so it runs again on resuming."""
        self._calls += 1
        ask(self._transport, self.sites, self._message(call, None, 0.0))

    def restore(self, loop: str) -> Any:
        """The state of a long loop at its last `checkpoint`, or None. Calls continue from there."""
        self._loop_start = self._calls
        saved = self._journal.read(loop)
        if saved is None:
            return None
        self._calls, self.lost, self.released = saved["calls"], saved["lost"], saved["released"]
        self._loop_start = self._calls
        return saved["state"]

    def checkpoint(self, loop: str, state: object) -> None:
        """Store a loop's state in place of the totals that led to it."""
        self._journal.write(loop, {"state": state, "calls": self._calls, "lost": self.lost, "released": self.released})
        for number in range(self._loop_start + 1, self._calls + 1):
            self._journal.remove(f"call-{number}")
        self._loop_start = self._calls

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Journal the server's own long computation, so that a resumed job goes on from the very same value."""
        if (value := self._journal.read(name)) is None:
            value = compute()
            self._journal.write(name, value)
        return value

    def archive(self, name: str, content: bytes) -> None:
        """Keep a file on the server beyond the job's end, outside the result and the admin's download."""
        self._journal.archive(f"{self.run}/{name}", content)

    def _message(self, call: Call, noise: float | None, risk: float) -> Message:
        step = {"step": call.step.name, "arguments": call.arguments, "call": self._calls}
        return {"op": "step", **step, "noise": noise and float(noise), "risk": float(risk), "ticket": 0}

    def _journalled(self, call: Call, noise: float | None, risk: float, fetch: Callable[[Message], Any]) -> Any:
        self._calls += 1
        message, name = self._message(call, noise, risk), f"call-{self._calls}"
        entry, request = self._journal.read(name), fingerprint(message)
        if entry and entry["request"] == request:
            self.lost, self.released = entry["lost"], entry["released"]
            return entry["value"]
        if entry:  # as after an upgrade that reads a column otherwise: no later checkpoint fits either
            self._journal.forget_unread()
        value = fetch(message)
        self._journal.write(name, {"request": request, "value": value, "lost": self.lost, "released": self.released})
        return value

    def _answers(self, call: Call, message: Message, sites: list[str]) -> dict[str, Any]:
        if not sites:
            return {}
        answers = {site: reply["answer"] for site, reply in ask(self._transport, sites, message).items()}
        self._count_release(call, message, masked=False)
        return answers

    def _total(self, call: Call, message: Message, training: bool) -> Arrays:
        while True:
            try:
                total = self._summer.total(self.sites, message, call.step.ring)
            except SitesLost as loss:
                remaining = len(self.sites) - len(loss.sites)
                floor = max(self._settings.min_sites or len(self.invited), 2 if self.masked else 1)
                if not training or remaining < max(floor, *(p["min_sites"] for p in self._policies.values())):
                    raise
                where = {"stage": self.progress.current_stage, "round": self.progress.current_round}
                self.lost = self.lost | dict.fromkeys(loss.sites, where)
                self.progress.say(f"Lost site {quoted(loss.sites)}: training goes on with {remaining} sites.")
            else:
                self._count_release(call, message, self.masked)
                return total

    def _count_release(self, call: Call, message: Message, masked: bool) -> None:
        times = self.released.get(call.step.name, {}).get("times", 0) + 1
        facts = {
            "what": call.step.releases,
            "times": times,
            "summed": call.step.summed,
            "masked": masked,
            "noised": bool(message["noise"]),
        }
        self.released[call.step.name] = facts

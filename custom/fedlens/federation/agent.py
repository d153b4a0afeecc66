"""A site's side of the protocol, the same under NVFLARE and in process."""

import hmac
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedlens import __version__
from fedlens.arrays import fingerprint, seeded
from fedlens.errors import Refusal
from fedlens.federation.gate import Draft, Gate, Message, error_reply
from fedlens.federation.site import DemoShare, Site
from fedlens.federation.site_config import Dataset, SiteConfig
from fedlens.federation.steps import STEPS
from fedlens.files import digest, write_file
from fedlens.privacy.masks import Masker
from fedlens.privacy.policy import Promise


class Agent:
    """Answers in two halves, `prepare` and `release`, between which NVFLARE runs the site's own filters."""

    def __init__(
        self, name: str, config: Callable[[], SiteConfig], fallback_state: Path, simulated: bool, network: Any = None
    ) -> None:
        self._name, self._config, self._simulated, self._network = name, config, simulated, network
        self._state = fallback_state  # where errors go until the config has been read
        self._site: Site
        self._gate: Gate
        self._seed = 0
        self._identity = ""

    def prepare(self, message: Message) -> Draft | Message:
        try:
            return self._run_step(message) if message["op"] == "step" else self._control(message)
        except Exception as error:
            return self.failure(error, str(message.get("step", message.get("op"))))

    def release(self, prepared: Draft | Message) -> Message:
        if not isinstance(prepared, Draft):
            return prepared
        try:
            return self._gate.release(prepared)
        except Exception as error:
            return self.failure(error, prepared.step.name)

    def failure(self, error: BaseException, doing: str) -> Message:
        return error_reply(error, doing, self._state / "errors.log")

    def _run_step(self, message: Message) -> Draft:
        name = message["step"]
        if name not in STEPS:
            raise Refusal("unknown_step", name)
        if not self._site.run:
            raise Refusal("protocol", "a step before the job was admitted")
        # Draws that the server could repeat would, under differential privacy, depend visibly on the rows' positions.
        own_entropy = self._site.promise is not None
        self._site.rng = (
            np.random.default_rng() if own_entropy else seeded(self._seed, self._name, name, message["call"])
        )
        draft = Draft(STEPS[name], STEPS[name].compute(self._site, **message["arguments"]), message["ticket"])
        if self._site.promise is None:
            return draft
        request = fingerprint(self._identity, name, message["call"], message["arguments"], message["noise"])
        return self._gate.protect(draft, request, message["noise"], message["risk"])

    def _control(self, message: Message) -> Message:
        """Messages that carry versions, policy and keys, and no statistic of the rows."""
        match message["op"]:
            case "hello":
                return self._hello(message) if message["version"] == __version__ else {"version": __version__}
            case "begin" if re.fullmatch(r"[\w-]+", message["run"]):
                self._site.run, self._seed = message["run"], message["seed"]
                self._site.promise = Promise(**message["promise"]) if message["promise"] else None
                try:
                    self._gate.check_roster(message["masked_among"])
                    self._gate.admit(self._site.promise)
                except Exception:
                    self._site.run = ""
                    raise
                return {}
            case "keys":
                self._gate.masker = Masker(self._name)
                return {"key": self._gate.masker.public_key}
            case "deal" if self._gate.masker:
                return {"wrapped": self._gate.masker.deal(message["keys"])}
            case "join" if self._gate.masker:
                self._gate.check_roster(len(message["keys"]))
                self._gate.masker.join(message["keys"], message["wrapped"])
                return {}
            case "unmask" if self._gate.masker:
                return {"seeds": self._gate.masker.open(message["ticket"], message["arrived"])}
            case "end":
                (self._state / "noised" / f"{self._site.run}.msgpack").unlink(missing_ok=True)
                return {}
        raise Refusal("protocol", str(message["op"]))

    def _hello(self, message: Message) -> Message:
        config, dataset = self._config(), message["dataset"]
        self._state = config.state
        self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
        source: Dataset | DemoShare
        if dataset in config.datasets:
            source = config.datasets[dataset]
        elif self._simulated and not config.datasets and dataset == "default":
            source = DemoShare(message["job"], message["sites"].index(self._name), len(message["sites"]))
        else:
            raise Refusal("no_dataset", dataset)
        self._site = Site(self._name, source, config.policy, config.state, network=self._network)
        self._gate = Gate(self._site, dataset)
        self._identity = self._data_identity(source)
        return {
            "version": __version__,
            "identity": self._identity,
            "demo": isinstance(source, DemoShare),
            "policy": config.policy.model_dump(include={"min_group", "min_sites", "site_figures"}),
        }

    def _data_identity(self, source: Dataset | DemoShare) -> str:
        """Tells a resumed job that the file is unchanged. It is keyed, so it cannot confirm a guess at the file."""
        if isinstance(source, DemoShare):
            return "demo"
        try:
            content = digest(source.path)
        except OSError as error:
            raise Refusal("no_file", detail=f"Cannot open {source.path}: {error.strerror}.") from None
        key = self._state / "identity.key"
        if not key.exists():
            write_file(key, secrets.token_bytes(32))
        return hmac.new(key.read_bytes(), content, "sha256").hexdigest()

"""A site's side of the protocol, the same under NVFLARE and in process."""

import hmac
import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedlens import __version__, devices
from fedlens.arrays import fingerprint
from fedlens.errors import Refusal
from fedlens.federation.gate import Draft, Gate, Message, error_reply
from fedlens.federation.site import DemoData, DemoShare, DemoWriter, Site
from fedlens.federation.site_config import Dataset, SiteConfig, aliases
from fedlens.federation.steps import STEPS
from fedlens.files import digest, write_file
from fedlens.privacy.cells import Cells
from fedlens.privacy.masks import Masker
from fedlens.privacy.mechanisms import Account, Blur, Gaussian, Mechanism, Request
from fedlens.privacy.policy import Promise


class Agent:
    """Answers in two halves, `prepare` and `release`, between which NVFLARE runs the site's own filters."""

    def __init__(
        self,
        name: str,
        config: Callable[[], SiteConfig],
        state: Path,
        demos: Mapping[str, DemoWriter],
        network: Any,
        blur: float = 1.0,
    ) -> None:
        """Errors go to `state` until the config has been read. Only a simulated site has `demos`, by job."""
        self._name = name
        self._config = config
        self._state = state
        self._demos = demos
        self._network = network
        self._site: Site
        self._gate: Gate
        self._admitted: Mechanism | None = None
        self._blur, self._content, self._aliases = blur, b"", list[str]()
        self._dataset = self._stage = ""

    def prepare(self, message: Message) -> Draft | Message:
        try:
            with devices.failures_named():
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

    def close(self, *, finished: bool = False) -> None:
        if self._admitted:
            self._admitted.close(finished=finished)

    def _run_step(self, message: Message) -> Draft:
        name, site, arguments = message["step"], self._site, message.get("arguments", {})
        if name not in STEPS:
            raise Refusal("unknown_step", name)
        if not site.run:
            raise Refusal("protocol", "a step before the job was admitted")
        asked = STEPS[name]
        if site.mechanism.protection not in asked.under:
            raise Refusal("no_mechanism", name)
        if not all(isinstance(cells, Cells) for cells in asked.cells.values()):
            raise Refusal("undeclared", name)
        if message["stage"] != self._stage:
            self._stage = message["stage"]
            site.stage_cache.clear()
        address = message["stage"], message["round"], name, message["occurrence"]
        roster, sensitivity = self._gate.roster, asked.sensitivity(arguments)
        request = Request(name, address, arguments, roster, message["noise"], sensitivity, asked.reads)
        site.rng = site.mechanism.generator(request)
        return self._gate.protect(Draft(asked, asked.compute(site, **arguments), message["ticket"]), request)

    def _control(self, message: Message) -> Message:
        """Answer the messages that carry versions, policy and keys, and no statistic of the rows."""
        match message["op"]:
            case "hello":
                return self._hello(message) if message["version"] == __version__ else {"version": __version__}
            case "begin" if re.fullmatch(r"[\w-]+", message["run"]):
                self._admit(message)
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
                self.close(finished=True)
                return {}
        raise Refusal("protocol", str(message["op"]))

    def _admit(self, message: Message) -> None:
        site, policy = self._site, self._site.policy
        self.close()
        if message["promise"]:
            account = Account(site.state, message["run"], self._dataset, self._aliases)
            site.mechanism = Gaussian(policy, Promise(**message["promise"]), account, message["trusted"])
        else:
            secret = fingerprint(message["seed"], self._name) if policy.seeded_blur else self._keyed(b"blur")
            site.mechanism = Blur(policy, secret, self._blur)
        self._gate.check_roster(message["masked_among"])
        site.mechanism.admit()
        site.run, self._admitted = message["run"], site.mechanism

    def _hello(self, message: Message) -> Message:
        config, dataset = self._config(), message["dataset"]
        self._state = config.state
        self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
        source: Dataset | DemoData
        if dataset in config.datasets:
            source = config.datasets[dataset]
            self._content = _digest_of(source)
            self._aliases = aliases(config, dataset, self._content)
        elif message["job"] in self._demos and not config.datasets and dataset == "default":
            share = DemoShare(message["sites"].index(self._name), len(message["sites"]))
            source = DemoData(share, self._demos[message["job"]])
        else:
            raise Refusal("no_dataset", dataset)
        self._site = Site(self._name, source, config.policy, self._state, network=self._network)
        self._gate, self._dataset = Gate(self._site, dataset), dataset
        return {
            "version": __version__,
            # Tells a resumed job that the file is unchanged. It is keyed, so it cannot confirm a guess at the file.
            "identity": "demo" if isinstance(source, DemoData) else self._keyed(b""),
            "blur": self._blur,
            "device": devices.in_words(),
            "demo": isinstance(source, DemoData),
            "policy": config.policy.model_dump(
                include={"min_group", "min_sites", "site_figures", "trusted_sites", "seeded_blur"}
            ),
        }

    def _keyed(self, purpose: bytes) -> str:
        """Derive a value from this site's own key and the data's digest. It changes when any row does."""
        key = self._state / "identity.key"
        if not key.exists():
            write_file(key, secrets.token_bytes(32))
        return hmac.new(key.read_bytes(), purpose + self._content, "sha256").hexdigest()


def _digest_of(source: Dataset) -> bytes:
    try:
        return digest(source.path)
    except OSError as error:
        raise Refusal("no_file", detail=f"Cannot open {source.path}: {error.strerror}.") from None

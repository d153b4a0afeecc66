"""What every method is made of, and the frame in which it runs."""

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import safetensors.numpy
from pydantic import Field

from fedlens import __version__
from fedlens.arrays import Arrays
from fedlens.config import Section, assignment, merged, validated
from fedlens.data.splitting import Split
from fedlens.errors import FedlensError
from fedlens.explain.explainers import Explainers
from fedlens.federation.federation import Federation, FederationSettings
from fedlens.federation.site import DemoShare
from fedlens.federation.steps import Call, Step
from fedlens.learning.fedavg import Aggregator
from fedlens.learning.networks import OwnNetwork
from fedlens.privacy.policy import Promise
from fedlens.report.page import Page
from fedlens.storage.result_folder import to_json

Files = dict[str, bytes]
MODEL, WEIGHTS = "model.json", "weights.safetensors"
SHARD = "shard.parquet"
"""The name of public rows that a simulation set aside from its one table."""


class JobSettings(Section):
    preset: Literal["paper"] | None = Field(None, description="`paper`: the paper's method and hyper-parameters.")
    seed: int = Field(0, ge=0, lt=2**63, description="Repeats a run exactly, privacy noise aside.")
    federation: FederationSettings = FederationSettings()

    @property
    def dataset(self) -> str:
        raise NotImplementedError

    @property
    def promise(self) -> Promise | None:
        return None


S = TypeVar("S", bound=JobSettings)


@dataclass(frozen=True)
class Inputs:
    """Files that the server has. The first two travel in the job folder; `test` exists in simulations only."""

    start: Path | None = None
    public: Path | None = None
    test: Path | None = None


@dataclass(frozen=True)
class Cut:
    """A request to divide the pooled data at `path` among simulated `sites`, into files in `folder`."""

    path: Path
    sites: Sequence[str]
    split: Split
    folder: Path


@dataclass(frozen=True)
class Parts:
    """The swappable parts of a job. Under NVFLARE each is a component of the server's config."""

    aggregator: Aggregator
    explainer: Explainers
    network: OwnNetwork | None = None


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, Any]  # the method's keys of results.json
    files: Files
    page: Callable[[dict[str, Any]], Page]  # from the whole of results.json
    delivery: Callable[[Files], Call]  # the step that stores the finished result at a site


@dataclass(frozen=True)
class Demo:
    description: str
    settings: Mapping[str, Any]
    write: Callable[[Path, DemoShare], Path]  # given a path without a suffix, writes one site's share


@dataclass(frozen=True)
class Method(Generic[S]):
    name: str
    settings: type[S]
    run: Callable[[Federation, S, Parts, Inputs], Outcome]
    load: Callable[[dict[str, Any], Files, OwnNetwork | None], Any]
    steps: Callable[[S], Sequence[Step[...]]]  # those that it may ask of a site
    aggregator: Callable[[S], Aggregator]
    split: Callable[[S, Cut, Inputs], tuple[dict[str, Path], Inputs]]
    check: Callable[[Federation, S, Path], list[dict[str, str]]]  # the rows that `fedlens check` shows
    demo: Demo
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where they differ from those of `settings`
    paper: Mapping[str, Any] = field(default_factory=dict)
    simulation: tuple[int, Split] = (2, "iid")  # into how many sites `--data` is split by default, and how
    # For a simulation without --public: what is public in the sites' own data, written into a folder.
    public_part: Callable[[Sequence[Path], Path], Path | None] = lambda _paths, _folder: None

    def chosen(self, values: Mapping[str, Any], assignments: Sequence[str] = ()) -> dict[str, Any]:
        for text in assignments:
            values = merged(values, assignment(self.settings, text))
        return dict(values)

    def configured(self, values: Mapping[str, Any]) -> S:
        """The defaults, then the preset, then `values`."""
        if not isinstance(values, Mapping):
            raise FedlensError("The job's settings must be a JSON object.")
        if values.get("preset") != "paper":
            return validated(self.settings, merged(self.defaults, values))
        settings, plain = (
            validated(self.settings, merged(merged(self.defaults, self.paper), values)),
            self.configured({}),
        )
        if all(
            getattr(getattr(settings, part), name) == getattr(getattr(plain, part), name)
            for part in self.paper
            for name in self.paper[part]
        ):
            raise FedlensError("The other settings override all of the preset. Use `fedlens export --preset paper`.")
        return settings


def model_files(card: Section, weights: Arrays) -> Files:
    return {MODEL: to_json(card.model_dump(mode="json")), WEIGHTS: safetensors.numpy.save(weights)}


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("nvflare", "torch", "numpy", "pandas")}
    return {"fedlens": __version__, "python": platform.python_version(), **libraries}

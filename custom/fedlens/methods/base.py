"""What every method is made of, and the frame in which it runs."""

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from pydantic import Field

from fedlens import __version__
from fedlens.config import Section, assignment, merged, validated
from fedlens.data.splitting import Split
from fedlens.errors import FedlensError
from fedlens.explain.shapley import Explainer
from fedlens.federation.federation import Federation, FederationSettings
from fedlens.federation.steps import Call, Step
from fedlens.learning.fedavg import Aggregator
from fedlens.learning.networks import OwnNetwork
from fedlens.privacy.policy import Promise

Files = dict[str, bytes]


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
    explainer: Explainer
    network: OwnNetwork | None = None


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, Any]  # the method's keys of results.json
    files: Files
    delivery: Callable[[Files], Call]  # the step that stores the finished result at a site


@dataclass(frozen=True)
class Method(Generic[S]):
    name: str
    settings: type[S]
    run: Callable[[Federation, S, Parts, Inputs], Outcome]
    load: Callable[[dict[str, Any], Files, OwnNetwork | None], Any]
    steps: Callable[[S], Sequence[Step[...]]]  # those that it may ask of a site
    aggregator: Callable[[S], Aggregator]
    split: Callable[[S, Cut, Inputs], tuple[dict[str, Path], Inputs]]
    paper: Mapping[str, Any] = field(default_factory=dict)

    def chosen(self, values: Mapping[str, Any], assignments: Sequence[str] = ()) -> dict[str, Any]:
        for text in assignments:
            values = merged(values, assignment(self.settings, text))
        return dict(values)

    def configured(self, values: Mapping[str, Any]) -> S:
        """The defaults, then the preset, then `values`."""
        if not isinstance(values, Mapping):
            raise FedlensError("The job's settings must be a JSON object.")
        return validated(self.settings, merged(self.paper if values.get("preset") == "paper" else {}, values))


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("nvflare", "torch", "numpy", "pandas")}
    return {"fedlens": __version__, "python": platform.python_version(), **libraries}

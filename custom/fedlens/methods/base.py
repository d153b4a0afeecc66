"""What every method is made of, and the frame in which it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import Field

from fedlens.config import Section, assignment, merged, validated
from fedlens.errors import FedlensError
from fedlens.federation import Call, Federation, Stage, Step
from fedlens.federation.federation import FederationSettings
from fedlens.federation.site import DemoWriter
from fedlens.files import Files
from fedlens.images.result import ImageResult
from fedlens.learning import Components, RowMean, Trained
from fedlens.learning.fedavg import Aggregator
from fedlens.privacy.policy import Promise
from fedlens.recommender.result import RecommenderResult
from fedlens.report.page import Page
from fedlens.results.summary import DataSummary, Fidelity, JobDetails, Scores, Summary
from fedlens.simulation.splitting import Cut, Split
from fedlens.tables.fraud.result import FraudResult
from fedlens.tables.result import TableResult

AnyResult = TableResult | FraudResult | ImageResult | RecommenderResult
AVERAGED_ADAM: dict[str, object] = {"optimiser": "adam", "server_optimiser": "average"}
"""Training with Adam at the sites, and a plain average at the server."""


class JobSettings(Section):
    preset: Literal["paper"] | None = Field(None, description="`paper`: the paper's method and hyper-parameters.")
    seed: int = Field(0, ge=0, lt=2**63, description="Repeats a run exactly, privacy noise aside.")
    federation: FederationSettings = FederationSettings()

    after_training: ClassVar[tuple[str, ...]] = ()
    """The sections that cannot change the trained model. A job may be resumed with other values in them."""

    @property
    def dataset(self) -> str:
        """Every job has a section `data`, which names it."""
        return str(dict(self)["data"].dataset)

    @property
    def determining(self) -> dict[str, Any]:
        """The settings that a resumed job must share: all but the server's patience and what follows training."""
        return self.model_dump(exclude={"federation", *self.after_training})

    @property
    def promise(self) -> Promise | None:
        return None


S = TypeVar("S", bound=JobSettings)


@dataclass(frozen=True)
class Inputs:
    """Files that the server has. They travel in the job folder, but for `test`, which only a simulation has."""

    start: Path | None = None
    public: Path | None = None
    test: Path | None = None
    model: Path | None = None


@dataclass(frozen=True)
class Job(Generic[S]):
    """One run of a method."""

    federation: Federation
    settings: S
    components: Components
    inputs: Inputs


@dataclass(frozen=True)
class Outcome:
    """What a method hands over, from which `run_method` builds results.json, the report and the sites' copies."""

    data: DataSummary
    scores: Scores
    trained: Trained[Any]
    importance: dict[str, float]
    fidelity: Fidelity
    files: Files
    page: Callable[[Summary], Page]
    delivery: Callable[..., Call]  # given the finished `files`, the step that stores them at a site
    details: JobDetails = field(default_factory=JobDetails)


@dataclass(frozen=True)
class Demo:
    description: str
    settings: Mapping[str, Any]
    write: DemoWriter


def _as_one_file(path: Path) -> tuple[str, bytes]:
    if path.is_dir():
        raise FedlensError(f"--public takes one file, and {path} is a folder.")
    return path.name, path.read_bytes()


@dataclass(frozen=True)
class Method(Generic[S]):
    name: str
    settings: type[S]
    run: Callable[[Job[S]], Outcome]
    stages: Callable[[S], Sequence[Stage[..., Any]]]  # those that `run` goes through with these settings
    result: type[AnyResult]
    split: Callable[[S, Cut, Inputs], tuple[dict[str, Path], Inputs]]
    check: Callable[[Job[S], Path], list[dict[str, str]]]  # the rows that `fedlens check` shows
    demo: Demo
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where they differ from those of `settings`
    paper: Mapping[str, Any] = field(default_factory=dict)
    # For a simulation without --public: what is public in the sites' own data, written into a folder.
    public_part: Callable[[S, Sequence[Path], Path], Path | None] = lambda _settings, _paths, _folder: None
    # The name and the content under which --public travels in a job folder.
    packed_public: Callable[[S, Path], tuple[str, bytes]] = lambda _settings, path: _as_one_file(path)
    aggregator: Callable[[S], Aggregator] = lambda _settings: RowMean()
    simulation: tuple[int, Split] = (2, "iid")  # into how many sites `--data` is split by default, and how
    check_model: Callable[[Path], object] | None = None  # for a job that takes --model: it raises if that is unusable

    def check_inputs(self, inputs: Inputs) -> None:
        if not self.check_model:
            if inputs.model:
                raise FedlensError(f"--model is for validate_model. {self.name} takes an earlier result with --start.")
        elif inputs.start or inputs.test or inputs.public:
            raise FedlensError(
                f"{self.name} scores --model on the sites' rows, and takes no --start, --test or --public."
            )
        elif inputs.model:
            self.check_model(inputs.model)

    def steps(self, settings: S) -> list[Step[...]]:
        """List all that the job may ask of a site."""
        protection = settings.promise.protection if settings.promise else "none"
        return list({step.name: step for stage in self.stages(settings) for step in stage.steps(protection)}.values())

    def chosen(self, values: Mapping[str, Any], assignments: Sequence[str] = ()) -> dict[str, Any]:
        for text in assignments:
            values = merged(values, assignment(self.settings, text))
        return dict(values)

    def configured(self, values: Mapping[str, Any]) -> S:
        """Apply the defaults, then the preset, then `values`."""
        if not isinstance(values, Mapping):
            raise FedlensError("The job's settings must be a JSON object.")
        if values.get("preset") != "paper":
            return validated(self.settings, merged(self.defaults, values))
        settings = validated(self.settings, merged(merged(self.defaults, self.paper), values))
        chosen, usual = settings.model_dump(), self.configured({}).model_dump()
        if all(chosen[section][name] == usual[section][name] for section in self.paper for name in self.paper[section]):
            raise FedlensError("The other settings override all of the preset. Use `fedlens export --preset paper`.")
        return settings

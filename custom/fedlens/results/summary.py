"""results.json, as the typed parts from which it is built. Every job has every key but those of `JobDetails`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired

import numpy as np
from typing_extensions import TypedDict

from fedlens.arrays import Array, Arrays
from fedlens.evaluation.comparisons import Gap, Pooled
from fedlens.evaluation.intervals import GroupMetrics, Intervals
from fedlens.evaluation.metrics import Metrics
from fedlens.federation.journal import Loss, Release
from fedlens.learning.fedavg import History
from fedlens.privacy.policy import Unit


class DataSummary(TypedDict):
    task: str
    target: str | None
    classes: Sequence[str]
    rows: dict[str, int]  # by part; the summary adds those that were scored
    scored_unit: str  # what a row is: a row, an image or a user
    set_aside: dict[str, str]  # the reason, by column
    warnings: list[str]


class TrainingSummary(TypedDict):
    best_round: int
    history: History


class TriedSize(TypedDict):
    fitted: NotRequired[bool]  # to the pooled explanations of probes
    kept: NotRequired[bool]
    size: int
    relative_error: float


class TriedMethod(TypedDict):
    relative_error: float | None
    frechet_distance: float


class Fidelity(TypedDict):
    relative_error: float | None
    background_error: NotRequired[float | None]  # where explanations do without the background, what its error is
    background_size: NotRequired[int]
    probes: NotRequired[int]
    tried: NotRequired[list[TriedSize] | dict[str, TriedMethod]]  # for tables, or for images
    audit_noise: NotRequired[float]
    method: NotRequired[str]
    noise_floor: NotRequired[float]
    rules_r2: NotRequired[float | None]
    rules_r2_users: NotRequired[float | None]
    rules_on_users: NotRequired[
        dict[str, dict[str, float | None]]
    ]  # `r2` and `agreement`, of the rules and two controls


class CandidateSummary(TypedDict):
    network: str
    ratio: float
    validation_auprc: float | None
    gain: float | None
    kept: bool


class FraudSummary(TypedDict):
    threshold: float
    candidates: list[CandidateSummary]


class Coefficient(TypedDict):
    feature: str
    category: str | None
    estimate: float
    low: float
    high: float
    outcome: NotRequired[str]  # of several classes, the one that is compared with the first


class Interaction(TypedDict):
    features: list[str]
    strength: float  # the mean size of their Shapley interaction index


class CohortCell(TypedDict):
    missing: float
    mean: NotRequired[float]
    sd: NotRequired[float]
    shares: NotRequired[dict[str, float]]  # of all rows, by category


class CohortFeature(TypedDict):
    overall: CohortCell
    by_outcome: dict[str, CohortCell]


class Cohort(TypedDict):
    rows: int
    outcomes: dict[str, int]
    features: dict[str, CohortFeature]


class Decision(TypedDict):
    threshold: float
    rule: str  # where it comes from, in words
    confusion: NotRequired[list[list[int]]]  # the true class, then the predicted one


class Breakdown(TypedDict):
    groups: dict[str, GroupMetrics]
    gaps: dict[str, Gap]


class LeftOut(TypedDict):
    sites: dict[str, Metrics]
    pooled: dict[str, Pooled]


class JobDetails(TypedDict, total=False):
    cohort: Cohort
    decision: Decision
    by_subgroup: dict[str, Breakdown]  # by column
    between_sites: dict[str, Pooled]  # by metric
    left_out: LeftOut
    folds: int
    drift: dict[str, Any]
    model_sha256: str  # of the file that was validated, or of a result's results.json
    interactions: list[Interaction]
    baselines: dict[str, Metrics]
    coefficients: list[Coefficient]
    penalty: float
    labels: dict[str, str]  # the dictionary's label and unit, by column
    fraud: FraudSummary
    network: str
    backbone: str
    by_class: dict[str, GroupMetrics]
    gan: TrainingSummary
    items: int
    users: int
    popularity: GroupMetrics
    ease: GroupMetrics
    weight_drift: dict[str, float]


class PrivacySummary(TypedDict):
    epsilon: float | None
    delta: float | None
    unit: Unit | None
    secure_aggregation: bool
    min_group: int
    released: dict[str, Release]
    budget: dict[str, float]
    trusted_sites: NotRequired[int]  # how many other sites each counted on for its privacy noise
    blur: NotRequired[Literal["secret", "seeded"] | None]  # where it was drawn from; None under differential privacy


class Summary(DataSummary, TrainingSummary, JobDetails):
    format: int
    job: str
    demo: bool
    metrics: Metrics
    intervals: Intervals
    noised_metrics: bool
    subgroup: str | None  # the first of the columns in `by_subgroup`
    subgroups: dict[str, GroupMetrics]
    sites: dict[str, Metrics]
    importance: dict[str, float]  # the greatest first
    fidelity: Fidelity
    notes: list[str]  # in a demo, the first says so
    participation: dict[str, dict[Literal["lost"], Loss | None]]
    absent: list[str]  # sites that were meant to take part, and that the user allowed the job to start without
    devices: dict[str, str]  # on which the server and each site computed
    privacy: PrivacySummary
    settings: dict[str, Any]
    versions: dict[str, str]
    files: dict[str, str]  # checksums


@dataclass(frozen=True)
class Scores:
    """What a scoring stage finds."""

    sums: Arrays
    overall: GroupMetrics
    sites: dict[str, Metrics] = field(default_factory=dict)
    noised: bool = False
    subgroups: dict[str, dict[str, GroupMetrics]] = field(default_factory=dict)  # by column, then by name


def data_summary(task: str, rows: dict[str, int], unit: str, classes: Sequence[str] = ()) -> DataSummary:
    return DataSummary(task=task, target=None, classes=classes, rows=rows, scored_unit=unit, set_aside={}, warnings=[])


def by_size(names: Sequence[str], sizes: Array) -> dict[str, float]:
    return {names[index]: float(sizes[index]) for index in np.argsort(-sizes)}


def demo_notice(summary: Summary) -> list[str]:
    return summary["notes"][:1] if summary["demo"] else []

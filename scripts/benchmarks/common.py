"""What the benchmarks share: the paper's tables, simulated sites, and explanations from pooled rows."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table as Grid
from scipy import stats

import fedlens
from fedlens.arrays import Array
from fedlens.cli.run import Simulation, simulate
from fedlens.cli.sites import SiteOptions
from fedlens.data.holdout import TEST, TRAIN
from fedlens.explain.game import Background
from fedlens.explain.shapley import ShapleySettings, shapley_values
from fedlens.federation.federation import Federation, FederationSettings
from fedlens.federation.in_process import InProcess
from fedlens.federation.journal import Journal
from fedlens.federation.steps import ALWAYS, step
from fedlens.methods import method_named
from fedlens.methods.base import Inputs
from fedlens.privacy.policy import Promise
from fedlens.progress import Progress
from fedlens.reading.reader import read_table
from fedlens.report.page import Page
from fedlens.simulation.splitting import Cut
from fedlens.tables.background.building import BackgroundSettings, Builder
from fedlens.tables.background.sketch import measure_sketch
from fedlens.tables.models.model import Study
from fedlens.tables.result import TableResult

TARGETS = {
    "phoneme": "class",
    "magic": "class",
    "rice": "Class",
    "powerplant": "PE",
    "concrete": "Concrete compressive strength",
    "abalone": "Rings",
    "wdbc": "diagnosis",
}
PAPER_TABLES = list(TARGETS)[:6]
RESULTS = Path(__file__).resolve().parents[2] / "benchmark_results"


def data_folder() -> Path:
    if "FEDLENS_DATA" not in os.environ:
        sys.exit("Set FEDLENS_DATA to the folder with the data sets; docs/benchmarks.md lists them.")
    return Path(os.environ["FEDLENS_DATA"])


def table_path(name: str) -> Path:
    return data_folder() / "tabular" / f"{name}.csv"


@dataclass
class Experiment:
    """A finished run on one table, its sites still open, and the pooled rows that only a benchmark may see."""

    result: TableResult
    federation: Federation
    train: Array
    test: Array
    held_out: Array  # test and validation rows
    site_of_train: Array
    train_y: Array
    test_y: Array

    def background(self, **settings: Any) -> Background:
        chosen = BackgroundSettings(**settings)
        builder = builder_for(self.federation, self.result, len(self.train), chosen.frequencies)
        return builder.build(chosen.method, chosen.size)

    def private_background(self, epsilon: float) -> Background:
        """The sketch alone under differential privacy: the model, the columns' scale and the row count are public."""
        self.federation.begin(
            "private", "default", self.result.card.seed, Promise(epsilon=epsilon, unit="record"), {"epsilon": epsilon}
        )
        return self.background()

    def values(self, rows: Array, background: Background, evaluations: int = 300_000) -> Array:
        """Exact where that takes no more `evaluations` for a row, and else sampled with as many."""
        owners = self.result.schema.owners
        exact = 2 ** (int(owners.max()) + 1) * len(background.points) <= evaluations
        settings = ShapleySettings(exact_up_to=16 if exact else 1, evaluations=evaluations, tolerance=1e-9)
        return shapley_values(
            self.result.predictor.function(), rows, background, owners, settings, len(background.points)
        ).values


def builder_for(federation: Federation, result: TableResult, people: int, frequencies: int) -> Builder:
    study = Study(result.card.plan, result.predictor, result.card.output, rows=people, people=people)
    return Builder(federation, study.plan, measure_sketch(federation, study=study, count=frequencies), people)


def evenly(points: Array) -> Background:
    return Background.evenly(points.astype(np.float32))


def relative_error(values: Array, pooled: Array) -> float:
    return float(np.linalg.norm(values - pooled) / np.linalg.norm(pooled))


@contextmanager
def experiment(name: str, seed: int, sites: int = 10, settings: Sequence[str] = ()) -> Iterator[Experiment]:
    """Run the main job in process on `sites` skewed sites."""
    path, settings = (
        table_path(name),
        [f"seed={seed}", f"data.target={TARGETS[name]}", "explain.importance_rows=1", *settings],
    )
    with scratch() as folder:
        result = run_job(
            "fedshap_fcm", folder / "out", SiteOptions(path, sites, "skewed", policy=["site_figures=false"]), *settings
        )
        federation, files = reopened("fedshap_fcm", path, sites, "skewed", settings, folder)
        plan = result.card.plan
        tables = [read_table(file, plan.source.reading) for file in files]
        x = np.concatenate([plan.columns.encode(table) for table in tables])
        parts = np.concatenate(
            [plan.holdout.parts(table, file.stem) for table, file in zip(tables, files, strict=True)]
        )
        site_of = np.repeat(np.arange(sites), [len(table) for table in tables])
        y = np.concatenate([plan.columns.target.values(table) for table in tables])
        train, test = parts == TRAIN, np.random.default_rng(seed).permutation(np.flatnonzero(parts == TEST))
        yield Experiment(result, federation, x[train], x[test], x[~train], site_of[train], y[train], y[test])


@step("nothing", under=ALWAYS)
def keep_nothing(site) -> None:
    pass


def run_job(job: str, out: Path, sites: SiteOptions, *settings: str, nvflare: bool = False, **inputs: Path) -> Any:
    """The loaded result. A run in process spares what changes no result: the report and the sites' copies."""
    whole = method_named(job)
    bare = {"page": lambda _summary: Page("", "", [], []), "delivery": lambda files: keep_nothing()}
    method = whole if nvflare else replace(whole, run=lambda *given: replace(whole.run(*given), **bare))
    chosen = method.chosen({}, settings)
    simulate(
        Simulation(method, chosen, sites, Inputs(**inputs)),
        out,
        in_process=not nvflare,
        start="restart",
        overwrite=True,
    )
    return fedlens.load(out)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary:
        yield Path(temporary)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def reopened(
    job: str, data: Path, sites: int, split: str, settings: Sequence[str], folder: Path
) -> tuple[Federation, list[Path]]:
    """The sites that a run with these settings had, open for further steps, and their files."""
    method, options = method_named(job), SiteOptions(data, sites, split)
    configured = method.configured(method.chosen({}, settings))
    files, _ = method.split(configured, Cut(data, options.numbered, split, folder, configured.seed), Inputs())
    configs = options.configs(files, "default", folder / "again")
    journal = Journal(folder / "journal")
    federation = Federation(InProcess(configs), list(configs), journal, Progress(), FederationSettings())
    federation.begin(job, "default", configured.seed)
    return federation, list(files.values())


def geometric_mean(values: Sequence[float]) -> float:
    return float(np.exp(np.mean(np.log(values))))


def interval(values: Sequence[float], digits: int = 3) -> str:
    """The mean and the half-width of its 95% interval."""
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{np.mean(values):.{digits}f} ± {half_width:.{digits}f}"


def publish(name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Print `rows` and keep them in benchmark_results/."""
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(list(rows), indent=1))
    columns = list(dict.fromkeys(column for row in rows for column in row))
    grid = Grid(*columns, title=name)
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        grid.add_row(*(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells))
    Console(width=200, markup=False).print(grid)

"""Small data, and ways to run jobs and single steps on it."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import fedlens
from fedlens.arrays import pack, plain
from fedlens.cli.run import Simulation, simulate
from fedlens.cli.sites import SiteOptions
from fedlens.explain.explainers import Explainers
from fedlens.federation.federation import Federation, FederationSettings
from fedlens.federation.in_process import InProcess
from fedlens.federation.journal import Journal
from fedlens.federation.site_config import Dataset, SiteConfig
from fedlens.learning.fedavg import Components
from fedlens.methods import method_named
from fedlens.methods.base import Inputs, Job
from fedlens.methods.running import run_method
from fedlens.privacy.policy import Policy
from fedlens.progress import Progress
from fedlens.results.folder import write_result
from fedlens.tables.checks.giveaways import find_giveaways
from fedlens.tables.checks.units import compare_units
from fedlens.tables.columns.agreement import agree_on_columns
from fedlens.tables.columns.header import DataSettings
from fedlens.tables.models.network import Architecture, Network

ROOT = Path(__file__).resolve().parents[1]
QUICK = [
    "training.rounds=4",
    "network.hidden=16",
    "background.size=10",
    "background.max_size=10",
    "background.frequencies=128",
]
NO_AUDIT = [*QUICK, "background.audit=false"]


def patients(count, seed=0):
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(20, 90, count), rng.gamma(4, 2.5, count).round(3)
    ward, smoker = rng.choice(["north", "south", "east"], count), rng.choice(["yes", "no"], count)
    risk = (age - 55) / 10 - (dose - 10) / 4 + 1.5 * (ward == "east") + rng.logistic(size=count) / 2
    return pd.DataFrame(
        {
            "patient_id": [f"P{seed}-{number:05}" for number in range(count)],
            "age": age,
            "dose": np.where(rng.random(count) < 0.08, np.nan, dose),
            "pulse": rng.normal(70, 9, count).round(1),
            "ward": ward,
            "smoker": smoker,
            "outcome": np.where(risk > 1.5, "ill", "well"),
        }
    )


def site_files(folder, tables):
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for number, table in enumerate(tables, 1):
        files[f"site-{number}"] = table if isinstance(table, Path) else folder / f"site-{number}.csv"
        if not isinstance(table, Path):
            table.to_csv(files[f"site-{number}"], index=False)
    return files


def without_drawing():
    """Plots are still made, but laying them out would take a third of a short run."""
    return patch("matplotlib.figure.Figure.savefig", lambda _figure, text, **_options: text.write("<svg></svg>"))


def run(
    folder, tables, *settings, job="fedshap_fcm", policy=(), network=None, code=(), resume=False, draw=False, **inputs
):
    """Run a job in process, with one of `tables` at each site, and load its result. It is kept as `folder/out`."""
    method = method_named(job)
    sites = SiteOptions(named=[f"{name}={path}" for name, path in site_files(folder, tables).items()], policy=policy)
    simulation = Simulation(method, method.chosen({}, settings), sites, Inputs(**inputs), network, code)
    with nullcontext() if draw else without_drawing():
        simulate(simulation, folder / "out", in_process=True, start="resume" if resume else "restart", overwrite=True)
    if network:
        return folder / "out"
    result = fedlens.load(folder / "out")
    result.folder = folder / "out"
    return result


class Forgetful(Journal):
    """A journal that stores nothing, and shows a test every entry that the server wrote."""

    def __init__(self):
        self.entries = []

    def write(self, name, value):
        self.entries.append(plain(value))

    open = names = lambda self, *_: []
    read = remove = clear = archive = lambda self, *_: None


class Recorder(InProcess):
    """Keeps all that the server receives. `before` is called with each message, and may raise."""

    def __init__(self, configs, before=lambda sites, message: None, blur=1.0, network=None):
        super().__init__(configs, network, blur=blur)
        self.received, self.before = [], before

    def exchange(self, sites, message):
        self.before(sites, message)
        replies = super().exchange(sites, message)
        self.received.append((message, replies))
        return replies

    @property
    def raw(self):
        return b"".join(pack(replies) for _, replies in self.received)


def configs_for(folder, tables, **policy):
    policy = Policy(**{"min_sites": 1, "seeded_blur": True} | policy)
    return {
        name: SiteConfig(datasets={"default": Dataset(path=path)}, policy=policy, state=folder / "state" / name)
        for name, path in site_files(folder, tables).items()
    }


def federation_of(folder, tables, promise=None, secure=True, noise=None, blur=1.0, **policy):
    """Sites that are ready for single steps, outside any stage. Under a `promise` those get the multiplier `noise`."""
    configs = configs_for(folder, tables, **policy)
    transport = Recorder(configs, blur=blur)
    federation = Federation(transport, list(configs), Forgetful(), Progress(), FederationSettings(secure=secure))
    federation.transport = transport
    federation.begin("test", "default", 0, promise)
    federation.position.noise = noise
    return federation


def agreed(folder, tables, blur=1.0, **data):
    federation = federation_of(folder, tables, blur=blur)
    return federation, agree_on_columns(federation, data=DataSettings(**{"target": "outcome"} | data))


def parts(plan, tables):
    """Each row's part of the hold-out, with one of `tables` at each site."""
    by_site = enumerate(map(plan.columns.table, tables), 1)
    return np.concatenate([plan.holdout.parts(table, f"site-{number}") for number, table in by_site])


def examine(federation, agreement):
    """The warnings that a job gives between the agreement on columns and training."""
    plan, rows_each = agreement.plan, agreement.counts.rows_each
    return find_giveaways(federation, plan=plan, rows_each=rows_each) + compare_units(federation, plan=plan)


def network(inputs, seed=0, **shape):
    return Network(architecture=Architecture(**{"inputs": inputs, "outputs": 1} | shape)).initialised(None, seed)


def run_over(
    transport,
    method,
    settings,
    out,
    journal=None,
    listener=lambda _event: None,
    transcript=None,
    network=None,
    **inputs,
):
    """Run a job over a transport of the test's own, and return its summary."""
    settings = method.configured(method.chosen({}, settings))
    sites = list(transport.agents)
    federation = Federation(
        transport, sites, journal or Forgetful(), Progress(listener), settings.federation, transcript
    )
    job = Job(federation, settings, Components(method.aggregator(settings), Explainers(), network), Inputs(**inputs))
    with without_drawing():
        return run_method(method, job, lambda files: write_result(out, files))


def command(*arguments, cwd=None, **options):
    words = [sys.executable, "-m", "fedlens", *map(str, arguments)]
    return subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=600, check=False, **options)


def cli(*arguments, stream="output"):
    """A command's output, or only its `stream="stdout"`, from this process. A failure raises its FedlensError."""
    from typer.testing import CliRunner

    from fedlens.cli.main import app

    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"})
    assert done.exit_code == 0, done.output
    return getattr(done, stream)


def path_with_cards(folder, count):
    """A PATH on which nvidia-smi answers as it does for so many T4 cards, which are sold as 16 GB."""
    (program := folder / "bin/nvidia-smi").parent.mkdir()
    answer = 'case "$1" in *index*) echo "$card" ;; *) echo "15360 MiB" ;; esac'
    program.write_text(f"#!/bin/sh\necho header\nfor card in $(seq 0 {count - 1}); do {answer}; done\n")
    program.chmod(0o755)
    return f"{program.parent}{os.pathsep}{os.environ['PATH']}"


def as_flags(settings):
    return [word for setting in settings for word in ("--set", setting)]


def same_model(a, b, tolerance=1e-6):
    import safetensors.numpy

    first, second = (safetensors.numpy.load_file(folder / "weights.safetensors") for folder in (a, b))
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=tolerance, err_msg=name)

"""The commands and their options. Each imports its work when it runs, so that --help answers at once."""

import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fedlens import __version__
from fedlens.errors import FedlensError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class Split(StrEnum):
    iid = "iid"
    dirichlet = "dirichlet"
    skewed = "skewed"


Job = Annotated[str, Argument(help="The job, such as fedshap_fcm.")]
Result = Annotated[Path, Argument(help="A result folder.")]
Target = Annotated[
    str | None, Option(help="The column to predict: its name or, without a header, its position from 1.")
]
Positive = Annotated[str | None, Option(help="The positive class: labels, or a rule such as '>0'.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; may be repeated.")]
Preset = Annotated[str | None, Option(help="'paper': the paper's method and hyper-parameters.")]
Seed = Annotated[int | None, Option(help="Repeats a run exactly, privacy noise aside.")]
Start = Annotated[Path | None, Option(help="An earlier result, or a safetensors file of weights, to start from.")]
Public = Annotated[Path | None, Option(help="Rows that are not secret, for the scale of the columns.")]
Network = Annotated[str | None, Option(metavar="MODULE.CLASS", help="Your own torch network.")]
Code = Annotated[list[Path] | None, Option(help="A Python file with that network; may be repeated.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already at --out.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def fedlens(_version: Annotated[bool, Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    """Train one model across sites without pooling their data, and explain it the same way everywhere."""


def _chosen(target: str | None, positive: str | None, preset: str | None, seed: int | None) -> dict[str, Any]:
    data = {name: value for name, value in {"target": target, "positive": positive}.items() if value is not None}
    return {
        name: value
        for name, value in {"preset": preset, "seed": seed, "data": data or None}.items()
        if value is not None
    }


@app.command()
def run(
    job: Job,
    out: Annotated[Path, Option(help="The result folder. Checkpoints and the sites' own files go to OUT.run.")] = Path(
        "out"
    ),
    data: Annotated[Path | None, Option(help="One file, to split into simulated sites.")] = None,
    sites: Annotated[int | None, Option(min=1, max=100, help="How many sites to split it into. [default: 2]")] = None,
    split: Annotated[Split | None, Option(help="How to split it. [default: iid]")] = None,
    site: Annotated[list[str] | None, Option(metavar="NAME=PATH", help="A site and its own file; repeat it.")] = None,
    target: Target = None,
    positive: Positive = None,
    settings: Settings = None,
    preset: Preset = None,
    seed: Seed = None,
    test: Annotated[Path | None, Option(help="Score on these rows, in place of held-out ones.")] = None,
    public: Public = None,
    start: Start = None,
    network: Network = None,
    code: Code = None,
    policy: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="The simulated sites' policy.")] = None,
    in_process: Annotated[bool, Option("--in-process", help="Run the same steps without NVFLARE.")] = False,
    resume: Annotated[bool, Option("--resume", help="Continue this same command from its checkpoint.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Run a job on this machine. Without --data or --site, it runs on demo data."""
    from fedlens.cli.run import Simulation, run_simulation
    from fedlens.cli.sites import SiteOptions
    from fedlens.methods import method_named
    from fedlens.methods.base import Inputs

    method = method_named(job)
    chosen = method.chosen(_chosen(target, positive, preset, seed), settings or ())
    where = SiteOptions(data, sites, split.value if split else None, site or (), policy or ())
    simulation = Simulation(method, chosen, where, Inputs(start, public, test), network, code or ())
    run_simulation(simulation, out, in_process=in_process, resume=resume, overwrite=overwrite)


@app.command()
def explain(
    result: Result,
    rows: Annotated[Path, Argument(help="The rows to explain.")],
    out: Annotated[Path, Option(help="A .csv, .parquet or .json file to write.")],
    output: Annotated[str | None, Option(help="What to explain: probability or log_odds.")] = None,
    network: Network = None,
    code: Code = None,
) -> None:
    """Predictions and reasons for new rows, from the result folder alone."""
    from fedlens.cli.explain import explain_file
    from fedlens.cli.own_network import import_network

    explain_file(result, rows, out, output, import_network(network, code or ()))


@app.command()
def evaluate(
    result: Result,
    rows: Annotated[Path, Argument(help="Rows that have the target.")],
    network: Network = None,
    code: Code = None,
) -> None:
    """Metrics on new labelled rows, as JSON."""
    from fedlens.cli.explain import evaluate_file
    from fedlens.cli.own_network import import_network

    evaluate_file(result, rows, import_network(network, code or ()))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except FedlensError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.strerror}: {error.filename}." if error.filename else f"Error: {error}.")

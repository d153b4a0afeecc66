"""The commands and their options. Each imports its work when it runs, so that --help answers at once."""

import io
import signal
import sys
from contextlib import AbstractContextManager, closing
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


JobName = Annotated[str, Argument(help="The job, such as fedshap_fcm.")]
ResultFolder = Annotated[Path, Argument(help="A result folder.")]
Target = Annotated[str | None, Option(help="The column to predict: its name or, without a header, its number.")]
Positive = Annotated[str | None, Option(help="The positive class: labels, or a rule such as '>0'.")]
Dictionary = Annotated[Path | None, Option(help="The study's data dictionary: labels, units, types, codes and roles.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; may be repeated.")]
Reading = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="How the file is read: data.decimal…")]
Preset = Annotated[str | None, Option(help="'paper': the paper's method and hyper-parameters.")]
Seed = Annotated[int | None, Option(help="Repeats a run exactly, privacy noise aside.")]
Start = Annotated[Path | None, Option(help="An earlier result, or a safetensors file of weights, to start from.")]
Public = Annotated[Path | None, Option(help="What is not secret: rows for the columns' scale, images, or a catalogue.")]
Network = Annotated[str | None, Option(metavar="MODULE.CLASS", help="Your own torch network.")]
Code = Annotated[list[Path] | None, Option(help="A Python file with that network; may be repeated.")]
ModelFile = Annotated[Path | None, Option(help="For validate_model: a result, or an XGBoost, LightGBM or ONNX file.")]
Threshold = Annotated[float | None, Option(help="For two classes: flag from this probability on.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N; auto takes a GPU if there is one.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already at --out.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def fedlens(_version: Annotated[bool, Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    """Train one model across sites without pooling their data, and explain it the same way everywhere."""


def _chosen(
    target: str | None,
    positive: str | None,
    dictionary: Path | None,
    preset: str | None,
    seed: int | None,
    threshold: float | None = None,
) -> dict[str, Any]:
    from fedlens.reading.dictionary_file import read_dictionary

    def given(**options: object) -> dict[str, Any]:
        return {name: value for name, value in options.items() if value is not None}

    entries = dictionary and [entry.model_dump(mode="json") for entry in read_dictionary(dictionary)]
    data = given(target=target, positive=positive, dictionary=entries) or None
    return given(preset=preset, seed=seed, data=data, threshold=given(value=threshold) or None)


def _on(device: str) -> AbstractContextManager[None]:
    from fedlens import devices

    devices.choose(device)
    return devices.failures_named()


@app.command()
def run(
    job: JobName,
    out: Annotated[Path, Option(help="The result folder. Checkpoints and sites' files go to OUT.run.")] = Path("out"),
    data: Annotated[Path | None, Option(help="One file, to split into simulated sites.")] = None,
    sites: Annotated[int | None, Option(min=1, max=100, help="Into how many sites. [default: 2, or the job's]")] = None,
    split: Annotated[Split | None, Option(help="How to split it. [default: iid, or the job's]")] = None,
    site: Annotated[list[str] | None, Option(metavar="NAME=PATH", help="A site and its own file; repeat it.")] = None,
    target: Target = None,
    positive: Positive = None,
    dictionary: Dictionary = None,
    settings: Settings = None,
    preset: Preset = None,
    seed: Seed = None,
    test: Annotated[Path | None, Option(help="Score on these rows, in place of held-out ones.")] = None,
    public: Public = None,
    start: Start = None,
    model: ModelFile = None,
    threshold: Threshold = None,
    network: Network = None,
    code: Code = None,
    policy: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="The simulated sites' policy.")] = None,
    transcript: Annotated[Path | None, Option(help="A folder for every total that the server opens.")] = None,
    in_process: Annotated[bool, Option("--in-process", help="Run the same steps without NVFLARE.")] = False,
    resume: Annotated[bool, Option("--resume", help="Continue this same command from its checkpoint.")] = False,
    restart: Annotated[bool, Option("--restart", help="Delete this command's checkpoint, and start anew.")] = False,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Run a job on this machine. Without --data or --site, it runs on demo data."""
    from fedlens.cli.display import Display
    from fedlens.cli.run import Simulation, simulate
    from fedlens.cli.sites import SiteOptions
    from fedlens.config import merged
    from fedlens.federation.journal import Start as Beginning
    from fedlens.methods import method_named
    from fedlens.methods.base import Inputs
    from fedlens.methods.running import closing_words

    method = method_named(job)
    chosen = method.chosen(_chosen(target, positive, dictionary, preset, seed, threshold), settings or ())
    if resume and restart:
        raise FedlensError("Give either --resume or --restart, not both.")
    if data:
        sites, split = sites or method.simulation[0], split or Split(method.simulation[1])
    elif model and not site:
        raise FedlensError("Give the rows that score the model with --data, or with --site for each site.")
    elif not site:
        chosen = merged(method.demo.settings, chosen)
    where = SiteOptions(data, sites, split.value if split else None, site or (), policy or (), device)
    simulation = Simulation(method, chosen, where, Inputs(start, public, test, model), network, code or (), transcript)
    with closing(Display()) as display:
        begin: Beginning = "resume" if resume else "restart" if restart else "new"
        simulate(simulation, out, display.show, in_process=in_process, start=begin, overwrite=overwrite)
    print("\n".join(closing_words(out)))


@app.command()
def explain(
    result: ResultFolder,
    rows: Annotated[Path, Argument(help="The rows to explain.")],
    out: Annotated[Path, Option(help="A .csv, .parquet or .json file to write.")],
    output: Annotated[
        str | None, Option(help="What to explain: probability, log_odds or, for several classes, margin.")
    ] = None,
    method: Annotated[str | None, Option(help="For fraud_fedavg: lime or shap. [default: shap]")] = None,
    threshold: Threshold = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="How rows are read and explained: data.decimal, explain.tolerance…"),
    ] = None,
    top: Annotated[int | None, Option(min=1, help="Reasons for a row, up to 4; or a user's items.")] = None,
    report: Annotated[bool, Option("--report", help="Also plot these rows, in an .html file beside --out.")] = False,
    network: Network = None,
    code: Code = None,
    device: Device = "auto",
) -> None:
    """Predictions and reasons for new rows, from the result folder alone."""
    from fedlens.cli.explain import explain_file
    from fedlens.cli.own_network import import_network
    from fedlens.results.result import Options

    options = Options(output=output, method=method, threshold=threshold, top=top, set=settings)
    with _on(device):
        explain_file(result, rows, out, options, report=report, network=import_network(network, code or ()))


@app.command()
def evaluate(
    result: ResultFolder,
    rows: Annotated[Path, Argument(help="Rows that have the target.")],
    threshold: Threshold = None,
    subgroup: Annotated[
        list[str] | None, Option(help="A column to break metrics down by. [default: the job's]")
    ] = None,
    settings: Reading = None,
    network: Network = None,
    code: Code = None,
    device: Device = "auto",
) -> None:
    """Metrics on new labelled rows, as JSON."""
    from fedlens.cli.explain import evaluate_file
    from fedlens.cli.own_network import import_network
    from fedlens.results.result import Options

    options = Options(threshold=threshold, subgroup=subgroup, set=settings)
    with _on(device):
        evaluate_file(result, rows, options, import_network(network, code or ()))


@app.command()
def predict(
    result: ResultFolder,
    rows: Annotated[Path, Argument(help="The rows to score.")],
    out: Annotated[Path, Option(help="A .csv, .parquet or .json file to write.")],
    threshold: Threshold = None,
    settings: Reading = None,
    network: Network = None,
    code: Code = None,
    device: Device = "auto",
) -> None:
    """Predictions for a table's new rows, without explanations."""
    from fedlens.cli.explain import predict_file
    from fedlens.cli.own_network import import_network
    from fedlens.results.result import Options

    with _on(device):
        predict_file(result, rows, out, Options(threshold=threshold, set=settings), import_network(network, code or ()))


@app.command()
def drift(
    result: ResultFolder,
    rows: Annotated[Path, Argument(help="New rows, with or without the target.")],
    settings: Reading = None,
    network: Network = None,
    code: Code = None,
    device: Device = "auto",
) -> None:
    """How a table's new rows differ from those that trained the model, as JSON."""
    from fedlens.cli.explain import drift_file
    from fedlens.cli.own_network import import_network
    from fedlens.results.result import Options

    with _on(device):
        drift_file(result, rows, Options(set=settings), import_network(network, code or ()))


@app.command()
def check(
    path: Annotated[Path, Argument(help="A site's file.")],
    target: Target = None,
    positive: Positive = None,
    dictionary: Dictionary = None,
    settings: Settings = None,
    job: Annotated[str, Option(help="The job that will read it.")] = "fedshap_fcm",
    public: Public = None,
    model: ModelFile = None,
    kit: Annotated[Path | None, Option(help="The site's startup kit, for its policy and spent budget.")] = None,
    write_dictionary: Annotated[Path | None, Option(help="Draft a data dictionary from the file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file at --write-dictionary.")] = False,
) -> None:
    """How a site's file is read, and what would leave the site."""
    from fedlens.cli.check import check_file, write_draft
    from fedlens.methods import method_named
    from fedlens.methods.base import Inputs

    method = method_named(job)
    chosen = method.chosen(_chosen(target, positive, dictionary, None, None), settings or ())
    if not write_dictionary or write_draft(method, chosen, path, write_dictionary, kit, overwrite=overwrite):
        method.check_inputs(inputs := Inputs(public=public, model=model))
        check_file(method, chosen, path, kit, inputs)


@app.command()
def export(
    job: JobName,
    out: Annotated[Path, Option(help="The job folder to write.")],
    target: Target = None,
    positive: Positive = None,
    dictionary: Dictionary = None,
    settings: Settings = None,
    preset: Preset = None,
    seed: Seed = None,
    sites: Annotated[str, Option(metavar="A,B,C", help="The sites that take part. [default: all]")] = "",
    gpus: Annotated[int, Option(min=0, help="GPUs to ask of each site.")] = 0,
    gpu_memory: Annotated[int | None, Option(min=1, help="GiB to reserve on each of them. [default: 8]")] = None,
    no_custom: Annotated[bool, Option("--no-custom", help="Leave out the app that only a simulator needs.")] = False,
    public: Public = None,
    start: Start = None,
    model: ModelFile = None,
    threshold: Threshold = None,
    network: Network = None,
    code: Code = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a job folder for the admin console."""
    from fedlens.cli.export import export_job
    from fedlens.cli.sites import site_names
    from fedlens.flare.job import USUAL_GPU_MEMORY, JobFolder, full_settings
    from fedlens.methods import method_named
    from fedlens.methods.base import Inputs

    method = method_named(job)
    values = full_settings(
        method, method.chosen(_chosen(target, positive, dictionary, preset, seed, threshold), settings or ())
    )
    names = site_names(sites)
    method.check_inputs(inputs := Inputs(start=start, public=public, model=model))
    if method.check_model and not model:
        raise FedlensError(f"{job} needs the model to validate. Give it with --model.")
    memory, own = gpu_memory or USUAL_GPU_MEMORY, code or ()
    folder = JobFolder(
        job, values, names, gpus, memory, simulator_app=not no_custom, network=network, code=own, inputs=inputs
    )
    export_job(folder, out, overwrite)


@app.command()
def site(
    kit: Annotated[Path, Argument(help="The unzipped startup kit of a site or of the server.")],
    dataset: Annotated[list[str] | None, Option(metavar="NAME=PATH", help="A data set that jobs may name.")] = None,
    policy: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="The site's policy.")] = None,
    allow: Annotated[list[str] | None, Option(metavar="MODULE.CLASS", help="A further class to allow.")] = None,
    gpus: Annotated[int | None, Option(min=0, help="GPUs to offer to jobs.")] = None,
    gpu_memory: Annotated[int | None, Option(min=1, help="GiB to offer of each. [default: all]")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N, for jobs that ask for no GPU.")] = None,
    sites: Annotated[str, Option(metavar="A,B,C", help="For the server: all sites of the federation.")] = "",
    no_custom: Annotated[bool, Option("--no-custom", help="Refuse jobs that bring their own code.")] = False,
) -> None:
    """Apply the workspace templates to a startup kit, keeping what it already has."""
    from fedlens.cli.kits import KitOptions, prepare_kit
    from fedlens.cli.sites import site_names

    options = KitOptions(
        dataset or (),
        policy or (),
        allow or (),
        gpus,
        gpu_memory,
        no_custom=no_custom,
        device=device,
        sites=site_names(sites),
    )
    print("\n".join(prepare_kit(kit, options)))


@app.command()
def catalogue(
    source: Annotated[Path, Argument(help="A table of items; with --omdb, a list of IMDb identifiers or titles.")],
    out: Annotated[Path, Option(help="A .safetensors file of vectors; with --omdb, a table.")],
    omdb: Annotated[bool, Option("--omdb", help="Fetch the table from OMDb, with the key in OMDB_API_KEY.")] = False,
    limit: Annotated[int, Option(min=1, help="The most requests to OMDb in this run.")] = 1000,
    fasttext: Annotated[Path | None, Option(help="Pretrained fastText vectors, as a .bin file.")] = None,
    sentence_model: Annotated[str | None, Option(help="A folder with the sentence model, or another's name.")] = None,
) -> None:
    """Compute the recommender's item vectors ahead of a job, or fetch its items from OMDb."""
    from fedlens.cli.catalogue import fetch_catalogue, prepare_catalogue

    if omdb:
        fetch_catalogue(source, out, limit)
    else:
        prepare_catalogue(source, out, sentence_model, fasttext)


@app.command()
def generate(
    items: Annotated[Path, Argument(help="A table of items with genres.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    users: Annotated[int, Option(min=1, max=1_000_000)] = 2000,
    negatives: Annotated[float, Option(min=0, help="Negatives for each positive.")] = 1.0,
    seed: int = 0,
) -> None:
    """Synthetic users for the recommender, in ten classes with preferred genres."""
    from fedlens.cli.catalogue import generate_folder

    generate_folder(items, out, users, negatives, seed)


@app.command("demo-federation")
def demo_federation(
    job: JobName = "fedshap_fcm",
    folder: Annotated[Path, Option(help="Where the kits and the download go.")] = Path("demo_federation"),
) -> None:
    """Provision a federation on localhost, run a job's demo on it, and stop it."""
    from fedlens.cli import demo_federation

    demo_federation.demo_federation(job, folder)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that cannot show ε must not end a run
    try:
        app()
    except FedlensError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.strerror}: {error.filename}." if error.filename else f"Error: {error}.")

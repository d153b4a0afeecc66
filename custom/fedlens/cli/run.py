"""`fedlens run`: a job on this machine, through NVFLARE's simulator or in process."""

import fcntl
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from fedlens import devices
from fedlens.cli.own_network import import_network
from fedlens.cli.scratch import kept_scratch
from fedlens.cli.sites import SiteOptions, site_errors
from fedlens.errors import FedlensError
from fedlens.explain.explainers import Explainers
from fedlens.federation import Federation
from fedlens.federation.in_process import InProcess
from fedlens.federation.journal import Journal, Start
from fedlens.federation.transcript import Transcript, check_transcript
from fedlens.files import DRAFT
from fedlens.learning import Components
from fedlens.methods import DEMOS
from fedlens.methods.base import Inputs, Job, Method
from fedlens.methods.running import run_method
from fedlens.progress import Listener, Progress, unheard
from fedlens.results.folder import SUMMARY, write_result
from fedlens.simulation.splitting import Cut


@dataclass(frozen=True)
class Simulation:
    method: Method[Any]
    chosen: Mapping[str, Any]
    sites: SiteOptions
    inputs: Inputs = field(default_factory=Inputs)
    network: str | None = None
    code: Sequence[Path] = ()
    transcript: Path | None = None


def simulate(
    simulation: Simulation, out: Path, show: Listener = unheard, *, in_process: bool, start: Start, overwrite: bool
) -> None:
    method, options = simulation.method, simulation.sites
    settings = method.configured(simulation.chosen)
    devices.choose(options.device)
    network = import_network(simulation.network, simulation.code)
    inputs = Inputs(*(_existing(path) for path in vars(simulation.inputs).values()))
    method.check_inputs(inputs)
    if inputs.model and inputs.model.is_relative_to(out.resolve()):
        raise FedlensError(f"The result would replace {out}, which holds the model. Choose another --out.")
    _check_out(out, overwrite)
    out = out.resolve()
    state = out.with_name(out.name + ".run")
    transcript = simulation.transcript and simulation.transcript.resolve()
    if transcript and (transcript.is_relative_to(out) or out.is_relative_to(transcript)):
        raise FedlensError("A transcript is not for those who get the result. Choose a --transcript apart from --out.")
    with _locked(state) as lock, kept_scratch(lock) as scratch:
        files = options.own_files()
        if options.data:
            cut = Cut(options.data, options.numbered, options.split or "iid", scratch.folder, settings.seed)
            files, inputs = method.split(settings, cut, inputs)
        if files and not inputs.public and not inputs.start:
            inputs = replace(inputs, public=method.public_part(settings, list(files.values()), scratch.folder))
        configs = options.configs(files or None, settings.dataset, state / "sites")
        if transcript and start != "resume":
            check_transcript(transcript, overwrite=overwrite)
        earlier_errors = {name: len(site_errors(config)) for name, config in configs.items()}
        try:
            if in_process:
                transport = InProcess(configs, network, DEMOS)
                with closing(Journal(state / "journal", start)) as journal, closing(transport):
                    record = Transcript(transcript, replace=start != "resume") if transcript else None
                    federation = Federation(
                        transport, list(configs), journal, Progress(show), settings.federation, record
                    )
                    components = Components(method.aggregator(settings), Explainers(), network)
                    run_method(method, Job(federation, settings, components, inputs), partial(write_result, out))
            else:
                from fedlens.cli.simulator import run_simulator
                from fedlens.flare.job import JobFolder
                from fedlens.flare.persistor import ServerConfig

                folder = JobFolder(
                    method.name, simulation.chosen, network=simulation.network, code=simulation.code, inputs=inputs
                )
                server = ServerConfig(
                    journal=state / "journal",
                    result=out,
                    test=inputs.test,
                    transcript=transcript,
                    start=start,
                    device=options.device,
                )
                run_simulator(folder, configs, server, scratch=scratch, log=state / "simulator.log", show=show)
        except FedlensError as error:
            site = getattr(error, "site", "")
            if site not in configs or not (details := site_errors(configs[site])[earlier_errors[site] :]):
                raise
            raise FedlensError(f"{error}\nAt the site, and not sent to the server: {details[-1]}") from None


@contextmanager
def _locked(state: Path) -> Iterator[IO[str]]:
    try:
        state.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        advice = "If --out is a mounted volume, choose a folder inside it."
        raise FedlensError(f"Cannot make {state} for the checkpoint: {error.strerror}. {advice}") from None
    with (state / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FedlensError(f"Another run is writing to {state.with_suffix('')}. Choose another --out.") from None
        yield lock


def _existing(path: Path | None) -> Path | None:
    if path and not path.exists():
        raise FedlensError(f"There is no file {path}. Check the path.")
    return path and path.resolve()


def _check_out(out: Path, overwrite: bool) -> None:
    if not out.exists():
        return
    if (out / SUMMARY).exists() and not overwrite:
        raise FedlensError(f"{out} already holds a result. Choose another --out, or pass --overwrite.")
    entries = [] if out.is_file() else [entry.name for entry in out.iterdir()]
    others = [name for name in entries if name != "lost+found" and not name.startswith(".")]
    cut_short = any(name.startswith(f".{DRAFT}.") for name in entries)  # a run died while it wrote its result
    if out.is_file() or (others and SUMMARY not in others and not cut_short):
        raise FedlensError(f"{out} exists and is not a result folder. Choose another --out.")
    try:
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise FedlensError(f"Cannot write the result to {out}: {error.strerror}. Choose another --out.") from None

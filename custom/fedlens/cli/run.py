"""`fedlens run`: a job on this machine, through NVFLARE's simulator or in process."""

import fcntl
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedlens.cli.display import Display
from fedlens.cli.own_network import import_network
from fedlens.cli.sites import SiteOptions, site_detail
from fedlens.errors import FedlensError
from fedlens.explain.explainers import Explainers
from fedlens.federation.federation import Federation
from fedlens.federation.in_process import InProcess
from fedlens.federation.site_config import SiteConfig
from fedlens.methods.base import Cut, Inputs, Method, Parts
from fedlens.methods.running import closing_words, run_method
from fedlens.progress import Event, Progress
from fedlens.storage.journal import FileJournal
from fedlens.storage.result_folder import SUMMARY, read_result, write_result


@dataclass(frozen=True)
class Simulation:
    method: Method[Any]
    chosen: Mapping[str, Any]
    sites: SiteOptions
    inputs: Inputs = field(default_factory=Inputs)
    network: str | None = None
    code: Sequence[Path] = ()


def run_simulation(
    simulation: Simulation, out: Path, *, in_process: bool = False, resume: bool = False, overwrite: bool = False
) -> None:
    with closing(Display()) as display:
        simulate(simulation, out, display.show, in_process=in_process, resume=resume, overwrite=overwrite)
    print("\n".join(closing_words(read_result(out)[0], out)))


def simulate(
    simulation: Simulation,
    out: Path,
    show: Callable[[Event], None] = lambda _event: None,
    *,
    in_process: bool = False,
    resume: bool = False,
    overwrite: bool = False,
) -> None:
    method, options = simulation.method, simulation.sites
    settings = method.configured(simulation.chosen)
    network = import_network(simulation.network, simulation.code)
    inputs = Inputs(*(_existing(path) for path in vars(simulation.inputs).values()))
    _check_out(out, overwrite)
    out = out.resolve()
    state = out.with_name(out.name + ".run")
    with _held(state), tempfile.TemporaryDirectory(prefix="fedlens-") as temporary:
        scratch, files = Path(temporary), options.own_files()
        if options.data:
            cut = Cut(options.data, options.numbered, options.split or "iid", scratch)
            files, inputs = method.split(settings, cut, inputs)
        if files and not inputs.public and not inputs.start:
            inputs = replace(inputs, public=method.public_part(list(files.values()), scratch))
        configs = options.configs(files or None, settings.dataset, state / "sites")
        if not resume:
            shutil.rmtree(state / "journal", ignore_errors=True)
        try:
            if in_process:
                with closing(FileJournal(state / "journal", resume)) as journal:
                    transport = InProcess(configs, network)
                    federation = Federation(transport, list(configs), journal, Progress(show), settings.federation)
                    parts = Parts(method.aggregator(settings), Explainers(), network)
                    run_method(method, settings, federation, parts, inputs, lambda result: write_result(out, result))
            else:
                _through_nvflare(replace(simulation, inputs=inputs), configs, out, state, scratch, resume, show)
        except FedlensError as error:
            config = configs.get(getattr(error, "site", ""))
            if not config or not (detail := site_detail(config)):
                raise
            raise FedlensError(f"{error}\nAt the site, and not sent to the server: {detail}") from None


def _through_nvflare(
    simulation: Simulation,
    configs: Mapping[str, SiteConfig],
    out: Path,
    state: Path,
    scratch: Path,
    resume: bool,
    show: Callable[[Event], None],
) -> None:
    from fedlens.cli import simulator
    from fedlens.flare.job import JobFolder
    from fedlens.flare.persistor import ServerConfig

    show({"kind": "stage", "text": f"Starting NVFLARE's simulator with {len(configs)} sites"})
    job = JobFolder(
        simulation.method.name,
        simulation.chosen,
        network=simulation.network,
        code=simulation.code,
        inputs=simulation.inputs,
    )
    server = ServerConfig(journal=state / "journal", result=out, test=simulation.inputs.test, must_resume=resume)
    simulator.simulate(job, configs, server, scratch, state / "simulator.log", show)


@contextmanager
def _held(state: Path) -> Iterator[None]:
    state.mkdir(parents=True, exist_ok=True)
    with (state / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FedlensError(f"Another run is writing to {state.with_suffix('')}. Choose another --out.") from None
        yield


def _existing(path: Path | None) -> Path | None:
    if path and not path.exists():
        raise FedlensError(f"There is no file {path}. Check the path.")
    return path and path.resolve()


def _check_out(out: Path, overwrite: bool) -> None:
    if (out / SUMMARY).exists():
        if not overwrite:
            raise FedlensError(f"{out} already holds a result. Choose another --out, or pass --overwrite.")
    elif out.exists() and (out.is_file() or any(out.iterdir())):
        raise FedlensError(f"{out} exists and is not a result folder. Choose another --out.")

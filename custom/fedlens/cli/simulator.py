"""Running NVFLARE's simulator as a child process, and following its progress."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from fedlens.cli.scratch import Scratch
from fedlens.errors import FedlensError
from fedlens.federation.site_config import SiteConfig
from fedlens.files import write_folder
from fedlens.flare.job import EVENTS_FILE, JobFolder
from fedlens.flare.persistor import SERVER_CONFIG_FILE, ServerConfig
from fedlens.progress import Event, Listener


class SimulatedFailure(FedlensError):
    def __init__(self, event: Event) -> None:
        super().__init__(event["text"])
        self.site = event["site"]


def run_simulator(
    job: JobFolder,
    sites: Mapping[str, SiteConfig],
    server: ServerConfig,
    *,
    scratch: Scratch,
    log: Path,
    show: Listener,
) -> None:
    show({"kind": "stage", "text": f"Starting NVFLARE's simulator with {len(sites)} sites"})
    write_folder(scratch.folder / "job", job.files())
    local = {f"fedlens.{name}.json": config.model_dump_json().encode() for name, config in sites.items()}
    write_folder(
        scratch.folder / "workspace" / "local", local | {SERVER_CONFIG_FILE: server.model_dump_json().encode()}
    )
    command = [sys.executable, "-m", "nvflare.cli", "simulator", "job", "-w", "workspace"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "-c", ",".join(sites), "-t", str(len(sites)), "-m", str(len(sites))],
            cwd=scratch.folder,
            env=scratch.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        for event in _follow(scratch.folder / "workspace" / "server" / "simulate_job" / EVENTS_FILE, process):
            if event["kind"] == "error":
                raise SimulatedFailure(event)
            if event["kind"] == "done":
                return
            show(event)
        raise FedlensError(f"The server stopped before the job's end. See {log}, then continue with --resume.")
    finally:
        # All is on disk by now, so there is no need to sit through the simulator's slow farewell.
        scratch.end_processes()
        process.wait()


def _follow(events: Path, process: subprocess.Popen[bytes]) -> Iterator[Event]:
    position, running = 0, True
    while running:
        time.sleep(0.1)
        running = process.poll() is None
        if events.exists():
            with events.open("rb") as file:
                file.seek(position)
                lines = [line for line in file if line.endswith(b"\n")]
            position += sum(map(len, lines))
            yield from map(json.loads, lines)

"""A provisioned federation on this machine: real kits, mutual TLS and the real admin console."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil
import yaml

from fedlens.errors import FedlensError
from fedlens.flare.job import EVENTS_FILE

SERVER, ADMIN = "localhost", "admin@example.org"
_MARK = "FEDLENS_LOCAL_KIT"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def provision(template: Path, sites: Sequence[str], folder: Path) -> Path:
    """Provision `template` with these sites and a free port. Returns the folder of kits."""
    project = yaml.safe_load(template.read_text("utf-8"))
    others = [member for member in project["participants"] if member["type"] != "client"]
    others[0]["fed_learn_port"] = free_port()
    clients = [{"name": name, "type": "client", "org": f"org{number}"} for number, name in enumerate(sites, 1)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "project.yml").write_text(yaml.safe_dump(project | {"participants": others + clients}))
    command = [sys.executable, "-m", "nvflare.cli", "provision", "-p", "project.yml", "-w", "."]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / str(project["name"]) / "prod_00"


class LocalFederation:
    """Starts the kits in `kits`, and on leaving ends those processes and no others."""

    def __init__(self, kits: Path, sites: Sequence[str]) -> None:
        self.kits, self.sites = kits.resolve(), list(sites)
        self._started: dict[str, psutil.Popen] = {}
        # The kits' scripts call python3, which must be this one. The sites share the machine's cores.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}

    def __enter__(self) -> Self:
        try:
            self.restart()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_error: object) -> None:
        for name in list(self._started):
            self.kill(name)

    def restart(self) -> None:
        """Kill whatever of it runs, the server first, then start it all and wait for the sites."""
        self.__exit__()
        for name in [SERVER, *self.sites]:
            self.start(name)
        self.wait_for_sites()

    def start(self, name: str) -> None:
        with (self.kits / f"{name}.out").open("ab") as output:
            self._started[name] = psutil.Popen(
                ["bash", str(self.kits / name / "startup" / "sub_start.sh"), "--once"],
                env=self._environment | {_MARK: str(self.kits / name)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def processes(self, name: str) -> list[psutil.Process]:
        """Return a kit's own process and its jobs', which outlive it but inherit its mark."""
        everyone = psutil.process_iter(["environ"])
        return [process for process in everyone if (process.info["environ"] or {}).get(_MARK) == str(self.kits / name)]

    def kill(self, name: str) -> None:
        parent = self._started.pop(name)
        for process in [parent, *self.processes(name)]:
            with suppress(psutil.Error):
                process.kill()
        parent.wait()

    def console(self, *commands: str) -> str:
        """Type `commands` into the admin console, and return what it printed."""
        script = ["bash", str(self.kits / ADMIN / "startup" / "fl_admin.sh")]
        typed = "\n".join([ADMIN, *commands, "bye", ""])
        done = subprocess.run(script, input=typed, env=self._environment, capture_output=True, text=True, timeout=120)
        return done.stdout + done.stderr

    def wait_for_sites(self, seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for name, process in self._started.items():
                if process.poll() is not None:
                    raise FedlensError(f"'{name}' stopped while starting. See {self.kits / name}.out.")
            time.sleep(1)
            status = self.console("check_status client")
            if all(re.search(rf"\| {re.escape(site)} .*No Jobs", status) for site in self.sites):
                return
        raise FedlensError(f"The sites did not join within {seconds:g} s. See the .out files in {self.kits}.")

    def submit(self, job: Path) -> str:
        answer = self.console(f'submit_job "{job.resolve()}"')
        if not (match := re.search(r"Submitted job: ([\w-]+)", answer)):
            raise FedlensError(f"The job was not accepted:\n{answer}")
        return match[1]

    def events(self, job_id: str) -> list[dict[str, Any]]:
        """Return the progress of a job while it runs."""
        with suppress(FileNotFoundError):
            lines = (self.kits / SERVER / job_id / EVENTS_FILE).read_text("utf-8").splitlines(keepends=True)
            return [json.loads(line) for line in lines if line.endswith("\n")]
        return []

    def wait(self, job_id: str, seconds: float = 3600) -> str:
        """Return the job's final status, such as FINISHED:COMPLETED."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(2)
            # The console is costly, so it is not asked while the job shows progress.
            if not self.events(job_id) and (match := re.search(r"FINISHED:\w+", self.console(f"list_jobs {job_id}"))):
                return match[0]
        raise FedlensError(f"Job {job_id} did not end within {seconds:g} s.")

    def download(self, job_id: str) -> Path:
        """Return the server's run folder, as the admin gets it."""
        answer = self.console(f"download_job {job_id}")
        folder = self.kits / ADMIN / "transfer" / job_id / "workspace"
        if not folder.is_dir():
            raise FedlensError(f"The download failed:\n{answer}")
        return folder

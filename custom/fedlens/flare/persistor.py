"""The server's components for storage: where it keeps its journal, for how long, and where it writes the result."""

import json
import threading
import time
from pathlib import Path

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_context import FLContext

from fedlens.config import Section, validated
from fedlens.devices import DeviceName
from fedlens.federation.journal import Journal, Start
from fedlens.files import Files
from fedlens.results.folder import write_result

SERVER_CONFIG_FILE = "fedlens_server.json"
_SWEEP_SECONDS = 3600


class ServerConfig(Section):
    """The server's own local/fedlens_server.json, if it has one. No job can name these paths."""

    journal: Path | None = None
    result: Path | None = None
    test: Path | None = None
    transcript: Path | None = None
    start: Start = "either"
    device: DeviceName | None = None  # by default the CPU, and `auto` in a simulation


def server_config(fl_ctx: FLContext) -> ServerConfig:
    path = Path(fl_ctx.get_workspace().get_site_config_dir()) / SERVER_CONFIG_FILE
    return validated(ServerConfig, json.loads(path.read_bytes())) if path.exists() else ServerConfig()


def run_folder(fl_ctx: FLContext) -> Path:
    return Path(fl_ctx.get_workspace().get_run_dir(fl_ctx.get_job_id()))


def server_journal(fl_ctx: FLContext) -> Journal:
    config, workspace = server_config(fl_ctx), Path(fl_ctx.get_workspace().get_root_dir())
    return Journal(config.journal or workspace / "fedlens" / "journal", config.start)


class JournalSweeper(FLComponent):
    """Lives in the server's own process, so that old journals are deleted even if no further job comes."""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.SYSTEM_START:
            threading.Thread(target=_sweep, args=[server_journal(fl_ctx)], name="fedlens-sweeper", daemon=True).start()


def _sweep(journal: Journal) -> None:
    while True:
        journal.expire()
        time.sleep(_SWEEP_SECONDS)


class ResultPersistor(FLComponent):
    """The result goes into the run's folder, which an admin downloads. The journal stays outside it."""

    def journal(self, fl_ctx: FLContext) -> Journal:
        return server_journal(fl_ctx)

    def folder(self, fl_ctx: FLContext) -> Path:
        return server_config(fl_ctx).result or run_folder(fl_ctx) / "result"

    def save(self, files: Files, fl_ctx: FLContext) -> None:
        write_result(self.folder(fl_ctx), files)

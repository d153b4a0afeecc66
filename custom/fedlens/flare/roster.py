"""Which sites a job is meant for. NVFLARE starts a job on those that are connected and willing, and names no others."""

from collections.abc import Sequence
from pathlib import Path

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_def import ALL_SITES

from fedlens.errors import FedlensError, quoted
from fedlens.files import write_file
from fedlens.flare.internals import abandon_unfinished_jobs, job_meta
from fedlens.flare.job import GPU_MEMORY, MEMORY_PROPERTY

ROSTER_FILE = "fedlens/sites.txt"


class Roster(FLComponent):
    """Lives in the server's own process, and adds each site that connects to the list in the kit's ROSTER_FILE.

    It also does what a job's meta.json cannot: reserve GPU memory at sites that the job does not name, and end the jobs
    that a crash of the server left running.
    """

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.SYSTEM_BOOTSTRAP:
            abandon_unfinished_jobs(fl_ctx)
        elif event_type in (EventType.CLIENT_HEARTBEAT_PROCESSED, EventType.BEFORE_CHECK_CLIENT_RESOURCES):
            kit = _kit(fl_ctx)
            connected = {client.name for client in fl_ctx.get_engine().get_clients()}
            if not connected <= (known := set(_listed(kit))):
                write_roster(kit, sorted(known | connected))
        if event_type == EventType.BEFORE_CHECK_CLIENT_RESOURCES:
            memory = fl_ctx.get_prop(FLContextKey.JOB_META).get("custom_props", {}).get(MEMORY_PROPERTY)
            for asked in fl_ctx.get_prop(FLContextKey.CLIENT_RESOURCE_SPECS).values():
                if memory and asked.get("num_of_gpus"):
                    asked.setdefault(GPU_MEMORY, memory)


def expected_sites(fl_ctx: FLContext) -> list[str]:
    """Return the sites that the job names or, for a job on all sites, those of the roster."""
    named = {site for sites in job_meta(fl_ctx)["deploy_map"].values() for site in sites} - {"server"}
    if ALL_SITES not in {site.upper() for site in named}:
        return sorted(named)
    if not (listed := _listed(_kit(fl_ctx))):
        raise FedlensError(
            "This job is for all sites, and the server keeps no list of them. Run `fedlens site` on the server's kit "
            "and restart it, or name the sites with `fedlens export --sites`."
        )
    return listed


def check_presence(present: Sequence[str], absent: Sequence[str], min_sites: int | None) -> None:
    if absent and len(present) < (min_sites or len(present) + 1):
        raise FedlensError(
            f"Site {quoted(absent)} takes no part: it is not connected, lacks the GPU that the job asks for, or "
            "refused or could not start the job. `get_job_meta` in the console has a refusal's reason. To run without "
            f"it, name the others with `fedlens export --sites`, or set federation.min_sites to {len(present)}."
        )


def write_roster(kit: Path, sites: Sequence[str]) -> None:
    write_file(kit / ROSTER_FILE, "".join(f"{site}\n" for site in sites).encode())


def _kit(fl_ctx: FLContext) -> Path:
    return Path(fl_ctx.get_workspace().get_root_dir())


def _listed(kit: Path) -> list[str]:
    path = kit / ROSTER_FILE
    return path.read_text("utf-8").split() if path.exists() else []

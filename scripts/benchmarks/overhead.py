"""What NVFLARE costs: the bare command against a job that only imports torch, and a round against a stock one."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from common import publish
from fedlens.files import write_folder
from fedlens.flare.job import JobFolder, stock_job
from fedlens.methods import METHODS
from fedlens.results.folder import to_json

HERE = Path(__file__).resolve().parent
PEERS = "overhead_peers"
DEMO = {"data": {"target": "diagnosis"}}
REPEATS = 2


def simulate(files: dict[str, bytes], *flags: str) -> tuple[float, list[float]]:
    """The command's time, and the moments that its server noted."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_folder(
            folder / "job", files | {f"app/custom/{path.name}": path.read_bytes() for path in HERE.glob("overhead_*")}
        )
        start = time.perf_counter()
        command = [sys.executable, "-m", "nvflare.cli", "simulator", "job", *flags]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds, moments = time.perf_counter() - start, next(folder.rglob("moments.txt"), None)
        return seconds, [float(line) for line in moments.read_text().split()] if moments else []


def peer_job(workflow: dict, components: list[dict], executor: str) -> dict[str, bytes]:
    client = {"format_version": 2, "executors": [{"tasks": ["train"], "executor": {"path": f"{PEERS}.{executor}"}}]}
    return {
        "meta.json": to_json({"name": "peer", "deploy_map": {"app": ["@ALL"]}}),
        "app/config/config_fed_server.json": to_json(
            {"format_version": 2, "workflows": [workflow], "components": components}
        ),
        "app/config/config_fed_client.json": to_json(client),
    }


def stock_fedavg(sites: int, rounds: int, executor: str) -> dict[str, bytes]:
    arguments = {"num_clients": sites, "num_rounds": rounds, "persistor_id": "persistor"}
    workflow = {"id": "fedavg", "path": "nvflare.app_common.workflows.fedavg.FedAvg", "args": arguments}
    return peer_job(workflow, [{"id": "persistor", "path": f"{PEERS}.TimedPersistor"}], executor)


def empty_rounds() -> dict[str, bytes]:
    """The main job, with the controller and the executor imported from a module that adds the empty rounds."""
    files = JobFolder(
        "fedshap_fcm", DEMO | {"training": {"rounds": 1}, "background": {"size": 2, "audit": False}}
    ).files()
    return {
        name: re.sub(rb"fedlens.flare.(controller|executor)", b"overhead_rounds", text) for name, text in files.items()
    }


def median_gap(moments: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(moments[1:]))


def compared(what: str, ours: float, peer: str, theirs: float) -> dict[str, object]:
    return {"measure": what, "seconds": ours, "peer": peer, "peer's seconds": theirs, "ratio": ours / theirs}


def main() -> None:
    import_only = peer_job({"id": "once", "path": f"{PEERS}.OneTask"}, [], "ImportsTorch")
    jobs = {
        "bare": JobFolder("fedshap_fcm", DEMO).files(),
        "unmasked": JobFolder("fedshap_fcm", DEMO | {"federation": {"secure": False}}).files(),
        "unaudited": JobFolder("fedshap_fcm", DEMO | {"background": {"audit": False}}).files(),
        "import": import_only,
    }
    times = [{name: simulate(files)[0] for name, files in jobs.items()} for _ in range(REPEATS)]
    median = {name: statistics.median(run[name] for run in times) for name in jobs}
    rows = [
        compared("the bare command", median["bare"], "a job that imports torch", median["import"]),
        compared("the bare command", median["bare"], "the same without masks", median["unmasked"]),
        compared("the bare command", median["bare"], "the same without the audit", median["unaudited"]),
    ]
    masked, unmasked = (simulate(jobs[name], "-n", "10")[0] for name in ("bare", "unmasked"))
    rows.append(compared("the command with -n 10", masked, "the same without masks", unmasked))
    for sites in (2, 10):
        flags = ("-n", str(sites), "-t", str(sites))
        ours, stock = simulate(empty_rounds(), *flags)[1], simulate(stock_fedavg(sites, 6, "Echo"), *flags)[1]
        rows.append(
            compared(f"an empty round, {sites} sites", median_gap(ours), "stock FedAvg, -t N", median_gap(stock))
        )
    for job in ("fraud_fedavg", "fedshap_gan"):
        rows.append({"measure": f"the demo of {job}", "seconds": simulate(stock_job(METHODS[job]).files())[0]})
    publish("overhead", rows)


if __name__ == "__main__":
    main()

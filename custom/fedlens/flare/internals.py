"""The places where fedlens reaches into NVFLARE's private parts. Tests hold each to the pinned version."""

import gc
import os
import re
import sched
from functools import cache
from types import SimpleNamespace
from typing import Any

import pyarrow
from nvflare.apis.fl_constant import FLContextKey, SystemComponents
from nvflare.apis.fl_context import FLContext

from fedlens import hardware
from fedlens.errors import FedlensError

_COLLECT_INTERVAL = 3.0  # seconds


def make_sites_resident() -> bool:
    """In the simulator, give every site a process of its own and a share of the cores. Elsewhere return False.

    Left alone, the simulator runs one site at a time and starts a process for each task, which the fast route
    cannot reach. Called from a server component's constructor, this comes before the simulator starts any.
    """
    from nvflare.private.fed.app.simulator import simulator_runner

    runners = [item for item in gc.get_objects() if type(item) is simulator_runner.SimulatorRunner]
    live = [runner for runner in runners if runner.server is not None]
    if not live:
        return False
    runner = live[0]
    sites, groups = len(runner.client_names), _gpu_groups(runner.args.gpu)
    if sites % groups:
        raise FedlensError(
            f"fedlens needs all {sites} sites running at once, which {groups} GPU groups do not allow. "
            f"Give -gpu one group, or a number that divides the sites, or leave it out and pass -t {sites}."
        )
    runner.args.threads = sites // groups
    # It joins a site's command line with spaces and splits it again, which breaks every path that has one.
    simulator_runner.shlex = SimpleNamespace(split=lambda command, _comments: re.split(r" (-[mo]|--[a-z_]+) ", command))
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, str(max(hardware.cores() // sites, 1)))
    return True


def _gpu_groups(gpus: str | None) -> int:
    from nvflare.private.fed.utils.fed_utils import split_gpus

    return len(split_gpus(gpus)) if gpus else 1


@cache
def tidy_after_messages() -> None:
    """Keep threads and memory from growing with the rounds, at the pace of the fast route.

    NVFLARE remembers each message that it received for a minute, on a timer thread of its own, and leaves the buffers
    of those that it sent to the garbage collector. Here each new message does the tidying that is due.
    """
    from nvflare.fuel.f3.streaming.byte_receiver import RxTask

    due = sched.scheduler()

    def forget_later(task: RxTask, ttl: float | None = None) -> None:
        due.enter(task.completed_task_ttl if ttl is None else ttl, 0, task._remove_task)
        due.run(blocking=False)

    def collect() -> None:
        gc.collect()
        pyarrow.system_memory_pool().release_unused()  # the C library's freed memory, whoever used it
        due.enter(_COLLECT_INTERVAL, 0, collect)

    gc.freeze()  # so that a collection need not walk through all that was imported
    collect()
    RxTask._schedule_remove_task = forget_later


def job_meta(fl_ctx: FLContext) -> dict[str, Any]:
    """Return the job's meta.json as it was deployed to this site or server."""
    from nvflare.private.fed.utils.fed_utils import get_job_meta_from_workspace

    return dict(get_job_meta_from_workspace(fl_ctx.get_workspace(), fl_ctx.get_job_id()))


def abandon_unfinished_jobs(fl_ctx: FLContext) -> None:
    """NVFLARE has this for a server that starts after a crash, and never calls it."""
    fl_ctx.get_engine().get_component(SystemComponents.JOB_RUNNER).update_unfinished_jobs(fl_ctx)


def open_mlflow_runs(fl_ctx: FLContext) -> None:
    """MLflow's receiver opens a run for each site and fails on events of the server, which has all our figures."""
    server = [fl_ctx.get_identity_name()]
    for receiver in fl_ctx.get_engine().run_manager.components.values():
        if getattr(receiver, "mlflow_clients", None):
            experiment = next(iter(receiver.mlflow_clients.values())).get_experiment(receiver.experiment_id)
            receiver._mlflow_setup(experiment.artifact_location, experiment.name, {}, server, fl_ctx)
            receiver._init_buffer(server)


def configured_filters(fl_ctx: FLContext, kind: str) -> dict[str, list[Any]]:
    """Return the job's `task_data_filters` or `task_result_filters`, by task and direction, on a site or the server."""
    runner = fl_ctx.get_prop(FLContextKey.RUNNER)
    return dict(getattr(getattr(runner, "config", runner), kind))

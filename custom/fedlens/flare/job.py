"""The one definition of a job folder. Those under jobs/ are written by it, and so are exported and simulated ones."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedlens.config import merged
from fedlens.errors import FedlensError
from fedlens.files import Files
from fedlens.flare.wire import EXCHANGE, NETWORK_ID, READY, TASKS, TRAIN
from fedlens.methods import method_named
from fedlens.methods.base import Inputs, Method
from fedlens.results.folder import SUMMARY, read_result, to_json

SETTINGS_FILE, EVENTS_FILE = "settings.json", "progress.jsonl"
GPU_MEMORY, MEMORY_PROPERTY = "mem_per_gpu_in_GiB", "fedlens_gpu_memory"
USUAL_GPU_MEMORY = 8  # GiB
_START = "start"
_START_WEIGHTS = "start.safetensors"
_PUBLIC = "public"
_MODEL = "model"

CONTROLLER = "fedlens.flare.controller.MethodController"
SERVER_COMPONENTS = {
    "aggregator": "fedlens.flare.aggregator.TotalAggregator",
    "persistor": "fedlens.flare.persistor.ResultPersistor",
    "explainer": "fedlens.flare.explainer.ServerExplainer",
}
EXECUTOR, GATE = "fedlens.flare.executor.SiteExecutor", "fedlens.flare.gate.GateFilter"

_SIMULATOR_README = """\
This app has no code and goes to no site. It is here for a fresh simulator, whose class allow-list does not name
fedlens: the simulator skips that list for a job with a custom/ folder in any of its apps.

A provisioned server or site judges only the app that it gets. There the job brings no code, and the list applies.
"""


@dataclass(frozen=True)
class JobFolder:
    job: str
    settings: Mapping[str, Any]
    sites: Sequence[str] = ()  # none means all
    gpus: int = 0
    gpu_memory: int = USUAL_GPU_MEMORY  # GiB of each
    simulator_app: bool = True
    network: str | None = None  # the class of the user's own
    code: Sequence[Path] = ()
    inputs: Inputs = field(default_factory=Inputs)
    meta: Mapping[str, Any] = field(default_factory=dict)  # further entries of meta.json

    def files(self) -> Files:
        files = {
            "meta.json": to_json(self._meta()),
            "app/config/config_fed_server.json": to_json(self._server()),
            "app/config/config_fed_client.json": to_json(self._client()),
            f"app/config/{SETTINGS_FILE}": to_json(self.settings),
        }
        files |= {f"app/custom/{path.name}": path.read_bytes() for path in self.code}
        if self.simulator_app:
            files["simulator/custom/README.md"] = _SIMULATOR_README.encode()
            files["simulator/config/README.md"] = b"NVFLARE needs this folder in every app. See ../custom/README.md.\n"
        return files | {f"app/config/{name}": content for name, content in self._inputs().items()}

    def _meta(self) -> dict[str, Any]:
        min_sites = self.settings.get("federation", {}).get("min_sites")
        meta: dict[str, Any] = {
            "name": self.job,
            "deploy_map": {"app": ["server", *self.sites] if self.sites else ["@ALL"]},
            "min_clients": int(min_sites or len(self.sites) or 1),
            "resource_spec": {},
        }
        if self.simulator_app:
            meta["deploy_map"]["simulator"] = []
        if self.sites and not min_sites:
            meta["mandatory_clients"] = list(self.sites)
        if self.gpus and self.sites:
            meta["resource_spec"] = {
                site: {"num_of_gpus": self.gpus, GPU_MEMORY: self.gpu_memory} for site in self.sites
            }
        elif self.gpus:  # NVFLARE takes no memory under @default, so the server's Roster adds it
            meta["resource_spec"] = {"@default": {"num_of_gpus": self.gpus}}
            meta["custom_props"] = {MEMORY_PROPERTY: self.gpu_memory}
        return merged(meta, self.meta)

    def _server(self) -> dict[str, Any]:
        return {
            "format_version": 2,
            "np_download_chunk_size": 0,
            "server": {"task_request_interval": 0.5},
            "workflows": [{"id": "controller", "path": CONTROLLER, "args": {"job": self.job}}],
            "components": [*({"id": name, "path": path} for name, path in SERVER_COMPONENTS.items()), *self._network()],
            "task_data_filters": [],
            "task_result_filters": [],
        }

    def _client(self) -> dict[str, Any]:
        return {
            "format_version": 2,
            "np_download_chunk_size": 0,
            "executors": [{"tasks": list(TASKS), "executor": {"path": EXECUTOR}}],
            "components": self._network(),
            "task_data_filters": [],
            "task_result_filters": [
                {"tasks": tasks, "filters": [{"path": GATE}]} for tasks in ([TRAIN], [READY, EXCHANGE])
            ],
        }

    def _network(self) -> list[dict[str, Any]]:
        return [{"id": NETWORK_ID, "path": self.network, "args": {}}] if self.network else []

    def _inputs(self) -> Files:
        files = Files()
        start = self.inputs.start
        public = self.inputs.public
        model = self.inputs.model
        if start:
            files |= _result_files(start, _START) if start.is_dir() else {_START_WEIGHTS: start.read_bytes()}
        if model:
            files |= _result_files(model, _MODEL) if model.is_dir() else {f"{_MODEL}.{model.name}": model.read_bytes()}
        if public:
            method = method_named(self.job)
            name, content = method.packed_public(method.configured(self.settings), public)
            files[f"{_PUBLIC}.{name}"] = content
        return files


def _result_files(folder: Path, name: str) -> Files:
    """Return what the result lists, and so none of the private files in a site's copy."""
    return {f"{name}/{file}": (folder / file).read_bytes() for file in [SUMMARY, *read_result(folder)[1]]}


def full_settings(method: Method[Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting with its value, so that a site's administrator sees all of what a job asks."""
    return dict(method.configured(chosen).model_dump(mode="json"))


def stock_job(method: Method[Any]) -> JobFolder:
    """Return the folder under jobs/, set up for the method's demo data."""
    return JobFolder(method.name, full_settings(method, method.demo.settings))


def read_settings(config: Path) -> dict[str, Any]:
    try:
        settings: dict[str, Any] = json.loads((config / SETTINGS_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise FedlensError(f"Cannot read the job's app/config/{SETTINGS_FILE}: {error}.") from None
    return settings


def job_inputs(config: Path, test: Path | None) -> Inputs:
    start = next((config / name for name in (_START, _START_WEIGHTS) if (config / name).exists()), None)
    return Inputs(start, next(config.glob(f"{_PUBLIC}.*"), None), test, next(config.glob(f"{_MODEL}*"), None))

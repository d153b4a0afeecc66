"""A site's own config, local/fedlens.json: its data sets, its policy and where it keeps its state."""

import json
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedlens.config import Section, validated
from fedlens.devices import DeviceName
from fedlens.errors import FedlensError, Refusal
from fedlens.privacy.policy import Policy

CONFIG_FILE = "fedlens.json"


class Dataset(Section):
    path: Path
    group: str | None = Field(None, description="A column that every job must name as data.group.")


class SiteConfig(Section):
    format: Literal[1] = 1
    datasets: dict[str, Dataset] = Field({})
    policy: Policy = Policy()
    state: Path = Field(Path("../fedlens"), description="Results, logs and the privacy ledger.")
    threads: int | None = Field(None, ge=1, description="CPU threads for computation; by default all.")
    device: DeviceName = Field("auto", description="By default the GPU that NVFLARE allots to a job, or else the CPU.")


def simulated_policy(policy: Policy) -> Policy:
    """Return the policy of a simulated site, whose user has all the files.

    Unless told otherwise, any number of sites will do, a seed repeats the run, and the site publishes its figures.
    """
    usual = {"min_sites": 1, "seeded_blur": True, "site_figures": True}
    return policy.model_copy(update={name: usual[name] for name in usual.keys() - policy.model_fields_set})


def aliases(config: SiteConfig, dataset: str, content: bytes) -> list[str]:
    """Return what else the ledger knows a data set by, so that one file has one budget. `content` is its digest."""
    path = config.datasets[dataset].path.resolve()
    names = [name for name, other in config.datasets.items() if name != dataset and other.path.resolve() == path]
    return [*names, f"path:{path}", f"sha256:{content.hex()}"]


def read_site_config(path: Path) -> SiteConfig:
    """Relative paths in the file start at its folder."""
    try:
        config = validated(SiteConfig, json.loads(path.read_bytes()))
    except (OSError, ValueError, FedlensError) as error:
        raise Refusal("bad_config", detail=f"Cannot read {path}: {error}") from None

    def located(relative: Path) -> Path:
        return (path.parent / relative.expanduser()).resolve()

    datasets = {name: data.model_copy(update={"path": located(data.path)}) for name, data in config.datasets.items()}
    return config.model_copy(update={"datasets": datasets, "state": located(config.state)})

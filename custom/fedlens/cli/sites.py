"""The simulated sites of `fedlens run`: their files and their configs."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedlens.config import assignment, merged, validated
from fedlens.errors import FedlensError
from fedlens.federation.site_config import Dataset, SiteConfig, simulated_policy
from fedlens.privacy.policy import Policy
from fedlens.simulation.splitting import Split


@dataclass(frozen=True)
class SiteOptions:
    data: Path | None = None
    count: int | None = None
    split: Split | None = None
    named: Sequence[str] = ()
    policy: Sequence[str] = ()
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.named and (self.data or self.count or self.split):
            raise FedlensError("Give either --data with --sites and --split, or --site for each site, not both.")
        if self.split and not self.data:
            raise FedlensError("--split divides the file given with --data.")

    @property
    def numbered(self) -> list[str]:
        return [f"site-{number}" for number in range(1, (self.count or 2) + 1)]

    def own_files(self) -> dict[str, Path]:
        files: dict[str, Path] = {}
        for text in self.named:
            name, _, path = text.partition("=")
            if not path:
                raise FedlensError(f"--site is written NAME=PATH, but got '{text}'.")
            if check_site_name(name) in files:
                raise FedlensError(f"Two sites are called '{name}'.")
            files[name] = Path(path).expanduser().resolve()
            if not files[name].exists():
                raise FedlensError(f"Site '{name}' has no file {path}. Check the path.")
        return files

    def configs(self, files: dict[str, Path] | None, dataset: str, state: Path) -> dict[str, SiteConfig]:
        """Without `files` the sites hold demo data."""
        values: dict[str, object] = {}
        for text in self.policy:
            values = merged(values, assignment(Policy, text))
        policy = simulated_policy(validated(Policy, values))
        held = {name: {dataset: Dataset(path=path)} for name, path in (files or {}).items()}
        names = files or self.numbered
        return {
            name: SiteConfig(datasets=held.get(name, {}), policy=policy, state=state / name, device=self.device)
            for name in names
        }


def site_names(listed: str) -> list[str]:
    return [check_site_name(name.strip()) for name in listed.split(",") if name.strip()]


def check_site_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name) or name in ("server", "local", "startup", "pool_stats"):
        raise FedlensError(f"NVFLARE cannot call a site '{name}'. Use letters, digits, - and _, and not 'server'.")
    return name


def site_errors(config: SiteConfig) -> list[str]:
    """Return what a site has kept from the server, in all runs. In a simulation the files are the user's own to see."""
    log, details = config.state / "errors.log", []
    for line in log.read_bytes().splitlines() if log.exists() else ():
        with suppress(ValueError):  # a crash has cut it short
            details.append(json.loads(line)["detail"])
    return [detail for detail in details if not detail.startswith("This site ")]

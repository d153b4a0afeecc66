"""`fedlens check`: how a site's file is read, and what a job would release. Nothing is sent anywhere."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from fedlens.cli.sites import site_detail
from fedlens.errors import FedlensError
from fedlens.federation.federation import Federation, FederationSettings
from fedlens.federation.in_process import InProcess
from fedlens.federation.protocols import NoJournal
from fedlens.federation.site_config import CONFIG_FILE, Dataset, SiteConfig, read_site_config
from fedlens.methods.base import Method
from fedlens.privacy.ledger import Ledger
from fedlens.privacy.policy import Policy
from fedlens.progress import Progress


def check_file(method: Method[Any], chosen: Mapping[str, Any], path: Path, kit: Path | None) -> None:
    """The job's own first stage runs on this one file, in this process and under the site's smallest group."""
    settings = method.configured(chosen)
    console = Console(markup=False, highlight=False, emoji=False)
    own = read_site_config(kit / "local" / CONFIG_FILE) if kit else SiteConfig()
    with tempfile.TemporaryDirectory(prefix="fedlens-") as temporary:
        policy = Policy(min_group=own.policy.min_group, min_sites=1)
        config = SiteConfig(datasets={settings.dataset: Dataset(path=path)}, policy=policy, state=Path(temporary))
        progress = Progress(lambda event: console.print(event["text"], soft_wrap=True))
        federation = Federation(InProcess({"this": config}), ["this"], NoJournal(), progress, FederationSettings())
        try:
            federation.begin("check", settings.dataset, settings.seed)
            rows = method.check(federation, settings, path)
        except FedlensError as error:
            raise FedlensError(site_detail(config) or str(error).replace("Site 'this'", "This site")) from None
    console.print(_grid(f"How {path.name} is read", rows))
    releases = [
        {"Step": step.name, "What leaves this site": step.releases, "Form": "in a sum" if step.summed else "by site"}
        for step in method.steps(settings)
    ]
    console.print(_grid(f"What {method.name} would release", releases))
    console.print(f"Policy: {own.policy.model_dump_json()}", soft_wrap=True)
    if kit and own.policy.budget:
        spent = Ledger(own.state / "ledger.jsonl").spent(settings.dataset, own.policy.budget.delta)
        console.print(f"Data set '{settings.dataset}' has spent ε = {spent:.3g} of {own.policy.budget.epsilon:g}.")


def _grid(title: str, rows: list[dict[str, str]]) -> Table:
    grid = Table(title=title, title_justify="left")
    for heading in rows[0]:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*row.values())
    return grid

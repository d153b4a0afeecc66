"""`fedlens check`: how a site's file is read, and what a job would release. Nothing is sent anywhere."""

import tempfile
from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from fedlens.cli.sites import site_errors
from fedlens.errors import FedlensError
from fedlens.explain.explainers import Explainers
from fedlens.federation import Federation
from fedlens.federation.federation import FederationSettings
from fedlens.federation.in_process import InProcess
from fedlens.federation.journal import Journal
from fedlens.federation.site_config import CONFIG_FILE, Dataset, SiteConfig, aliases, read_site_config
from fedlens.files import digest
from fedlens.learning import Components, RowMean
from fedlens.methods.base import Inputs, Job, Method
from fedlens.methods.table_settings import TableSettings
from fedlens.privacy.ledger import Ledger
from fedlens.privacy.policy import Policy, Promise
from fedlens.progress import Progress
from fedlens.reading import read_table
from fedlens.reading.dictionary_file import dictionary_table
from fedlens.results.table_files import check_suffix, write_table
from fedlens.tables.columns.draft import draft_dictionary


def check_file(method: Method[Any], chosen: Mapping[str, Any], path: Path, kit: Path | None, inputs: Inputs) -> None:
    """The job's own first stages run on this one file, in this process and under the site's smallest group."""
    settings = method.configured(chosen)
    console = Console(markup=False, highlight=False, emoji=False)
    own = _own_config(kit)

    def first_stages(promise: Promise | None, shown: Collection[str]) -> list[dict[str, str]]:
        progress = Progress(lambda event: print(event["text"]) if event["kind"] in shown else None)
        with tempfile.TemporaryDirectory(prefix="fedlens-") as temporary:
            policy = Policy(min_group=own.policy.min_group, min_sites=1, seeded_blur=True)
            config = SiteConfig(datasets={settings.dataset: Dataset(path=path)}, policy=policy, state=Path(temporary))
            try:
                with closing(Journal(config.state / "journal")) as journal:
                    transport = InProcess({"this": config}, blur=0)
                    federation = Federation(transport, ["this"], journal, progress, FederationSettings())
                    federation.begin("check", settings.dataset, settings.seed, promise)
                    return method.check(Job(federation, settings, Components(RowMean(), Explainers()), inputs), path)
            except FedlensError as error:
                details = site_errors(config) or [str(error).replace("Site 'this'", "This site")]
                raise FedlensError(details[-1]) from None

    # Under differential privacy a job cannot tell of faults in the rows, so the exact pass finds those first.
    rows = first_stages(None, ["warning"] if settings.promise else ["warning", "note"])
    title = f"How {path.name} is read"
    if settings.promise:
        try:
            rows = first_stages(settings.promise, ["note"])
            title = f"{title} at ε = {settings.promise.epsilon:g}"
            console.print("The noise differs in each run, and matters less with more sites. No budget was spent.")
        except FedlensError as error:
            print(f"Warning: Under differential privacy, the job would stop on this file alone. {error}")
            title += " without privacy noise"
    console.print(_grid(title, rows))
    releases = [
        {"Step": step.name, "What leaves this site": step.releases, "Form": "in a sum" if step.summed else "by site"}
        for step in method.steps(settings)
    ]
    console.print(_grid(f"What {method.name} would release", releases))
    print(f"Policy: {own.policy.model_dump_json()}")
    if kit and own.policy.budget:
        known_as = aliases(own, settings.dataset, digest(path)) if settings.dataset in own.datasets else []
        spent = Ledger(own.state / "ledger.jsonl").spent(settings.dataset, own.policy.budget.delta, known_as)
        console.print(f"Data set '{settings.dataset}' has spent ε = {spent:.3g} of {own.policy.budget.epsilon:g}.")


def write_draft(
    method: Method[Any], chosen: Mapping[str, Any], path: Path, out: Path, kit: Path | None, *, overwrite: bool
) -> bool:
    """Draft a data dictionary, and tell whether the settings name a target, so that the check can follow."""
    if not isinstance(settings := method.configured(chosen), TableSettings):
        raise FedlensError(f"A data dictionary describes a table, and {method.name} reads none.")
    check_suffix(out)
    if out.resolve() == path.resolve():
        raise FedlensError(f"That would overwrite {path}, which is the data. Choose another --write-dictionary.")
    if out.exists() and not overwrite:
        raise FedlensError(f"{out} exists already. Choose another --write-dictionary, or pass --overwrite.")
    data, least = settings.data, _own_config(kit).policy.min_group
    table = read_table(path, data.reading, [data.target] if data.target else [])
    write_table(dictionary_table(draft_dictionary(table, data, least)), out)
    print(f"Wrote {out}. Add labels, units and other sites' values. Read it before you share it, since it is public.")
    return data.target is not None


def _own_config(kit: Path | None) -> SiteConfig:
    return read_site_config(kit / "local" / CONFIG_FILE) if kit else SiteConfig()


def _grid(title: str, rows: list[dict[str, str]]) -> Table:
    grid = Table(title=title, title_justify="left")
    for heading in rows[0]:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*row.values())
    return grid

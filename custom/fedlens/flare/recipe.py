"""Any job as an NVFLARE Recipe, to run from Python with SimEnv or to submit with another environment."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from nvflare.apis.job_def import ALL_SITES
from nvflare.job_config.api import FedJob
from nvflare.recipe import SimEnv
from nvflare.recipe.spec import ExecEnv, Recipe

from fedlens.config import merged
from fedlens.errors import FedlensError
from fedlens.federation.site_config import Dataset, SiteConfig
from fedlens.files import write_file, write_folder
from fedlens.flare.job import JobFolder, full_settings
from fedlens.methods import method_named
from fedlens.methods.base import Inputs
from fedlens.reading.dictionary_file import read_dictionary


class _FolderJob(FedJob):
    """Exports the one definition of the job, in place of a config that is put together from objects."""

    def __init__(self, folder: JobFolder) -> None:
        super().__init__(folder.job)
        self.clients = [ALL_SITES]
        self.job.generate_job_config = lambda root: write_folder(Path(root) / folder.job, folder.files())

    def to(self, *_arguments: Any, **_options: Any) -> None:
        raise FedlensError("A fedlens recipe takes no further components. Export it, and add them to its config files.")


class FedlensRecipe(Recipe):
    """`settings` are nested as in settings.json. In a SimEnv, `data` maps sites to files, or a demo runs."""

    def __init__(
        self,
        job: str,
        settings: Mapping[str, Any] | None = None,
        data: Mapping[str, str | PathLike[str]] | None = None,
        inputs: Inputs | None = None,
        dictionary: str | PathLike[str] | None = None,
    ) -> None:
        method = method_named(job)
        if dictionary:
            entries = [entry.model_dump(mode="json") for entry in read_dictionary(Path(dictionary))]
            settings = merged(settings or {}, {"data": {"dictionary": entries}})
        values = full_settings(method, merged({} if data else method.demo.settings, settings or {}))
        method.check_inputs(inputs or Inputs())
        self._dataset = values["data"]["dataset"]
        self._data = {site: Path(path).resolve() for site, path in (data or {}).items()}
        super().__init__(_FolderJob(JobFolder(job, values, inputs=inputs or Inputs())))

    def process_env(self, env: ExecEnv) -> None:
        if not isinstance(env, SimEnv):
            if self._data:
                raise FedlensError("`data` is for a SimEnv. A real site's own config names its files.")
            return
        names = env.clients or [f"site-{number + 1}" for number in range(env.num_clients)]
        if self._data and set(names) != self._data.keys():
            raise FedlensError(f"The SimEnv's sites are not those of `data`. Give it clients={list(self._data)}.")
        workspace = Path(env.workspace_root).resolve() / self._job.name
        for stale in workspace.glob("local/fedlens.*.json"):
            stale.unlink()
        for site, path in self._data.items():
            config = SiteConfig(datasets={self._dataset: Dataset(path=path)}, state=workspace / site / "fedlens")
            write_file(
                workspace / "local" / f"fedlens.{site}.json", config.model_dump_json(exclude_unset=True).encode()
            )

"""Any job as an NVFLARE Recipe, to run from Python with SimEnv or to submit with another environment."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from nvflare.apis.job_def import ALL_SITES
from nvflare.job_config.api import FedJob
from nvflare.recipe import PocEnv, SimEnv
from nvflare.recipe.spec import ExecEnv, Recipe

from fedlens.config import merged
from fedlens.errors import FedlensError
from fedlens.federation.site_config import Dataset, SiteConfig
from fedlens.files import write_file, write_folder
from fedlens.flare.job import USUAL_GPU_MEMORY, JobFolder, full_settings
from fedlens.methods import method_named
from fedlens.methods.base import Inputs
from fedlens.reading.dictionary_file import read_dictionary


class _FolderJob(FedJob):
    """Exports the one definition of the job, in place of a config that is put together from objects."""

    def __init__(self, folder: JobFolder) -> None:
        super().__init__(folder.job)
        self.folder, self.clients = folder, [ALL_SITES]
        self.job.generate_job_config = self._write

    def _write(self, root: str) -> None:
        """NVFLARE's `set_recipe_meta` and `add_resource_spec` leave their metadata with the job's config."""
        resources = {"resource_spec": self.job.resource_specs} if self.job.resource_specs else {}
        folder = replace(self.folder, meta=resources | (self.job.meta_props or {}))
        write_folder(Path(root) / folder.job, folder.files())

    def to(self, *_arguments: Any, **_options: Any) -> None:
        raise FedlensError("A fedlens recipe takes no further components. Export it, and add them to its config files.")


class FedlensRecipe(Recipe):
    """`settings` are nested as in settings.json. In a SimEnv, `data` maps sites to files, or a demo runs.

    The arguments from `dictionary` on are the options of `fedlens export`.
    """

    def __init__(
        self,
        job: str,
        settings: Mapping[str, Any] | None = None,
        data: Mapping[str, str | PathLike[str]] | None = None,
        inputs: Inputs | None = None,
        dictionary: str | PathLike[str] | None = None,
        *,
        sites: Sequence[str] = (),
        gpus: int = 0,
        gpu_memory: int = USUAL_GPU_MEMORY,
        network: str | None = None,
        code: Sequence[str | PathLike[str]] = (),
    ) -> None:
        self._method = method_named(job)
        self._chosen = settings or {}
        inputs = inputs or Inputs()
        if dictionary:
            entries = [entry.model_dump(mode="json") for entry in read_dictionary(Path(dictionary))]
            self._chosen = merged(self._chosen, {"data": {"dictionary": entries}})
        self._method.check_inputs(inputs)
        self._data = {site: Path(path).resolve() for site, path in (data or {}).items()}
        self._folder = JobFolder(
            job,
            full_settings(self._method, self._chosen),
            sites=list(sites),
            gpus=gpus,
            gpu_memory=gpu_memory,
            network=network,
            code=list(map(Path, code)),
            inputs=inputs,
        )
        super().__init__(_FolderJob(self._folder))

    def finalize(self) -> None:
        """NVFLARE calls this before every run and export, so one in a SimEnv leaves no demo settings for the next."""
        self._job.folder = self._folder

    def process_env(self, env: ExecEnv) -> None:
        if isinstance(env, SimEnv):
            self._simulate_in(env)
        elif self._data:
            raise FedlensError("`data` is for a SimEnv. A real site's own config names its files.")
        elif isinstance(env, PocEnv):
            raise FedlensError(
                "A PocEnv makes new kits, which have no data. Use a SimEnv, or a ProdEnv on prepared kits."
            )

    def _simulate_in(self, env: SimEnv) -> None:
        names = env.clients or [f"site-{number + 1}" for number in range(env.num_clients)]
        if self._data and set(names) != self._data.keys():
            raise FedlensError(f"The SimEnv's sites are not those of `data`. Give it clients={list(self._data)}.")
        if not self._data:
            demo = full_settings(self._method, merged(self._method.demo.settings, self._chosen))
            self._job.folder = replace(self._folder, settings=demo)
        workspace = Path(env.workspace_root).resolve() / self._job.name
        dataset = self._folder.settings["data"]["dataset"]
        for stale in workspace.glob("local/fedlens.*.json"):
            stale.unlink()
        for site, path in self._data.items():
            config = SiteConfig(datasets={dataset: Dataset(path=path)}, state=workspace / site / "fedlens")
            write_file(
                workspace / "local" / f"fedlens.{site}.json", config.model_dump_json(exclude_unset=True).encode()
            )

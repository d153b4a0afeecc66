"""What a recipe exports. The tests of the simulator and of a provisioned federation run one."""

import json

from nvflare.apis.job_def import JobMetaKey
from nvflare.recipe import SimEnv
from nvflare.recipe.utils import set_recipe_meta

from fedlens.flare.recipe import FedlensRecipe


def exported(recipe, folder, environment=None):
    recipe.export(str(folder), env=environment)
    job = folder / "fedshap_fcm"
    return [json.loads((job / name).read_text()) for name in ("meta.json", "app/config/settings.json")]


def test_a_recipe_keeps_its_sites_gpus_scope_and_resources_and_brings_no_code(tmp_path):
    recipe = FedlensRecipe("fedshap_fcm", {"data": {"target": "y"}}, sites=["a", "b"], gpus=1, gpu_memory=4)
    set_recipe_meta(recipe, JobMetaKey.SCOPE, "strict")
    set_recipe_meta(recipe, JobMetaKey.RESOURCE_SPEC, {"b": {"num_of_gpus": 2}})
    meta, _ = exported(recipe, tmp_path)
    assert (meta["scope"], meta["mandatory_clients"]) == ("strict", ["a", "b"])
    assert [list(spec.values()) for spec in meta["resource_spec"].values()] == [[1, 4], [2, 4]]
    assert not (tmp_path / "fedshap_fcm/app/custom").exists()


def test_the_demos_settings_apply_only_in_a_simulation_without_data(tmp_path):
    recipe = FedlensRecipe("fedshap_fcm", {"seed": 3})
    _, simulated = exported(recipe, tmp_path, SimEnv(num_clients=2, workspace_root=str(tmp_path / "simulation")))
    _, real = exported(recipe, tmp_path)
    assert (simulated["data"]["target"], simulated["seed"], real["seed"]) == ("diagnosis", 3, 3)
    assert not real["data"]["target"]

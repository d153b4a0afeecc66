"""`fedlens site`: the workspace templates, applied to a startup kit."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedlens.config import assignment, merged, validated
from fedlens.errors import FedlensError
from fedlens.federation.site_config import CONFIG_FILE, SiteConfig
from fedlens.files import write_file
from fedlens.flare.gpus import memory_to_offer
from fedlens.flare.job import GPU_MEMORY
from fedlens.flare.persistor import SERVER_CONFIG_FILE, ServerConfig
from fedlens.flare.roster import write_roster
from fedlens.privacy.policy import Policy
from fedlens.privacy.ring import MAX_SITES
from fedlens.results.folder import to_json

TEMPLATES = Path(__file__).parents[1] / "templates"
_STOCK_STORES, _STOCK_SITES = "/tmp/nvflare/", 100
_SINGLE_COMMANDS = (
    *("get_job_log", "list_job", "download_job_components", "report_version", "check_resources", "admin_check_status"),
    *("abort_task", "app_command", "register_study", "remove_study", "list_studies", "show_study"),
    *("add_study_site", "remove_study_site", "add_study_user", "remove_study_user"),
)
"""They are in none of NVFLARE's categories, so a role whose rights are spelled out has them only by name."""
Json = dict[str, Any]


@dataclass(frozen=True)
class KitOptions:
    datasets: Sequence[str] = ()
    policy: Sequence[str] = ()
    allow: Sequence[str] = ()
    gpus: int | None = None
    gpu_memory: int | None = None
    no_custom: bool = False
    device: str | None = None
    sites: Sequence[str] = ()


def prepare_kit(kit: Path, options: KitOptions) -> list[str]:
    """Add what fedlens needs and keep all else, so that running it again is harmless. Returns what to tell the user."""
    kit = kit.resolve()
    role = "server" if (kit / "startup" / "fed_server.json").exists() else "site"
    if role == "site" and not (kit / "startup" / "fed_client.json").exists():
        raise FedlensError(f"{kit} is not the kit of a server or a site. Give the folder with startup/ and local/.")
    if role == "server" and (options.datasets or options.policy or options.gpus is not None or options.gpu_memory):
        raise FedlensError("--dataset, --policy and --gpus are for a site's kit, and this is the server's.")
    if role == "site" and options.sites:
        raise FedlensError("--sites is for the server's kit, and this is a site's.")
    local, templates = kit / "local", TEMPLATES / role / "local"
    resources = _resources(_current(local, "resources.json"), _read(templates / "resources.json"), kit, options)
    files = {"resources.json": resources, "authorization.json": _authorization(local, templates, options.no_custom)}
    if not (local / "privacy.json").exists():
        files["privacy.json"] = _read(templates / "privacy.json")
    said = [f"Prepared the {role}'s kit {kit}. Restart it if it is running."]
    if role == "server" and options.device:
        earlier = _read(local / SERVER_CONFIG_FILE) if (local / SERVER_CONFIG_FILE).exists() else {}
        validated(ServerConfig, files.setdefault(SERVER_CONFIG_FILE, earlier | {"device": options.device}))
    if role == "site":
        config = files[CONFIG_FILE] = _site_config(local, templates, options)
        said += _offer_gpus(resources, options, config.get("device", "auto"))
        said += [f"Data set '{name}': {entry['path']}" for name, entry in config["datasets"].items()] or [
            "It has no data set yet. Add one with --dataset NAME=PATH."
        ]
        said.append(f"Policy: {json.dumps(config['policy'])}")
        if any(_may_bring_code(rights) for rights in files["authorization.json"]["permissions"].values()):
            said.append("Jobs may bring their own code, which no policy binds. Forbid that with --no-custom.")
    for name, content in files.items():
        write_file(local / name, to_json(content))
    if options.sites:
        write_roster(kit, options.sites)
    return said


def _offer_gpus(resources: Json, options: KitOptions, device: str) -> list[str]:
    """An option that is not given keeps the value that the kit has."""
    (offer,) = (component["args"] for component in resources["components"] if component["id"] == "resource_manager")
    gpus = offer["num_of_gpus"] if options.gpus is None else options.gpus
    if options.gpu_memory and not gpus:
        raise FedlensError("--gpu-memory needs --gpus. Nothing was changed.")
    if gpus and device != "auto":
        raise FedlensError("NVFLARE allots the GPUs that a site offers, so its --device must be auto.")
    asked = options.gpu_memory or offer[GPU_MEMORY]
    most = memory_to_offer(gpus) if gpus else 0
    offer |= {"num_of_gpus": gpus, GPU_MEMORY: min(asked or most, most)}
    cut = f", since a card has less than {asked}" if asked > most else ""
    return [f"GPUs on offer: {gpus}, with {offer[GPU_MEMORY]} GiB each{cut}."] if gpus else []


def _read(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise FedlensError(f"{path} is not a JSON object: {error}. Nothing was changed.") from None


def _current(local: Path, name: str) -> Json:
    """NVFLARE reads NAME in place of NAME.default, so a new NAME must start from all of the default."""
    return _read(local / name if (local / name).exists() else local / f"{name}.default")


def _resources(resources: Json, template: Json, kit: Path, options: KitOptions) -> Json:
    allowed = [*resources.get("class_allow_list", ()), *template.pop("class_allow_list"), *options.allow]
    resources["class_allow_list"] = list(dict.fromkeys(allowed))
    components = {component["id"]: component for component in resources["components"]}
    for component in template.pop("components"):
        if component["id"] in components:
            _fill(components[component["id"]], component, kit)
        elif "path" in component:
            resources["components"].append(component)
    if "allow_log_streaming" in template:
        resources["allow_log_streaming"] = template.pop("allow_log_streaming")
    _fill(resources, template, kit)
    for server in resources.get("servers", ()):
        if server.get("max_num_clients") == _STOCK_SITES:
            server["max_num_clients"] = MAX_SITES
    return resources


def _fill(config: Json, template: Json, kit: Path) -> None:
    """A template's value replaces only a missing one, or a store in the shared temporary folder."""
    for key, value in template.items():
        if isinstance(value, dict):
            _fill(config.setdefault(key, {}), value, kit)
        elif key not in config or str(config[key]).startswith(_STOCK_STORES):
            config[key] = value.replace("KIT", str(kit)) if isinstance(value, str) else value


def _authorization(local: Path, templates: Path, no_custom: bool) -> Json:
    """By default a project admin may `cat` a site's files from the console. That is left to the site's own staff."""
    authorization = _current(local, "authorization.json")
    permissions = authorization["permissions"]
    spelled_out = _read(TEMPLATES / "site" / "local" / "authorization.json")["permissions"]["project_admin"]
    if (templates / "authorization.json").exists() and permissions.get("project_admin") == "any":
        permissions["project_admin"] = spelled_out
    for role, rights in permissions.items() if no_custom else ():
        by_command = dict.fromkeys(spelled_out, rights) if isinstance(rights, str) else rights
        permissions[role] = by_command | {"byoc": "none"}
    if isinstance(admin := permissions.get("project_admin"), dict) and admin.get("operate") == "any":
        permissions["project_admin"] = dict.fromkeys(_SINGLE_COMMANDS, "any") | admin
    return authorization


def _may_bring_code(rights: str | Json) -> bool:
    return (rights if isinstance(rights, str) else rights.get("byoc", "none")) != "none"


def _site_config(local: Path, templates: Path, options: KitOptions) -> Json:
    config = _read(local / CONFIG_FILE if (local / CONFIG_FILE).exists() else templates / CONFIG_FILE)
    config = {"datasets": {}, "policy": {}} | config
    for text in options.datasets:
        name, _, path = text.partition("=")
        if not name or not path:
            raise FedlensError(f"--dataset is written NAME=PATH, but got '{text}'.")
        if not (file := Path(path).expanduser().resolve()).exists():
            raise FedlensError(f"There is no file {path}. Nothing was changed.")
        config["datasets"][name] = config["datasets"].get(name, {}) | {"path": str(file)}
    for text in options.policy:
        config["policy"] = merged(config["policy"], assignment(Policy, text))
    if options.device:
        config["device"] = options.device
    config["policy"] = validated(Policy, config["policy"]).model_dump()
    validated(SiteConfig, config)
    return config

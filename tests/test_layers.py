"""Imports run one way: a folder imports only those below it, and NVFLARE only in `flare`."""

import ast
from importlib.util import resolve_name

import pytest

import helpers

SOURCE = helpers.ROOT / "custom"
LAYERS = [
    ["__main__"],
    ["cli"],
    ["flare"],
    ["methods"],
    ["simulation"],
    ["tables", "images", "recommender"],
    ["results"],
    ["report"],
    ["evaluation"],
    ["learning"],
    ["explain"],
    ["data"],
    ["reading", "federation"],
    ["privacy"],
    ["hardware", "compiled", "config", "files", "progress"],
    ["devices"],
    ["arrays", "errors"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
KNOW_NO_FEDERATION = ("explain", "reading")


def imported(code, package):
    """Every module that `code` may import: by either statement, relatively, or by a name in a call."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield resolve_name(ast.literal_eval(node.args[0]), package)


def violations(code, module):
    package, own = module.rpartition(".")[0], module.split(".")[1]
    found = []
    for name in imported(code, package):
        top, other = [*name.split("."), ""][:2]
        upwards = other == "load" or (other in DEPTH and other != own and DEPTH[other] <= DEPTH[own])
        federated = own in KNOW_NO_FEDERATION and other in ("federation", "privacy")
        if (top == "fedlens" and (upwards or federated)) or (top == "nvflare" and own != "flare"):
            found.append(name)
    return found


def test_imports_run_one_way():
    """The package's own __init__ is the one way in from above, and imports `methods` only when asked to load."""
    modules = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    assert not [name for name in imported(modules.pop("fedlens.__init__").read_text(), "fedlens") if "flare" in name]
    assert {module.split(".")[1] for module in modules} == DEPTH.keys()
    assert {module: found for module, path in modules.items() if (found := violations(path.read_text(), module))} == {}


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("fedlens.data.schema", "import fedlens.tables.result"),
        ("fedlens.data.schema", "from fedlens import tables"),
        ("fedlens.data.schema", "from fedlens import load"),
        ("fedlens.data.schema", "from ..tables import result"),
        ("fedlens.data.schema", "def late():\n    from .. import methods"),
        ("fedlens.data.schema", "importlib.import_module('fedlens.cli.main')"),
        ("fedlens.images.gan", "from fedlens.tables.result import Rows"),
        ("fedlens.explain.game", "from fedlens.federation.site import Site"),
        ("fedlens.arrays", "from fedlens.privacy import ring"),
        ("fedlens.files", "import nvflare"),
        ("fedlens.cli.run", "import nvflare.apis.dxo as dxo"),
        ("fedlens.cli.run", "__import__('nvflare')"),
    ],
)
def test_every_form_of_import_is_seen(module, code):
    assert violations(code, module)

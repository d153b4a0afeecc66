"""A site's own copy of the result."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fedlens.errors import Refusal
from fedlens.federation.site import Site
from fedlens.files import write_folder
from fedlens.methods.base import Files
from fedlens.storage.result_folder import to_json


def store_copy(site: Site, files: Files, own: Mapping[str, Any]) -> None:
    """Keep the result with this site's `own` figures and its part of the disclosure log, which no one else has."""
    if not all(re.fullmatch(r"\w[\w.-]*", name) for name in files):
        raise Refusal("protocol", "a result file outside its folder")
    log = site.state / "disclosures.jsonl"
    lines = [line for line in log.read_text("utf-8").splitlines() if f'"run": {json.dumps(site.run)}' in line]
    private = {"site.json": to_json({"site": site.name, **own}), "disclosures.jsonl": "\n".join([*lines, ""]).encode()}
    write_folder(site.state / "results" / site.run, files | private)

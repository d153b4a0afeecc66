"""A site's own copy of the result."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fedlens.errors import Refusal
from fedlens.federation.site import Site
from fedlens.files import write_folder
from fedlens.methods.base import Files
from fedlens.report.chapters import metrics_grid, site_group
from fedlens.report.page import REPORT, Chapter, Grid, with_site_chapter
from fedlens.report.words import METRICS
from fedlens.storage.result_folder import to_json


def store_copy(site: Site, files: Files, own: Mapping[str, Any]) -> None:
    """Keep the result with this site's `own` figures and its part of the disclosure log, which no one else has."""
    if not all(re.fullmatch(r"\w[\w.-]*", name) for name in files):
        raise Refusal("protocol", "a result file outside its folder")
    log = site.state / "disclosures.jsonl"
    lines = [line for line in log.read_text("utf-8").splitlines() if f'"run": {json.dumps(site.run)}' in line]
    private = {"site.json": to_json({"site": site.name, **own}), "disclosures.jsonl": "\n".join([*lines, ""]).encode()}
    private[REPORT] = with_site_chapter(files[REPORT], _own_chapter(site.name, own, len(lines)))
    write_folder(site.state / "results" / site.run, files | private)


def _own_chapter(name: str, own: Mapping[str, Any], releases: int) -> Chapter:
    blocks: list[str | Grid] = [
        f"This part is in this site's copy only. Its {releases} releases are listed in disclosures.jsonl."
    ]
    models = {
        "The federated model": site_group(own["metrics"]),
        "This site's model alone": site_group(own["metrics"], "alone_"),
    }
    if scored := {label: group for label, group in models.items() if group["metrics"]}:
        blocks.append(metrics_grid("On this site's test rows", scored, list(METRICS)))
    if (error := own.get("own_background_error")) is not None:
        blocks.append(
            f"With its own rows as the background, this site's explanations would be {error:.1%} away from those "
            "of pooled data."
        )
    return Chapter(f"At {name}", blocks)

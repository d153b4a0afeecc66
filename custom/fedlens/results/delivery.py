"""A site's own copy of the result."""

import json
import re
from collections.abc import Sequence

from fedlens.errors import Refusal
from fedlens.evaluation.metrics import Metrics
from fedlens.federation import Site
from fedlens.files import Files, write_folder
from fedlens.privacy.mechanisms import DISCLOSURES
from fedlens.report.page import REPORT, Block, Chapter, Grid, with_site_chapter
from fedlens.report.words import METRICS
from fedlens.results.chapters import metrics_grid, site_group
from fedlens.results.folder import to_json

DELIVERY = "nothing: the site stores its copy of the result"
_SHOWN = [name for name in METRICS if name not in ("f1", "npv", "flag_rate", "brier")]  # as many as fit the page


def store_copy(
    site: Site, files: Files, metrics: Metrics, background_error: float | None = None, more: Sequence[Block] = ()
) -> None:
    """Keep the result with this site's own figures and its part of the disclosure log, which no one else has."""
    if not all(re.fullmatch(r"\w[\w.-]*", name) for name in files):
        raise Refusal("protocol", "a result file outside its folder")
    log = site.state / DISCLOSURES
    lines = [line for line in log.read_text("utf-8").splitlines() if f'"run": {json.dumps(site.run)}' in line]
    private = {
        "site.json": to_json({"site": site.name, "metrics": metrics, "own_background_error": background_error}),
        DISCLOSURES: "\n".join([*lines, ""]).encode(),
        REPORT: with_site_chapter(files[REPORT], _own_chapter(site.name, metrics, background_error, len(lines), more)),
    }
    write_folder(site.state / "results" / site.run, files | private)


def _own_chapter(
    name: str, metrics: Metrics, background_error: float | None, releases: int, more: Sequence[Block]
) -> Chapter:
    blocks: list[str | Grid] = [
        f"This part is in this site's copy only. Its {releases} releases are listed in disclosures.jsonl."
    ]
    models = {"The federated model": site_group(metrics), "This site's model alone": site_group(metrics, "alone_")}
    if scored := {label: group for label, group in models.items() if group["metrics"]}:
        blocks.append(metrics_grid("On this site's test rows", scored, _SHOWN))
    if background_error is not None:
        blocks.append(
            f"With its own rows as the background, this site's explanations would be {background_error:.1%} away "
            "from those of pooled data."
        )
    return Chapter(f"At {name}", *blocks, *more)

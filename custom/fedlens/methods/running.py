"""Running a method from the greeting to the delivered result."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedlens.federation.federation import Federation
from fedlens.files import digest
from fedlens.methods.base import Files, Inputs, JobSettings, Method, Parts, versions
from fedlens.report.page import REPORT, render
from fedlens.storage.result_folder import sealed


def run_method(
    method: Method[Any],
    settings: JobSettings,
    federation: Federation,
    parts: Parts,
    inputs: Inputs,
    save: Callable[[Files], None],
) -> dict[str, Any]:
    """Returns the result's summary. The server saves last, so its result never stands for a job that failed."""
    # How patiently the server waits may change between a failure and its resumption.
    determining = settings.model_dump(mode="json", exclude={"federation"})
    given = [determining, *(path and digest(path) for path in (inputs.start, inputs.public)), parts.network is not None]
    federation.begin(method.name, settings.dataset, settings.seed, settings.promise, given)
    if federation.demo:
        federation.progress.note(f"This is a demo, since no data is configured. It runs on {method.demo.description}.")
    outcome = method.run(federation, settings, parts, inputs)
    promise = settings.promise
    summary = {
        "job": method.name,
        "demo": federation.demo,
        **outcome.summary,
        "notes": federation.progress.notes,
        "participation": {site: {"lost": federation.lost.get(site)} for site in federation.invited},
        "privacy": {
            **(promise.model_dump() if promise else dict.fromkeys(["epsilon", "delta", "unit"])),
            "secure_aggregation": federation.masked,
            "min_group": federation.min_group,
            "released": federation.released,
            **outcome.summary.get("privacy", {}),
        },
        "settings": settings.model_dump(mode="json"),
        "versions": versions(),
    }
    if federation.lost:  # less the rows that were scored, these would be the lost site's own
        summary["rows"] = {name: count for name, count in summary["rows"].items() if name not in ("validation", "test")}
    federation.progress.stage("Writing the report, and delivering the result")
    # The report is outside the seal, since each site adds its own figures to its copy.
    files = sealed(summary, outcome.files) | {REPORT: render(outcome.page(summary))}
    federation.tell(outcome.delivery(files))
    save(files)
    federation.end()
    return summary


def closing_words(summary: dict[str, Any], folder: Path) -> list[str]:
    """What a run ends with: its metrics, its top features and where the result is."""
    shown = {name: value for name, value in summary["metrics"].items() if value is not None}
    lines = ["No metrics: there were too few test rows, or none."]
    if shown:
        noised = " (with privacy noise; the report has intervals)" * bool(summary.get("noised_metrics"))
        figures = ", ".join(f"{name} {value:.4g}" for name, value in shown.items())
        lines = [
            f"Metrics on {summary['rows']['scored']:,} test {summary.get('scored_unit', 'row')}s{noised}: {figures}"
        ]
    if top := list(summary["importance"].items())[:5]:
        lines.append(f"Top features: {', '.join(f'{name} ({value:.3g})' for name, value in top)}")
    if (error := summary["fidelity"]["relative_error"]) is not None:
        lines.append(f"Explanations are {error:.1%} from those of pooled data.")
    if (privacy := summary["privacy"])["epsilon"]:
        lines.append(f"Private for each {privacy['unit']} at ε = {privacy['epsilon']:g}, δ = {privacy['delta']:g}.")
    return [*summary["notes"][: summary["demo"]], *lines, f"Result: {folder} (open {REPORT})"]

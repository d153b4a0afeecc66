"""Running a method from the greeting to the delivered result."""

import platform
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedlens import __version__, devices
from fedlens.config import flattened
from fedlens.federation import Federation
from fedlens.files import Files, digest
from fedlens.learning.networks import code_of
from fedlens.methods.base import Job, JobSettings, Method, Outcome
from fedlens.report.page import REPORT, render
from fedlens.report.words import percent
from fedlens.results.chapters import lost_sites, trust_sentence
from fedlens.results.folder import FORMAT, SUMMARY, checksums, read_result, to_json
from fedlens.results.summary import Summary, demo_notice


def run_method(method: Method[Any], job: Job[Any], save: Callable[[Files], None]) -> Summary:
    """The server saves last, so its result never stands for a job that failed."""
    federation, settings, inputs = job.federation, job.settings, job.inputs
    method.check_inputs(inputs)
    given: dict[str, object] = {f"the setting {name}": value for name, value in flattened(settings.determining)}
    given |= {f"the file of --{name}": digest(path) for name, path in vars(inputs).items() if path and name != "test"}
    given |= {"the use of --test": inputs.test is not None, "the code of --network": code_of(job.components.network)}
    federation.begin(method.name, settings.dataset, settings.seed, settings.promise, given)
    if federation.demo:
        federation.progress.note(f"This is a demo, since no data is configured. It runs on {method.demo.description}.")
    federation.progress.say(_devices_sentence(_devices(federation)))
    with federation.progress.never_silent(), devices.failures_named():
        outcome = method.run(job)
        summary = _summary(method.name, job, outcome)
        federation.progress.stage("Writing the report, and delivering the result")
        # The report has no checksum, since each site adds its own figures to its copy.
        files = outcome.files | {SUMMARY: to_json(summary), REPORT: render(outcome.page(summary))}
        with federation.progress.waiting_for_sites():
            federation.tell(outcome.delivery(files=files))
    save(files)
    federation.end()
    return summary


def _devices(federation: Federation) -> dict[str, str]:
    return {"server": devices.in_words(), **federation.devices}


def _devices_sentence(used: dict[str, str]) -> str:
    if len(kinds := set(used.values())) == 1:
        return f"The server and all sites compute on {kinds.pop()}."
    return f"Devices: {'; '.join(f'{name}: {device}' for name, device in used.items())}."


def _summary(name: str, job: Job[JobSettings], outcome: Outcome) -> Summary:
    federation, promise = job.federation, job.settings.promise
    tally, scores = federation.record.tally, outcome.scores
    # Less the rows that were scored, these would be a lost site's own.
    hidden = ("validation", "test") if tally.lost else ()
    rows = {part: count for part, count in outcome.data["rows"].items() if part not in hidden}
    libraries = {library: version(library) for library in ("nvflare", "torch", "numpy", "pandas")}
    return {
        "format": FORMAT,
        "job": name,
        "demo": federation.demo,
        **outcome.data,
        "rows": rows | {"scored": scores.overall["rows"] or 0},
        "metrics": scores.overall["metrics"],
        "intervals": scores.overall["intervals"],
        "noised_metrics": scores.noised,
        "subgroup": next(iter(scores.subgroups), None),
        "subgroups": next(iter(scores.subgroups.values()), {}),
        "sites": scores.sites,
        "best_round": outcome.trained.best_round,
        "history": outcome.trained.history,
        "importance": outcome.importance,
        "fidelity": outcome.fidelity,
        **outcome.details,
        "notes": federation.progress.notes,
        "participation": {site: {"lost": tally.lost.get(site)} for site in federation.invited},
        "absent": federation.absent,
        "devices": _devices(federation),
        "privacy": {
            "epsilon": promise.epsilon if promise else None,
            "delta": promise.delta if promise else None,
            "unit": promise.unit if promise else None,
            "secure_aggregation": federation.masked,
            "min_group": federation.min_group,
            "released": tally.released,
            "budget": {share: grant["part"] for share, grant in tally.granted.items()},
            "trusted_sites": federation.trusted,
            "blur": None if promise else "seeded" if federation.seeded_blur else "secret",
        },
        "settings": job.settings.model_dump(mode="json"),
        "versions": {"fedlens": __version__, "python": platform.python_version(), **libraries},
        "files": checksums(outcome.files),
    }


def closing_words(folder: Path) -> list[str]:
    """Return what a run ends with: its metrics, its top features and where the result is."""
    summary = read_result(folder)[0]
    shown = {name: value for name, value in summary["metrics"].items() if value is not None}
    lines = ["No metrics: there were too few test rows with an outcome, or none."]
    if shown:
        noised = " (with privacy noise; the report has intervals)" if summary["noised_metrics"] else ""
        figures = ", ".join(f"{name} {value:.4g}" for name, value in shown.items())
        lines = [f"Metrics on {summary['rows']['scored']:,} test {summary['scored_unit']}s{noised}: {figures}"]
    if top := list(summary["importance"].items())[:5]:
        labels = summary.get("labels", {})
        lines.append(f"Top features: {', '.join(f'{labels.get(name, name)} ({value:.3g})' for name, value in top)}")
    if (error := summary["fidelity"]["relative_error"]) is not None:
        lines.append(f"Explanations are {percent(error)} from those of pooled data.")
    if (privacy := summary["privacy"])["epsilon"]:
        lines.append(f"Private for each {privacy['unit']} at ε = {privacy['epsilon']:g}, δ = {privacy['delta']:g}.")
        lines[-1] += trust_sentence(summary)
    return [*demo_notice(summary), *lost_sites(summary), *lines, f"Result: {folder} (open {REPORT})"]

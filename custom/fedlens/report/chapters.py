"""The parts of a report that every job has, written from its results.json."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedlens.report.page import Chapter, Grid
from fedlens.report.words import METRICS, counted, figure, listed, span

Summary = Mapping[str, Any]


def subtitle(summary: Summary) -> str:
    demo = " · demo data" if summary["demo"] else ""
    return (
        f"{summary['job']} · {counted(len(summary['participation']), 'site')} · fedlens "
        f"{summary['versions']['fedlens']}{demo}"
    )


def metric_tiles(summary: Summary, names: Sequence[str]) -> list[tuple[str, str, str]]:
    found = [name for name in names if summary["metrics"].get(name) is not None]
    return [(METRICS[name], figure(summary["metrics"][name]), span(summary["intervals"].get(name))) for name in found]


def evidence_tiles(summary: Summary) -> list[tuple[str, str, str]]:
    privacy, error = summary["privacy"], summary["fidelity"]["relative_error"]
    tiles = [] if error is None else [("Explanation error", f"{error:.1%}", "against pooled data")]
    if privacy["epsilon"]:
        return [*tiles, ("Privacy", f"ε = {privacy['epsilon']:g}", f"for each {privacy['unit']}")]
    return [
        *tiles,
        ("Privacy", "Sums only" if privacy["secure_aggregation"] else "Unmasked", "no differential privacy"),
    ]


def quality_sentence(summary: Summary, names: Sequence[str], rows: str = "test row") -> str:
    parts = [
        f"{label} {value}" + f" ({interval})" * bool(interval)
        for label, value, interval in metric_tiles(summary, names)
    ]
    if not parts:
        return "It was not scored: there were too few test rows, or none."
    about = "about " * bool(summary.get("noised_metrics"))
    return (
        f"On {about}{counted(summary['rows']['scored'], rows)} that it never saw, it reached {listed(parts)}, with "
        "95% intervals."
    )


def fidelity_sentence(summary: Summary) -> str:
    fidelity = summary["fidelity"]
    if fidelity["relative_error"] is None:
        return "Every site gets the same explanations. How far they are from those of pooled data was not measured."
    return (
        f"Every site gets the same explanations, and they are about {fidelity['relative_error']:.1%} away from those "
        "that pooling all training data would give."
    )


def privacy_sentence(summary: Summary) -> str:
    privacy = summary["privacy"]
    if privacy["secure_aggregation"]:
        sentence = (
            "No row left a site. The server saw masked sums, of which it could open only the total over the sites"
        )
    else:
        sentence = "No row left a site. The server saw each site's sums unmasked"
    if any(not release["summed"] for release in privacy["released"].values()):
        sentence += ", and the names" + " and figures" * bool(summary["sites"]) + " that the privacy summary lists"
    if not privacy["epsilon"]:
        return f"{sentence}. Differential privacy was not used."
    return (
        f"{sentence}. All of it is differentially private for each {privacy['unit']}, at ε = "
        f"{privacy['epsilon']:g} and δ = {privacy['delta']:g}."
    )


def metrics_grid(first: str, groups: Mapping[str, Summary], order: Sequence[str]) -> Grid:
    """A group has its `rows`, `metrics` and `intervals`."""
    names = [name for name in order if any(name in group["metrics"] for group in groups.values())]
    rows = []
    for label, group in groups.items():
        cells = [figure(group["metrics"].get(name)) for name in names]
        intervals = [
            span(group["intervals"].get(name)) if group["metrics"].get(name) is not None else "" for name in names
        ]
        cells = [f"{cell}\n{interval}".strip() for cell, interval in zip(cells, intervals, strict=True)]
        rows.append([label, f"{group['rows']:,.0f}" if group["metrics"] else "too few", *cells])
    return Grid([first, "Test rows", *(METRICS[name] for name in names)], rows)


def site_group(figures: Mapping[str, Any], prefix: str = "") -> Summary:
    """A site's flat figures in the form that `metrics_grid` takes."""
    metrics = {name: figures[prefix + name] for name in METRICS if prefix + name in figures}
    ends = {name: (figures.get(f"{prefix}{name}_low"), figures.get(f"{prefix}{name}_high")) for name in metrics}
    return {
        "rows": figures.get("test_rows", 0),
        "metrics": metrics,
        "intervals": {name: pair for name, pair in ends.items() if None not in pair},
    }


def privacy_chapter(summary: Summary) -> Chapter:
    privacy = summary["privacy"]
    rows = [
        [
            release["what"][0].upper() + release["what"][1:],
            ("masked sum" if release["masked"] else "sum" if release["summed"] else "by site")
            + ", noised" * release["noised"],
            str(release["times"]),
        ]
        for release in privacy["released"].values()
    ]
    blocks: list[str | Grid] = [
        "Each site released the following and nothing else, and keeps its own log of it. No category, plotted "
        "point or "
        f"background point stands for fewer than {privacy['min_group']} people.",
        Grid(["What left each site", "Form", "Times"], rows, numeric_from=2),
    ]
    if privacy.get("budget"):
        blocks.append(
            f"The budget went to {listed([f'{stage} ({share:.0%})' for stage, share in privacy['budget'].items()])}."
        )
    if not privacy["epsilon"]:
        blocks.append(
            "Without differential privacy, the model and the totals carry no formal guarantee about any one person."
        )
    if len(summary["participation"]) == 2:
        blocks.append("With two sites, each could subtract its own share from a total and learn the other's.")
    return Chapter("What left the sites", blocks)


def repeat_chapter(summary: Summary) -> Chapter:
    sites = [
        [
            site,
            "every stage"
            if not part["lost"]
            else f"until {part['lost']['stage'].lower()}, round {part['lost']['round']}",
        ]
        for site, part in summary["participation"].items()
    ]
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    return Chapter(
        "Repeating the run",
        [
            f"The same data and settings give the same result, privacy noise aside. Versions: {versions}.",
            Grid(["Setting", "Value"], list(_flat(summary["settings"])), None, folded="All settings"),
            Grid(["Site", "Took part"], sites, None, folded="Who took part"),
        ],
    )


def lost_sites(summary: Summary) -> list[str]:
    lost = {site: part["lost"] for site, part in summary["participation"].items() if part["lost"]}
    return [
        f"Site '{site}' was lost in round {where['round']}, and took no part after that."
        for site, where in lost.items()
    ]


def _flat(settings: Summary, prefix: str = "") -> Iterator[list[str]]:
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield [prefix + name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]

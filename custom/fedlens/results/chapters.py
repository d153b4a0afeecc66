"""The parts of a report that every job has, written from its results.json."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedlens.config import flattened
from fedlens.evaluation.intervals import GroupMetrics
from fedlens.federation.journal import Release
from fedlens.privacy.budget import SCORES
from fedlens.report.page import Block, Chapter, Grid, Page
from fedlens.report.words import METRICS, counted, figure, listed, percent, span
from fedlens.results.summary import Summary, demo_notice

_ROOMY = 5  # metrics in a table whose intervals have room for all their digits


def subtitle(summary: Summary) -> str:
    sites = counted(len(summary["participation"]), "site")
    text = f"{summary['job']} · {sites} · fedlens {summary['versions']['fedlens']}"
    return f"{text} · demo data" if summary["demo"] else text


def metric_tiles(summary: Summary, names: Sequence[str]) -> list[tuple[str, str, str]]:
    found = [name for name in names if summary["metrics"].get(name) is not None]
    return [(METRICS[name], figure(summary["metrics"][name]), span(summary["intervals"].get(name))) for name in found]


def evidence_tiles(summary: Summary) -> list[tuple[str, str, str]]:
    privacy, error = summary["privacy"], summary["fidelity"]["relative_error"]
    tiles = [] if error is None else [("Explanation error", percent(error), "against pooled data")]
    if privacy["epsilon"]:
        return [*tiles, ("Privacy", f"ε = {privacy['epsilon']:g}", f"for each {privacy['unit']}")]
    seen = "Sums only" if privacy["secure_aggregation"] else "Unmasked"
    return [*tiles, ("Privacy", seen, "no differential privacy")]


def trained_on(summary: Summary) -> str:
    return "was trained on" if summary["history"] else "that was trained earlier is examined here on"


def quality_sentence(summary: Summary, names: Sequence[str]) -> str:
    tiles = metric_tiles(summary, names)
    if not tiles:
        return "It was not scored: there were too few test rows with an outcome, or none."
    reached = [f"{label} {value} ({interval})" if interval else f"{label} {value}" for label, value, interval in tiles]
    unit = (
        summary["scored_unit"] if "folds" in summary or "model_sha256" in summary else f"test {summary['scored_unit']}"
    )
    rows = counted(summary["rows"]["scored"], unit, about=summary["noised_metrics"])
    return f"On {rows} it reached {listed(reached)}, with {'95% intervals' if len(tiles) > 1 else 'its 95% interval'}."


def fidelity_sentence(summary: Summary) -> str:
    fidelity = summary["fidelity"]
    if fidelity["relative_error"] is None:
        return "Every site gets the same explanations. How far they are from those of pooled data was not measured."
    return (
        f"Every site gets the same explanations, and they are about {percent(fidelity['relative_error'])} away from "
        "those that pooling all training data would give."
    )


def privacy_sentence(summary: Summary) -> str:
    privacy = summary["privacy"]
    if privacy["secure_aggregation"]:
        sentence = "No row left a site. The server saw masked sums, and could open only their total over the sites"
    else:
        sentence = "No row left a site. The server saw each site's sums unmasked"
    if any(not release["summed"] for release in privacy["released"].values()):
        sentence += f", and the {'names and figures' if summary['sites'] else 'names'} under “What left the sites”"
    if not privacy["epsilon"]:
        return (
            f"{sentence}. The sums were blurred, so that none gives the exact contribution of fewer than "
            f"{privacy['min_group']} people. That is no formal guarantee: differential privacy was not used."
        )
    return (
        f"{sentence}. All but the column names is differentially private for each {privacy['unit']}, at ε = "
        f"{privacy['epsilon']:g} and δ = {privacy['delta']:g}.{trust_sentence(summary)}"
    )


def trust_sentence(summary: Summary) -> str:
    if not (trusted := summary["privacy"].get("trusted_sites")):
        return ""
    return (
        f" The sites shared the noise, so for each site this assumes that at least {counted(trusted, 'other site')} in "
        "every sum did not collude with the server."
    )


def metrics_grid(first: str, groups: Mapping[str, GroupMetrics], order: Sequence[str], unit: str = "row") -> Grid:
    names = [name for name in order if any(name in group["metrics"] for group in groups.values())]
    rows = []
    for label, group in groups.items():
        spans = (span(group["intervals"].get(name), brief=len(names) > _ROOMY) for name in names)
        cells = [
            f"{figure(group['metrics'].get(name))}\n{ends}".strip() for name, ends in zip(names, spans, strict=True)
        ]
        rows.append([label, f"{group['rows']:,.0f}" if group["metrics"] else "too few", *cells])
    return Grid([first, f"{unit.title()}s", *(METRICS[name] for name in names)], rows)


def site_group(figures: Mapping[str, Any], prefix: str = "") -> GroupMetrics:
    """Undo `flat_metrics`."""
    metrics = {name: figures[prefix + name] for name in METRICS if prefix + name in figures}
    bounded = [name for name in metrics if f"{prefix}{name}_low" in figures]
    intervals = {name: (figures[f"{prefix}{name}_low"], figures[f"{prefix}{name}_high"]) for name in bounded}
    return GroupMetrics(rows=figures.get("test_rows", 0), metrics=metrics, intervals=intervals)


def overall_group(summary: Summary) -> GroupMetrics:
    return {"rows": summary["rows"]["scored"], "metrics": summary["metrics"], "intervals": summary["intervals"]}


def sites_chapter(summary: Summary, order: Sequence[str], more: Sequence[Block] = ()) -> Chapter:
    if not summary["sites"]:
        return Chapter("By site")
    groups = {site: site_group(figures) for site, figures in in_order(summary["sites"]).items()}
    return Chapter("By site", metrics_grid("Site", groups, order, summary["scored_unit"]), *more)


def in_order(sites: Mapping[str, Any]) -> dict[str, Any]:
    """Sort the sites so that site-2 comes before site-10."""
    return dict(sorted(sites.items(), key=lambda item: re.sub(r"\d+", lambda number: number[0].zfill(9), item[0])))


def whole_page(
    summary: Summary,
    title: str,
    opening: Sequence[str],
    headline: Sequence[str],
    own: Sequence[Chapter],
    worries: Sequence[str] = (),
) -> Page:
    """Return a job's report, around its `opening` sentences and its `own` chapters."""
    notes: list[Block] = [note for note in summary["notes"] if note not in demo_notice(summary)]
    if set_aside := summary["set_aside"]:
        rows = [[summary.get("labels", {}).get(name, name), f"It {why}."] for name, why in set_aside.items()]
        notes.append(Grid(["Column set aside", "Why"], rows, None))
    chapters = [*own, Chapter("Notes on the data", *notes), privacy_chapter(summary), repeat_chapter(summary)]
    return Page(
        title,
        subtitle(summary),
        [*opening, privacy_sentence(summary)],
        [chapter for chapter in chapters if any(chapter.blocks)],
        [*metric_tiles(summary, headline), *evidence_tiles(summary)],
        [*demo_notice(summary), *worries, *summary["warnings"], *lost_sites(summary)],
    )


def privacy_chapter(summary: Summary) -> Chapter:
    privacy = summary["privacy"]
    rows = [
        [release["what"][0].upper() + release["what"][1:], _form(release), str(release["times"])]
        for release in privacy["released"].values()
    ]
    blocks: list[str | Grid] = [
        "Each site released the following and nothing else, and keeps its own log of it. No category or background "
        f"point stands for fewer than {privacy['min_group']} people, and no plotted point for fewer rows.",
        Grid(["What left each site", "Form", "Times"], rows, numeric_from=2),
    ]
    if shares := [f"{stage} ({share:.0%})" for stage, share in privacy["budget"].items() if stage != SCORES.name]:
        blocks.append(f"The budget went to {listed(shares)}.")
    if SCORES.name in privacy["budget"]:
        blocks.append(
            f"Test rows take no part in training, so the metrics had {privacy['budget'][SCORES.name]:.0%} beside that."
        )
    if not privacy["epsilon"]:
        blocks.append(
            "Only the sizes of the hold-out's parts and the sites' votes of yes or no were exact. Every other sum "
            "carries noise of about one person's contribution, so the metrics' counts are off by a row or two. "
            "The model and the totals carry no formal guarantee for a person."
        )
    if privacy.get("blur") == "seeded":
        blocks.append("The blur came from the seed, as in a simulation, so whoever knows the seed could remove it.")
    if not summary["sites"]:
        blocks.append("No site's own figures are published. Each finds them in its copy of this report.")
    if len(summary["participation"]) == 2:
        blocks.append("With two sites, each could subtract its own share from a total and learn the other's.")
    return Chapter("What left the sites", *blocks)


def _form(release: Release) -> str:
    form = "sum" if release["summed"] else "by site"
    if release["masked"]:
        form = "masked sum"
    return f"{form}, noised" if release["noised"] else form


def repeat_chapter(summary: Summary) -> Chapter:
    losses = {site: entry["lost"] for site, entry in summary["participation"].items()}
    devices = summary["devices"]
    sites = [
        [
            site,
            f"until {loss['stage'].lower()}, round {loss['round']}" if loss else "every stage",
            devices.get(site, ""),
        ]
        for site, loss in losses.items()
    ]
    sites += [[site, "not at all", ""] for site in summary["absent"]]
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    checksum = [f"The model's file has the SHA-256 {summary['model_sha256']}."] if "model_sha256" in summary else []
    return Chapter(
        "Repeating the run",
        *checksum,
        f"The same data and settings give the same result, privacy noise aside. Versions: {versions}.",
        Grid(["Setting", "Value"], list(_setting_rows(summary["settings"])), None, folded="All settings"),
        Grid(["Site", "Took part", "Device"], sites, None, folded="Who took part"),
    )


def lost_sites(summary: Summary) -> list[str]:
    absent = [f"Site '{site}' was meant to take part, and did not." for site in summary["absent"]]
    return absent + [
        f"Site '{site}' was lost in round {loss['round']}, and took no part after that."
        for site, entry in summary["participation"].items()
        if (loss := entry["lost"])
    ]


def _setting_rows(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    for name, value in flattened(settings):
        if name != "data.dictionary":  # which has a chapter of its own
            yield [name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]

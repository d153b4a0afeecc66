"""The chapter on how the features of trees act: their interactions, and dependence plots."""

from collections.abc import Sequence

from fedlens.data import Schema
from fedlens.report.explanation_plots import Explained, dependence_plot
from fedlens.report.page import Block, Chapter, Grid
from fedlens.report.words import figure
from fedlens.results.summary import Interaction
from fedlens.tables.wording import Wording

_DRAWN = 6


def effects_chapter(
    schema: Schema, ranked: Sequence[str], pairs: Sequence[Interaction], examples: Explained
) -> Chapter:
    """`ranked` has the features' names, the most important first."""
    wording, plots = Wording(schema), []
    for name in ranked[:_DRAWN]:
        partners = (other for pair in pairs if name in pair["features"] for other in pair["features"] if other != name)
        plots.append(dependence_plot(examples, *map(schema.names.index, [name, *list(partners)[:1]])))
    blocks: list[Block] = [
        "Each dot is a synthetic row. Where dots of one value spread out, the feature acts together with others.",
        plots,
    ]
    if pairs:
        rows = [[" × ".join(map(wording.label, pair["features"])), figure(pair["strength"])] for pair in pairs]
        blocks += [
            "A pair's interaction is what its two features do together beyond what each does alone. These are the "
            "strongest pairs of the leading features, over a sample of every site's rows.",
            Grid(["Pair", "Mean absolute interaction"], rows),
        ]
    return Chapter("How the features act", *blocks)

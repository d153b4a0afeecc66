"""The columns that LIME perturbs, and their distributions from summed histograms.

A category is one column of codes. A number is one column, and each of its flags is another.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data import TRAIN, Categorical, Numeric, Output, Plan, Schema, row_blocks, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.data.score_estimates import nearest_counts
from fedlens.explain.local_fit import Distribution, LimeSettings, LocalFit
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, stage, step
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.models.model import Predictor

_BINS = 16, 512  # the fewest and the most
_PEOPLE_PER_BIN = 40  # on average, so that the blur of all bins together hardly moves a quartile


def to_columns(schema: Schema, x: Array) -> Array:
    """A category that the model does not know has the code after the last."""
    columns = [
        np.column_stack([x[:, block], np.full(len(x), 0.5)]).argmax(axis=1)
        if isinstance(feature, Categorical)
        else x[:, block]
        for feature, block in schema.blocks
    ]
    return np.column_stack(columns).astype(np.float64)


def to_inputs(schema: Schema, columns: Array) -> Array:
    x, owners = np.empty((len(columns), schema.inputs), np.float32), _owners(schema)
    for number, (feature, block) in enumerate(schema.blocks):
        cells = columns[:, owners == number]
        x[:, block] = cells == np.arange(feature.width) if isinstance(feature, Categorical) else cells
        if isinstance(feature, Numeric):
            x[:, block.start] *= (1 - cells[:, 1:]).prod(axis=1)
    return x


def _owners(schema: Schema) -> Array:
    widths = [1 if isinstance(feature, Categorical) else feature.width for feature in schema.features]
    return np.repeat(np.arange(len(widths)), widths)


def _grids(schema: Schema, bins: int) -> list[Array | int]:
    """Return, for each column, the edges of its histogram or its number of codes. Bins widen away from the centre."""
    grids: list[Array | int] = []
    for feature in schema.features:
        if isinstance(feature, Categorical):
            grids.append(feature.width + 1)
        else:
            low, high = np.arcsinh(4 * feature.standardise(np.array([feature.low, feature.high])))
            grids.append(np.sinh(np.linspace(low, high, bins + 1)) / 4)
            grids += [2] * (feature.width - 1)
    return grids


@step("a histogram of each column, within its agreed range", {"counts": Blurred("bins")}, COUNTS)
def column_histograms(site: Site, *, plan: Plan, bins: int) -> Sum:
    rows, grids = site_part(site, plan, TRAIN), _grids(plan.columns, bins)
    columns = np.concatenate([to_columns(plan.columns, rows.x[block]) for block in row_blocks(rows.x)])
    counts = [
        np.bincount(cells.astype(int), minlength=grid)
        if isinstance(grid, int)
        else np.histogram(np.clip(cells, grid[0], grid[-1]), grid)[0]
        for grid, cells in zip(grids, columns.T, strict=True)
    ]
    return Sum({"counts": np.concatenate(counts)}, rows.people, {"counts": rows_per_person(rows.persons)})


@stage("distributions", [column_histograms])
def column_distributions(federation: Federation, *, agreement: Agreement) -> list[Distribution]:
    plan = agreement.plan
    rows = agreement.counts.rows["train"]
    rows_each = agreement.counts.rows_each
    bins = int(np.clip(agreement.counts.people // _PEOPLE_PER_BIN, *_BINS))
    grids, least = _grids(plan.columns, bins), federation.min_group
    sizes = [grid if isinstance(grid, int) else bins for grid in grids]
    histograms = np.split(federation.sum(column_histograms(plan=plan, bins=bins))["counts"], np.cumsum(sizes)[:-1])
    return [
        Distribution(shares=_shares(counts * federation.enough(counts / rows_each)))
        if isinstance(grid, int)
        else _quartiles(grid, nearest_counts(counts, rows), least)
        for grid, counts in zip(grids, histograms, strict=True)
    ]


def _shares(counts: Array) -> tuple[float, ...]:
    return tuple((counts + 1e-9) / (counts + 1e-9).sum())


def _quartiles(grid: Array, counts: Array, least: int) -> Distribution:
    reached, starts = counts.cumsum(), [0]
    for last in np.searchsorted(reached, np.arange(1, 4) / 4 * reached[-1]):
        if counts[starts[-1] : last + 1].sum() >= least and reached[-1] - reached[last] >= least:
            starts.append(last + 1)
    if len(starts) == 1:  # `lime` needs two bins, and most rows have the greatest value
        starts.append(len(counts) - 1)
    middles, counts = (grid[1:] + grid[:-1]) / 2, counts + 1e-9
    rows = np.add.reduceat(counts, starts)
    means = np.add.reduceat(counts * middles, starts) / rows
    squares = np.add.reduceat(counts * (middles**2 + np.diff(grid) ** 2 / 12), starts) / rows
    deviations = np.sqrt(np.maximum(squares - means**2, 1e-12))
    edges = (*grid[starts], grid[-1])
    return Distribution(shares=_shares(rows), edges=edges, means=tuple(means), deviations=tuple(deviations))


class Lime(Section):
    """lime.json: all that LIME needs beside the model."""

    settings: LimeSettings
    columns: Sequence[Distribution]


def lime_by_feature(
    predictor: Predictor, x: Array, lime: Lime, seed: int, output: Output, explain: Callable[..., LocalFit]
) -> LocalFit:
    """Run LIME for encoded rows, with one figure for each of the user's features."""
    schema = predictor.schema

    def function(perturbed: Array) -> Array:
        inputs = to_inputs(schema, perturbed)
        return predictor.margin(inputs)[:, 0] if output == "log_odds" else predictor.predict(inputs)[:, 1]

    found = explain(function, to_columns(schema, x), lime.columns, lime.settings, seed)
    firsts = np.unique(_owners(schema), return_index=True)[1]
    return LocalFit(found.weights[:, firsts], np.add.reduceat(found.values, firsts, axis=1), found.fit)

"""The bins that all sites share. A feature's last bin is for its missing cells."""

from functools import cached_property, partial

import numpy as np

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data import TRAIN, Categorical, Encoded, Numeric, Plan, Schema, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.explain.forest import MISSING
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, site_cache, stage, step
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.columns.quantiles import Distribution, distributions, rows_up_to
from fedlens.tables.trees.cells import column_cells, named_levels

_MOST_BINS, _FEWEST_BINS, _BINS_IN_ALL = 200, 16, 16_000
_NEARLY = 0.7  # of the fewest rows that a bin is meant to hold; twice the smallest group leaves room for that
_TAIL = 0.5  # a bin holds at most so much of the rows beyond it, since rare outcomes often lie in the tails


class Bins(Section):
    thresholds: list[list[float] | None]  # by feature, the least value of each bin but the first; None for categories
    sizes: list[int]

    @cached_property
    def starts(self) -> Array:
        """Where each feature's bins begin among all, and last their number."""
        return np.cumsum([0, *self.sizes])

    def block(self, position: int) -> slice:
        return slice(self.starts[position], self.starts[position + 1])

    def of_cells(self, position: int, cells: Array) -> Array:
        thresholds = self.thresholds[position]
        bins = cells if thresholds is None else np.searchsorted(thresholds, cells, "right")
        return np.where(cells == MISSING, self.sizes[position] - 1, bins)

    def of_rows(self, schema: Schema, rows: Encoded) -> Array:
        """Return uint16 `(features, rows)`. A site reads one column at a time, which takes little room."""
        bins = np.empty((len(self.sizes), len(rows)), np.uint16)
        for position, feature in enumerate(schema.features):
            bins[position] = self.of_cells(position, column_cells(feature, rows.table)[rows.positions])
        return bins


@site_cache
def training_bins(site: Site, plan: Plan, bins: Bins) -> Array:
    return bins.of_rows(plan.columns, site_part(site, plan, TRAIN).x)


@step("how many training rows lie in each bin of each column", {"rows": Blurred("bins")}, COUNTS)
def rows_by_bin(site: Site, *, plan: Plan, bins: Bins) -> Sum:
    rows, columns = site_part(site, plan, TRAIN), training_bins(site, plan, bins)
    counts = [np.bincount(column, minlength=size) for column, size in zip(columns, bins.sizes, strict=True)]
    return Sum({"rows": np.concatenate(counts)}, rows.people, {"rows": rows_per_person(rows.persons)})


@stage("bins", [rows_up_to, rows_by_bin], title="Agreeing on bins")
def agree_on_bins(federation: Federation, *, agreement: Agreement) -> tuple[Bins, Array]:
    """Return the bins, and the training rows in each."""
    plan, counts = agreement.plan, agreement.counts
    least = 2 * federation.min_group * counts.rows_each
    count = np.clip(_BINS_IN_ALL // len(plan.columns.features), _FEWEST_BINS, _MOST_BINS)
    wanted = partial(_wanted_rows, least=least, most=max(counts.rows["train"] / count, least))
    found = distributions(federation, plan, lambda below: np.maximum(wanted(below)[1:] / 2, least))
    thresholds: list[list[float] | None] = []
    sizes = []
    for feature in plan.columns.features:
        if isinstance(feature, Categorical):
            thresholds.append(None)
            sizes.append(len(named_levels(feature)) + 1)
        else:
            own = found.get(feature.name)
            thresholds.append(
                some := _thresholds(feature, _edges(own, wanted(own.below), least) if own else [feature.low])
            )
            sizes.append(len(some) + 2)
    bins = Bins(thresholds=thresholds, sizes=sizes)
    return bins, np.maximum(federation.sum(rows_by_bin(plan=plan, bins=bins))["rows"], 0)


def _wanted_rows(below: Array, least: float, most: float) -> Array:
    return np.asarray(np.clip(_TAIL * np.minimum(below, below[-1] - below), least, most))


def _edges(distribution: Distribution, wanted: Array, least: float) -> list[float]:
    """End a bin where it has the rows that are `wanted` there, and also before a value that fills a bin by itself."""
    edges, below, before = list[float](), distribution.below, 0.0
    for at, edge in enumerate(distribution.edges[:-1]):
        held, coming = below[at] - before, below[at + 1] - below[at]
        if min(held, below[-1] - below[at]) >= _NEARLY * least and held + coming / 2 >= wanted[at]:
            edges.append(edge)
            before = below[at]
    return edges


def _thresholds(feature: Numeric, edges: list[float]) -> list[float]:
    """A pile gets a bin of its own: a threshold lies half-way to it from the range, or from the pile before."""
    beyond = np.unique([feature.low, feature.high, *feature.piles])
    middles = (beyond[1:] + beyond[:-1]) / 2
    ends = np.append(np.add(edges, 0.5 * feature.whole), middles[(middles < feature.low) | (middles > feature.high)])
    return list(map(float, np.unique(np.nextafter(ends.astype(np.float32), np.float32(np.inf)))))

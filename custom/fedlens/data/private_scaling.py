"""The scale of numeric columns under differential privacy, from noised histograms that narrow round by round."""

import math
from statistics import NormalDist

import numpy as np

from fedlens.arrays import Array
from fedlens.data.holdout import count_people
from fedlens.data.schema import Numeric
from fedlens.data.site_rows import Source, person_shares, site_persons, site_table
from fedlens.federation.answers import Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.privacy.ring import COUNTS
from fedlens.privacy.spending import Spending

_OCTAVES = 2.0 ** np.arange(-20, 42)
_FIRST_EDGES = np.concatenate([-_OCTAVES[::-1], _OCTAVES])
_BINS = 16
_MOST = 0.4  # of the budget


@step("a noised histogram of each numeric column", {"counts": "columns bins"}, COUNTS)
def noisy_histograms(site: Site, *, source: Source, names: list[str], edges: Array) -> Sum:
    table, persons = site_table(site, source), site_persons(site, source)
    shares, counts = person_shares(persons), []
    for name, column_edges in zip(names, edges, strict=True):
        values = table.numbers(name, lenient=True)
        present = np.isfinite(values)
        within = np.clip(values[present], column_edges[0], column_edges[-1])
        counts.append(np.histogram(within, column_edges, weights=shares[present])[0])
    return Sum({"counts": counts}, count_people(persons), sensitivity=math.sqrt(len(names)))


def scale_privately(
    federation: Federation, source: Source, names: list[str], people: float, spending: Spending
) -> dict[str, Numeric]:
    """The columns whose values stand out of the noise. Many people allow two finer rounds after the first."""
    if not names:
        return {}
    sensitivity = math.sqrt(len(names))
    for_three = 3 * spending.share_for(people / 60, sensitivity)
    rounds, share = (3, for_three) if for_three <= _MOST / 2 else (1, spending.share_for(people / 25, sensitivity))
    noise = spending.take("scaling", min(max(share, 0.05), _MOST, spending.left - 0.5), rounds)
    edges, scaled = np.tile(_FIRST_EDGES, (len(names), 1)), {}
    for _ in range(rounds):
        counts = federation.sum(noisy_histograms(source=source, names=names, edges=edges), noise=noise)["counts"]
        # So that an empty bin passes in about one job of a hundred.
        threshold = -NormalDist().inv_cdf(0.01 / counts.size) * spending.in_total(noise, sensitivity)
        for name, column_edges, column_counts in zip(names, edges, counts, strict=True):
            if (column_counts > threshold).any():
                scaled[name] = _described(name, column_edges, np.where(column_counts > threshold, column_counts, 0))
        spans = [(scaled[name].low, scaled[name].high) if name in scaled else (0, 1) for name in names]
        edges = np.array([np.linspace(low, high, _BINS + 1) for low, high in spans])
        names, edges = [name for name in names if name in scaled], edges[[name in scaled for name in names]]
        if not names:
            break
    return scaled


def _described(name: str, edges: Array, counts: Array) -> Numeric:
    filled, middles = np.flatnonzero(counts), (edges[1:] + edges[:-1]) / 2
    mean = np.average(middles, weights=counts)
    variance = np.average((middles - mean) ** 2 + np.diff(edges) ** 2 / 12, weights=counts)
    return Numeric(name=name, low=edges[filled[0]], high=edges[filled[-1] + 1], centre=mean, scale=math.sqrt(variance))

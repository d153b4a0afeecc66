"""The scale of numeric columns under differential privacy, from noised histograms that narrow round by round."""

import math
from statistics import NormalDist

import numpy as np

from fedlens.arrays import Array
from fedlens.data import Numeric, Source, count_people, person_shares, site_persons, site_table
from fedlens.federation import BY_RECORD, COUNTS, Federation, Noised, Site, Sum, stage, step
from fedlens.privacy.budget import SCALING

_OCTAVES = 2.0 ** np.arange(-20, 42)
_FIRST_EDGES = np.concatenate([-_OCTAVES[::-1], _OCTAVES])
_FIRST_MIDDLES = (_FIRST_EDGES[1:] + _FIRST_EDGES[:-1]) / 2
_HALF_AN_OCTAVE = 1 / 3  # of its middle
_BINS = 16
_NOISE_FOR_ONE, _NOISE_FOR_THREE = 1 / 25, 1 / 60  # as shares of the people: what one round needs, and what three do


@step(
    "a noised histogram of each numeric column",
    {"counts": Noised("columns bins")},
    COUNTS,
    under=BY_RECORD,
    sensitivity=lambda arguments: math.sqrt(len(arguments["names"])),
)
def noisy_histograms(site: Site, *, source: Source, names: list[str], edges: Array) -> Sum:
    table, persons = site_table(site, source), site_persons(site, source)
    shares, counts = person_shares(persons), []
    for name, column_edges in zip(names, edges, strict=True):
        values, reach = table.numbers(name, lenient=True), column_edges[-1] - column_edges[0]
        present = (values >= column_edges[0] - reach) & (values <= column_edges[-1] + reach)  # and so no pile
        within = np.clip(values[present], column_edges[0], column_edges[-1])
        counts.append(np.histogram(within, column_edges, weights=shares[present])[0])
    return Sum({"counts": counts}, count_people(persons))


@stage("scaling", [noisy_histograms], share=SCALING)
def scale_privately(
    federation: Federation, *, source: Source, names: list[str], people: int
) -> dict[str, tuple[Numeric, bool]]:
    """Describe the columns whose values stand out of the noise, and tell whether those fill one bin only.

    Many people allow two finer rounds after the first.
    """
    assert federation.accountant
    least_deviation = federation.accountant.noise(1, 1) * math.sqrt(len(names)) * federation.noise_growth
    rounds, wanted = 3, 3 * (least_deviation / (_NOISE_FOR_THREE * people)) ** 2
    if wanted > SCALING.most / 2:
        rounds, wanted = 1, (least_deviation / (_NOISE_FOR_ONE * people)) ** 2
    federation.allot(rounds, wanted=wanted)
    edges, scaled = np.tile(_FIRST_EDGES, (len(names), 1)), {}
    piles: dict[str, tuple[float, ...]] = {}
    for _ in range(rounds):
        counts = federation.sum(call := noisy_histograms(source=source, names=names, edges=edges))["counts"]
        # So that an empty bin passes in about one job of a hundred.
        counts = np.where(counts > -NormalDist().inv_cdf(0.01 / counts.size) * federation.deviation(call), counts, 0)
        for name, column_edges, filled in zip(names, edges, counts, strict=True):
            if filled.any():
                one_bin = np.count_nonzero(filled) == 1
                if name not in piles:
                    far = _far_bins(filled) & (name != source.target)
                    piles[name], filled = tuple(_FIRST_MIDDLES[far].tolist()), filled * ~far
                scaled[name] = _from_histogram(name, column_edges, filled, piles[name]), one_bin
        if not (names := [name for name in names if name in scaled]):
            break
        edges = np.array([np.linspace(scaled[name][0].low, scaled[name][0].high, _BINS + 1) for name in names])
    return scaled


def _far_bins(counts: Array) -> Array:
    """Tell which of the first round's bins, one at most on each side, lie further off than the others' whole range."""
    far = np.zeros(len(counts), bool)
    for side in (1, -1):  # the edges are symmetric
        filled = np.flatnonzero((counts * ~far)[::side])
        if len(filled) > 2:
            start, end, pile = _FIRST_EDGES[[filled[0], filled[-2] + 1, filled[-1]]]
            far[::side][filled[-1]] = pile - end > end - start
    return far


def _from_histogram(name: str, edges: Array, counts: Array, piles: tuple[float, ...]) -> Numeric:
    filled, middles = np.flatnonzero(counts), (edges[1:] + edges[:-1]) / 2
    mean = np.average(middles, weights=counts)
    variance = np.average((middles - mean) ** 2 + np.diff(edges) ** 2 / 12, weights=counts)
    low, high, scale = edges[filled[0]], edges[filled[-1] + 1], math.sqrt(variance)
    return Numeric(name=name, low=low, high=high, centre=mean, scale=scale, piles=piles, pile_width=_HALF_AN_OCTAVE)

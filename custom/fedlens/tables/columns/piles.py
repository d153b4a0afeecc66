"""Values that lie far from all others of their column, such as 98, 7777 or −3. They are found by their shape."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data import TRAIN, Numeric, Plan, count_people, site_parts, site_table
from fedlens.federation import Federation, Labels, Site, step
from fedlens.tables.columns.labels import distinct_people

_MOST_CODES = 9  # on one side, as in 91 to 99
_FEWEST = 10  # rows that must differ from the commonest of the other values, for those to have a shape
_STEPS, _LAST_STEPS = 4, 7  # a gap is so many times the last steps before it; a tail thins out more slowly
_FAR = 3.5  # standard deviations of the other values
_HEAPED = 3  # times as many rows as the nearest other value has


def far_values(values: Array) -> Array:
    """Return the few values at either end that an empty stretch parts from the rest, whether common or not."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    start, stop = 0, len(distinct)
    for _ in range(3):  # the farthest codes hide nearer ones, at either end
        stop -= _far_at_top(distinct[start:stop], counts[start:stop])
        start += _far_at_top(-distinct[start:stop][::-1], counts[start:stop][::-1])
    return np.concatenate([distinct[:start], distinct[stop:]])


def _far_at_top(distinct: Array, counts: Array) -> int:
    """Count the highest values that are far: by more than the others' whole range, or by less if they are heaped."""
    for far in range(min(_MOST_CODES, len(distinct) - 2), 0, -1):
        body, weights = distinct[:-far], counts[:-far]
        gap, steps = distinct[-far] - body[-1], np.diff(body[-_LAST_STEPS - 1 :])
        second_hump = far > 1 and counts[-far:].sum() > weights.sum() and len(body) <= far
        tail_goes_on = distinct[-1] - distinct[-far] > gap and gap < _STEPS * (body[-1] - body[0])
        if tail_goes_on or second_hump or weights.sum() - weights.max() < _FEWEST:
            continue
        if gap >= max(body[-1] - body[0], _STEPS * steps[-1]):
            return far
        if counts[-far] >= max(_HEAPED * weights[-1], _FEWEST / 2) and gap >= _STEPS * np.median(steps):
            mean = np.average(body, weights=weights)
            deviation = np.sqrt(np.average((body - mean) ** 2, weights=weights))
            if gap >= deviation and distinct[-far] - mean >= _FAR * deviation:
                return far
    return 0


@step("values far from the rest of their column, such as 999, that at least the smallest group of people share")
def common_piles(site: Site, *, plan: Plan, names: list[str]) -> Labels:
    table, training = site_table(site, plan.source), site_parts(site, plan) == TRAIN
    persons, counts = distinct_people(site, plan.source), {}
    for name in names:
        values = table.numbers(name)
        counts[name] = {
            f"{value:.15g}": float(count_people(persons[training & (values == value)])) for value in far_values(values)
        }
    return Labels(counts, count_people(persons))


def agree_on_piles(federation: Federation, plan: Plan, names: list[str]) -> dict[str, tuple[float, ...]]:
    answers = federation.each(common_piles(plan=plan, names=names)).values()
    found = {name: {float(value) for answer in answers for value in answer[name]} for name in names}
    return {name: tuple(sorted(values)) for name, values in found.items() if values}


def stands_apart(value: float, numeric: Numeric) -> bool:
    """What is far off at one site may be ordinary among all sites' values."""
    return max(numeric.low - value, value - numeric.high) >= numeric.scale

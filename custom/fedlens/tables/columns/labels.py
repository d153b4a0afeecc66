"""Agreeing on categories and classes. A site names only the labels that enough of its people share."""

import math

import pandas as pd

from fedlens.arrays import Array
from fedlens.data import Source, count_people, site_persons, site_table
from fedlens.data.holdout import one_row_each, persons
from fedlens.data.labels import label_counts
from fedlens.federation import BY_RECORD, WITHOUT_DP, Labels, Site, stage_cache, step
from fedlens.reading import Table


def people_in(table: Table, group: str | None) -> Array:
    """Return each row's person. Where most rows are distinct, the copies of a row are one."""
    if not group and (copies := pd.factorize(table.row_hashes())[0]).max() >= len(table) / 2:
        return copies
    return persons(table, group)


@stage_cache
def distinct_people(site: Site, source: Source) -> Array:
    if site.mechanism.bounded:
        return site_persons(site, source)
    return people_in(site_table(site, source), source.group)


@step(
    "the categories and classes that at least the smallest group of this site's people share",
    under=WITHOUT_DP | BY_RECORD,
    sensitivity=lambda arguments: math.sqrt(len(arguments["columns"])),
)
def common_labels(site: Site, *, source: Source, columns: list[str]) -> Labels:
    table = site_table(site, source)
    people = distinct_people(site, source)
    bounded = site.mechanism.bounded
    counts = {}
    for name in columns:
        labels = table.labels(name)
        pairs = pd.DataFrame({"person": people, "label": labels.codes})[labels.codes >= 0]
        # A person has one vote for each of their labels or, if their effect is bounded, for one drawn at random.
        votes = pairs.iloc[one_row_each(pairs["person"].to_numpy(), site.rng)] if bounded else pairs.drop_duplicates()
        counts[name] = label_counts(labels, votes.index.to_numpy())
    return Labels(counts, people=count_people(people))

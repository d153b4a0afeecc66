"""A site's rows as steps use them: read, held out and encoded once, then cached."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedlens.arrays import Array, Rng
from fedlens.config import Section
from fedlens.data.encoded import Encoded
from fedlens.data.holdout import TEST, TRAIN, VALIDATION, Holdout, count_people, persons
from fedlens.data.schema import Schema
from fedlens.data.targets import Target
from fedlens.errors import Refusal
from fedlens.federation import Site, site_cache
from fedlens.federation.site_config import Dataset
from fedlens.reading import Reading, Table, name_key, read_table


class Source(Section):
    """How every site reads its file."""

    reading: Reading
    target: str  # empty where a model is only explained
    group: str | None = None

    def with_codes(self, names: Collection[str]) -> "Source":
        """Return the source that reads these columns as categories, and so keeps their spelling."""
        types = self.reading.types | dict.fromkeys(names, "categorical")
        return self.model_copy(update={"reading": self.reading.model_copy(update={"types": types})})


class Plan(Section):
    """All that a step needs to get from a site's file to encoded rows."""

    source: Source
    columns: Schema
    holdout: Holdout


@dataclass(frozen=True)
class Part:
    """The encoded rows of one part of the hold-out. `y` is the class's position, or the value in the target's units."""

    x: Encoded
    y: Array
    persons: Array

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Array) -> "Part":
        return Part(self.x.among(rows), self.y[rows], self.persons[rows])

    @cached_property
    def people(self) -> int:
        return count_people(self.persons)

    def sample(self, count: int, min_group: int, rng: Rng) -> Array:
        """Return random row numbers: `count` of them, or as many more as reach twice the smallest group of people."""
        order = rng.permutation(len(self))
        firsts = np.sort(np.unique(self.persons[order], return_index=True)[1])
        return order[: max(count, firsts[: 2 * min_group][-1] + 1)]


def check_group(site: Site, group: str | None) -> None:
    """Refuse a job that does not name the column of people that the site's config asks for."""
    required = site.source.group if isinstance(site.source, Dataset) else None
    if required and name_key(required) != name_key(group):
        raise Refusal("wrong_group", detail=f"This site's config asks for data.group={required}.")


@site_cache
def site_table(site: Site, source: Source) -> Table:
    if site.prepared is not None:
        return Table(site.prepared, source.reading)
    check_group(site, source.group)
    promise = site.mechanism.promise
    if promise and promise.unit == "person" and not source.group:
        raise Refusal("wrong_group")
    return read_table(
        site.path, source.reading, [source.target] if source.target else [], private=site.mechanism.bounded
    )


@site_cache
def site_persons(site: Site, source: Source) -> Array:
    return persons(site_table(site, source), source.group)


def person_shares(persons: Array) -> Array:
    """Return row weights that add up to 1 for each person, so that a bound on one row's effect bounds a person's."""
    return np.asarray(1 / np.bincount(persons)[persons])


def site_parts(site: Site, plan: Plan) -> Array:
    """Return TRAIN, VALIDATION or TEST for each row of the site's table, or -1 where it has no usable target."""
    return _assigned_parts(site, plan.source, plan.holdout, plan.columns.target)


@site_cache
def _assigned_parts(site: Site, source: Source, holdout: Holdout, target: Target) -> Array:
    if site.mechanism.bounded:
        if holdout.time or holdout.group != source.group:
            raise Refusal("no_mechanism", "a hold-out that parts a person's rows")
        holdout = holdout.model_copy(update={"stable": True})  # whatever the server asks
    table = site_table(site, source)
    return np.where(np.isnan(site_outcomes(site, source, target)), -1, holdout.parts(table, site.name))


def site_outcomes(site: Site, source: Source, target: Target) -> Array:
    """Without a target in the files, every row counts, as one of the first class."""
    table = site_table(site, source)
    return target.values(table, lenient=site.mechanism.bounded) if source.target else np.zeros(len(table))


def site_part(site: Site, plan: Plan, part: int) -> Part:
    return _encoded_parts(site, plan)[part]


@site_cache
def _encoded_parts(site: Site, plan: Plan) -> list[Part]:
    """Under differential privacy stray text counts as missing, since a refusal would tell of one row."""
    table = site_table(site, plan.source)
    parts = site_parts(site, plan)
    lenient = site.mechanism.bounded
    x = plan.columns.encode_compactly(table, lenient)
    y = site_outcomes(site, plan.source, plan.columns.target)
    rows = Part(x, y, site_persons(site, plan.source))
    return [rows[parts == number] for number in (TRAIN, VALIDATION, TEST)]

"""A site's rows as steps use them: read, held out and encoded once, then cached."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data.cells import name_key
from fedlens.data.demo import demo_share
from fedlens.data.encoded import Encoded
from fedlens.data.holdout import Holdout, count_people, persons
from fedlens.data.reading import read_table
from fedlens.data.schema import Schema
from fedlens.data.settings import Reading
from fedlens.data.table import Table
from fedlens.errors import Refusal
from fedlens.federation.site import DemoShare, Site


class Source(Section):
    """How every site reads its file."""

    reading: Reading
    target: str
    group: str | None = None


class Plan(Section):
    """All that a step needs to get from a site's file to encoded rows."""

    source: Source
    columns: Schema
    holdout: Holdout


@dataclass(frozen=True)
class Part:
    """Encoded rows. `y` is the class's position, or the value in the target's units."""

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

    def sample(self, count: int, min_group: int, rng: np.random.Generator) -> Array:
        """Random row numbers: `count` of them, or as many more as reach twice the smallest group of people."""
        order = rng.permutation(len(self))
        firsts = np.sort(np.unique(self.persons[order], return_index=True)[1])
        return order[: max(count, firsts[: 2 * min_group][-1] + 1)]


def site_table(site: Site, source: Source) -> Table:
    def read() -> Table:
        if isinstance(site.source, DemoShare):
            return Table(demo_share(site.source, private=site.promise is not None), source.reading.missing)
        if site.source.group and name_key(site.source.group) != name_key(source.group):
            raise Refusal("wrong_group", detail=f"This site's config asks for data.group={site.source.group}.")
        if site.promise and site.promise.unit == "person" and not source.group:
            raise Refusal("wrong_group")
        return read_table(site.source.path, source.reading, [source.target], private=site.promise is not None)

    return site.cached("table", source, read)


def site_persons(site: Site, source: Source) -> Array:
    return site.cached("persons", source, lambda: persons(site_table(site, source), source.group))


def person_shares(persons: Array) -> Array:
    """Row weights that add up to 1 for each person, so that a bound on one row's effect bounds a person's."""
    return np.asarray(1 / np.bincount(persons)[persons])


def site_parts(site: Site, plan: Plan) -> Array:
    """TRAIN, VALIDATION or TEST for each row of the site's table, or -1 where the row has no usable target."""
    target = plan.columns.target

    def assign() -> Array:
        table = site_table(site, plan.source)
        return np.where(np.isnan(target.values(table, lenient(site))), -1, plan.holdout.parts(table))

    return site.cached("parts", (plan.source, plan.holdout, target), assign)


def site_part(site: Site, plan: Plan, part: int) -> Part:
    def encode() -> list[Part]:
        table, parts = site_table(site, plan.source), site_parts(site, plan)
        y = plan.columns.target.values(table, lenient(site))
        rows = Part(plan.columns.encode_compactly(table, lenient(site)), y, site_persons(site, plan.source))
        return [rows[parts == number] for number in range(3)]

    return site.cached("rows", plan, encode)[part]


def lenient(site: Site) -> bool:
    """Under differential privacy stray text counts as missing, since a refusal would tell of one row."""
    return site.promise is not None

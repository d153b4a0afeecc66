"""Evidence about the columns from what is not secret: public rows, and what the user declares."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data import Numeric, Plan, Source
from fedlens.data.labels import Named
from fedlens.errors import FedlensError
from fedlens.reading import Table
from fedlens.tables.columns.evidence import Counts, Facts
from fedlens.tables.columns.header import Declared
from fedlens.tables.columns.noised import NoisedEvidence
from fedlens.tables.columns.piles import far_values
from fedlens.tables.columns.profile import profile
from fedlens.tables.columns.scaling import roundest

_FEWEST_IN_PILE = 3  # public rows


def from_range(name: str, low: float, high: float) -> Numeric:
    return Numeric(name=name, low=low, high=high, centre=(low + high) / 2, scale=(high - low) / 4)


def from_values(name: str, values: Array) -> Numeric | None:
    """The most extreme row on each side is pulled in and the range is rounded, so no row is stored with the scale."""
    present = np.sort(values[np.isfinite(values)])
    if len(present) < 5 or present[0] == present[-1]:
        return None
    if present[1] < present[-2]:
        present = np.clip(present, present[1], present[-2])
    spread = float(present.std())
    low = roundest(present[0] - spread / 2, present[0])
    high = roundest(present[-1], present[-1] + spread / 2)
    facts = {"whole": not np.any(present % 1), "missing": len(present) < len(values)}
    return Numeric(name=name, low=low, high=high, centre=float(present.mean()), scale=spread, **facts)


def public_scales(declared: Declared, public: Table | None, names: Sequence[str]) -> dict[str, Numeric]:
    """A declared range comes before public rows."""
    given = {}
    for name in names:
        if name in declared.ranges:
            given[name] = from_range(name, *declared.ranges[name])
        elif public and name in public:
            values = public.numbers(name, lenient=True)
            far = np.zeros(0) if name == declared.source.target else far_values(values)
            piles = tuple(value for value in far.tolist() if np.sum(values == value) >= _FEWEST_IN_PILE)
            if numeric := from_values(name, values[~np.isin(values, far)]):
                given[name] = numeric.model_copy(update={"piles": piles})
    return given


class PublicEvidence:
    """Spares the privacy budget: the `sites` are asked only what public rows and declarations leave open.

    Where whole sites are protected, they cannot be asked at all.
    """

    def __init__(self, declared: Declared, public: Table | None, sites: NoisedEvidence | None) -> None:
        self._declared = declared
        self._public = public or Table(pd.DataFrame())
        self._sites = sites
        self.too_sparse = sites.too_sparse if sites else "is empty, or does not vary, in the public rows"

    def facts(self, source: Source, names: list[str]) -> dict[str, Facts]:
        described = [*self._declared.ranges, *(name for name in names if self._declared.entries[name].categories)]
        if not self._sites and not all(name in self._public or name in described for name in names):
            raise FedlensError(
                "With privacy.unit=site nothing but clipped updates leaves a site, so every column and class must be "
                "described by public rows. Give them with --public, or its range or values in --dictionary."
            )
        found, open_ = {}, []
        for name in names:
            declared = name in self._declared.types or name in self._declared.ranges
            found[name], clear = self._public_facts(name) if name in self._public else (Facts(filled=declared), False)
            if not (clear or declared):
                open_.append(name)
        if open_ and self._sites:
            asked = self._sites.facts(source, open_)
            found |= {name: facts for name, facts in asked.items() if facts.filled}
        return found

    def _public_facts(self, name: str) -> tuple[Facts, bool]:
        """Return a column's facts, and whether they are clear. A few rows cannot show a constant or an identifier."""
        cells, _ = profile(self._public, name, np.ones(len(self._public), bool))
        facts = cells.facts(name)
        numeric = public_scales(self._declared, self._public, [name]).get(name)
        facts = replace(facts, repeats=False, two_valued=False)
        mostly_unique = not cells.repeats if facts.numeric else cells.distinct > cells.present / 2
        may_identify = facts.identifier or (mostly_unique and not facts.dates and (not numeric or numeric.whole))
        return facts, cells.distinct > 1 and not may_identify

    def labels(self, source: Source, names: list[str]) -> Named:
        """Declared values, or public rows that show two labels or more, count as one more site."""
        rows = Table(self._public.frame, source.reading)
        listed = {name: list(entry.categories) for name, entry in self._declared.entries.items() if entry.categories}
        public = {name: listed.get(name) or (rows.labels(name).names if name in rows else []) for name in names}
        open_ = [name for name in names if len(public[name]) < 2 and name not in listed]
        if not (open_ and self._sites):
            return {"public rows": public}
        nothing: dict[str, Sequence[str]] = dict.fromkeys(names, ())
        asked = {site: nothing | dict(labels) for site, labels in self._sites.labels(source, open_).items()}
        return asked | {"public rows": public | dict.fromkeys(open_, ())}

    def is_count(self, source: Source, classes: Sequence[str]) -> bool:
        return False

    def piles(self, plan: Plan, names: list[str]) -> dict[str, tuple[float, ...]]:
        return {}

    def counts(self, plan: Plan, *, by_class: bool) -> Counts:
        target, classes = plan.columns.target, {}
        if by_class and target.name in self._public:
            y = target.values(self._public)
            first, second = np.sum(y == 0), np.sum(y == 1)
            if abs(first - second) > 3 * math.sqrt(first + second):  # clearly enough, one is the rarer
                classes = dict(zip(target.classes, (float(first), float(second)), strict=True))
        counts = self._sites.counts(plan, by_class=by_class and not classes) if self._sites else Counts({}, 0)
        return replace(counts, classes=classes or counts.classes)

    def scales(self, plan: Plan, names: list[str], counts: Counts) -> dict[str, Numeric]:
        return self._sites.scales(plan, names, counts) if self._sites else {}

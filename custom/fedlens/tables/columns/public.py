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
from fedlens.tables.columns.profile import profile
from fedlens.tables.columns.scaling import roundest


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
    low, high = roundest(present[0] - spread / 2, present[0]), roundest(present[-1], present[-1] + spread / 2)
    facts = {"whole": not np.any(present % 1), "missing": len(present) < len(values)}
    return Numeric(name=name, low=low, high=high, centre=float(present.mean()), scale=spread, **facts)


def public_scales(declared: Declared, public: Table | None, names: Sequence[str]) -> dict[str, Numeric]:
    """A declared range comes before public rows."""
    given = {name: from_values(name, public.numbers(name, lenient=True)) for name in names if public and name in public}
    given |= {name: from_range(name, *ends) for name, ends in declared.ranges.items() if name in names}
    return {name: numeric for name, numeric in given.items() if numeric}


class PublicEvidence:
    """Spares the privacy budget: the `sites` are asked only what public rows and declarations leave open.

    Where whole sites are protected, they cannot be asked at all.
    """

    def __init__(self, declared: Declared, public: Table | None, sites: NoisedEvidence | None) -> None:
        self._declared, self._public, self._sites = declared, public or Table(pd.DataFrame(), {}), sites
        self.too_sparse = sites.too_sparse if sites else "is empty, or does not vary, in the public rows"
        self.coarse_limit = sites.coarse_limit if sites else 0.0

    def facts(self, source: Source, names: list[str]) -> dict[str, Facts]:
        if not self._sites and not all(name in self._public or name in self._declared.ranges for name in names):
            raise FedlensError(
                "With privacy.unit=site nothing but clipped updates leaves a site, so every column and class must be "
                "described by public rows. Give them with --public."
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
        facts, numeric = cells.facts(name), public_scales(self._declared, self._public, [name]).get(name)
        mostly_unique = not facts.repeats if facts.numeric else cells.distinct > cells.present / 2
        may_identify = facts.identifier or (mostly_unique and not facts.dates and (not numeric or numeric.whole))
        values = numeric.high - numeric.low + 1 if numeric and numeric.whole else math.inf
        return replace(facts, repeats=False, values=values), cells.distinct > 1 and not may_identify

    def labels(self, source: Source, names: list[str]) -> Named:
        """Public rows count as one more site, for the columns in which they show two labels or more."""
        public = {name: self._public.labels(name).names if name in self._public else [] for name in names}
        open_ = [name for name in names if len(public[name]) < 2]
        if not (open_ and self._sites):
            return {"public rows": public}
        nothing: dict[str, Sequence[str]] = dict.fromkeys(names, ())
        asked = {site: nothing | dict(labels) for site, labels in self._sites.labels(source, open_).items()}
        return asked | {"public rows": public | dict.fromkeys(open_, ())}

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

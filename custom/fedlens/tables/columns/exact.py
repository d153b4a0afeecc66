"""Exact evidence about the columns, from the sites' sums."""

from dataclasses import astuple

import numpy as np
import pandas as pd

from fedlens.data import TRAIN, Categorical, Numeric, Plan, Source, count_people, site_parts, site_persons, site_table
from fedlens.data.holdout import part_counts, row_totals
from fedlens.data.labels import Named
from fedlens.errors import Refusal
from fedlens.federation import COUNTS, Federation, Site, Step, Sum, step
from fedlens.tables.columns.evidence import Counts, Facts, Levels
from fedlens.tables.columns.labels import common_labels
from fedlens.tables.columns.profile import Profile, profile
from fedlens.tables.columns.scaling import SCALING_STEPS, scale_columns


@step("for each column, counts of filled cells and distinct values, and votes on its type", {"profile": "columns 8"})
def column_profiles(site: Site, *, source: Source, columns: list[str]) -> Sum:
    table, persons = site_table(site, source), site_persons(site, source)
    distinct_rows = ~pd.Series(table.row_hashes()).duplicated().to_numpy()
    profiles, people = [], []
    for name in columns:
        facts, present = profile(table, name, distinct_rows)
        profiles.append(astuple(facts))
        people.append(count_people(persons[present]))
    return Sum({"profile": profiles}, np.array(people))


@step(
    "counts of rows by part and by class, and of rare and missing labels by column",
    {"parts": "4", "people": "", "classes": "classes", "labels": "columns 3"},
    COUNTS,
)
def row_counts(site: Site, *, plan: Plan) -> Sum:
    table, parts, target = site_table(site, plan.source), site_parts(site, plan), plan.columns.target
    persons, training = site_persons(site, plan.source), parts == TRAIN
    people = count_people(persons[training])
    if people < site.policy.min_group:
        raise Refusal("too_few_rows")
    y = target.values(table)[training].astype(int) if target.classes else np.zeros(0, int)
    classes = np.bincount(y, minlength=len(target.classes))
    labels = []
    for feature in plan.columns.features:
        if isinstance(feature, Categorical):
            kind = np.maximum(feature.codes(table) - len(feature.categories) + 1, 0)  # named, other, missing
            labels.append([count_people(persons[training & (kind == number)]) for number in range(3)])
    counts = {"parts": part_counts(parts), "people": people, "classes": classes}
    return Sum(counts | {"labels": np.reshape(labels, (-1, 3))}, people)


EXACT_STEPS: list[Step[...]] = [column_profiles, common_labels, row_counts, *SCALING_STEPS]


class ExactEvidence:
    too_sparse = "is empty, or nearly so"

    def __init__(self, federation: Federation) -> None:
        self._federation, self.coarse_limit = federation, 0.0

    def facts(self, source: Source, names: list[str]) -> dict[str, Facts]:
        summed = self._federation.sum(column_profiles(source=source, columns=names))["profile"]
        profiles = {name: Profile(*map(int, cells)) for name, cells in zip(names, summed, strict=True)}
        self.coarse_limit = profiles[source.target].present
        return {name: profiles[name].facts(name) for name in names}

    def labels(self, source: Source, names: list[str]) -> Named:
        return self._federation.each(common_labels(source=source, columns=names))

    def counts(self, plan: Plan, *, by_class: bool) -> Counts:
        sums, least = self._federation.sum(row_counts(plan=plan)), self._federation.min_group
        categorical = [feature.name for feature in plan.columns.features if isinstance(feature, Categorical)]
        levels = {
            name: Levels(other=other >= least, missing=missing >= least, mostly_rare=named < other)
            for name, (named, other, missing) in zip(categorical, sums["labels"].tolist(), strict=True)
        }
        classes = dict(zip(plan.columns.target.classes, sums["classes"], strict=True))
        return Counts(row_totals(sums["parts"]), int(sums["people"]), classes, levels)

    def scales(self, plan: Plan, names: list[str], counts: Counts) -> dict[str, Numeric]:
        return scale_columns(self._federation, plan, names, counts.rows["train"])

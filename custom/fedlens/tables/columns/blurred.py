"""Evidence about the columns without differential privacy, from the sites' votes and blurred sums."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data import TRAIN, Categorical, Numeric, Plan, Source, count_people, site_parts, site_persons, site_table
from fedlens.data.holdout import part_counts, people_by_code, people_by_part, row_totals, rows_per_person
from fedlens.data.labels import Named
from fedlens.data.site_rows import site_outcomes
from fedlens.errors import Refusal
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sizes, Step, Sum, Votes, step
from fedlens.tables.columns.evidence import Counts, Facts, Levels
from fedlens.tables.columns.labels import common_labels
from fedlens.tables.columns.piles import agree_on_piles, common_piles
from fedlens.tables.columns.profile import Profile, profile
from fedlens.tables.columns.scaling import SCALING_STEPS, scale_columns


@step(
    "for each column, counts of filled cells and distinct values, and votes on its type",
    {"counts": Blurred("columns 2"), "votes": Votes("columns questions")},
)
def column_profiles(site: Site, *, source: Source, columns: list[str]) -> Sum:
    table, persons = site_table(site, source), site_persons(site, source)
    distinct_rows = ~pd.Series(table.row_hashes()).duplicated().to_numpy()
    profiles, people = [], []
    for name in columns:
        facts, present = profile(table, name, distinct_rows)
        profiles.append(astuple(facts))
        people.append(count_people(persons[present]))
    counts, votes = np.hsplit(np.array(profiles), [2])
    counts = counts + np.array([site.mechanism.lasting_blur("rows", 1)[0], 0])  # most columns count the same rows
    return Sum({"counts": counts, "votes": votes}, np.array(people), {"counts": [rows_per_person(persons), 1]})


@step(
    "counts of rows by part, and of training people by class and by category",
    {
        "parts": Sizes("4"),
        "people": Blurred(),
        "class_rows": Blurred("classes"),
        "class_people": Blurred("classes"),
        "levels": Blurred("levels"),
    },
    COUNTS,
)
def row_counts(site: Site, *, plan: Plan) -> Sum:
    """A categorical column's levels are its categories, then all other labels, then the missing cells."""
    table = site_table(site, plan.source)
    parts = site_parts(site, plan)
    target = plan.columns.target
    everyone, training = site_persons(site, plan.source), parts == TRAIN
    persons = everyone[training]
    if (people := count_people(persons)) < site.policy.min_group:
        raise Refusal("too_few_rows")
    y = site_outcomes(site, plan.source, target)[training].astype(int) if target.classes else np.zeros(0, int)
    class_rows = np.bincount(y, minlength=len(target.classes))
    class_people = people_by_code(y, persons[: len(y)], len(target.classes))
    levels = [
        people_by_code(feature.codes(table)[training], persons, len(feature.categories) + 2)
        for feature in plan.columns.features
        if isinstance(feature, Categorical)
    ]
    counts = {"parts": part_counts(parts), "people": people, "class_rows": class_rows, "class_people": class_people}
    return Sum(
        counts | {"levels": np.concatenate([[], *levels])},
        people,
        one_person={"class_rows": np.maximum(class_rows, 1) / np.maximum(class_people, 1)},
        behind={"parts": people_by_part(parts, everyone)},
    )


@step("a vote on whether the target's numbers go on beyond its highest class", {"higher": Votes()})
def higher_counts(site: Site, *, source: Source, highest: int) -> Sum:
    values = site_table(site, source).parse(source.target).values
    higher = np.any((values > highest) & (values <= 2 * highest))
    return Sum({"higher": higher}, count_people(site_persons(site, source)))


BLURRED_STEPS: list[Step[...]] = [
    column_profiles,
    common_labels,
    higher_counts,
    common_piles,
    row_counts,
    *SCALING_STEPS,
]


class BlurredEvidence:
    too_sparse = "is empty, or nearly so"

    def __init__(self, federation: Federation) -> None:
        self._federation = federation

    def facts(self, source: Source, names: list[str]) -> dict[str, Facts]:
        sums = self._federation.sum(column_profiles(source=source, columns=names))
        summed = np.hstack([sums["counts"], sums["votes"]]).tolist()
        profiles = {name: Profile(*cells) for name, cells in zip(names, summed, strict=True)}
        return {name: profiles[name].facts(name) for name in names}

    def labels(self, source: Source, names: list[str]) -> Named:
        return self._federation.each(common_labels(source=source, columns=names))

    def is_count(self, source: Source, classes: Sequence[str]) -> bool:
        return bool(self._federation.sum(higher_counts(source=source, highest=int(classes[-1])))["higher"] > 0)

    def piles(self, plan: Plan, names: list[str]) -> dict[str, tuple[float, ...]]:
        return agree_on_piles(self._federation, plan, names)

    def counts(self, plan: Plan, *, by_class: bool) -> Counts:
        sums, levels, start = self._federation.sum(row_counts(plan=plan)), {}, 0
        for feature in plan.columns.features:
            if isinstance(feature, Categorical):
                end = start + len(feature.categories) + 2
                levels[feature.name], start = self._levels(feature, sums["levels"][start:end]), end
        rows = row_totals(sums["parts"])
        occurs = sums["class_people"] >= self._federation.min_group
        class_rows = np.where(occurs, np.maximum(sums["class_rows"], sums["class_people"]), 0).tolist()
        people = min(round(float(sums["people"])), rows["train"]) if plan.source.group else rows["train"]
        classes = dict(zip(plan.columns.target.classes, class_rows, strict=True))
        return Counts(rows, max(people, self._federation.min_group), classes, levels)

    def _levels(self, feature: Categorical, people: Array) -> Levels:
        enough, named, (other, missing) = self._federation.enough, people[:-2], people[-2:]
        untrained = tuple(name for name, count in zip(feature.categories, named, strict=True) if not enough(count))
        return Levels(
            other=bool(enough(other + named[~enough(named)].sum())),
            missing=bool(enough(missing)),
            mostly_rare=bool(named.sum() < other) or len(untrained) == len(named),
            untrained=untrained,
        )

    def scales(self, plan: Plan, names: list[str], counts: Counts) -> dict[str, Numeric]:
        return scale_columns(self._federation, plan, names)

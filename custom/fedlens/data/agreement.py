"""Sites agree on columns, types, categories and scaling, from sums and counts."""

import math
from dataclasses import astuple, dataclass

import numpy as np
import pandas as pd

from fedlens.data.categories import MAX_CATEGORIES, class_target, common_labels, positive_last, united
from fedlens.data.cells import truth
from fedlens.data.header import Columns, agree_on_columns
from fedlens.data.holdout import TRAIN, Holdout, count_people
from fedlens.data.profile import FEW_VALUES, Profile, named_as_identifier, profile
from fedlens.data.public import from_range, from_values
from fedlens.data.scaling import scale_columns
from fedlens.data.schema import Categorical, Numeric, Schema, Target
from fedlens.data.settings import RULE, DataSettings, Task
from fedlens.data.site_rows import Plan, Source, site_parts, site_persons, site_table
from fedlens.data.table import Table, find
from fedlens.data.time_split import split_in_time
from fedlens.data.vocabularies import check_classes, label_warnings, number_warnings
from fedlens.errors import FedlensError, Refusal
from fedlens.federation.answers import Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.privacy.ring import COUNTS

MAX_INPUTS = 5000
_MANY_LABELS, _FEW_ROWS = 50, 30


@dataclass(frozen=True)
class Agreement:
    plan: Plan
    set_aside: dict[str, str]  # column to reason
    rows: dict[str, int]  # train, validation, test, and those without a usable target
    people: int  # behind the training rows
    classes: tuple[float, ...] = ()  # training rows by class, where they were counted exactly
    warnings: tuple[str, ...] = ()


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
    counts = {"parts": np.roll(np.bincount(parts + 1, minlength=4), -1), "people": people, "classes": classes}
    return Sum(counts | {"labels": np.reshape(labels, (-1, 3))}, people)


def agree(
    federation: Federation, data: DataSettings, task: Task | None, seed: int, public: Table | None = None
) -> Agreement:
    columns = agree_on_columns(federation, data)
    source, set_aside = columns.source, dict(columns.set_aside)
    names = [*columns.candidates, source.target]
    summed = federation.sum(column_profiles(source=source, columns=names))["profile"]
    profiles = {name: Profile(*map(int, facts)) for name, facts in zip(names, summed, strict=True)}
    kinds: dict[str, str] = {}
    for name in columns.candidates:
        kind = columns.types.get(name) or _kind(name, profiles[name], grouped=bool(source.group))
        (kinds if kind in ("numeric", "categorical") else set_aside)[name] = kind
    kinds |= dict.fromkeys(_flags(federation, columns, kinds, profiles), "categorical")

    categorical = [name for name, kind in kinds.items() if kind == "categorical"]
    may_be_classes = _may_be_classes(columns, profiles[source.target], data, task)
    asked = categorical + [source.target] * may_be_classes
    named = federation.each(common_labels(source=source, columns=asked)) if asked else {}
    labels = united(named, source.target) if may_be_classes else ()
    target = _target(columns, profiles[source.target], labels, data, task)
    if target.classes and may_be_classes:
        check_classes(named, target.name, data.positive, task)
    features: dict[str, Numeric | Categorical] = {}
    for name, kind in kinds.items():
        if kind == "numeric":
            features[name] = Numeric(name=name)
        elif categories := united(named, name):
            features[name] = Categorical(name=name, categories=categories)
        else:
            set_aside[name] = _too_varied(profiles[name], bool(source.group))

    holdout = holdout_of(list(features.values()), target, source, data, seed)
    combinations = sum(math.log(_values(profiles[name])) for name in [*features, target.name])
    holdout = holdout.model_copy(update={"coarse": combinations <= math.log(profiles[target.name].present)})
    if data.time:
        holdout = split_in_time(federation, source, find(data.time, list(set_aside)) or data.time, holdout)
    plan = Plan(source=source, columns=schema_of(features, target, source, set_aside), holdout=holdout)
    counts = federation.sum(row_counts(plan=plan))
    rows, people = row_totals(counts["parts"]), int(counts["people"])

    categorical = [name for name in categorical if name in features]
    for name, (common, other, missing) in zip(categorical, counts["labels"], strict=True):
        if common < other and name not in columns.types:
            set_aside[name] = _too_varied(profiles[name], bool(source.group))
        enough = {"other": bool(other >= federation.min_group), "missing": bool(missing >= federation.min_group)}
        features[name] = features[name].model_copy(update=enough)
    numeric = [name for name, kind in kinds.items() if kind == "numeric"]
    scaled = _scaled(
        federation, plan, numeric + [target.name] * (target.task == "regression"), rows["train"], columns, public
    )
    features |= {name: scaled[name] for name in numeric if name in scaled}
    set_aside |= {name: "is empty, or nearly so" for name in numeric if name not in scaled}
    for name, feature in features.items():
        if feature.width == 1 and not (isinstance(feature, Numeric) and feature.low < feature.high):
            set_aside.setdefault(name, "is the same for all but a few")
    if target.task == "regression":
        target = scaled_target(target, scaled.get(target.name))
    schema = schema_of(features, positive_last(target, counts["classes"], labels), source, set_aside)
    by_class = dict(zip(target.classes, counts["classes"], strict=True))
    classes = tuple(by_class[name] for name in schema.target.classes)
    used = [*schema.names, *[target.name] * (target.task == "multiclass" and task is None)]
    inferred = [name for name in categorical if name in used and name not in columns.types]
    warnings = (*label_warnings(named, [name for name in asked if name in used]), *number_warnings(named, inferred))
    return Agreement(Plan(source=source, columns=schema, holdout=holdout), set_aside, rows, people, classes, warnings)


def _scaled(
    federation: Federation, plan: Plan, names: list[str], rows: int, columns: Columns, public: Table | None
) -> dict[str, Numeric]:
    """A declared range comes first, then public rows, then the sites' sums."""
    given = {name: from_values(name, public.numbers(name)) for name in names if public and name in public}
    given |= {name: from_range(name, *ends) for name, ends in columns.ranges.items() if name in names}
    known = {name: numeric for name, numeric in given.items() if numeric}
    return known | scale_columns(federation, plan, [name for name in names if name not in known], rows)


def row_totals(parts: np.ndarray) -> dict[str, int]:
    names = ("train", "validation", "test", "without_target")
    return {name: max(round(count), 0) for name, count in zip(names, parts.tolist(), strict=True)}


def holdout_of(
    features: list[Numeric | Categorical], target: Target, source: Source, data: DataSettings, seed: int
) -> Holdout:
    numeric = [feature.name for feature in features if isinstance(feature, Numeric)]
    categorical = [feature.name for feature in features if isinstance(feature, Categorical)]
    (numeric if target.task == "regression" else categorical).append(target.name)
    return Holdout(
        seed=seed,
        validation=data.validation,
        test=data.test,
        numeric=tuple(numeric),
        categorical=tuple(categorical),
        group=source.group,
    )


def schema_of(
    features: dict[str, Numeric | Categorical], target: Target, source: Source, set_aside: dict[str, str]
) -> Schema:
    kept = tuple(feature for name, feature in features.items() if name not in set_aside)
    if not kept:
        reasons = "; ".join(f"'{name}' {reason}" for name, reason in set_aside.items())
        raise FedlensError(f"No column is left to predict '{target.name}' from. {reasons}".strip())
    widest = max(kept, key=lambda feature: feature.width)
    if widest.width > MAX_CATEGORIES or sum(feature.width for feature in kept) > MAX_INPUTS:
        raise FedlensError(
            f"Column '{widest.name}' has {widest.width:,} categories. The limit is {MAX_CATEGORIES:,} for a column "
            f"and {MAX_INPUTS:,} in all. Merge categories, or leave the column out with data.drop."
        )
    return Schema(features=kept, target=target, reading=source.reading)


def scaled_target(target: Target, numeric: Numeric | None) -> Target:
    if numeric is None or numeric.low == numeric.high:
        raise FedlensError(f"The target '{target.name}' is the same in nearly all rows, so there is nothing to learn.")
    return target.model_copy(update={"numeric": numeric.model_copy(update={"missing": False})})


def repeated_identifier(name: str) -> FedlensError:
    return FedlensError(
        f"Column '{name}' looks like an identifier and repeats, so one person's rows could both train and score the "
        f"model. Set data.group={name} to keep them together, or data.drop={name} to ignore it."
    )


def _kind(name: str, facts: Profile, grouped: bool) -> str:
    """The column's type, or else the reason to set it aside."""
    if not facts.present:
        return "is empty, or nearly so"
    if facts.dates and not facts.numeric:
        return "holds dates; derive a number from them, such as an age, to use them"
    if facts.identifier > facts.sites / 2:
        if facts.repeats and not grouped:
            raise repeated_identifier(name)
        return "is an identifier"
    if not (facts.numeric or grouped) and facts.distinct > max(_MANY_LABELS * facts.sites, facts.present / _FEW_ROWS):
        return _too_varied(facts, grouped)  # five rows of such a value may well be one person's
    coded = named_as_identifier(name) and facts.distinct <= 30 * facts.sites
    return "numeric" if facts.numeric and not coded else "categorical"


def _flags(federation: Federation, columns: Columns, kinds: dict[str, str], profiles: dict[str, Profile]) -> list[str]:
    """The numeric columns that are 1 and 0 at some sites, and words such as yes and no at the others."""
    mixed = [
        name
        for name, facts in profiles.items()
        if kinds.get(name) == "numeric" and name not in columns.types
        if facts.numeric < facts.sites and facts.distinct <= 2 * facts.sites
    ]
    named = federation.each(common_labels(source=columns.source, columns=mixed)) if mixed else {}
    return [name for name in mixed if all(truth(label) is not None for label in united(named, name))]


def _values(facts: Profile) -> float:
    """About how many values a column takes. Where they are few, the sites have the same ones."""
    return max(facts.distinct / (1 if facts.many_valued else max(facts.sites, 1)), 1)


def _too_varied(facts: Profile, grouped: bool) -> str:
    reason = "is an identifier or free text: most of its values are too rare to name"
    advice = "; some repeat, so set data.group to it if they name people, or else declare it in data.types"
    return reason + advice * bool(facts.repeats and not grouped)


def _may_be_classes(columns: Columns, facts: Profile, data: DataSettings, task: Task | None) -> bool:
    name = columns.source.target
    if not facts.present:
        raise FedlensError(f"The target '{name}' is empty, or nearly so.")
    if data.positive:
        return not RULE.fullmatch(data.positive[0])
    if task or name in columns.types:
        return task != "regression" and columns.types.get(name) != "numeric"
    return not (facts.numeric and facts.many_valued)


def _target(columns: Columns, facts: Profile, labels: tuple[str, ...], data: DataSettings, task: Task | None) -> Target:
    name = columns.source.target
    inferred = not task and name not in columns.types and facts.numeric
    if not data.positive and (
        not _may_be_classes(columns, facts, data, task) or (inferred and len(labels) > FEW_VALUES)
    ):
        return Target(name=name, task="regression")
    return class_target(name, labels, data.positive, task)

"""Agreeing on columns under differential privacy: from public rows and declarations, else from noised counts."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedlens.arrays import Array
from fedlens.data import public as public_data
from fedlens.data.agreement import Agreement, holdout_of, repeated_identifier, row_totals, scaled_target, schema_of
from fedlens.data.categories import class_target, common_labels, positive_last, united
from fedlens.data.header import Columns, agree_on_columns
from fedlens.data.holdout import TRAIN, count_people
from fedlens.data.private_scaling import scale_privately
from fedlens.data.profile import FEW_VALUES, named_as_identifier, names_contact, names_person, profile
from fedlens.data.schema import Categorical, Numeric, Target
from fedlens.data.settings import RULE, DataSettings, Task
from fedlens.data.site_rows import Plan, Source, person_shares, site_parts, site_persons, site_table
from fedlens.data.table import Table
from fedlens.data.vocabularies import check_classes, label_warnings
from fedlens.errors import FedlensError
from fedlens.federation.answers import Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.privacy.ring import COUNTS
from fedlens.privacy.spending import Spending

_TOO_FEW = "is too sparse to describe under privacy noise; public rows or data.ranges would keep it"
_COARSE = 1000  # combinations of values, up to which equal rows are taken for different people


@step(
    "noised counts: of numbers less text in each column, and of people with a repeated identifier",
    {"balance": "columns", "repeats": "identifiers", "people": "", "small_target": ""},
    COUNTS,
)
def noisy_types(site: Site, *, source: Source, columns: list[str], identifiers: list[str]) -> Sum:
    table, persons = site_table(site, source), site_persons(site, source)
    shares = person_shares(persons)
    parsed = (table.parse(name) for name in columns)
    balance = [shares @ np.isfinite(column.values) - shares @ column.text for column in parsed]
    repeats = [np.sum(labels.codes >= 0) - len(labels.names) for labels in map(table.labels, identifiers)]
    small = shares @ np.isin(table.parse(source.target).values, np.arange(-1, FEW_VALUES + 1))
    counts = {"balance": balance, "repeats": repeats, "people": shares.sum(), "small_target": small}
    return Sum(counts, count_people(persons), sensitivity=math.sqrt(len(columns) + len(identifiers) + 2))


@step("noised counts of people by part, and of training people by class", {"parts": "4", "classes": "classes"}, COUNTS)
def noisy_counts(site: Site, *, plan: Plan, by_class: bool) -> Sum:
    parts, persons, target = site_parts(site, plan), site_persons(site, plan.source), plan.columns.target
    shares = person_shares(persons)
    classes: Array = np.zeros(0)
    if by_class:
        y = target.values(site_table(site, plan.source), lenient=True)[parts == TRAIN]
        classes = np.bincount(y.astype(int), shares[parts == TRAIN], len(target.classes))
    counts = {"parts": np.roll(np.bincount(parts + 1, shares, 4), -1), "classes": classes}
    return Sum(counts, count_people(persons), sensitivity=math.sqrt(1 + by_class))


@dataclass
class _Knowledge:
    """What is known of each column so far."""

    kinds: dict[str, str]  # numeric, categorical, or the reason to set it aside
    scaled: dict[str, Numeric]
    labels: dict[str, tuple[str, ...]]
    classes_in_target: bool = False  # if it is numeric
    people: float = 0.0


def agree_privately(
    federation: Federation, data: DataSettings, task: Task | None, seed: int, spending: Spending, public: Table | None
) -> Agreement:
    columns = agree_on_columns(federation, data)
    source, name = columns.source, columns.source.target
    known = _from_public(columns, public, federation)
    names = [*columns.candidates, name]
    unknown = [column for column in names if column not in known.kinds]
    unscaled = [column for column in names if known.kinds.get(column) == "numeric" and column not in known.scaled]
    if unknown or (set(unscaled) - {name}):
        _learn_types(federation, columns, unknown, known, _for_records(spending))
    classify = bool(data.positive) or (
        task != "regression" if task else known.kinds[name] != "numeric" or known.classes_in_target
    )
    ruled = bool(data.positive and RULE.fullmatch(data.positive[0]))

    categorical = [column for column in columns.candidates if known.kinds[column] == "categorical"]
    warnings: list[str] = []
    if asked := [
        c for c in categorical + [name] * (classify and not data.positive) if len(known.labels.get(c, ())) < 2
    ]:
        noise = _for_records(spending).take("categories", min(0.05 * len(asked), 0.15))
        named = federation.each(common_labels(source=source, columns=asked), noise=noise, risk=spending.risk)
        known.labels |= {column: united(named, column) for column in asked}
        if name in asked:
            check_classes(named, name, (), task)
        warnings = label_warnings(named, [column for column in asked if column != name])
    numeric = [column for column in columns.candidates if known.kinds[column] == "numeric"]
    if unscaled := [column for column in numeric + [name] * (not classify) if column not in known.scaled]:
        known.scaled |= scale_privately(federation, source, unscaled, max(known.people, 1), _for_records(spending))

    features: dict[str, Numeric | Categorical] = {}
    set_aside = dict(columns.set_aside)
    for column in columns.candidates:
        if column in numeric and column in known.scaled:
            features[column] = known.scaled[column]
        elif column in categorical and known.labels[column]:
            features[column] = Categorical(name=column, categories=known.labels[column], other=True, missing=True)
        else:
            set_aside[column] = _TOO_FEW if column in numeric + categorical else known.kinds[column]
    labels = () if ruled else known.labels.get(name, ())
    if classify:
        target = class_target(name, labels, data.positive, task)
    else:
        target = scaled_target(Target(name=name, task="regression"), known.scaled.get(name))
    schema = schema_of(features, target, source, set_aside)
    holdout = holdout_of(list(features.values()), target, source, data, seed)
    plan = Plan(
        source=source, columns=schema, holdout=holdout.model_copy(update={"coarse": _is_coarse(features, target)})
    )
    return replace(counted_privately(federation, plan, set_aside, spending, public), warnings=tuple(warnings))


def counted_privately(
    federation: Federation,
    plan: Plan,
    set_aside: dict[str, str],
    spending: Spending,
    public: Table | None,
    ordered: bool = False,
) -> Agreement:
    """Count the people with noise and, unless the classes are `ordered` already, put the positive one last."""
    target, rows = plan.columns.target, {}
    classes = None if ordered or target.task != "binary" or target.positive else _public_classes(target, public)
    by_class = not ordered and target.task == "binary" and not target.positive and classes is None
    if spending.unit != "site":
        noise = spending.take("counts", 0.02 * (1 + by_class))
        counts = federation.sum(noisy_counts(plan=plan, by_class=by_class), noise=noise)
        rows, deviation = row_totals(counts["parts"]), spending.in_total(noise, math.sqrt(1 + by_class))
        rows["without_target"] *= rows["without_target"] > 3.5 * deviation
        rows["validation"], rows["test"] = 0, rows["test"] * bool(plan.holdout.test)
        rows["train"] = max(rows["train"], round(deviation), 2 * federation.min_group)
        classes = counts["classes"] if by_class else classes
    if classes is not None:
        schema = plan.columns.model_copy(update={"target": positive_last(target, classes, ())})
        plan = plan.model_copy(update={"columns": schema})
    return Agreement(plan, set_aside, rows, rows.get("train", 0))


def _public_classes(target: Target, public: Table | None) -> Array | None:
    """The public rows' class counts, where they show clearly enough which class is the rarer."""
    if public is None or target.name not in public:
        return None
    y = target.values(public)
    counts = np.bincount(y[np.isfinite(y)].astype(int), minlength=2)
    return counts if abs(counts[0] - counts[1]) > 3 * math.sqrt(counts.sum()) else None


def _for_records(spending: Spending) -> Spending:
    if spending.unit == "site":
        raise FedlensError(
            "With privacy.unit=site nothing but clipped updates leaves a site, so every column and class must be "
            "described by public rows. Give them with --public."
        )
    return spending


def _from_public(columns: Columns, public: Table | None, federation: Federation) -> _Knowledge:
    known = _Knowledge(dict(columns.types), {}, {})
    for name, (low, high) in columns.ranges.items():
        known.kinds[name], known.scaled[name] = "numeric", public_data.from_range(name, low, high)
    for name in [*columns.candidates, columns.source.target]:
        if public is None or name not in public:
            continue
        facts, _ = profile(public, name, np.ones(len(public), bool))
        is_target = name == columns.source.target
        if facts.identifier and not is_target and name not in known.kinds:
            if not names_person(name) or columns.source.group or federation.demo:
                known.kinds[name] = "is an identifier"
            continue
        if not facts.present or (facts.dates and not facts.numeric):
            known.kinds.setdefault(name, "is empty, or holds dates, in the public rows")
            continue
        kind = known.kinds.setdefault(name, "numeric" if facts.numeric else "categorical")
        if is_target:
            known.classes_in_target = not facts.many_valued and name not in columns.types
        if kind == "categorical" or (is_target and not facts.many_valued):
            known.labels[name] = united({"public": {name: public.labels(name).names}}, name)
        if kind == "numeric" and name not in known.scaled:
            if described := public_data.from_values(name, public.numbers(name, lenient=True)):
                known.scaled[name] = described
            elif not is_target:
                known.kinds[name] = "does not vary in the public rows"
    return known


def _learn_types(
    federation: Federation, columns: Columns, unknown: list[str], known: _Knowledge, spending: Spending
) -> None:
    source = columns.source
    identifiers = [
        name for name in unknown if (named_as_identifier(name) or names_contact(name)) and name != source.target
    ]
    known.kinds |= dict.fromkeys(identifiers, "is an identifier")
    unknown = [name for name in unknown if name not in identifiers]
    watched = [] if source.group else list(filter(names_person, identifiers))
    noise = spending.take("types", min(0.005 * (len(unknown) + 2), 0.08))
    counts = federation.sum(noisy_types(source=source, columns=unknown, identifiers=watched), noise=noise)
    deviation = spending.in_total(noise, math.sqrt(len(unknown) + len(watched) + 2))
    for name, repeats in zip(watched, counts["repeats"], strict=True):
        if repeats > 4 * deviation:
            raise repeated_identifier(name)
    for name, balance in zip(unknown, counts["balance"], strict=True):
        known.kinds[name] = "numeric" if balance > 0 else "categorical"
        if abs(balance) < 2 * deviation and name != source.target:
            known.kinds[name] = _TOO_FEW
    numeric = [balance for balance in counts["balance"] if balance > 0]
    known.people = float(np.median([counts["people"], *numeric]))
    if source.target in unknown:
        known.classes_in_target = bool(counts["small_target"] > 0.95 * known.people - 3 * deviation)


def _is_coarse(features: dict[str, Numeric | Categorical], target: Target) -> bool:
    sizes = [
        feature.width
        if isinstance(feature, Categorical)
        else feature.high - feature.low + 1
        if feature.whole
        else math.inf
        for feature in features.values()
    ]
    return bool(target.classes) and math.prod(map(float, sizes)) <= _COARSE

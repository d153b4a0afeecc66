"""The one procedure by which sites agree on columns, types, categories and scale, whatever the evidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fedlens.data import Categorical, Numeric, Plan, Schema, Source, Target
from fedlens.data.holdout import Holdout
from fedlens.data.labels import MAX_CATEGORIES, united
from fedlens.data.targets import RULE, AnyTarget, Binary, Multiclass, Regression, Task
from fedlens.errors import FedlensError
from fedlens.federation import Federation, stage
from fedlens.reading import Reading, Table, find, truth
from fedlens.tables.checks.vocabularies import check_classes, label_warnings, number_warnings
from fedlens.tables.columns.blurred import BLURRED_STEPS, BlurredEvidence, column_profiles, row_counts
from fedlens.tables.columns.evidence import Counts, Evidence, Facts, Levels
from fedlens.tables.columns.header import DataSettings, Declared, agree_on_header, column_names
from fedlens.tables.columns.labels import class_target, needs_class_counts, positive_last
from fedlens.tables.columns.noised import NOISED_STAGES, NoisedEvidence, noisy_types
from fedlens.tables.columns.profile import FEW_VALUES
from fedlens.tables.columns.public import PublicEvidence, public_scales
from fedlens.tables.columns.time_split import split_in_time

MAX_INPUTS = 5000

Features = dict[str, Numeric | Categorical]


@dataclass(frozen=True)
class Agreement:
    plan: Plan
    counts: Counts
    set_aside: dict[str, str] = field(default_factory=dict)  # the reason, by column
    warnings: list[str] = field(default_factory=list)


@stage("columns", [column_names, *BLURRED_STEPS, *NOISED_STAGES, split_in_time], title="Agreeing on columns")
def agree_on_columns(
    federation: Federation, *, data: DataSettings, task: Task | None = None, public: Table | None = None
) -> Agreement:
    declared = agree_on_header(federation, data)
    evidence, source = _evidence(federation, declared, public), declared.source
    facts = evidence.facts(source, [*declared.candidates, source.target])
    kinds, set_aside = _kinds(evidence, declared, facts)
    classify = _may_be_classes(declared, facts[source.target], data, task)
    asked = [name for name, kind in kinds.items() if kind == "categorical"]
    if classify:
        asked.append(source.target)
    named = evidence.labels(source, asked) if asked else {}
    classes = united(named, source.target) if classify else ()
    target = _target(declared, facts[source.target], classes, data, task)
    if target.classes and classify:
        check_classes(named, target.name, data.positive, task)
    features: Features = {}
    for name, kind in kinds.items():
        if kind == "numeric":
            features[name] = Numeric(name=name)
        elif categories := united(named, name):
            features[name] = Categorical(name=name, categories=categories)
        else:
            set_aside[name] = _free_text_reason(facts[name], source)

    coarse = _combinations(features, target, facts) <= evidence.coarse_limit
    holdout = _holdout(features, target, source, data, federation.seed).model_copy(update={"coarse": coarse})
    if data.time:
        column = find(data.time, list(set_aside)) or data.time
        holdout = split_in_time(federation, source=source, column=column, holdout=holdout)
    plan = Plan(source=source, columns=_schema(features, target, source, set_aside), holdout=holdout)
    counts = evidence.counts(plan, by_class=needs_class_counts(target))
    scales = public_scales(declared, public, holdout.numeric)
    if unscaled := [name for name in holdout.numeric if name not in scales]:
        scales |= evidence.scales(plan, unscaled, counts)

    for name, feature in features.items():
        if isinstance(feature, Categorical):
            levels = counts.levels.get(name, Levels())
            trained = tuple(category for category in feature.categories if category not in levels.untrained)
            features[name] = Categorical(
                name=name, categories=trained or feature.categories, other=levels.other, missing=levels.missing
            )
            if levels.mostly_rare and name not in declared.types:
                set_aside[name] = _free_text_reason(facts[name], source)
        elif name in scales:
            features[name] = scales[name]
        else:
            set_aside[name] = evidence.too_sparse
        if _is_constant(features[name]):
            set_aside.setdefault(name, "is the same for all but a few")
    if isinstance(target, Regression):
        target = _scaled_target(target, scales.get(target.name))
    elif isinstance(target, Binary):
        target = positive_last(target, counts.classes, classes)
    schema = _schema(features, target, source, set_aside)
    if data.scaling == "minmax":
        schema = schema.min_max_scaled()
    labelled = [name for name in asked if name in schema.names]
    warnings = number_warnings(named, [name for name in labelled if name not in declared.types])
    if isinstance(target, Multiclass) and task is None:
        labelled.append(target.name)
    plan = Plan(source=source, columns=schema, holdout=holdout)
    return Agreement(plan, counts, set_aside, [*label_warnings(named, labelled), *warnings])


@stage("columns", [column_names, row_counts, *NOISED_STAGES], title="Adopting the columns of the earlier result")
def adopt_columns(federation: Federation, *, plan: Plan, data: DataSettings) -> Agreement:
    """Keep an earlier result's columns, and its hold-out, so that no row that trained it comes to score it."""
    if data.target and not data.target.isdecimal() and find(data.target, [plan.source.target]) is None:
        raise FedlensError(f"The earlier result predicts '{plan.source.target}', not '{data.target}'.")
    if plan.holdout.time and federation.accountant:
        raise FedlensError(
            "The earlier result was split by data.time, which has no privacy mechanism. Start from its "
            "weights.safetensors alone, or leave out privacy.epsilon."
        )
    reading = data.reading if data.reading != Reading() else plan.source.reading
    source = Source(reading=reading, target=plan.source.target, group=data.group or plan.source.group)
    changes = {"group": source.group, "validation": data.validation, "test": min(data.test, plan.holdout.test)}
    plan = Plan(source=source, columns=plan.columns, holdout=plan.holdout.model_copy(update=changes))
    federation.each(column_names(source=source))
    return Agreement(plan, _evidence(federation, Declared(source, [], {}, {}, {}), None).counts(plan, by_class=False))


def _evidence(federation: Federation, declared: Declared, public: Table | None) -> Evidence:
    if federation.allows(column_profiles):
        return BlurredEvidence(federation)
    return PublicEvidence(declared, public, NoisedEvidence(federation) if federation.allows(noisy_types) else None)


def _kinds(evidence: Evidence, declared: Declared, facts: dict[str, Facts]) -> tuple[dict[str, str], dict[str, str]]:
    """Return each feature's type, and the reason to set each other column aside."""
    kinds, set_aside, source = {}, dict(declared.set_aside), declared.source
    for name in declared.candidates:
        column = facts[name]
        if name in declared.types:
            kinds[name] = declared.types[name]
        elif not column.filled:
            set_aside[name] = evidence.too_sparse
        elif column.dates:
            set_aside[name] = "holds dates; derive a number from them, such as an age, to use them"
        elif column.identifier and column.repeats and not source.group:
            raise FedlensError(
                f"Column '{name}' looks like an identifier and repeats, so one person's rows could both train and "
                f"score the model. Set data.group={name} to keep them together, or data.drop={name} to ignore it."
            )
        elif column.identifier:
            set_aside[name] = "is an identifier"
        elif column.free_text and not source.group:
            set_aside[name] = _free_text_reason(column, source)
        else:
            kinds[name] = "numeric" if column.numeric and not column.codes else "categorical"
    if mixed := [name for name in kinds if facts[name].mixed_flag and name not in declared.types]:
        named = evidence.labels(source, mixed)
        kinds |= {name: "categorical" for name in mixed if None not in map(truth, united(named, name))}
    return kinds, set_aside


def _free_text_reason(facts: Facts, source: Source) -> str:
    reason = "is an identifier, free text or sparse: most of its values are too rare to name"
    if facts.repeats and not source.group:
        reason += "; some repeat, so set data.group to it if they name people, or else declare it in data.types"
    return reason


def _is_constant(feature: Numeric | Categorical) -> bool:
    return feature.width == 1 and not (isinstance(feature, Numeric) and feature.low < feature.high)


def _may_be_classes(declared: Declared, facts: Facts, data: DataSettings, task: Task | None) -> bool:
    name = declared.source.target
    if not facts.filled:
        raise FedlensError(f"The target '{name}' is empty, or nearly so.")
    if data.positive:
        return not RULE.fullmatch(data.positive[0])
    if task or name in declared.types:
        return task != "regression" and declared.types.get(name) != "numeric"
    return not (facts.numeric and facts.many_valued)


def _target(
    declared: Declared, facts: Facts, labels: Sequence[str], data: DataSettings, task: Task | None
) -> AnyTarget:
    name = declared.source.target
    many_numbers = facts.numeric and len(labels) > FEW_VALUES and not task and name not in declared.types
    if data.positive or (_may_be_classes(declared, facts, data, task) and not many_numbers):
        return class_target(name, labels, data.positive, task)
    return Regression(name=name, numeric=Numeric(name=name))


def _scaled_target(target: Regression, numeric: Numeric | None) -> Regression:
    if numeric is None or numeric.low == numeric.high:
        raise FedlensError(f"The target '{target.name}' is the same in nearly all rows, so there is nothing to learn.")
    return Regression(name=target.name, numeric=numeric.model_copy(update={"missing": False}))


def _combinations(features: Features, target: Target, facts: dict[str, Facts]) -> float:
    """Count the different rows that the columns allow. Labels stand in where the evidence does not count values."""
    labels = {name: len(one.categories) + 2 for name, one in features.items() if isinstance(one, Categorical)}
    labels[target.name] = len(target.classes)
    counted = {name: facts[name].values for name in [*features, target.name]}
    return math.prod(values if values < math.inf else labels.get(name) or math.inf for name, values in counted.items())


def _holdout(features: Features, target: Target, source: Source, data: DataSettings, seed: int) -> Holdout:
    numeric = [name for name, feature in features.items() if isinstance(feature, Numeric)]
    categorical = [name for name in features if name not in numeric]
    (categorical if target.classes else numeric).append(target.name)
    columns = {"numeric": numeric, "categorical": categorical, "group": source.group}
    return Holdout.model_validate({"seed": seed, "validation": data.validation, "test": data.test, **columns})


def _schema(features: Features, target: AnyTarget, source: Source, set_aside: dict[str, str]) -> Schema:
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

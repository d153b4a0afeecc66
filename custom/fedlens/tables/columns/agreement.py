"""The one procedure by which sites agree on columns, types, categories and scale, whatever the evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fedlens.config import merged
from fedlens.data import Categorical, Numeric, Plan, Schema, Source, Target
from fedlens.data.holdout import Holdout
from fedlens.data.labels import MAX_CATEGORIES, Named, united
from fedlens.data.targets import AnyTarget, Binary, Regression, Task
from fedlens.errors import FedlensError
from fedlens.federation import Federation, stage
from fedlens.reading import Reading, Table, find
from fedlens.tables.checks.readings import reading_warnings
from fedlens.tables.checks.vocabularies import coding_warnings
from fedlens.tables.columns.blurred import BLURRED_STEPS, BlurredEvidence, column_profiles, row_counts
from fedlens.tables.columns.evidence import Counts, Evidence, Facts, Levels
from fedlens.tables.columns.header import DataSettings, Declared, agree_on_header, column_names
from fedlens.tables.columns.kinds import agree_on_kinds, kinds_of_a_model, too_varied
from fedlens.tables.columns.noised import NOISED_STAGES, NoisedEvidence, noisy_types
from fedlens.tables.columns.piles import stands_apart
from fedlens.tables.columns.public import PublicEvidence, public_scales
from fedlens.tables.columns.target import TargetColumn, scaled_target
from fedlens.tables.columns.time_split import split_in_time

MAX_INPUTS = 5000

Features = dict[str, Numeric | Categorical]


class NoColumns(FedlensError):
    def __init__(self, target: str, set_aside: dict[str, str]) -> None:
        self.set_aside = set_aside
        reasons = "; ".join(f"'{name}' {reason}" for name, reason in set_aside.items())
        super().__init__(f"No column is left to predict '{target}' from. {reasons}".strip())


@dataclass(frozen=True)
class Agreement:
    plan: Plan
    counts: Counts
    set_aside: dict[str, str] = field(default_factory=dict)  # the reason, by column
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Given:
    """What a model decides: the type of each of its columns if it exists already, and the target if no file has one."""

    kinds: dict[str, str]
    target: AnyTarget | None


@stage("columns", [column_names, *BLURRED_STEPS, *NOISED_STAGES, split_in_time], title="Agreeing on columns")
def agree_on_columns(
    federation: Federation,
    *,
    data: DataSettings,
    task: Task | None = None,
    public: Table | None = None,
    given: Given | None = None,
) -> Agreement:
    fixed = given.kinds if given else {}
    declared = agree_on_header(federation, data, fixed)
    evidence, name = _evidence(federation, declared, public), declared.source.target
    facts = evidence.facts(declared.source, [*declared.candidates, name] if name else declared.candidates)
    if name and not facts[name].filled:
        raise FedlensError(f"The target '{name}' is empty, or nearly so.")
    kinds, set_aside = agree_on_kinds(evidence, declared, facts)
    if fixed:
        kinds, set_aside = kinds_of_a_model(fixed, [*kinds, *set_aside], facts)
    column = TargetColumn(declared.entries[name], facts[name], data.positive, task, declared.ones) if name else None
    categorical = [name for name, kind in kinds.items() if kind == "categorical"]
    asked = [*categorical, name] if column and column.may_be_classes else categorical
    source = declared.source.with_codes(asked if column and column.is_text else categorical)
    named = evidence.labels(source, asked) if asked else {}
    if column:
        target, warnings = _target(federation, evidence, source, column, named)
    elif given and given.target:
        target, warnings = given.target, []
    else:
        raise FedlensError("The job names no target. Set data.target to the column to predict.")
    features = _unscaled_features(declared, kinds, named, keep_all=bool(fixed))
    set_aside |= {name: too_varied(name, facts[name], declared) for name in kinds if name not in features}

    holdout = _holdout(federation, features, target, source, data)
    if data.time:
        time = find(data.time, list(set_aside)) or data.time
        holdout = split_in_time(federation, source=source, column=time, holdout=holdout)
    plan = Plan(source=source, columns=_schema(features, target, source, set_aside), holdout=holdout)
    counts = evidence.counts(plan, by_class=bool(column and column.needs_class_counts(target)))
    scales = _scales(evidence, plan, counts, public_scales(declared, public, holdout.numeric))

    for name, feature in features.items():
        if isinstance(feature, Categorical):
            features[name] = _trained_categories(feature, levels := counts.levels.get(name, Levels()))
            if levels.mostly_rare and name not in declared.types:
                set_aside[name] = too_varied(name, facts[name], declared)
        elif name in scales:
            features[name] = scales[name]
        else:
            features[name], set_aside[name] = Numeric(name=name, missing=True), evidence.too_sparse
        if _is_constant(features[name]):
            set_aside.setdefault(name, "is the same for all but a few")
        if fixed:
            set_aside.pop(name, None)
    if column and isinstance(target, Regression):
        target = scaled_target(target, scales.get(target.name))
    elif column and isinstance(target, Binary):
        target = column.positive_last(target, counts.classes, named)
    schema = _schema(features, target, source, set_aside)
    warnings += reading_warnings(schema, declared, facts, named, compare_classes=task is None)
    if federation.accountant and column and column.entry.categories and (unusable := counts.rows.get("without_target")):
        warnings.append(
            f"In about {unusable:,} rows, '{target.name}' is missing or has a value that is not declared. A site may "
            "code it otherwise, which privacy noise hides. Run `fedlens check --dictionary` at every site."
        )
    if len(federation.sites) > 1 and (flags := _recoded_flags(schema, facts)):
        warnings += coding_warnings(evidence.labels(source, flags), flags, flags)
    if data.scaling == "minmax":
        schema = schema.min_max_scaled()
    return Agreement(Plan(source=source, columns=schema, holdout=holdout), counts, set_aside, warnings)


@stage("columns", [column_names, row_counts, *NOISED_STAGES], title="Adopting the columns of the earlier result")
def adopt_columns(federation: Federation, *, plan: Plan, data: DataSettings) -> Agreement:
    """Keep an earlier result's columns, and its hold-out, so that no row that trained it comes to score it."""
    if plan.holdout.time and federation.accountant:
        raise FedlensError(
            "The earlier result was split by data.time, which has no privacy mechanism. Start from its "
            "weights.safetensors alone, or leave out privacy.epsilon."
        )
    earlier = plan.source.reading
    given = data.reading.model_dump(exclude_defaults=True, exclude={"types", "values"})
    reading = Reading.model_validate(merged(earlier.model_dump(), given))
    source = Source(reading=reading, target=plan.source.target, group=data.group or plan.source.group)
    changes = {"group": source.group, "validation": data.validation, "test": min(data.test, plan.holdout.test)}
    holdout = plan.holdout.model_copy(update=changes | {"stable": plan.holdout.stable or bool(federation.accountant)})
    columns = Schema(features=plan.columns.features, target=plan.columns.target, reading=reading)
    plan = Plan(source=source, columns=columns, holdout=holdout)
    federation.each(column_names(source=source))
    return Agreement(plan, _evidence(federation, Declared(source), None).counts(plan, by_class=False))


@stage("counts", [row_counts])
def recounted(federation: Federation, *, agreement: Agreement, plan: Plan) -> Agreement:
    """Return the agreement for another hold-out, or for other classes."""
    return replace(agreement, plan=plan, counts=BlurredEvidence(federation).counts(plan, by_class=True))


def _evidence(federation: Federation, declared: Declared, public: Table | None) -> Evidence:
    if federation.allows(column_profiles):
        return BlurredEvidence(federation)
    return PublicEvidence(declared, public, NoisedEvidence(federation) if federation.allows(noisy_types) else None)


def _target(
    federation: Federation, evidence: Evidence, source: Source, column: TargetColumn, named: Named
) -> tuple[AnyTarget, list[str]]:
    """Return the target and any warning about it. A count would lose its highest rows as a set of classes."""
    target, name = column.target(named), source.target
    if not column.may_be_count(target):
        return target, []
    if evidence.is_count(source, target.classes):
        warning = f"'{name}' is read as a count, since its highest numbers are too rare to be classes."
        return Regression(name=name, numeric=Numeric(name=name)), [f"{warning} For classes, set task=multiclass."]
    if federation.accountant:
        warning = f"'{name}' is read as classes, and rows above {target.classes[-1]} are left out."
        return target, [f"{warning} If it is a count, set task=regression."]
    return target, []


def _unscaled_features(declared: Declared, kinds: Mapping[str, str], named: Named, *, keep_all: bool) -> Features:
    """Unless all are kept, a categorical column is left out if it has no category that may be named."""
    features: Features = {}
    for name, kind in kinds.items():
        if kind == "numeric":
            features[name] = Numeric(name=name)
        elif (categories := declared.entries[name].categories or united(named, name)) or keep_all:
            features[name] = Categorical(name=name, categories=categories)
    return features


def _scales(evidence: Evidence, plan: Plan, counts: Counts, given: dict[str, Numeric]) -> dict[str, Numeric]:
    """Describe the numeric columns without their piles. A target's zeros are outcomes, however far from the rest."""
    if not (names := list(plan.holdout.numeric)):
        return {}
    piles, target = evidence.piles(plan, names), plan.columns.target.name
    piles[target] = tuple(value for value in piles.get(target, ()) if value)
    scales = dict(given)
    if unscaled := [name for name in names if name not in given]:
        scales |= evidence.scales(_with_piles(plan, piles), unscaled, counts)
    apart = {
        name: tuple(value for value in piles.get(name, ()) if stands_apart(value, one)) for name, one in scales.items()
    }
    if again := [name for name in unscaled if name in scales and apart[name] != piles.get(name, ())]:
        scales |= evidence.scales(_with_piles(plan, apart), again, counts)
    return {
        name: one.model_copy(update={"piles": tuple(sorted({*one.piles, *apart[name]}))})
        for name, one in scales.items()
    }


def _with_piles(plan: Plan, piles: Mapping[str, tuple[float, ...]]) -> Plan:
    features = tuple(
        Numeric(name=one.name, piles=piles[one.name]) if one.name in piles else one for one in plan.columns.features
    )
    if isinstance(target := plan.columns.target, Regression):
        target = Regression(name=target.name, numeric=Numeric(name=target.name, piles=piles.get(target.name, ())))
    return plan.model_copy(update={"columns": Schema(features=features, target=target, reading=plan.columns.reading)})


def _trained_categories(feature: Categorical, levels: Levels) -> Categorical:
    trained = tuple(category for category in feature.categories if category not in levels.untrained)
    return Categorical(
        name=feature.name,
        categories=trained or feature.categories,
        other=levels.other or not feature.categories,
        missing=levels.missing,
    )


def _recoded_flags(schema: Schema, facts: Mapping[str, Facts]) -> list[str]:
    """Return the numeric columns with two values at each site, which may not be the same two."""
    numeric = (feature for feature in schema.features if isinstance(feature, Numeric))
    return [one.name for one in numeric if facts[one.name].two_valued and (one.low, one.high) != (0, 1)]


def _is_constant(feature: Numeric | Categorical) -> bool:
    return feature.width == 1 and not (isinstance(feature, Numeric) and feature.low < feature.high)


def _holdout(federation: Federation, features: Features, target: Target, source: Source, data: DataSettings) -> Holdout:
    numeric = [name for name, feature in features.items() if isinstance(feature, Numeric)]
    categorical = [name for name in features if name not in numeric]
    if source.target:
        (categorical if target.classes else numeric).append(target.name)
    return Holdout(
        seed=federation.seed,
        validation=data.validation,
        test=data.test,
        numeric=tuple(numeric),
        categorical=tuple(categorical),
        group=source.group,
        stable=bool(federation.accountant),
        format=2,
    )


def _schema(features: Features, target: AnyTarget, source: Source, set_aside: dict[str, str]) -> Schema:
    kept = tuple(feature for name, feature in features.items() if name not in set_aside)
    if not kept:
        raise NoColumns(target.name, set_aside)
    widest = max(kept, key=lambda feature: feature.width)
    if widest.width > MAX_CATEGORIES:
        raise FedlensError(
            f"Column '{widest.name}' has {widest.width:,} categories, and the limit is {MAX_CATEGORIES:,}. Merge "
            "categories, or leave the column out with data.drop."
        )
    if (inputs := sum(feature.width for feature in kept)) > MAX_INPUTS:
        raise FedlensError(
            f"The {len(kept):,} columns make {inputs:,} inputs, and the limit is {MAX_INPUTS:,} in all. Each category "
            "is an input, and so are a column's missing cells. Leave columns out with data.drop, or merge categories."
        )
    return Schema(features=kept, target=target, reading=source.reading)

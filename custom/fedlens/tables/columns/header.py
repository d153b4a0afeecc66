"""The settings for a table's columns, and the first agreement: which columns there are, and which the settings mean."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Literal, Self

from pydantic import Field, model_validator

from fedlens.config import Several
from fedlens.data import Source, count_people, site_table
from fedlens.data.holdout import persons
from fedlens.errors import FedlensError, Refusal, SiteFailure, quoted, suggestion
from fedlens.federation import ALWAYS, Federation, Header, Site, step
from fedlens.reading import Entry, Reading, find, name_key
from fedlens.reading.table import is_unnamed, unnamed

DATES = "holds dates; derive a number from them, such as an age, to use them"
_SHOWN = 5  # names in one message


class DataSettings(Reading):
    dataset: str = Field("default", description="The name that each site's own config maps to a file.")
    target: str | None = Field(None, description="The column to predict: its name or, without a header, its position.")
    positive: Several[str] = Field((), description="The positive class: labels, or a rule such as >0.")
    group: str | None = Field(None, description="The column that tells which rows belong to one person.")
    time: str | None = Field(None, description="A column of times: the latest rows are held out, and it is no feature.")
    ranges: dict[str, Several[float]] = Field({}, description="Public LOW,HIGH of numeric columns, by column.")
    scaling: Literal["standard", "minmax"] = Field("standard", description="How numeric columns are scaled.")
    validation: float = Field(
        0.1, ge=0, lt=1, description="The share of validation rows, which pick the best round of training."
    )
    test: float = Field(0.1, ge=0, lt=1, description="The share of test rows, on which the model is scored.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.validation + self.test > 0.9:
            raise ValueError(
                "data.validation and data.test leave less than a tenth of the rows for training. To score a "
                "model on all rows, run validate_model"
            )
        if wrong := [name for name, ends in self.ranges.items() if len(ends) != 2 or ends[0] >= ends[1]]:
            raise ValueError(f"data.ranges.{wrong[0]} must be LOW,HIGH")
        return self

    @property
    def reading(self) -> Reading:
        return Reading(**{name: getattr(self, name) for name in Reading.model_fields})


@dataclass(frozen=True)
class Declared:
    """What the headers, the settings and the dictionary say, before any statistic of the rows."""

    source: Source
    candidates: list[str] = field(default_factory=list)  # all that could be features, spelled as at the first site
    entries: dict[str, Entry] = field(default_factory=dict)  # of every column
    ranges: dict[str, tuple[float, ...]] = field(default_factory=dict)  # those that replace the sites' statistics
    set_aside: dict[str, str] = field(default_factory=dict)  # name to reason
    lists: Collection[str] = ()  # the columns that a file stores as lists
    ones: Collection[str] = ()  # the labels that files give the 1 of a target coded 0 and 1
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def types(self) -> dict[str, str]:
        """The types of feature that are declared, or implied by a range or by codes."""
        implied = {name: "numeric" for name in self.ranges if name != self.source.target}
        kinds = {name: entry.kind for name, entry in self.entries.items()}
        return implied | {name: kind for name, kind in kinds.items() if kind in ("numeric", "categorical")}


@step("the names of the file's columns, with any labels and units that it stores for them", under=ALWAYS)
def column_names(site: Site, *, source: Source) -> Header:
    table = site_table(site, source)
    if source.target and find(source.target, table.names) is None:
        detail = f"There is no column '{source.target}'.{suggestion(source.target, table.names)}"
        raise Refusal("no_target", source.target, detail)
    group = source.group and (find(source.group, table.names) or source.group)
    if site.mechanism.withholds(count_people(persons(table, group))):
        raise Refusal("too_few_rows")
    own = list(map(table.described, table.names))
    described = {"labels": [entry.label for entry in own], "units": [entry.unit for entry in own]}
    described["ones"] = [entry.values["1"] if entry.values.keys() == {"0", "1"} else "" for entry in own]
    described["lists"] = [entry.name for entry in own if entry.type == "list"]
    return Header(table.names, {kind: words for kind, words in described.items() if any(words)})


def source_of(data: DataSettings) -> Source:
    if data.target is None:
        raise FedlensError("The job names no target. Set data.target to the column to predict.")
    return Source(reading=data.reading, target=data.target, group=data.group)


def agree_on_header(federation: Federation, data: DataSettings, required: Collection[str] = ()) -> Declared:
    """The `required` columns stay candidates, whatever their roles."""
    answers = federation.each(column_names(source=source_of(data)))
    headers = {site: answer["names"] for site, answer in answers.items()}
    spellings: dict[str, str] = {}
    for header in headers.values():
        for name in header:
            spellings.setdefault(name_key(name), name)
    names = list(spellings.values())

    def resolve(name: str, setting: str) -> str:
        if found := find(name, names):
            return found
        raise FedlensError(f"Setting {setting} names '{name}', but no site has that column.{suggestion(name, names)}")

    target = resolve(data.target, "data.target") if data.target else ""
    group = data.group and resolve(data.group, "data.group")
    by_column = {"missing": data.missing.keys() - {"*"}, "types": data.types, "values": data.values, "drop": data.drop}
    for setting, columns in by_column.items():
        for name in columns:
            resolve(name, f"data.{setting}")
    if target and target in (group, *(find(name, names) for name in data.drop)):
        raise FedlensError(f"The target '{target}' cannot also be in data.drop or be data.group.")
    entries = data.entries(names)
    set_aside = {name: reason for name in names if name != target and (reason := _declared_reason(entries[name]))}
    set_aside |= {resolve(name, "data.drop"): "is left out by data.drop" for name in data.drop}
    if group:
        set_aside[group] = "tells whose rows are whose"
    if data.time:
        set_aside[resolve(data.time, "data.time")] = "orders the rows in time"
    set_aside |= _absent_columns(headers, [name for name in names if name not in set_aside])
    set_aside = {name: reason for name, reason in set_aside.items() if name not in required}
    ranges = {resolve(name, "data.ranges"): ends for name, ends in data.ranges.items()}
    if federation.accountant:  # a codebook's range is wide, so it stands in for the sites' only to spare the budget
        ranges = {name: entry.range for name, entry in entries.items() if entry.range} | ranges
    if (
        names[0] in (unnamed(0), "Unnamed: 0")
        and not is_unnamed(target)
        and not entries[names[0]].kind
        and names[0] not in required
    ):
        set_aside.setdefault(names[0], "is a first column without a name, as row numbers are")
    changes: dict[str, object] = {"dictionary": _with_stored_words(data.dictionary, names, answers.values())}
    if all(map(is_unnamed, names)) and len(set(map(len, headers.values()))) == 1:
        changes["names"] = tuple(names)  # so that a later file may lack the target
    return Declared(
        Source(reading=data.reading.model_copy(update=changes), target=target, group=group),
        candidates=[name for name in names if name != target and name not in set_aside],
        entries=entries,
        ranges=ranges,
        set_aside=set_aside,
        lists={spellings[name_key(name)] for answer in answers.values() for name in answer.get("lists", ())},
        ones={
            label
            for answer in answers.values()
            for name, label in zip(answer["names"], answer.get("ones", ()), strict=False)
            if name_key(name) == name_key(target)
        },
        warnings=_undescribed(data.dictionary, names),
    )


def _declared_reason(entry: Entry) -> str | None:
    """Return why the dictionary makes a column no feature."""
    if "drop" in entry.roles:
        return "is left out by the dictionary"
    if entry.roles and not {"feature", "barred"} & set(entry.roles):
        return f"has the role {entry.roles[0]} in the dictionary"
    return DATES if entry.type == "date" else None


def _absent_columns(headers: Mapping[str, Sequence[str]], names: Sequence[str]) -> dict[str, str]:
    """Refuse a site that lacks one of `names`, unless that column has no name: then return it with its reason."""
    set_aside = {}
    for site, header in headers.items():
        present = set(map(name_key, header))
        for name in names:
            if name_key(name) not in present:
                if not is_unnamed(name) or all(map(is_unnamed, header)):
                    raise SiteFailure(site, "no_column", name)
                set_aside[name] = "has no name, and is not at every site"
    return set_aside


def _with_stored_words(
    dictionary: Sequence[Entry], names: Sequence[str], headers: Iterable[Mapping[str, Sequence[str]]]
) -> tuple[Entry, ...]:
    """Keep the entries of the columns that exist. A file's own label and unit serve where the dictionary has none."""
    entries = {found: entry for entry in dictionary if (found := find(entry.name, names))}
    for header, word in product(headers, ("label", "unit")):
        for name, stored in zip(header["names"], header.get(f"{word}s", ()), strict=False):
            if stored and (found := find(name, names)):
                entry = entries.get(found) or Entry(name=found)
                entries[found] = entry.model_copy(update={word: getattr(entry, word) or stored})
    return tuple(entry.model_copy(update={"name": name}) for name, entry in entries.items())


def _undescribed(dictionary: Sequence[Entry], names: Sequence[str]) -> list[str]:
    """A codebook may describe more than the files hold, but a misspelt name would leave its column undeclared."""
    found = {entry.name: find(entry.name, names) for entry in dictionary}
    if not (absent := [name for name, column in found.items() if not column]):
        return []
    hints = filter(None, (suggestion(name, set(names) - set(found.values())) for name in absent))
    more = f" and {len(absent) - _SHOWN} more" if len(absent) > _SHOWN else ""
    return [f"The dictionary describes {quoted(absent[:_SHOWN])}{more}, which no site has.{next(hints, '')}"]

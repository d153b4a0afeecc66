"""The settings for a table's columns, and the first agreement: which columns there are, and which the settings mean."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, model_validator

from fedlens.config import Several
from fedlens.data import Source, count_people, site_table
from fedlens.data.holdout import persons
from fedlens.data.targets import RULE
from fedlens.errors import FedlensError, Refusal, SiteFailure, suggestion
from fedlens.federation import ALWAYS, Federation, Header, Site, step
from fedlens.reading import Reading, find, name_key
from fedlens.reading.table import is_unnamed, unnamed


class DataSettings(Reading):
    dataset: str = Field("default", description="The name that each site's own config maps to a file.")
    target: str | None = Field(None, description="The column to predict: its name or, without a header, its position.")
    positive: Several[str] = Field((), description="The positive class: labels, or a rule such as >0.")
    group: str | None = Field(None, description="The column that tells which rows belong to one person.")
    time: str | None = Field(None, description="A column of times: the latest rows are held out, and it is no feature.")
    drop: Several[str] = Field((), description="Columns to leave out.")
    types: dict[str, Literal["numeric", "categorical"]] = Field({}, description="Types that override the inferred.")
    ranges: dict[str, Several[float]] = Field({}, description="Public LOW,HIGH of numeric columns, by column.")
    scaling: Literal["standard", "minmax"] = Field("standard", description="How numeric columns are scaled.")
    validation: float = Field(0.1, ge=0, lt=1, description="The share of rows that chooses the best round.")
    test: float = Field(0.1, ge=0, lt=1, description="The share of rows that scores the model.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.validation + self.test > 0.9:
            raise ValueError("data.validation and data.test leave less than a tenth of the rows for training")
        if len(self.positive) > 1 and any(RULE.fullmatch(label) for label in self.positive):
            raise ValueError("data.positive is either one rule or a list of labels")
        if wrong := [name for name, ends in self.ranges.items() if len(ends) != 2 or ends[0] >= ends[1]]:
            raise ValueError(f"data.ranges.{wrong[0]} must be LOW,HIGH")
        return self

    @property
    def reading(self) -> Reading:
        return Reading(**{name: getattr(self, name) for name in Reading.model_fields})


@dataclass(frozen=True)
class Declared:
    """What the headers and the settings say, before any statistic of the rows."""

    source: Source
    candidates: list[str]  # every column that could be a feature, spelled as at the first site
    types: dict[str, str]  # those that the settings declare, or imply by a range
    ranges: dict[str, tuple[float, ...]]
    set_aside: dict[str, str]  # name to reason


@step("the names of the file's columns", under=ALWAYS)
def column_names(site: Site, *, source: Source) -> Header:
    table = site_table(site, source)
    if find(source.target, table.names) is None:
        detail = f"There is no column '{source.target}'.{suggestion(source.target, table.names)}"
        raise Refusal("no_target", source.target, detail)
    group = source.group and (find(source.group, table.names) or source.group)
    if site.mechanism.withholds(count_people(persons(table, group))):
        raise Refusal("too_few_rows")
    return Header(table.names)


def source_of(data: DataSettings) -> Source:
    if data.target is None:
        raise FedlensError("The job names no target. Set data.target to the column to predict.")
    return Source(reading=data.reading, target=data.target, group=data.group)


def agree_on_header(federation: Federation, data: DataSettings) -> Declared:
    source = source_of(data)
    headers = {site: answer["names"] for site, answer in federation.each(column_names(source=source)).items()}
    spellings: dict[str, str] = {}
    for header in headers.values():
        for name in header:
            spellings.setdefault(name_key(name), name)
    names = list(spellings.values())

    def resolve(name: str, setting: str) -> str:
        if found := find(name, names):
            return found
        raise FedlensError(f"Setting {setting} names '{name}', but no site has that column.{suggestion(name, names)}")

    target, group = resolve(source.target, "data.target"), data.group and resolve(data.group, "data.group")
    for name in data.missing.keys() - {"*"}:
        resolve(name, "data.missing")
    set_aside = {resolve(name, "data.drop"): "left out by data.drop" for name in data.drop}
    if target in set_aside or target == group:
        raise FedlensError(f"The target '{target}' cannot also be in data.drop or be data.group.")
    if group:
        set_aside[group] = "tells whose rows are whose"
    if data.time:
        set_aside[resolve(data.time, "data.time")] = "orders the rows in time"
    for site, header in headers.items():
        present = set(map(name_key, header))
        for name in names:
            if name_key(name) not in present and name not in set_aside:
                if not is_unnamed(name) or all(map(is_unnamed, header)):
                    raise SiteFailure(site, "no_column", name)
                set_aside[name] = "has no name, and is not at every site"
    types = {resolve(name, "data.types"): str(kind) for name, kind in data.types.items()}
    if names[0] in (unnamed(0), "Unnamed: 0") and not is_unnamed(target) and names[0] not in types:
        set_aside.setdefault(names[0], "is a first column without a name, as row numbers are")
    candidates = [name for name in names if name != target and name not in set_aside]
    ranges = {resolve(name, "data.ranges"): ends for name, ends in data.ranges.items()}
    types = {name: "numeric" for name in ranges if name != target} | types
    reading = data.reading
    if all(map(is_unnamed, names)) and len(set(map(len, headers.values()))) == 1:
        reading = reading.model_copy(update={"names": tuple(names)})  # so that a later file may lack the target
    return Declared(Source(reading=reading, target=target, group=group), candidates, types, ranges, set_aside)

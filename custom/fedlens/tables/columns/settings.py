"""Settings that say what a table's columns mean."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedlens.config import Several
from fedlens.data.targets import RULE
from fedlens.reading.settings import Reading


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

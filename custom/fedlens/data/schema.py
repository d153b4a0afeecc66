"""The columns that the sites agreed on, and how they become the network's inputs and targets."""

import operator
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data.cells import label_key, positions
from fedlens.data.encoded import Encoded
from fedlens.data.settings import RULE, Reading, Task
from fedlens.data.table import Table

OTHER = "(other)"
UNLABELLED = ("unknown", "unlabelled", "unlabeled", "pending", "missing", ".")
_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


class Numeric(Section):
    """One standardised input, and a second that flags a missing cell if enough cells are `missing`.

    At least the smallest group of people lies at or beyond each of `low` and `high`, so neither is anyone's extreme.
    """

    kind: Literal["numeric"] = "numeric"
    name: str
    low: float = 0.0
    high: float = 0.0
    centre: float = 0.0
    scale: float = 1.0
    whole: bool = False
    missing: bool = False

    @property
    def width(self) -> int:
        return 1 + self.missing

    @property
    def limits(self) -> tuple[float, float]:
        """Values are clipped a whole range beyond the range, so that no outlier can dominate a sum."""
        return 2 * self.low - self.high, 2 * self.high - self.low

    def standardise(self, values: Array) -> Array:
        return np.asarray((np.clip(values, *self.limits) - self.centre) / self.scale)

    def within_range(self, values: Array) -> Array:
        """Standardised, and clipped as in the sums that gave the scale: a difference would be an outlier's excess."""
        return self.standardise(np.clip(values, self.low, self.high))

    def values(self, table: Table, lenient: bool = False) -> Array:
        return table.numbers(self.name, lenient=lenient, flag=self.whole and (self.low, self.high) == (0, 1))

    def encode(self, table: Table, lenient: bool) -> Array:
        values = self.standardise(self.values(table, lenient))
        return np.stack([np.nan_to_num(values), np.isnan(values)][: self.width], axis=1)

    def decode(self, block: Array) -> Array:
        values = np.clip(block[:, 0].astype(np.float64) * self.scale + self.centre, self.low, self.high)
        decimals = 0 if self.whole else 4 - int(np.floor(np.log10(self.scale)))
        values = np.round(values, decimals) + 0.0
        return np.where(block[:, 1] > 0.5, np.nan, values) if self.missing else values


class Categorical(Section):
    """One input for each category, for the rare ones together, and for a missing cell, where enough people have it."""

    kind: Literal["categorical"] = "categorical"
    name: str
    categories: tuple[str, ...]
    other: bool = False
    missing: bool = False

    @property
    def levels(self) -> list[str | None]:
        return [*self.categories, *[OTHER] * self.other, *[None] * self.missing]

    @property
    def width(self) -> int:
        return len(self.levels)

    def codes(self, table: Table) -> Array:
        """Each row's position among the categories; one past them for another label, two past for a missing cell."""
        labels, count = table.labels(self.name), len(self.categories)
        found = positions(self.categories, labels.names)
        return labels.mapped(np.where(found < 0, count, found), count + 1)

    def places(self, table: Table, first: int) -> Array:
        """The input that is 1 in each row, where the feature's inputs start at `first`; -1 if none is."""
        kept = np.array([True] * len(self.categories) + [self.other, self.missing])
        return np.asarray(np.where(kept, first + np.cumsum(kept) - 1, -1)[self.codes(table)])

    def decode(self, block: Array) -> Array:
        return np.asarray(np.array(self.levels, object)[block.argmax(axis=1)])


Feature = Annotated[Numeric | Categorical, Field(discriminator="kind")]


class Target(Section):
    """With `positive` set, other labels are negative, but for such as "unknown". The positive class comes last."""

    name: str
    task: Task
    classes: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    numeric: Numeric | None = None
    threshold: float = 0.5  # the probability from which a row counts as positive

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.task == "multiclass" else 1

    def class_of(self, output: int) -> str:
        """A binary target's one output is its last class."""
        return self.classes[output if self.task == "multiclass" else -1]

    @property
    def unit(self) -> float:
        """What divides an explained output to bring it near 1 in size."""
        return self.numeric.scale if self.numeric else 1.0

    def values(self, table: Table, lenient: bool = False) -> Array:
        """The class's position or the value, for each row: NaN where it is missing or no class."""
        if self.task == "regression":
            return table.numbers(self.name, lenient=lenient)
        if self.positive and (rule := RULE.fullmatch(self.positive[0])):
            numbers = table.numbers(self.name, lenient=lenient)
            return np.where(np.isnan(numbers), np.nan, _COMPARISONS[rule[1]](numbers, float(rule[2])))
        labels = table.labels(self.name)
        found = positions(self.positive or self.classes, labels.names)
        if not self.positive:
            return labels.mapped(np.where(found < 0, np.nan, found), np.nan)
        otherwise = [np.nan if label_key(name) in UNLABELLED else 0.0 for name in labels.names]
        return labels.mapped(np.where(found < 0, otherwise, 1.0), np.nan)


class Schema(Section):
    features: tuple[Feature, ...]
    target: Target
    reading: Reading = Reading()

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def owners(self) -> Array:
        """For each of the network's inputs, the position of the feature that it encodes."""
        return np.repeat(np.arange(len(self.features)), [feature.width for feature in self.features])

    @property
    def inputs(self) -> int:
        return len(self.owners)

    @property
    def blocks(self) -> list[tuple[Numeric | Categorical, slice]]:
        ends = np.cumsum([feature.width for feature in self.features])
        return [(feature, slice(end - feature.width, end)) for feature, end in zip(self.features, ends, strict=True)]

    def encode(self, table: Table, lenient: bool = False) -> Array:
        """float32 `(rows, inputs)`."""
        return self.encode_compactly(table, lenient)[:]

    def encode_compactly(self, table: Table, lenient: bool = False) -> Encoded:
        numeric = np.flatnonzero(np.array([isinstance(feature, Numeric) for feature in self.features])[self.owners])
        categorical = [(feature, block) for feature, block in self.blocks if isinstance(feature, Categorical)]
        compact = np.empty((len(table), len(numeric) + len(categorical)), np.float32)
        for feature, block in self.blocks:
            if isinstance(feature, Numeric):
                start = numeric.searchsorted(block.start)
                compact[:, start : start + feature.width] = feature.encode(table, lenient)
        for position, (feature, block) in enumerate(categorical, len(numeric)):
            compact[:, position] = feature.places(table, block.start)
        return Encoded(compact, numeric, self.inputs)

    def decode(self, encoded: Array) -> pd.DataFrame:
        """The valid rows, in the user's units, that are nearest to `encoded`."""
        return pd.DataFrame({feature.name: feature.decode(encoded[:, block]) for feature, block in self.blocks})

    def min_max_scaled(self) -> "Schema":
        """The same columns with each numeric feature's range mapped to [0, 1]."""
        features = tuple(
            feature.model_copy(update={"centre": feature.low, "scale": feature.high - feature.low or 1.0})
            if isinstance(feature, Numeric)
            else feature
            for feature in self.features
        )
        return Schema(features=features, target=self.target, reading=self.reading)

    def table(self, rows: pd.DataFrame) -> Table:
        return Table(rows, self.reading.missing)

    def valid(self, encoded: Array) -> Array:
        """`encoded` as it will be once it has been stored in the user's units and read again."""
        return self.encode(self.table(self.decode(encoded)))

    def box(self) -> tuple[Array, Array]:
        """The least and the greatest value of each input in a valid row."""
        low, high = np.zeros(self.inputs), np.ones(self.inputs)
        for feature, block in self.blocks:
            if isinstance(feature, Numeric):
                low[block.start], high[block.start] = feature.standardise(np.array([feature.low, feature.high]))
        return low, high

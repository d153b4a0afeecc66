"""The kinds of feature, and how a column of each becomes a model's inputs."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.reading import Table, positions

OTHER = "(other)"


class Numeric(Section):
    """One standardised input, and one flag for a missing cell if enough are `missing`, and for each of the `piles`.

    A pile is a value far from the others that many rows have, such as 999. Its size means nothing.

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
    piles: tuple[float, ...] = ()
    pile_width: float = 1e-7  # relative: the single precision that any format keeps, or a noised histogram's bin

    @property
    def width(self) -> int:
        return 1 + self.missing + len(self.piles)

    @property
    def is_flag(self) -> bool:
        return self.whole and self.high - self.low == 1

    @property
    def limits(self) -> tuple[float, float]:
        """Values are clipped a whole range beyond the range, so that no outlier can dominate a sum."""
        return 2 * self.low - self.high, 2 * self.high - self.low

    def min_max_scaled(self) -> Self:
        return self.model_copy(update={"centre": self.low, "scale": self.high - self.low or 1.0})

    def standardise(self, values: Array) -> Array:
        return np.asarray((np.clip(values, *self.limits) - self.centre) / self.scale)

    def within_range(self, values: Array) -> Array:
        """Standardised, and clipped as in the sums that gave the scale: a difference would be an outlier's excess."""
        return self.standardise(np.clip(values, self.low, self.high))

    def values(self, table: Table, lenient: bool = False) -> Array:
        return table.numbers(self.name, lenient=lenient, flag=self.whole and (self.low, self.high) == (0, 1))

    def measured(self, values: Array) -> Array:
        """Return `values` with NaN in place of the piles."""
        return np.where(self._in_piles(values).any(axis=1), np.nan, values) if self.piles else values

    def _in_piles(self, values: Array) -> Array:
        return np.asarray(np.isclose(values[:, None], np.array(self.piles), rtol=self.pile_width, atol=0))

    def encode(self, table: Table, lenient: bool) -> Array:
        values = self.values(table, lenient)
        gaps = [np.isnan(values)] if self.missing else []
        return np.column_stack([np.nan_to_num(self.standardise(self.measured(values))), *gaps, self._in_piles(values)])

    def decode(self, block: Array) -> Array:
        values = np.clip(block[:, 0].astype(np.float64) * self.scale + self.centre, self.low, self.high)
        decimals = 0 if self.whole else 4 - int(np.floor(np.log10(self.scale)))
        values = np.round(values, decimals) + 0.0
        if self.width == 1:
            return values
        flagged = np.array([np.nan, *self.piles] if self.missing else self.piles)[block[:, 1:].argmax(axis=1)]
        return np.where(block[:, 1:].max(axis=1) > 0.5, flagged, values)


class Categorical(Section):
    """One input for each category, for the rare ones together, and for a missing cell, where enough people have it."""

    kind: Literal["categorical"] = "categorical"
    name: str
    categories: tuple[str, ...]
    other: bool = False
    missing: bool = False

    @property
    def levels(self) -> list[str | None]:
        further = {OTHER: self.other, None: self.missing}
        return [*self.categories, *(level for level, present in further.items() if present)]

    @property
    def width(self) -> int:
        return len(self.levels)

    def codes(self, table: Table) -> Array:
        """Return each row's position among the categories: one past them for another label, two for a blank."""
        labels, count = table.labels(self.name), len(self.categories)
        found = positions(self.categories, labels.names)
        return labels.mapped(np.where(found < 0, count, found), count + 1)

    def places(self, table: Table, first: int) -> Array:
        """Return the input that is 1 in each row, where the feature's inputs start at `first`; -1 if none is."""
        kept = np.array([True] * len(self.categories) + [self.other, self.missing])
        return np.asarray(np.where(kept, first + np.cumsum(kept) - 1, -1)[self.codes(table)])

    def decode(self, block: Array) -> Array:
        return np.asarray(np.array(self.levels, object)[block.argmax(axis=1)])


Feature = Annotated[Numeric | Categorical, Field(discriminator="kind")]

"""The columns that the sites agreed on, and how rows become a model's inputs."""

from functools import cached_property

import numpy as np
import pandas as pd

from fedlens.arrays import Array, Rng
from fedlens.config import Section
from fedlens.data.encoded import Encoded
from fedlens.data.features import Categorical, Feature, Numeric
from fedlens.data.targets import AnyTarget
from fedlens.reading import Reading, Table


class Schema(Section):
    features: tuple[Feature, ...]
    target: AnyTarget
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
        """Return the rows as float32 `(rows, inputs)`."""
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
        return Encoded(compact, numeric, self.inputs, table, np.arange(len(table)))

    def decode(self, encoded: Array) -> pd.DataFrame:
        """Return the valid rows, in the user's units, that are nearest to `encoded`."""
        return pd.DataFrame({feature.name: feature.decode(encoded[:, block]) for feature, block in self.blocks})

    def min_max_scaled(self) -> "Schema":
        """Return the same columns with each numeric feature's range mapped to [0, 1]."""
        features = tuple(one.min_max_scaled() if isinstance(one, Numeric) else one for one in self.features)
        return Schema(features=features, target=self.target, reading=self.reading)

    def table(self, rows: pd.DataFrame) -> Table:
        return Table(rows, self.reading)

    def as_read(self, rows: Encoded | Array) -> Table:
        """Return the cells of real rows, or those that synthetic ones are stored with."""
        return rows.as_read() if isinstance(rows, Encoded) else self.table(self.decode(rows))

    def valid(self, encoded: Array) -> Array:
        """`encoded` as it will be once it has been stored in the user's units and read again."""
        return self.encode(self.table(self.decode(encoded)))

    def random_rows(self, count: int, rng: Rng) -> Array:
        """Draw valid encoded rows that know nothing of the data but each column's centre, scale and categories."""
        rows = rng.normal(size=(count, self.inputs))
        for feature, block in self.blocks:
            if isinstance(feature, Numeric):
                rows[:, block.start + 1 : block.stop] -= 0.5
        return self.valid(rows)

    def box(self) -> tuple[Array, Array]:
        """Return the least and the greatest value of each input in a valid row."""
        low, high = np.zeros(self.inputs), np.ones(self.inputs)
        for feature, block in self.blocks:
            if isinstance(feature, Numeric):
                low[block.start], high[block.start] = feature.standardise(np.array([feature.low, feature.high]))
        return low, high

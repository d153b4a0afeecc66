"""The family of trees, whose margins are explained exactly."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fedlens.arrays import Array, slices
from fedlens.data import Encoded, Output, Schema
from fedlens.explain.forest import Forest
from fedlens.explain.game import Background
from fedlens.explain.patterns import Paths, Patterns, TreeGame
from fedlens.explain.shapley import Attribution, ShapleySettings
from fedlens.learning import OwnNetwork
from fedlens.progress import Advance, unwatched
from fedlens.reading import Table
from fedlens.tables.models.model import Predictor, TableModel
from fedlens.tables.trees.cells import table_cells

COUNTED = "pattern_starts", "pattern_cells", "pattern_rows", "counted_rows"
_ROWS = 1 << 16  # explained at a time
_BACKGROUND_ROWS = 1 << 12


class Trees(TableModel):
    """Its `weights` are the arrays of a `Forest` and, once the sites' rows have been counted, those of `COUNTED`."""

    family: str = "trees"

    @property
    def in_words(self) -> str:
        return "A model of boosted trees"

    @property
    def forest(self) -> Forest:
        return Forest(*(self.weights[name] for name in Forest._fields))

    def cells(self, schema: Schema, table: Table) -> Array:
        return table_cells(schema, table)

    def predictor(self, schema: Schema, own: OwnNetwork | None = None) -> "TreesPredictor":
        return TreesPredictor(schema, self)


@dataclass(frozen=True)
class TreesPredictor(Predictor):
    model: Trees

    slope_step = 1.01  # far enough to pass several thresholds, and to change a category

    def inputs(self, rows: Encoded | Array) -> Array:
        return self.model.cells(self.schema, self.schema.as_read(rows))

    @property
    def owners(self) -> Array:
        return np.arange(len(self.schema.features))

    def raw_margin(self, rows: Array) -> Array:
        return self.model.forest.margins(rows)

    @cached_property
    def paths(self) -> Paths:
        return Paths.of(self.model.forest)

    def counted(self, output: Output) -> bool:
        return self.adds_up(output) and COUNTED[0] in self.model.weights

    def shapley(
        self,
        rows: Encoded | Array,
        background: Background,
        output: Output,
        settings: ShapleySettings,
        seed: int,
        advance: Advance = unwatched,
    ) -> Attribution:
        if not self.adds_up(output):
            return super().shapley(rows, background, output, settings, seed, advance)
        return self._exactly(rows, self._patterns_of(background.rows, background.weights), advance)

    def explain(
        self,
        rows: Encoded | Array,
        background: Background,
        output: Output,
        settings: ShapleySettings,
        seed: int,
        advance: Advance = unwatched,
    ) -> Attribution:
        if not self.counted(output):
            return self.shapley(rows, background, output, settings, seed, advance)
        return self._exactly(rows, self._shared_patterns(background), advance)

    def against_rows(self, probes: Array, rows: Encoded, output: Output) -> Array | None:
        if not self.adds_up(output):
            return None
        blocks = [rows.among(block) for block in slices(len(rows), _BACKGROUND_ROWS)]
        sums = (
            len(some) * self._exactly(probes, self._patterns_of(some, np.ones(len(some)))).values for some in blocks
        )
        return np.asarray(sum(sums) / len(rows))

    def interactions(self, rows: Encoded | Array, background: Background, features: Array) -> Array:
        """Return `(rows, features, features, outputs)`: the Shapley interaction index of each pair of `features`."""
        game = TreeGame(self.model.forest, self.paths, self._shared_patterns(background))
        return game.interactions(self.inputs(rows), features) * self._scale

    def adds_up(self, output: Output) -> bool:
        return output == self.schema.target.margin_output and self.model.floor is None

    @property
    def _scale(self) -> float:
        return (self.model.calibration or (1.0,))[0] * self.schema.target.unit

    def _patterns_of(self, rows: Encoded | Array, weights: Array) -> Patterns:
        return Patterns.of(self.model.forest, self.paths, self.inputs(rows), weights)

    def _shared_patterns(self, background: Background) -> Patterns:
        """A leaf with too many patterns to count takes the synthetic `background`."""
        forest = self.model.forest
        if (np.diff(self._counts.starts) > 0)[(forest.feature < 0) & (forest.value != 0)].all():
            return self._counts
        return self._counts.filled_from(self._patterns_of(background.rows, background.weights))

    @cached_property
    def _counts(self) -> Patterns:
        return Patterns.from_counts(self.paths, *(self.model.weights[name] for name in COUNTED))

    def _exactly(self, rows: Encoded | Array, patterns: Patterns, advance: Advance = unwatched) -> Attribution:
        forest = self.model.forest
        target = self.schema.target
        slope, shift = self.model.calibration or (1, 0)
        values = np.empty((len(rows), len(self.schema.features), target.outputs))
        for block in slices(len(rows), _ROWS):
            advance(block.start, len(rows))
            cells = self.inputs(rows.among(block) if isinstance(rows, Encoded) else rows[block])
            values[block] = self._scale * TreeGame(forest, self.paths, patterns).values(cells)
        base = target.link(torch.from_numpy(slope * patterns.base(forest)[None] + shift), target.margin_output)
        return Attribution(values, np.zeros(values.shape), base[0].numpy())

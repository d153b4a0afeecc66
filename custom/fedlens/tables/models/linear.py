"""The linear family: linear, logistic and multinomial regression."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array
from fedlens.data import Encoded, Output, Schema, row_blocks
from fedlens.explain.game import Background, FeatureSums, Function
from fedlens.explain.shapley import Attribution, ShapleySettings
from fedlens.learning import OwnNetwork
from fedlens.progress import Advance, unwatched
from fedlens.tables.models.model import Predictor, TableModel


class Linear(TableModel):
    """Its `weights` are `slopes`, as `(inputs, outputs)`, and `intercepts`."""

    family: str = "linear"

    @property
    def in_words(self) -> str:
        return "A regression"

    def predictor(self, schema: Schema, own: OwnNetwork | None = None) -> "LinearPredictor":
        return LinearPredictor(
            schema, self, *(hardware.tensor(self.weights[name]) for name in ("slopes", "intercepts"))
        )


@dataclass(frozen=True)
class LinearPredictor(Predictor):
    slopes: Tensor
    intercepts: Tensor

    def raw_margin(self, rows: Array) -> Array:
        return self.raw_tensor_margin(hardware.tensor(rows)).cpu().numpy()

    def raw_tensor_margin(self, rows: Tensor) -> Tensor:
        return self.intercepts.addmm(rows.to(self.slopes.dtype), self.slopes)

    def layers(self) -> tuple[Function, Function]:
        return FeatureSums(self.slopes, hardware.tensor(self.owners)), lambda sums: sums + self.intercepts

    def gradient(self, rows: Array, outputs: Array) -> Array:
        return np.asarray(self.model.weights["slopes"].T[outputs], np.float32)

    def shapley(
        self,
        rows: Encoded | Array,
        background: Background,
        output: Output,
        settings: ShapleySettings,
        seed: int,
        advance: Advance = unwatched,
    ) -> Attribution:
        """On the link's scale, a feature's value is its slopes times its distance from the background's mean."""
        target = self.schema.target
        target.check_output(output)
        if output != target.margin_output:
            return super().shapley(rows, background, output, settings, seed, advance)
        mean = background.weights @ background.points
        starts = [block.start for _, block in self.schema.blocks]
        slopes = self.model.weights["slopes"] * (self.model.calibration or (1,))[0] * target.unit
        values = np.empty((len(rows), len(starts), target.outputs))
        for block in row_blocks(rows):
            values[block] = np.add.reduceat((rows[block] - mean)[:, :, None] * slopes, starts, axis=1)
        base = self.function(output)(hardware.tensor(mean[None]))[0].cpu().numpy()
        return Attribution(values, np.zeros_like(values), base)

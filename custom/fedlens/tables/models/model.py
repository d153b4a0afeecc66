"""What every family of model for tables has: a value that travels, and the predictor that it makes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, Arrays, fingerprint
from fedlens.data import Encoded, Output, Plan, Schema, row_blocks
from fedlens.explain.game import Background, Function
from fedlens.explain.shapley import Attribution, ShapleySettings, shapley_values
from fedlens.federation import Site
from fedlens.learning import Model, OwnNetwork
from fedlens.progress import Advance, unwatched

_SLOPE_STEP = 0.25  # standard deviations: wide enough to see the slope of a function that moves in steps


class TableModel(Model):
    calibration: tuple[float, float] | None = None  # the slope and the shift that are applied to the margin
    floor: float | None = None  # the least margin, which for a target that is never negative stands for zero
    threshold: float = 0.5  # the probability from which a row counts as positive

    @property
    def in_words(self) -> str:
        return "A model"

    @abstractmethod
    def predictor(self, schema: Schema, own: OwnNetwork | None = None) -> "Predictor":
        """`own` is the job's network component, if it has one."""

    def predictor_at(self, site: Site, schema: Schema) -> "Predictor":
        return self.predictor(schema, site.network)

    def trained_alone(self, site: Site, plan: Plan) -> "Predictor | None":
        """Return what this site would have had without the others, if the family can tell."""
        return None


@dataclass(frozen=True)
class Predictor(ABC):
    """All that scores, backgrounds, audits, importance, results and reports know of a model. Rows are encoded.

    A family gives `raw_margin`. It may also override `raw_tensor_margin`, `gradient` and `shapley` with its own.
    """

    schema: Schema
    model: TableModel

    @abstractmethod
    def raw_margin(self, rows: Array) -> Array:
        """Return `(rows, outputs)`, before calibration: logits, or the standardised value."""

    def raw_tensor_margin(self, rows: Tensor) -> Tensor:
        return hardware.tensor(self.raw_margin(rows.cpu().numpy()))

    def gradient(self, rows: Array, outputs: Array) -> Array:
        """Return `(rows, inputs)`: the slope of each row's raw margin for the one of `outputs` in its place."""
        steps = _SLOPE_STEP * np.eye(rows.shape[1], dtype=rows.dtype)
        rises = [
            (self.raw_margin(row + steps) - self.raw_margin(row - steps))[:, at]
            for row, at in zip(rows, outputs, strict=True)
        ]
        return np.asarray(np.stack(rises) / (2 * _SLOPE_STEP))

    def shapley(
        self,
        rows: Encoded | Array,
        background: Background,
        output: Output,
        settings: ShapleySettings,
        seed: int,
        advance: Advance = unwatched,
    ) -> Attribution:
        return shapley_values(self.function(output), rows, background, self.schema.owners, settings, seed, advance)

    @torch.inference_mode()
    def margin(self, rows: Encoded | Array) -> Array:
        """Return float64 `(rows, outputs)`, after calibration."""
        margins = np.empty((len(rows), self.schema.target.outputs))
        for block in row_blocks(rows):
            margins[block] = self._calibrated(hardware.tensor(rows[block])).cpu().numpy()
        return margins

    def predict(self, rows: Encoded | Array) -> Array:
        return self.schema.target.predictions(self.margin(rows))

    def function(self, output: Output = "probability") -> Function:
        """Return the function that is explained."""
        self.schema.target.check_output(output)
        return lambda rows: self.schema.target.link(self._calibrated(rows), output)

    def metric_sums(self, rows: Encoded, y: Array, *, clipped: bool = True) -> Arrays:
        return self.schema.target.metric_sums(self.margin(rows), y, self.model.threshold, clipped=clipped)

    def _calibrated(self, rows: Tensor) -> Tensor:
        margins, line = self.raw_tensor_margin(rows), self.model.calibration
        margins = line[0] * margins + line[1] if line else margins
        return margins if self.model.floor is None else margins.double().clamp_min(self.model.floor)


@dataclass(frozen=True)
class Study:
    """A trained model with the data that it stands on: what every stage after training reads."""

    plan: Plan
    predictor: Predictor
    output: Output  # what is explained
    rows: int  # that trained it
    people: int  # behind those rows or, where the sites release nothing, the public rows
    public: Array | None = None  # encoded

    @property
    def digest(self) -> str:
        return fingerprint(self.plan, self.predictor.model, self.output, self.rows, self.people, self.public)

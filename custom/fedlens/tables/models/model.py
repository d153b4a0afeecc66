"""What every family of model for tables has: a value that travels, and the predictor that it makes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, fingerprint, slices
from fedlens.data import Encoded, Output, Plan, Schema, row_blocks
from fedlens.explain.game import Background, Function, Layered
from fedlens.explain.shapley import Attribution, ShapleySettings, shapley_values
from fedlens.federation import Site
from fedlens.learning import Model, OwnNetwork
from fedlens.progress import Advance, unwatched

_ROWS_AT_ONCE = 1 << 16


class TableModel(Model):
    calibration: tuple[float, float] | None = None  # the slope and the shift that are applied to the margin
    floor: float | None = None  # the least margin, which for a target that is never negative stands for zero
    threshold: float = 0.5  # the probability from which a row counts as positive

    from_outside: ClassVar[bool] = False  # its schema then describes the rows that validated it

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

    A family gives `raw_margin`. It may also override `raw_tensor_margin`, `layers`, `gradient` and `shapley` with its
    own, and `inputs` with `owners` if it reads rows in a form of its own.
    """

    schema: Schema
    model: TableModel

    slope_step: ClassVar[float] = 0.25  # standard deviations, over which the slope is taken

    def inputs(self, rows: Encoded | Array) -> Encoded | Array:
        """Return the rows as `raw_margin` and `function` take them."""
        return rows

    @property
    def owners(self) -> Array:
        """For each of the `inputs`, the position of its feature."""
        return self.schema.owners

    @abstractmethod
    def raw_margin(self, rows: Array) -> Array:
        """Return `(rows, outputs)`, before calibration: logits, or the standardised value."""

    def raw_tensor_margin(self, rows: Tensor) -> Tensor:
        return hardware.tensor(self.raw_margin(rows.cpu().numpy()))

    def layers(self) -> tuple[Function, Function] | None:
        """If the raw margin begins with a sum over the features, return its `parts` and its `rest`, as in `Layered`."""
        return None

    def gradient(self, rows: Array, outputs: Array) -> Array:
        """Return `(rows, inputs)`: the slope of each row's raw margin for the one of `outputs` in its place."""
        steps, rises = self.slope_step * np.eye(rows.shape[1], dtype=rows.dtype), []
        for row, at in zip(rows, outputs, strict=True):
            above, below = (self.raw_margin(self.inputs(moved)[:]) for moved in (row + steps, row - steps))
            rises.append((above - below)[:, at])
        return np.asarray(np.stack(rises) / (2 * self.slope_step))

    def shapley(
        self,
        rows: Encoded | Array,
        background: Background,
        output: Output,
        settings: ShapleySettings,
        seed: int,
        advance: Advance = unwatched,
    ) -> Attribution:
        points = Background(self.inputs(background.rows)[:], background.weights)
        return shapley_values(self.function(output), self.inputs(rows), points, self.owners, settings, seed, advance)

    def counted(self, output: Output) -> bool:
        """Tell whether the model holds what it needs of the sites' real rows to explain `output` against them."""
        return False

    def explain(
        self,
        rows: Encoded | Array,
        background: Background,
        output: Output,
        settings: ShapleySettings,
        seed: int,
        advance: Advance = unwatched,
    ) -> Attribution:
        """Return the values that all sites share. Unless they are `counted`, those are against the `background`."""
        return self.shapley(rows, background, output, settings, seed, advance)

    def against_rows(self, probes: Array, rows: Encoded, output: Output) -> Array | None:
        """Return the probes' exact values with any number of `rows` as the background, if the family has a way."""
        return None

    @torch.inference_mode()
    def margin(self, rows: Encoded | Array) -> Array:
        """Return float64 `(rows, outputs)`, after calibration."""
        margins = np.empty((len(rows), self.schema.target.outputs))
        for part in slices(len(rows), _ROWS_AT_ONCE):
            inputs = self.inputs(rows.among(part) if isinstance(rows, Encoded) else rows[part])
            for block in row_blocks(inputs):
                raw = self.raw_tensor_margin(hardware.tensor(inputs[block]))
                margins[part][block] = self._calibrated(raw).cpu().numpy()
        return margins

    def predict(self, rows: Encoded | Array) -> Array:
        return self.schema.target.predictions(self.margin(rows))

    def function(self, output: Output = "probability") -> Function:
        """Return the function of the `inputs` that is explained."""
        target = self.schema.target
        target.check_output(output)

        def linked(raw_margin: Function, output: Output) -> Function:
            return lambda given: target.link(self._calibrated(raw_margin(given)), output)

        if not (layers := self.layers()):
            return linked(self.raw_tensor_margin, output)
        parts, rest = layers
        log_odds = linked(rest, "log_odds") if target.classes and output == "probability" else None
        return Layered(linked(self.raw_tensor_margin, output), parts, linked(rest, output), log_odds)

    def _calibrated(self, margins: Tensor) -> Tensor:
        line = self.model.calibration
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

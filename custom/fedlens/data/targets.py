"""What a model predicts. A target owns its link, its loss and its metric sums, so training and scoring need no task.

A model's margins are `(rows, outputs)`: logits for classes, or the standardised value.
"""

import math
import operator
import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedlens import hardware
from fedlens.arrays import Array, Arrays
from fedlens.config import Section
from fedlens.data.features import Numeric
from fedlens.data.labels import nearly_equal
from fedlens.data.score_cells import ScoredRows
from fedlens.data.score_estimates import confusion_from, nearest_counts, products_from
from fedlens.data.score_sums import class_sums, logit, memberships, outcome_terms, value_sums
from fedlens.errors import FedlensError, quoted
from fedlens.reading import NO_OUTCOME, Table, label_key, positions
from fedlens.reading.cells import key

Task = Literal["binary", "multiclass", "regression"]
Output = Literal["probability", "log_odds", "margin"]
RULE = re.compile(r"(>=|<=|>|<)\s*([-+]?\d*\.?\d+(?:[eE][-+]?\d+)?)")

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_COARSE_EDGES = np.array([-3, -1.5, -0.5, 0, 0.5, 1.5, 3])  # log-odds above the threshold's
_COARSE_LIMIT = 3.0  # standard deviations of the target


class Target(Section):
    """`y` is a class's position, or a value in the user's units."""

    name: str
    task: Task
    classes: tuple[str, ...] = ()

    headline: ClassVar[tuple[str, ...]] = ("auroc", "accuracy")  # the metrics that a report opens with
    explainable: ClassVar[tuple[Output, ...]] = ("probability", "log_odds")
    prior: ClassVar[float] = 1.0  # the default weight decay, times the number of rows
    loss_scale: ClassVar[float] = 1.0  # so that one learning rate suits every loss

    @property
    def outputs(self) -> int:
        return 1

    @property
    def unit(self) -> float:
        """What divides an explained output to bring it near 1 in size."""
        return 1.0

    @abstractmethod
    def in_words(self, name: str, classes: Sequence[str]) -> str:
        """Return what is predicted, to follow "It predicts", from the words for the target and for its classes."""

    def output_name(self, output: Output, index: int, name: str, classes: Sequence[str]) -> str:
        return f"{output.replace('_', '-')} of {classes[index - self.outputs]}"

    @property
    def margin_output(self) -> Output:
        """The output that is the model's margin itself, up to its scale."""
        return self.explainable[-1]

    def check_output(self, output: str) -> None:
        if output not in self.explainable:
            others = f" It has {quoted(self.explainable)}." if self.classes else " Only a classifier has a choice."
            raise FedlensError(f"This model has no output '{output}'.{others}")

    def values(self, table: Table, lenient: bool = False) -> Array:
        """Return each row's `y`, or NaN where it is missing or no class."""
        labels = table.labels(self.name)
        found = positions(self.classes, labels.names)
        return labels.mapped(np.where(found < 0, np.nan, found), np.nan)

    @abstractmethod
    def link(self, margins: Tensor, output: Output) -> Tensor:
        """Return what is explained, `(rows, outputs)`: the positive class, every class, or the value."""

    def predictions(self, margins: Array) -> Array:
        """Return `(rows, classes)` probabilities, or `(rows,)` values in the user's units."""
        return self.link(torch.from_numpy(margins), "probability").numpy()

    @abstractmethod
    def losses(self, margins: Tensor, y: Tensor) -> Tensor:
        """Return each row's loss. `y` comes from `tensor`."""

    def tensor(self, y: Array) -> Tensor:
        return hardware.tensor(y.astype(np.float32))

    def derivatives(self, margins: Array, y: Array) -> tuple[Array, Array]:
        """Return the gradient and the curvature of each row's loss in each of its margins."""
        fitted = self.predictions(margins)[:, -self.outputs :]
        return fitted - memberships(y, self.outputs), fitted * (1 - fitted)

    def validation_sums(self, margins: Array, y: Array) -> dict[str, float]:
        loss = self.losses(hardware.tensor(margins).float(), self.tensor(y)).double().sum().item()
        return {"rows": len(y), "loss": loss} | self._right_answers(margins, y)

    def _right_answers(self, margins: Array, y: Array) -> dict[str, float]:
        return {"right": np.sum(self.predictions(margins).argmax(axis=1) == y)}

    def variance_terms(self, y: Array) -> list[Array]:
        """Return the coordinates of each row's outcome, and last their squared length."""
        return [*(y == number for number in range(len(self.classes))), np.ones(len(y))]

    def metric_sums(self, margins: Array, y: Array, threshold: float = 0.5, *, clipped: bool = True) -> Arrays:
        """At a site, values are `clipped` to the target's limits, so that no outlier shows in a sum."""
        return class_sums(margins, y, logit(threshold))

    def scored_rows(self, margins: Array, y: Array, threshold: float = 0.5) -> ScoredRows:
        return ScoredRows.of_classes(margins, y, logit(threshold))

    @abstractmethod
    def coarse_table(self, margins: Array, y: Array, threshold: float, weights: Array) -> Array:
        """Return a table that is small enough for privacy noise. A row moves it by at most its weight."""

    @abstractmethod
    def from_coarse(self, table: Array) -> Arrays:
        """Estimate metric sums from a noised table. Its leading axes are kept."""


class Binary(Target):
    """The positive class comes last. With `positive` set, other labels are negative.

    Those such as "unknown" are neither, nor are those that nearly equal a positive one, unless they are `negative`.
    """

    task: Literal["binary"] = "binary"
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    literal: bool = False  # `positive` is labels, even if it reads as a rule

    headline = ("auroc", "calibration_slope", "observed_expected")

    @property
    def is_rule(self) -> bool:
        return not self.literal and any(map(RULE.fullmatch, self.positive))

    def in_words(self, name: str, classes: Sequence[str]) -> str:
        return f"whether “{name}” is “{classes[1]}”"

    def values(self, table: Table, lenient: bool = False) -> Array:
        if not self.positive:
            return super().values(table)
        if not self.literal and (rule := RULE.fullmatch(self.positive[0])):
            numbers = table.numbers(self.name, lenient=lenient)
            return np.where(np.isnan(numbers), np.nan, _COMPARISONS[rule[1]](numbers, float(rule[2])))
        labels = table.labels(self.name)
        own_words = table.described(self.name).values  # a labelled file's, for a positive class given by its code
        positive = [*self.positive, *(own_words[code] for code in self.positive if code in own_words)]
        negative = [label for label in self.negative if label not in positive]
        y = np.array([np.nan if self._is_unclear(name) else 0.0 for name in labels.names])
        y[positions(positive, labels.names) >= 0] = 1
        y[np.isin(list(map(key, labels.names)), list(map(key, negative)))] = 0
        return labels.mapped(y, np.nan)

    def _is_unclear(self, label: str) -> bool:
        return label_key(label) in NO_OUTCOME or any(nearly_equal(label, positive) for positive in self.positive)

    def link(self, margins: Tensor, output: Output) -> Tensor:
        return margins if output == "log_odds" else margins.sigmoid()

    def predictions(self, margins: Array) -> Array:
        positive = super().predictions(margins)
        return np.hstack([1 - positive, positive])

    def losses(self, margins: Tensor, y: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(margins[:, 0], y, reduction="none")

    def coarse_table(self, margins: Array, y: Array, threshold: float, weights: Array) -> Array:
        bins = len(_COARSE_EDGES) + 1
        position = _COARSE_EDGES.searchsorted(margins[:, 0] - logit(threshold), "right")
        return np.bincount(y.astype(int) * bins + position, weights, 2 * bins).reshape(2, bins)

    def from_coarse(self, table: Array) -> Arrays:
        halves = table.reshape(*table.shape[:-2], 4, -1)  # the negatives below the threshold, above it, the positives
        confusion = confusion_from(halves.sum(axis=-1))
        scores = nearest_counts(halves, confusion.reshape(halves.shape[:-1]))
        return {"confusion": confusion, "scores": scores.reshape(table.shape)[..., None, :, :]}


class Multiclass(Target):
    """The margins are one score for each class. The difference of two is the log-odds between those classes."""

    task: Literal["multiclass"] = "multiclass"

    explainable = ("probability", "log_odds", "margin")

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def in_words(self, name: str, classes: Sequence[str]) -> str:
        return f"which of {len(classes)} classes “{name}” is"

    def link(self, margins: Tensor, output: Output) -> Tensor:
        if output == "margin":
            return margins
        if output == "probability":
            return margins.softmax(dim=1)
        own_class = torch.eye(self.outputs, dtype=torch.bool, device=margins.device)
        return margins - margins[:, None, :].masked_fill(own_class, -torch.inf).logsumexp(dim=2)

    def losses(self, margins: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(margins, y.long(), reduction="none")

    def coarse_table(self, margins: Array, y: Array, threshold: float, weights: Array) -> Array:
        return np.asarray(weights @ outcome_terms(margins, y) / math.sqrt(3))[None]

    def from_coarse(self, table: Array) -> Arrays:
        no_scores = np.zeros((*table.shape[:-2], self.outputs, 2, 1))
        return {"confusion": confusion_from(table[..., 0, :] * math.sqrt(3)), "scores": no_scores}


class Regression(Target):
    task: Literal["regression"] = "regression"
    numeric: Numeric

    headline = ("r2", "rmse")
    explainable = ("probability",)  # the default output, which here is the value
    prior = 0.3
    loss_scale = 0.125  # a squared error's curvature is eight times the greatest that a log loss has

    @property
    def unit(self) -> float:
        return self.numeric.scale

    def in_words(self, name: str, classes: Sequence[str]) -> str:
        return f"“{name}”"

    def output_name(self, output: Output, index: int, name: str, classes: Sequence[str]) -> str:
        return name

    def values(self, table: Table, lenient: bool = False) -> Array:
        return table.numbers(self.name, lenient=lenient)

    def link(self, margins: Tensor, output: Output) -> Tensor:
        return margins.double() * self.numeric.scale + self.numeric.centre

    def predictions(self, margins: Array) -> Array:
        return super().predictions(margins)[:, 0]

    def losses(self, margins: Tensor, y: Tensor) -> Tensor:
        return functional.mse_loss(margins[:, 0], y, reduction="none")

    def tensor(self, y: Array) -> Tensor:
        return super().tensor(self.numeric.standardise(y))

    def derivatives(self, margins: Array, y: Array) -> tuple[Array, Array]:
        """They are those of half the squared error."""
        return margins - self.numeric.standardise(y)[:, None], np.ones_like(margins)

    def _right_answers(self, margins: Array, y: Array) -> dict[str, float]:
        return {}

    def variance_terms(self, y: Array) -> list[Array]:
        standard = self.numeric.within_range(y)
        return [standard, standard**2]

    def metric_sums(self, margins: Array, y: Array, threshold: float = 0.5, *, clipped: bool = True) -> Arrays:
        standard = self.numeric.standardise(y) if clipped else (y - self.numeric.centre) / self.numeric.scale
        return value_sums(margins[:, 0], standard)

    def scored_rows(self, margins: Array, y: Array, threshold: float = 0.5) -> ScoredRows:
        return ScoredRows.of_values(margins[:, 0], self.numeric.standardise(y))

    def coarse_table(self, margins: Array, y: Array, threshold: float, weights: Array) -> Array:
        y = np.clip(self.numeric.standardise(y) / _COARSE_LIMIT, -1, 1)
        error = np.minimum(np.abs(np.nan_to_num(y - margins[:, 0] / _COARSE_LIMIT)), 1)
        return np.asarray(np.stack([np.ones_like(y), y, y**2, error**2, error]) @ weights / math.sqrt(5))[None]

    def from_coarse(self, table: Array) -> Arrays:
        factors = math.sqrt(5) * _COARSE_LIMIT ** np.array([0, 1, 2, 2, 1])
        return {"products": products_from(table[..., 0, :] * factors)}


AnyTarget = Annotated[Binary | Multiclass | Regression, Field(discriminator="task")]

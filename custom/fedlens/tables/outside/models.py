"""The families of outside models. They read a table's cells as their own library would, with nothing clipped."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from fedlens import hardware
from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data import Categorical, Encoded, Output, Schema
from fedlens.data.features import OTHER
from fedlens.data.targets import Regression
from fedlens.errors import Refusal
from fedlens.explain.forest import MISSING
from fedlens.learning import OwnNetwork
from fedlens.reading import Table, positions
from fedlens.reading.cells import spelling
from fedlens.tables.models.model import Predictor, TableModel
from fedlens.tables.trees.cells import LARGEST
from fedlens.tables.trees.model import Trees, TreesPredictor

_LEAST_PROBABILITY = 1e-9


class Column(Section):
    """One of a model's inputs. A `code` is a category that the file holds as its number."""

    name: str
    kind: Literal["number", "code", "label"] = "number"
    labels: tuple[str, ...] = ()  # by code, if the model knows them


def _numbers(table: Table, name: str) -> Array:
    values = np.clip(table.numbers(name, flag=True), -LARGEST, LARGEST)
    return np.where(np.isnan(values), MISSING, values)


def _label_places(table: Table, name: str, known: Sequence[str]) -> Array:
    """Return each row's place among the `known` labels, or -1.

    A label's own spelling comes first, since a model may tell A from a, or know NA as a category.
    """
    cells, distinct = pd.factorize(table.column(name))
    spelled = {spelling(label, as_code=True): at for at, label in enumerate(known) if label.strip()}
    exact = np.array([*(spelled.get(spelling(cell, as_code=True), -1) for cell in distinct), -1])[cells]
    labels = table.labels(name)
    return np.where(exact < 0, labels.mapped(positions(known, labels.names), -1), exact)


def _replace_rare(table: Table, name: str, label: str | None) -> None:
    """The label of a synthetic row's rare category is none that a model knows."""
    if (rare := table.column(name).eq(OTHER)).any():
        table.frame[table.resolve(name)] = table.column(name).mask(rare, label)


def _standardised(schema: Schema, values: Array) -> Array:
    target = schema.target
    return (values - target.numeric.centre) / target.unit if isinstance(target, Regression) else values


class OutsideTrees(Trees):
    """Its `columns` are in the order of the schema's features."""

    family: str = "outside trees"
    library: Literal["XGBoost", "LightGBM", "scikit-learn"]
    columns: tuple[Column, ...]
    exponential: bool = False  # the trees add up to the logarithm of the prediction

    from_outside = True

    @property
    def in_words(self) -> str:
        return f"A model from {self.library}"

    def cells(self, schema: Schema, table: Table) -> Array:
        """A category that the model does not know counts as missing, as in LightGBM."""
        cells = np.empty((len(table), len(self.columns)))
        for at, (column, feature) in enumerate(zip(self.columns, schema.features, strict=True)):
            if isinstance(feature, Categorical) and OTHER not in column.labels:
                _replace_rare(table, column.name, None)
            if column.kind == "label":
                codes = _label_places(table, column.name, column.labels)
                cells[:, at] = np.where(codes < 0, MISSING, codes)
            else:
                cells[:, at] = _numbers(table, column.name)
                if self.library != "LightGBM":
                    filled = cells[:, at] != MISSING
                    cells[filled, at] = cells[filled, at].astype(np.float32)
        return cells

    def predictor(self, schema: Schema, own: OwnNetwork | None = None) -> TreesPredictor:
        return (_ExponentialPredictor if self.exponential else TreesPredictor)(schema, self)


class _ExponentialPredictor(TreesPredictor):
    def raw_margin(self, rows: Array) -> Array:
        return np.asarray(np.exp(super().raw_margin(rows)))

    def adds_up(self, output: Output) -> bool:
        return False


class GraphInput(Section):
    name: str
    type: str  # numpy's name for it
    features: tuple[int, ...]  # the schema's features that fill its columns
    flat: bool = False  # it has no axis for columns


class Graph(TableModel):
    """An ONNX model, whose bytes are its weights `graph`. Its `columns` are in the order of the schema's features."""

    family: str = "onnx"
    columns: tuple[Column, ...]
    feeds: tuple[GraphInput, ...]
    output: str
    classes: tuple[int, ...] = ()  # the place of each of the target's classes among the graph's probabilities
    words: tuple[str, ...] = ()  # the categories that the graph lists, of all its columns

    from_outside = True

    @property
    def blank(self) -> str:
        """What the graph takes a missing label for."""
        return next((word for word in ("nan", "None") if word in self.words), "")

    @property
    def in_words(self) -> str:
        return "An ONNX model"

    def predictor(self, schema: Schema, own: OwnNetwork | None = None) -> "GraphPredictor":
        return GraphPredictor(schema, self)


def open_graph(content: bytes) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise Refusal("no_extra", "validate") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = hardware.threads(), 4  # its log would quote cells
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


@dataclass(frozen=True)
class GraphPredictor(Predictor):
    """A label's cell is its place in `_labels`, which grows as labels are met."""

    model: Graph
    _labels: dict[str, int] = field(default_factory=dict)

    slope_step = 1.01  # a graph may hold trees, and categories

    @cached_property
    def _session(self) -> Any:
        return open_graph(self.model.weights["graph"].tobytes())

    @property
    def owners(self) -> Array:
        return np.arange(len(self.schema.features))

    def inputs(self, rows: Encoded | Array) -> Array:
        """A graph may fail at a blank, so the first category stands in for a synthetic row's rare one."""
        table = self.schema.as_read(rows)
        cells = np.empty((len(rows), len(self.model.columns)))
        for at, (column, feature) in enumerate(zip(self.model.columns, self.schema.features, strict=True)):
            if isinstance(feature, Categorical):
                _replace_rare(table, column.name, next(iter(feature.categories), None))
            if column.kind == "label":
                cells[:, at] = self._label_cells(table, column.name)
            else:
                cells[:, at] = _numbers(table, column.name)
        return cells

    def _label_cells(self, table: Table, name: str) -> Array:
        labels, places = table.labels(name), _label_places(table, name, self.model.words)
        as_read = labels.mapped(np.array(list(map(self._code, labels.names)), int), self._code(self.model.blank))
        return np.where(places < 0, as_read, np.array([*map(self._code, self.model.words), -1])[places])

    def _code(self, label: str) -> int:
        return self._labels.setdefault(label, len(self._labels))

    def raw_margin(self, rows: Array) -> Array:
        feeds = {feed.name: self._fed(feed, rows[:, feed.features]) for feed in self.model.feeds}
        session = self._session
        try:
            (found,) = session.run([self.model.output], feeds)
        except Exception as error:  # onnxruntime's own errors share no base class
            raise Refusal("model_failed", detail=f"The ONNX model failed on these rows: {error}") from None
        found = np.asarray(found, np.float64).reshape(len(rows), -1)
        if not np.isfinite(found).all():
            raise Refusal("model_failed", detail="The ONNX model gives no number for some rows. Do they have blanks?")
        if not self.model.classes:
            return _standardised(self.schema, found)
        if found.min() < -1e-4 or found.max() > 1 + 1e-4 or (found.shape[1] > 1 and np.ptp(found.sum(axis=1)) > 1e-3):
            raise Refusal("model_failed", detail="The ONNX model gives scores that are no probabilities.")
        found = np.hstack([1 - found, found]) if found.shape[1] == 1 else found
        logs = np.log(np.maximum(found[:, self.model.classes], _LEAST_PROBABILITY))
        return logs if self.schema.target.outputs > 1 else logs[:, 1:] - logs[:, :1]

    def _fed(self, feed: GraphInput, cells: Array) -> Array:
        if feed.type == "object":
            values = np.array(list(self._labels), object)[cells.astype(int)]
        elif np.dtype(feed.type).kind == "f":
            values = np.where(cells == MISSING, np.nan, cells).astype(feed.type)
        elif (wrong := ((cells == MISSING) | (cells % 1 != 0)).any(axis=0)).any():
            name = self.model.columns[feed.features[wrong.argmax()]].name
            raise Refusal("not_whole", name)
        else:
            values = cells.astype(feed.type)
        return values[:, 0] if feed.flat else np.ascontiguousarray(values)

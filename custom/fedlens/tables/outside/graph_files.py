"""Reading an ONNX graph: its inputs, its one output of scores, and the labels that it lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedlens.data.targets import Task
from fedlens.errors import FedlensError
from fedlens.tables.outside.models import Column, GraphInput, open_graph

_TENSORS = {"float": "float32", "double": "float64", "int64": "int64", "int32": "int32", "bool": "bool"}


@dataclass(frozen=True)
class GraphFile:
    task: Task | None  # None where only the data can tell a probability from a value
    columns: Sequence[Column]
    content: bytes
    feeds: Sequence[GraphInput]
    output: str
    width: int  # of that output
    labels: Sequence[str]  # of its classes, if it names them
    words: Sequence[str]  # the categories that it lists


def read_onnx(content: bytes) -> GraphFile:
    import onnx

    model = onnx.load_model_from_string(content)
    if any(tensor.external_data for tensor in _tensors(model)):
        raise FedlensError("its weights are in other files. Save it as one file.")
    words, labels = list[str](), list[str]()
    for node in list(model.graph.node):
        for attribute in node.attribute:
            words += [text.decode() for text in attribute.strings] if attribute.name == "cats_strings" else []
            if attribute.name.startswith("classlabels_"):
                labels = [text.decode() for text in attribute.strings] or list(map(str, attribute.ints))
        if node.op_type == "ZipMap":  # it makes a dictionary of each row's probabilities, which is slow
            model.graph.node.remove(node)
            model.graph.node.append(onnx.helper.make_node("Identity", node.input, node.output))
            for output in (one for one in model.graph.output if one.name in node.output):
                output.CopyFrom(
                    onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, [None, len(labels)])
                )
    session = open_graph(content := model.SerializeToString())
    scores = [one for one in session.get_outputs() if one.type in ("tensor(float)", "tensor(double)")]
    if len(scores) != 1:
        raise FedlensError("it must have one output of probabilities or of values.")
    width = len(labels) or (scores[0].shape[1] if len(scores[0].shape) > 1 else 1)
    task: Task | None = None if width == 1 else "binary" if width == 2 else "multiclass"
    columns, feeds = _graph_inputs(session.get_inputs())
    return GraphFile(task, columns, content, feeds, scores[0].name, int(width), labels, list(dict.fromkeys(words)))


def _tensors(message: Any) -> list[Any]:
    """Return every tensor anywhere in a protobuf message."""
    found = [message] if hasattr(message, "external_data") else []
    for described, value in message.ListFields():
        if described.message_type:
            found += [one for inner in ([value] if hasattr(value, "ListFields") else value) for one in _tensors(inner)]
    return found


def _graph_inputs(inputs: Sequence[Any]) -> tuple[list[Column], list[GraphInput]]:
    """An input of one column gives that column its name."""
    columns, feeds = list[Column](), []
    for one in inputs:
        kind = one.type.removeprefix("tensor(").removesuffix(")")
        width = one.shape[1] if len(one.shape) == 2 else 1
        if kind not in (*_TENSORS, "string") or len(one.shape) not in (1, 2) or not isinstance(width, int):
            raise FedlensError(f"its input '{one.name}' is no table of numbers or text with a fixed number of columns.")
        if isinstance(one.shape[0], int):
            raise FedlensError(f"its input '{one.name}' takes a fixed number of rows. Export it with None for those.")
        places = tuple(range(len(columns), len(columns) + width))
        feeds.append(
            GraphInput(name=one.name, type=_TENSORS.get(kind, "object"), features=places, flat=len(one.shape) == 1)
        )
        name = one.name if width == 1 else ""
        columns += [Column(name=name, kind="label" if kind == "string" else "number")] * width
    return columns, feeds

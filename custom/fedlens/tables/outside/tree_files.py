"""Reading the trees of XGBoost and LightGBM, through treelite."""

import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedlens.data.targets import Task
from fedlens.errors import FedlensError
from fedlens.explain.forest import Forest, Node, forest_of, in_layers
from fedlens.tables.outside.models import Column

_LAYERS = 6, 9, 12  # features on a path


@dataclass(frozen=True)
class TreesFile:
    library: Literal["XGBoost", "LightGBM", "scikit-learn"]
    task: Task
    columns: Sequence[Column]  # their names are empty if the file has none
    forest: Forest
    exponential: bool = False
    # LightGBM lists pandas' categories in the order of their columns, and does not say which those are.
    label_lists: Sequence[Sequence[str]] = ()
    highest_codes: Sequence[float] = ()  # by column, or infinity if its values are no codes


def read_xgboost(content: bytes) -> TreesFile:
    """treelite refuses a file that names its categories, so the names are taken out first."""
    import treelite
    import ubjson

    is_text = re.match(rb'\s*\{\s*"', content)
    document = json.loads(content) if is_text else ubjson.loadb(content, no_bytes=True)
    learner = document["learner"]
    if (booster := learner["gradient_booster"])["name"] == "gblinear":
        raise FedlensError("it is XGBoost's linear booster, and only its trees can be read.")
    trees = booster.get("gbtree", booster)["model"]
    encoders = trees.pop("cats", {}).get("enc", [])
    count = int(learner["learner_model_param"]["num_feature"])
    names = learner.get("feature_names") or [""] * count
    types = learner.get("feature_types") or [""] * count
    columns = [
        _column(name, kind == "c", _xgboost_labels(encoders[at]) if encoders else [])
        for at, (name, kind) in enumerate(zip(names, types, strict=True))
    ]
    attributes, kept = learner.get("attributes", {}), None
    if "scikit_learn" in attributes and "best_iteration" in attributes:  # its predict stops there, unlike a Booster's
        kept = trees["iteration_indptr"][int(attributes["best_iteration"]) + 1]
    loaded = treelite.frontend.from_xgboost_json(json.dumps(document, default=float))
    return _trees("XGBoost", loaded, columns, kept)


def _xgboost_labels(encoder: dict[str, Any]) -> list[object]:
    if "offsets" not in encoder:
        return list(encoder["values"])
    text = np.array(encoder["values"], np.int64).astype(np.uint8).tobytes()
    ends = encoder["offsets"]
    if not text.isascii():
        raise FedlensError("XGBoost has stored categories with accents wrongly. Train it on codes or plain labels.")
    return [text[start:end].decode() for start, end in pairwise(ends)]


def read_lightgbm(content: bytes) -> TreesFile:
    import treelite

    text = content.decode().replace("\r\n", "\n")

    def line(start: str) -> str:
        return "".join(re.findall(rf"(?m)^{re.escape(start)}(.*)", text)[:1])

    if "\nend of trees" not in text:
        raise FedlensError("the file is cut short. Copy it anew.")
    for sign, form in {"\nis_linear=1": "linear_tree", "[zero_as_missing: 1]": "zero_as_missing"}.items():
        if sign in text:
            raise FedlensError(f"LightGBM's {form} is not supported.")
    if "sqrt" in line("objective="):
        raise FedlensError("LightGBM's reg_sqrt is not supported.")
    names, ranges = line("feature_names=").split(" "), line("feature_infos=").split(" ")
    declared = set(map(int, re.findall(r"(?<![\w:])\d+", line("[categorical_feature: "))))
    coded = [at for at, span in enumerate(ranges) if span[0] != "[" and (span != "none" or at in declared)]
    lists = [list(map(str, labels)) for labels in json.loads(line("pandas_categorical:") or "null") or ()]
    names = [""] * len(names) if names == [f"Column_{at}" for at in range(len(names))] else names
    columns = [_column(name, at in coded, []) for at, name in enumerate(names)]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "model.txt").write_text(text, "utf-8")
        trees = _trees("LightGBM", treelite.frontend.load_lightgbm_model(path), columns, None)
    return replace(trees, label_lists=lists, highest_codes=list(map(_highest_code, ranges)))


def _highest_code(span: str) -> float:
    """`span` is a column's range as [LOW:HIGH], its codes with colons between, or none if it was constant."""
    ends = [float(end) for end in span.strip("[]").split(":") if end != "none"]
    are_codes = all(end.is_integer() and end >= -1 for end in ends)
    return max(ends, default=0) if are_codes else np.inf


def _column(name: str, categorical: bool, labels: Sequence[object]) -> Column:
    if not categorical:
        return Column(name=name)
    return Column(name=name, kind="label" if labels else "code", labels=tuple(map(str, labels)))


def _trees(library: Literal["XGBoost", "LightGBM"], loaded: Any, columns: list[Column], kept: int | None) -> TreesFile:
    model = json.loads(loaded.dump_as_json(pretty_print=False))
    if model["num_feature"] != len(columns):
        raise FedlensError("its list of columns has been changed. Save it anew.")
    link, classes = model["postprocessor"], model["num_class"][0]
    links = ("softmax", "max_index") if classes > 1 else ("identity", "sigmoid", "exponential")
    if link not in links or model["task_type"] == "kLearningToRank":
        raise FedlensError("its objective is no regression, logistic or softmax one, and only those are supported.")
    if model["num_target"] > 1 or model["leaf_vector_shape"] != [1, 1]:
        raise FedlensError("its trees predict several targets at once, which is not supported.")
    task: Task = "binary" if link == "sigmoid" or model["task_type"] == "kBinaryClf" else "regression"
    slope = model["sigmoid_alpha"] if link == "sigmoid" else 1.0
    trees = model["trees"][:kept]
    scale = slope * (classes / len(trees) if model["average_tree_output"] else 1)
    layers = [
        (output, layer, len(layer) - 1)
        for output, tree in zip(model["class_id"], trees, strict=False)
        for layer in in_layers([_node(node, library, scale) for node in tree["nodes"]], _LAYERS)
    ]
    forest = forest_of(slope * np.array(model["base_scores"]), layers)
    return TreesFile(library, "multiclass" if classes > 1 else task, columns, forest, exponential=link == "exponential")


def _node(node: dict[str, Any], library: str, scale: float) -> Node:
    rows = node.get("data_count") or node.get("sum_hess", 0)
    if "leaf_value" in node:
        return Node(value=scale * node["leaf_value"], rows=rows)
    feature = node["split_feature_id"]
    children = (node["left_child"], node["right_child"])
    left = node["default_left"]
    if "category_list" in node:
        members = np.isin(np.arange(max(node["category_list"], default=0) + 1), node["category_list"]).tolist()
        if node["category_list_right_child"]:
            children, left = children[::-1], not left
        return Node(rows=rows, feature=feature, children=children, members=members, missing_left=left)
    threshold = float(np.float32(node["threshold"])) if library == "XGBoost" else node["threshold"]
    threshold = np.nextafter(threshold, np.inf) if node["comparison_op"] == "<=" else threshold
    return Node(rows=rows, feature=feature, children=children, threshold=threshold, missing_left=left)

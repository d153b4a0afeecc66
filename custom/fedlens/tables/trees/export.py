"""Trees in XGBoost's JSON format, and rows as XGBoost then takes them."""

import json
import re
from typing import Any

import numpy as np
import pandas as pd

from fedlens.data import Categorical, Schema
from fedlens.data.targets import Regression
from fedlens.explain.forest import MISSING, Forest
from fedlens.reading import Table
from fedlens.tables.trees.cells import named_levels, table_cells
from fedlens.tables.trees.model import Trees

XGBOOST_FILE = "xgboost.json"
_OBJECTIVES = {"binary": "binary:logistic", "multiclass": "multi:softprob", "regression": "reg:squarederror"}
_NO_PARENT = 2**31 - 1


def _names(schema: Schema) -> list[str]:
    """XGBoost refuses square brackets and < in a name."""
    names = [re.sub(r"[\[\]<]", "_", name) for name in schema.names]
    return [f"{name} {at + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)]


def _labels(feature: Categorical) -> list[str]:
    """XGBoost 3.2 takes a label's length in letters for its length in bytes, so labels are escaped to ASCII."""
    return [level.encode("unicode_escape").decode() for level in named_levels(feature)]


def xgboost_rows(schema: Schema, table: Table) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    for name, feature, cells in zip(_names(schema), schema.features, table_cells(schema, table).T, strict=True):
        if isinstance(feature, Categorical):
            codes = np.where(cells == MISSING, -1, cells).astype(int)
            columns[name] = pd.Categorical.from_codes(codes, pd.Index(_labels(feature)))
        else:
            columns[name] = np.where(cells == MISSING, np.nan, cells)
    return pd.DataFrame(columns)


def xgboost_json(schema: Schema, model: Trees) -> bytes:
    """The calibration and the target's units go into the leaves and the base score."""
    forest = model.forest
    target = schema.target
    slope, shift = model.calibration or (1.0, 0.0)
    base = slope * forest.base + shift
    if isinstance(target, Regression):
        base = base * target.unit + target.numeric.centre
    elif target.outputs == 1:
        base = 1 / (1 + np.exp(-base))
    forest = forest._replace(value=forest.value * slope * target.unit)
    count, features = len(forest.outputs), str(len(schema.features))
    classes = str(target.outputs if target.outputs > 1 else 0)
    parameters = {"softmax_multiclass_param": {"num_class": classes}, "reg_loss_param": {"scale_pos_weight": "1"}}
    booster = {
        "cats": _categories(schema),
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(count)},
        "iteration_indptr": list(range(0, count + 1, target.outputs)),
        "tree_info": forest.outputs.tolist(),
        "trees": [_tree(forest, number, features) for number in range(count)],
    }
    learner = {
        "attributes": {},
        "feature_names": _names(schema),
        "feature_types": ["c" if isinstance(feature, Categorical) else "float" for feature in schema.features],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {
            "base_score": json.dumps(base.tolist(), separators=(",", ":")),
            "boost_from_average": "0",
            "num_class": classes,
            "num_feature": features,
            "num_target": "1",
        },
        "objective": {"name": _OBJECTIVES[target.task], **parameters},
    }
    return json.dumps({"learner": learner, "version": [3, 1, 0]}, separators=(",", ":"), ensure_ascii=False).encode()


def _categories(schema: Schema) -> dict[str, Any]:
    """Return the categories' labels, by which XGBoost recodes a DataFrame that has them in another order."""
    labels = [
        [level.encode() for level in _labels(feature)] if isinstance(feature, Categorical) else []
        for feature in schema.features
    ]
    if not any(labels):
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    text = [np.frombuffer(b"".join(own), np.int8) for own in labels]
    return {
        "enc": [
            {"offsets": np.cumsum([0, *map(len, own)]).tolist() if own else [], "values": content.tolist()}
            for own, content in zip(labels, text, strict=True)
        ],
        "feature_segments": np.cumsum([0, *map(len, labels)]).tolist(),
        "sorted_idx": [at for own in labels for at in sorted(range(len(own)), key=own.__getitem__)],
    }


def _tree(forest: Forest, number: int, features: str) -> dict[str, Any]:
    """XGBoost expects a right child just after the left one, and lists the categories that go right."""
    order = [int(forest.roots[number])]
    parents, lefts = [_NO_PARENT], []
    for place, node in enumerate(order):
        lefts.append(len(order) if forest.feature[node] >= 0 else -1)
        if forest.feature[node] >= 0:
            order += [node + 1, node + int(forest.right[node])]
            parents += [place, place]
    nodes, left = np.array(order), np.array(lefts)
    by_category = forest.table[nodes] >= 0
    tables = (forest.members[forest.table[node] :][: int(forest.threshold[node])] for node in nodes[by_category])
    going_right = [np.flatnonzero(~table).tolist() or [len(table)] for table in tables]  # it refuses an empty list
    return {
        "id": number,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": features,
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
        "parents": parents,
        "left_children": lefts,
        "right_children": np.where(left < 0, -1, left + 1).tolist(),
        "split_indices": np.maximum(forest.feature[nodes], 0).tolist(),
        "split_type": by_category.astype(int).tolist(),
        "split_conditions": np.where(left < 0, forest.value[nodes], forest.threshold[nodes]).tolist(),
        "default_left": forest.missing_left[nodes].astype(int).tolist(),
        "base_weights": forest.value[nodes].tolist(),
        "loss_changes": [0.0] * len(nodes),
        "sum_hessian": forest.rows[nodes].tolist(),
        "categories": [code for codes in going_right for code in codes],
        "categories_nodes": np.flatnonzero(by_category).tolist(),
        "categories_segments": np.cumsum([0, *map(len, going_right)])[:-1].tolist(),
        "categories_sizes": list(map(len, going_right)),
    }

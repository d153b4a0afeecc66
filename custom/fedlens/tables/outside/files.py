"""Reading a model's file. Nothing in it is run as code, and a pickle is never opened."""

import re
from collections.abc import Callable
from pathlib import Path

from fedlens.errors import FedlensError, Refusal
from fedlens.tables.outside.graph_files import GraphFile, read_onnx
from fedlens.tables.outside.tree_files import TreesFile, read_lightgbm, read_xgboost

MAX_BYTES = 256 << 20
_PICKLES = (".pkl", ".pickle", ".joblib", ".sav", ".pt", ".pth")
_FORMS = "Save it with XGBoost's save_model as .json or .ubj, with LightGBM's save_model, or as ONNX (skl2onnx)."


def read_model(path: Path) -> TreesFile | GraphFile:
    if path.stat().st_size > MAX_BYTES:
        raise FedlensError(f"The model {path.name} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    if path.suffix.lower() in _PICKLES or re.match(rb"\x80[\x02-\x05]", content):
        raise FedlensError(f"{path.name} is a pickle, which could run any code at every site. {_FORMS}")
    reader: Callable[[bytes], TreesFile | GraphFile] = read_onnx
    if re.match(rb"tree\r?\n", content):
        reader = read_lightgbm
    elif content.lstrip().startswith(b"{"):
        reader = read_xgboost
    try:
        return reader(content)
    except (ImportError, Refusal):
        raise FedlensError(f"Reading {path.name} needs an extra: pip install 'fedlens[validate]'") from None
    except FedlensError as error:
        raise FedlensError(f"Cannot use the model {path.name}: {error}") from None
    except Exception:  # the libraries' errors share no base class, and their texts are stack traces
        raise FedlensError(f"{path.name} is damaged, or is no model that fedlens can read. {_FORMS}") from None

"""The jobs. Importing this package registers every step that a site will run."""

from os import PathLike
from pathlib import Path
from typing import Any

from fedlens.errors import FedlensError, suggestion
from fedlens.learning import OwnNetwork
from fedlens.methods import (
    ears_xtsk,
    fedshap_fcm,
    fedshap_gan,
    fedshap_linear,
    fedshap_trees,
    fedxai_dp,
    fraud_fedavg,
    validate_model,
)
from fedlens.methods.base import AnyResult, Method
from fedlens.results.folder import read_result

METHODS: dict[str, Method[Any]] = {
    module.METHOD.name: module.METHOD
    for module in (
        fedshap_fcm,
        fedshap_linear,
        fedshap_trees,
        fedshap_gan,
        fedxai_dp,
        ears_xtsk,
        fraud_fedavg,
        validate_model,
    )
}

DEMOS = {name: method.demo.write for name, method in METHODS.items()}


def method_named(name: str) -> Method[Any]:
    if name not in METHODS:
        raise FedlensError(f"There is no job '{name}'.{suggestion(name, METHODS)} The jobs are {', '.join(METHODS)}.")
    return METHODS[name]


def load_result(folder: str | PathLike[str], network: OwnNetwork | None = None) -> AnyResult:
    summary, files = read_result(Path(folder))
    return method_named(summary["job"]).result(summary, files, network)

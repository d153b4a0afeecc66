"""Federated explainable AI on NVFLARE."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedlens.errors import FedlensError

if TYPE_CHECKING:
    from os import PathLike

    from fedlens.learning.networks import OwnNetwork
    from fedlens.methods.tables.result import TableResult

__version__ = "0.1.0"
__all__ = ["FedlensError", "__version__", "load"]


def load(folder: str | PathLike[str], network: OwnNetwork | None = None) -> TableResult:
    """Open a result folder. A job that trained the user's own network needs that `network` handed in."""
    from fedlens.methods import load_result

    result: TableResult = load_result(folder, network)
    return result

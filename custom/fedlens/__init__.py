"""Federated explainable AI on NVFLARE."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedlens.errors import FedlensError

if TYPE_CHECKING:
    from os import PathLike

    from fedlens.learning.networks import OwnNetwork
    from fedlens.methods.base import AnyResult

__version__ = "0.3.0"
__all__ = ["FedlensError", "__version__", "load", "use_device"]


def load(folder: str | PathLike[str], network: OwnNetwork | None = None) -> AnyResult:
    """Open a result folder as its job's own kind of result. One that trained the user's own `network` needs it."""
    from fedlens.methods import load_result

    return load_result(folder, network)


def use_device(name: str) -> None:
    """Choose `cpu`, `cuda` or `cuda:N` for this process, before it loads a result. The default is `auto`."""
    from fedlens import devices

    devices.choose(name)

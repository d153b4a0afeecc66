"""The network that a user names on their own command line. No site ever imports one this way."""

import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from fedlens.errors import FedlensError
from fedlens.learning import OwnNetwork
from fedlens.learning.networks import seed_own_network


def import_network(name: str | None, code: Sequence[Path]) -> OwnNetwork | None:
    for path in code:
        if not path.is_file():
            raise FedlensError(f"There is no file {path}.")
        sys.path.append(str(path.resolve().parent))
    if name is None:
        return None
    seed_own_network()
    try:
        network: OwnNetwork = pkgutil.resolve_name(name)()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise FedlensError(f"Cannot build the network {name}: {error}. Give its file with --code.") from None
    return network

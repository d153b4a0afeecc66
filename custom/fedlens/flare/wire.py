"""How fedlens messages ride in NVFLARE's Shareables."""

from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.shareable import Shareable

from fedlens.arrays import pack, unpack
from fedlens.federation.gate import Message

READY, TRAIN, EXCHANGE = "ready", "train", "exchange"
TASKS = (READY, TRAIN, EXCHANGE)
PING_TOPIC = "fedlens.ping"
NETWORK_ID = "network"
_KEY = "fedlens"


def wrap(message: Message) -> Shareable:
    """A training request shows its weights as a DXO, so that data filters act on them. All else is packed."""
    if not message.get("update"):
        return Shareable({_KEY: pack(message)})
    model = dict(message["arguments"]["model"])
    weights = {name: value.copy() for name, value in model.pop("weights").items()}
    shareable = DXO(DataKind.WEIGHTS, weights).to_shareable()
    shareable.set_header(_KEY, pack(message | {"arguments": message["arguments"] | {"model": model}}))
    return shareable


def unwrap(shareable: Shareable) -> Message:
    message: Message = unpack(shareable.get(_KEY) or shareable.get_header(_KEY))
    if message.get("update"):
        message["arguments"]["model"]["weights"] = from_shareable(shareable).data
    return message

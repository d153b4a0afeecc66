"""The server's side of one exchange: replies checked, keys agreed, masked answers added up and opened."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Protocol

import numpy as np

from fedlens.arrays import Array, Arrays, size_of
from fedlens.errors import FedlensError, SiteFailure, SitesLost
from fedlens.federation.gate import Message
from fedlens.privacy import ring
from fedlens.privacy.masks import unmask

Means = dict[str, Arrays]
"""The sites' updates, averaged under each weighting."""


class Transport(Protocol):
    def exchange(self, sites: Sequence[str], message: Message) -> dict[str, Message]:
        """Send `message` to `sites` and return their replies, or raise `SitesLost`. An error reply ends the wait."""

    def filter_means(self, means: Means) -> Means:
        """Apply the server's own result filters, which see nothing but these totals."""


MAX_MESSAGE = 1 << 30


def ask(transport: Transport, sites: Sequence[str], message: Message) -> dict[str, Message]:
    # A weight of four bytes comes back as eight, or as sixteen under two weightings.
    if (size := size_of(message) * (4 if message.get("update") else 1)) > MAX_MESSAGE:
        raise FedlensError(
            f"Step '{message['step']}' needs a message of {size / 2**30:.1f} GiB, and the limit is 1 GiB. Use a "
            "smaller network, background or catalogue."
        )
    replies = transport.exchange(sites, message)
    for site in sorted(replies):
        if "error" in replies[site]:
            raise SiteFailure(site, replies[site]["error"], replies[site]["subject"])
    return {site: replies[site] for site in sites}


class Summer:
    def __init__(self, transport: Transport, masked: bool) -> None:
        self._transport, self.masked = transport, masked
        self._keyed_for: list[str] = []
        self._ticket = 0

    def total(self, sites: list[str], message: Message, numbers: ring.Ring) -> tuple[Arrays, dict[str, Arrays]]:
        """Return the total and, if the replies are not masked, what each of several sites sent."""
        if self.masked and sites != self._keyed_for:
            self._agree_keys(sites)
        self._ticket += 1
        replies = ask(self._transport, sites, message | {"ticket": self._ticket})
        shape = replies[sites[0]]["shape"]
        for site, reply in replies.items():
            if list(reply["shape"].items()) != list(shape.items()):
                raise FedlensError(f"Sites '{sites[0]}' and '{site}' differ in the shape of step '{message['step']}'.")
        total = reduce(ring.add, (reply["sum"] for reply in replies.values()))

        def decoded(encoded: Array) -> Arrays:
            parts = np.split(numbers.decode(encoded), np.cumsum([math.prod(axes) for axes in shape.values()])[:-1])
            return {name: part.reshape(axes) for (name, axes), part in zip(shape.items(), parts, strict=True)}

        if self.masked:
            return decoded(unmask(total, self._seeds(sites))), {}
        return decoded(total), {site: decoded(reply["sum"]) for site, reply in replies.items() if len(sites) > 1}

    def _agree_keys(self, sites: list[str]) -> None:
        self._keyed_for = []
        keys = {site: reply["key"] for site, reply in ask(self._transport, sites, {"op": "keys"}).items()}
        wrapped = ask(self._transport, sites[:1], {"op": "deal", "keys": keys})[sites[0]]["wrapped"]
        ask(self._transport, sites, {"op": "join", "keys": keys, "wrapped": wrapped})
        self._keyed_for = list(sites)

    def _seeds(self, sites: list[str]) -> list[bytes]:
        """Any one site opens a complete round, so the round counts even if some have died since replying."""
        message = {"op": "unmask", "ticket": self._ticket, "arrived": sites}
        for site in sites:
            try:
                return list(ask(self._transport, [site], message)[site]["seeds"])
            except SitesLost:
                continue
        raise SitesLost(sites, "none answered")

"""What a Federation needs from the outside: a way to reach the sites."""

from collections.abc import Sequence
from typing import Protocol

from fedlens.arrays import Arrays
from fedlens.federation.gate import Message

Means = dict[str, Arrays]
"""The sites' updates, averaged under each weighting."""


class Transport(Protocol):
    def exchange(self, sites: Sequence[str], message: Message) -> dict[str, Message]:
        """Send `message` to `sites` and return their replies, or raise `SitesLost`. An error reply ends the wait."""

    def filter_means(self, means: Means) -> Means:
        """Apply the server's own result filters, which see nothing but these totals."""

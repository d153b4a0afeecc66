"""What a Federation needs from the outside: a way to reach the sites, and a journal."""

from collections.abc import Sequence
from typing import Any, Protocol

from fedlens.arrays import Arrays
from fedlens.federation.gate import Message

Means = dict[str, Arrays]
"""The sites' updates, averaged under each weighting."""


class Transport(Protocol):
    def exchange(self, sites: Sequence[str], message: Message) -> dict[str, Message]:
        """Send `message` to `sites` and return their replies, or raise `SitesLost`. An error reply ends the wait."""

    def filter_means(self, means: Means) -> Means:
        """Apply the server's own result filters, which see nothing but these totals."""


class Journal(Protocol):
    def open(self, key: str) -> None:
        """Choose the entries of the job with these settings and data."""

    def read(self, name: str) -> Any:
        """The entry, or None."""

    def write(self, name: str, value: Any) -> None: ...

    def remove(self, name: str) -> None: ...

    def forget_unread(self) -> None:
        """Remove the entries that nothing has asked for since `open`."""

    def clear(self) -> None: ...

    def archive(self, name: str, content: bytes) -> None:
        """Store a file that `clear` leaves."""


class NoJournal:
    """For runs that will not be resumed."""

    def open(self, key: str) -> None: ...

    def read(self, name: str) -> Any:
        return None

    def write(self, name: str, value: Any) -> None: ...

    def remove(self, name: str) -> None: ...

    def forget_unread(self) -> None: ...

    def clear(self) -> None: ...

    def archive(self, name: str, content: bytes) -> None: ...

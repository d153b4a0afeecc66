"""What the server knows of a run across its interruptions, and the journal entries that carry it."""

import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from typing_extensions import TypedDict

from fedlens.federation.journal import Journal


class Loss(TypedDict):
    """Where a site fell silent."""

    stage: str
    round: int


class Release(TypedDict):
    """What left each site in one step, and how often."""

    what: str
    times: int
    summed: bool
    masked: bool
    noised: bool


class Grant(TypedDict):
    """A part of the privacy budget, and the key of the stage that spends it."""

    key: str
    part: float
    noise: float


@dataclass
class Tally:
    run: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}")
    lost: dict[str, Loss] = field(default_factory=dict)  # by site
    released: dict[str, Release] = field(default_factory=dict)  # by step
    granted: dict[str, Grant] = field(default_factory=dict)  # by share
    writes: int = 0


class RunRecord:
    """Every entry carries the tally as it then stood, so that one atomic write stores both."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        stored = [Tally(**journal.read(name)["tally"]) for name in journal.names()]
        self.tally = max(stored, key=lambda tally: tally.writes, default=Tally())

    def read(self, name: str) -> Any:
        entry = self.journal.read(name)
        return entry and entry["value"]

    def write(self, name: str, value: object = None) -> None:
        self.tally.writes += 1
        self.journal.write(name, {"value": value, "tally": self.tally})

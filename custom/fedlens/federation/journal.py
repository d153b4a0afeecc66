"""The journal, from which an unfinished job goes on. It is the working state of one version of fedlens."""

import fcntl
import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from typing_extensions import TypedDict

from fedlens import __version__
from fedlens.arrays import pack, unpack
from fedlens.errors import FedlensError
from fedlens.files import days_since_change, write_file

KEPT_DAYS = 14
"""How long a failed or abandoned job can be resumed. After that its totals are deleted."""


class Journal:
    """One folder for each unfinished job, named after the version, and one atomically written file for each entry."""

    def __init__(self, root: Path, must_exist: bool = False) -> None:
        self._root = self._folder = root
        self._must_exist = must_exist
        self._lock: IO[str] | None = None

    def open(self, key: str) -> list[str]:
        """Choose the entries of the job with this `key`, and return a warning for each foreign checkpoint."""
        self.expire()
        self._folder = self._root / f"{__version__}-{key}"
        foreign = [
            f"{folder} is a checkpoint of another version of fedlens, and only that version can finish its run. It "
            "is left as it is."
            for folder in sorted(set(self._root.glob("*/")) - set(self._own_folders()))
        ]
        if self._must_exist and not self._folder.exists():
            advice = f"Repeat the command as it was, or omit --resume. A checkpoint is kept for {KEPT_DAYS} days."
            raise FedlensError(" ".join(["There is no checkpoint for these settings and data.", *foreign, advice]))
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(exist_ok=True)
            self._lock = (self._folder / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FedlensError("The same job is already running on the same data. Wait for it, or abort it.") from None
        except OSError as error:
            raise self._unwritable(error) from None
        return foreign

    def read(self, name: str) -> Any:
        path = self._folder / f"{name}.msgpack"
        try:
            return unpack(path.read_bytes()) if path.exists() else None
        except ValueError:
            raise FedlensError(f"The checkpoint {path} is damaged. Delete its folder to start anew.") from None

    def names(self) -> list[str]:
        return [path.stem for path in self._folder.glob("*.msgpack")]

    def write(self, name: str, value: Any) -> None:
        self._store(self._folder / f"{name}.msgpack", pack(value))

    def archive(self, name: str, content: bytes) -> None:
        """Store a file that `clear` leaves."""
        self._store(self._root.with_name("rounds") / name, content)

    def remove(self, prefix: str) -> None:
        for path in self._folder.glob(f"{prefix}*"):
            path.unlink()

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self.close()

    def clear_all(self) -> None:
        """Delete every checkpoint of this version."""
        for folder in self._own_folders():
            shutil.rmtree(folder)

    def expire(self) -> None:
        """Delete this version's checkpoints that no job has opened or written for `KEPT_DAYS`."""
        for folder in self._own_folders():
            with suppress(OSError):  # another job holds it, or has just deleted it
                if all(days_since_change(path) > KEPT_DAYS for path in [folder, *folder.iterdir()]):
                    with (folder / "lock").open("a") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(folder)

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def _own_folders(self) -> list[Path]:
        return list(self._root.glob(f"{__version__}-*"))

    def _store(self, path: Path, content: bytes) -> None:
        try:
            write_file(path, content)
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> FedlensError:
        return FedlensError(
            f"The server cannot write its checkpoint in {self._root}: {error.strerror}. Mend that, then resume the job."
        )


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

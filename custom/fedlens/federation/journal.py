"""The journal, from which an unfinished job goes on. It is the working state of one version of fedlens."""

import fcntl
import json
import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, Literal

from typing_extensions import TypedDict

from fedlens import __version__
from fedlens.arrays import fingerprint, pack, unpack
from fedlens.errors import FedlensError
from fedlens.files import days_since_change, sealed, unsealed, write_file

KEPT_DAYS = 14
"""How long a failed or abandoned job can be resumed. After that its totals are deleted."""
Start = Literal["either", "resume", "new", "restart"]
"""What a job expects of its checkpoint: nothing, that there is one, that there is none, or that it is deleted."""
Facts = dict[str, str]
"""The fingerprints of all that determines a job's model, each under the words in which a message names it."""
JOB, OF_SITE, SPENDING = "the job", " of site ", "spending"
_FACTS = "facts.json"
_MOST_NAMED = 5


class Journal:
    """One folder for each unfinished job, named after the version, and one atomically written file for each entry."""

    def __init__(self, root: Path, start: Start = "either") -> None:
        self._root = self._folder = root
        self._start = start
        self._lock: IO[str] | None = None

    def open(self, facts: Facts) -> list[str]:
        """Choose the entries of the job with these `facts`, and return what its user must know of other checkpoints."""
        self.expire()
        self._folder = self._root / f"{__version__}-{fingerprint(facts)}"
        foreign = [
            f"{folder} is a checkpoint of another version of fedlens, and only that version can finish its run. It "
            "is left as it is."
            for folder in sorted(set(self._root.glob("*/")) - set(self._own_folders()))
        ]
        changed = [] if self._folder.exists() else self._changes_since_another(facts)
        if self._start == "resume" and not self._folder.exists():
            advice = f"Repeat the command as it was, or omit --resume. A checkpoint is kept for {KEPT_DAYS} days."
            lacking = "There is no checkpoint for these settings and data."
            raise FedlensError(" ".join([lacking, *changed, *foreign, advice]))
        if self._start == "new" and _holds_work(self._folder):
            raise FedlensError(
                f"This command has an unfinished run in {self._root}. Pass --resume to go on with it, or --restart to "
                "delete it and start anew."
            )
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(exist_ok=True)
            self._lock = (self._folder / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FedlensError("The same job is already running on the same data. Wait for it, or abort it.") from None
        except OSError as error:
            raise self._unwritable(error) from None
        if self._start in ("new", "restart"):
            for path in self._folder.glob("*.msgpack"):
                path.unlink()
        self._store(self._folder / _FACTS, json.dumps(facts).encode())
        return [*foreign, *(f"This run starts anew. {change} Its checkpoint is kept." for change in changed)]

    def _changes_since_another(self, facts: Facts) -> list[str]:
        """Return a sentence on the most similar unfinished run of the same job, if there is one."""
        changes = []
        for folder in filter(_holds_work, self._own_folders()):
            with suppress(OSError, ValueError):
                if (other := json.loads((folder / _FACTS).read_bytes()))[JOB] == facts[JOB]:
                    changes.append(_differences(facts, other))
        if not (names := min(changes, key=len, default=[])):
            return []
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return [f"An unfinished run of this job differs in {', '.join(names[:_MOST_NAMED])}{more}."]

    def read(self, name: str) -> Any:
        path = self._folder / f"{name}.msgpack"
        try:
            return unpack(unsealed(path.read_bytes())) if path.exists() else None
        except ValueError:
            raise FedlensError(f"The checkpoint {path} is damaged. Delete its folder to start anew.") from None

    def names(self) -> list[str]:
        return [path.stem for path in self._folder.glob("*.msgpack")]

    def write(self, name: str, value: Any) -> None:
        self._store(self._folder / f"{name}.msgpack", sealed(pack(value)))

    def archive(self, name: str, content: bytes) -> None:
        """Store a file that `clear` leaves."""
        self._store(self._root.with_name("rounds") / name, content)

    def remove(self, prefix: str) -> None:
        for path in self._folder.glob(f"{prefix}*"):
            path.unlink()

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self.close()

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


def _differences(facts: Facts, other: Facts) -> list[str]:
    """Of a site that only one of two runs has, only the presence is named."""
    needless = {name for name in facts.keys() ^ other.keys() if OF_SITE in name and "presence" not in name}
    return [name for name in facts | other if facts.get(name) != other.get(name) and name not in needless]


def _holds_work(folder: Path) -> bool:
    """A run that failed before its first stage ended has nothing to go on from, unless it has spent privacy."""
    return any(folder.glob("*-outcome.msgpack")) or (folder / f"{SPENDING}.msgpack").exists()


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

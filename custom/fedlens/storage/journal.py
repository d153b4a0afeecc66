"""The journal as files: one folder for each unfinished job, one atomically written file for each entry."""

import fcntl
import shutil
from pathlib import Path
from typing import IO, Any

from fedlens.arrays import pack, unpack
from fedlens.errors import FedlensError
from fedlens.files import write_file

FORMAT = 1


class FileJournal:
    def __init__(self, root: Path, must_exist: bool = False) -> None:
        self._root = self._folder = root
        self._must_exist = must_exist
        self._lock: IO[str] | None = None
        self._unread: set[Path] = set()

    def open(self, key: str) -> None:
        self._folder = self._root / key
        if self._must_exist and not self._folder.exists():
            raise FedlensError(
                "There is no checkpoint for these settings and data. Repeat the command as it was, or omit --resume."
            )
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(exist_ok=True)
            self._lock = (self._folder / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._unread = set(self._folder.glob("*.msgpack"))
        except BlockingIOError:
            raise FedlensError("The same job is already running on the same data. Wait for it, or abort it.") from None
        except OSError as error:
            raise self._unwritable(error) from None

    def read(self, name: str) -> Any:
        path = self._folder / f"{name}.msgpack"
        self._unread.discard(path)
        if not path.exists():
            return None
        try:
            entry = unpack(path.read_bytes())
            if entry["format"] == FORMAT:
                return entry["entry"]
        except (ValueError, KeyError, TypeError):
            pass
        raise FedlensError(f"The checkpoint {path} is damaged or of a newer format. Delete its folder to start anew.")

    def write(self, name: str, value: Any) -> None:
        self._store(self._folder / f"{name}.msgpack", pack({"format": FORMAT, "entry": value}))

    def archive(self, name: str, content: bytes) -> None:
        self._store(self._root.with_name("rounds") / name, content)

    def _store(self, path: Path, content: bytes) -> None:
        try:
            write_file(path, content)
        except OSError as error:
            raise self._unwritable(error) from None

    def remove(self, name: str) -> None:
        (self._folder / f"{name}.msgpack").unlink(missing_ok=True)

    def forget_unread(self) -> None:
        while self._unread:
            self._unread.pop().unlink(missing_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self.close()

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def _unwritable(self, error: OSError) -> FedlensError:
        return FedlensError(
            f"The server cannot write its checkpoint in {self._root}: {error.strerror}. Mend that, then resume the job."
        )

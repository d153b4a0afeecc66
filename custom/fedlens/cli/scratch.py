"""A run's temporary folder and its processes, which end with the command even if that is killed outright.

As a program, this is the keeper: it waits until the command's end closes its input, and then clears up.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

_MARK = "FEDLENS_SCRATCH"


@dataclass(frozen=True)
class Scratch:
    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        """A process that is started with this belongs to the run, and so do its own children."""
        return os.environ | {_MARK: str(self.folder)}

    def end_processes(self) -> None:
        while members := [one for one in psutil.process_iter(["environ"]) if self._owns(one)]:
            for member in members:
                with suppress(psutil.Error):
                    member.kill()

    def _owns(self, process: psutil.Process) -> bool:
        return bool((process.info["environ"] or {}).get(_MARK) == str(self.folder))

    def clear(self) -> None:
        self.end_processes()
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def kept_scratch(lock: IO[str]) -> Iterator[Scratch]:
    """The keeper shares the run's `lock`, so no other run starts while a process of this one lives."""
    scratch = Scratch(Path(tempfile.mkdtemp(prefix="fedlens-")))
    command = [sys.executable, "-P", __file__, str(scratch.folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[lock.fileno()], start_new_session=True) as keeper:
        try:
            yield scratch
        finally:
            scratch.clear()
            keeper.kill()


if __name__ == "__main__":
    sys.stdin.read()
    Scratch(Path(sys.argv[1])).clear()

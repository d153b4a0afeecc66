"""Files: writes that are whole or absent, also after a crash or on a full disk, and digests."""

import hashlib
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

Files = dict[str, bytes]
"""The content of files, by name."""
DRAFT = "draft"


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}")


@contextmanager
def writing(path: Path, *, visible: bool = False) -> Iterator[BinaryIO]:
    """Open a draft, which takes the place of `path` once it is whole.

    A `visible` one is for a user's rows: if its process is killed, the user sees it and the next run replaces it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.partial") if visible else _beside(path)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_file(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def write_folder(path: Path, files: Mapping[str, bytes], index: str = "", stale: Iterable[str] = ()) -> None:
    """Write `files` as the folder `path`, once all are on the disk.

    A folder that is there may be a mount point, so it is filled and not replaced. Its other files stay, but for the
    `stale` ones. The file `index` goes first and comes last, so a folder that has it is never a mixture.
    """
    existing = path.exists()
    draft = _beside(path / DRAFT if existing else path)
    try:
        for name, content in files.items():
            write_file(draft / name, content)
        if not existing:
            draft.rename(path)
            return
        for name in filter(None, [index, *stale]):
            (path / name).unlink(missing_ok=True)
        for entry in sorted({Path(name).parts[0] for name in files}, key=lambda entry: entry == index):
            if (path / entry).is_dir():
                (path / entry).rename(_beside(draft / entry))
            (draft / entry).replace(path / entry)
        for abandoned in path.glob(f".{DRAFT}.????????"):
            shutil.rmtree(abandoned, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def sealed(content: bytes) -> bytes:
    """Add a checksum to working state, which `unsealed` checks."""
    return content + zlib.crc32(content).to_bytes(4)


def unsealed(stored: bytes) -> bytes:
    if len(stored) <= 4 or zlib.crc32(content := stored[:-4]).to_bytes(4) != stored[-4:]:
        raise ValueError("its checksum is wrong")
    return content


def append_line(path: Path, line: str, *, durable: bool = False) -> None:
    """Add a line of its own, also where an editor has dropped the file's last newline."""
    with path.open("a+b", buffering=0) as file:
        size, content = file.tell(), line.encode() + b"\n"
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            content = b"\n" + content
        try:
            while content:
                content = content[file.write(content) :]
            if durable:
                os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise


def days_since_change(path: Path) -> float:
    return (time.time() - path.stat().st_mtime) / 86_400


def digest(path: Path) -> bytes:
    """Return the SHA-256 of a file's content, or of the names and contents of all files below a folder."""
    if not path.is_dir():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    visible = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    return hashlib.sha256(b"".join(os.fsencode(entry.name) + digest(entry) for entry in visible)).digest()


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedlens"
    folder.mkdir(parents=True, exist_ok=True)
    return folder

"""The result folder as files. results.json lists the others with their checksums."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedlens.errors import FedlensError
from fedlens.files import write_folder

FORMAT = 1
SUMMARY = "results.json"


def to_json(value: object) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def sealed(summary: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, bytes]:
    """`files` and the results.json that vouches for them."""
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return {**files, SUMMARY: to_json({"format": FORMAT, **summary, "files": checksums})}


def write_result(folder: Path, files: Mapping[str, bytes]) -> None:
    try:
        write_folder(folder, files)
    except OSError as error:
        raise FedlensError(f"Cannot write the result to {folder}: {error.strerror}. Mend that and resume.") from None


def read_result(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The summary and the files that it lists, each checked."""
    if not (folder / SUMMARY).is_file():
        raise FedlensError(f"{folder} is not a result folder: it has no {SUMMARY}.")
    name = SUMMARY
    try:
        summary = json.loads((folder / name).read_bytes())
        if summary["format"] > FORMAT:
            raise FedlensError(f"{folder} is a result of format {summary['format']}. Upgrade fedlens to open it.")
        files = {}
        for name, checksum in summary["files"].items():
            files[name] = (folder / Path(name).name).read_bytes()
            if hashlib.sha256(files[name]).hexdigest() != checksum:
                raise ValueError
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise FedlensError(f"The result {folder} is damaged: {name} is missing or was changed. Copy it anew.") from None
    return summary, files

"""The result folder as files. results.json lists the others with their checksums."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from fedlens.errors import FedlensError
from fedlens.files import Files, write_folder
from fedlens.results.migration import from_format_1
from fedlens.results.summary import Summary

FORMAT = 2
SUMMARY, MODEL_FILE, WEIGHTS_FILE = "results.json", "model.json", "weights.safetensors"


def to_json(value: object) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def checksums(files: Files) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def write_result(folder: Path, files: Files) -> None:
    """The user's own files in the folder stay. Those of an earlier result go, as they belong to another model."""
    earlier: list[str] = []
    with suppress(FedlensError):
        earlier = [Path(name).name for name in read_result(folder)[1]]
    try:
        write_folder(folder, files, index=SUMMARY, stale=set(earlier) - files.keys())
    except OSError as error:
        raise FedlensError(f"Cannot write the result to {folder}: {error.strerror}. Mend that and resume.") from None


def read_result(folder: Path) -> tuple[Summary, Files]:
    """Return the summary and the files that it lists, each checked, as the current format has them."""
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
        if summary["format"] == 1:
            name = MODEL_FILE
            from_format_1(summary, card := json.loads(files[MODEL_FILE]))
            files[MODEL_FILE] = to_json(card)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise FedlensError(f"The result {folder} is damaged: {name} is missing or was changed. Copy it anew.") from None
    return summary, files

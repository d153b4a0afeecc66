"""A record of all that the server saw of the sites' rows, for a data-protection officer to read."""

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedlens.arrays import pack
from fedlens.errors import FedlensError
from fedlens.federation.gate import Message
from fedlens.federation.steps import Step
from fedlens.files import append_line, write_file

INDEX = "index.jsonl"
_QUESTION = ".question"
_ENTRY = re.compile(r"\d{5,}-.+\.npz")


class Transcript:
    """One .npz file for each exchange, in order, and a line about it in the index. A resumed job goes on counting.

    Beside each lies the question that the server asked, in MessagePack.
    """

    def __init__(self, folder: Path, *, replace: bool = False) -> None:
        """An earlier transcript that it is to `replace` stays until this run has something to record."""
        self._folder = folder
        self._replace = replace
        self._count = 0 if replace else len(_entries(folder))

    def record(self, step: Step[...], message: Message, total: Mapping[str, Any], by_site: Mapping[str, Any]) -> None:
        """`by_site` is what the server could read of each site's own reply. It is stored as SITE/NAME."""
        arrays = dict(total)
        for site, answer in by_site.items():
            arrays |= {f"{site}/{name}": np.nan if value is None else value for name, value in answer.items()}
        self._count += 1
        stage = re.sub(r"\W+", "_", message["stage"])
        name = f"{self._count:05}-{stage}-{step.name}-round-{message['round']}.npz"
        np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
        entry = {"file": name, "stage": message["stage"], "step": step.name, "round": message["round"]}
        try:
            if self._replace and self._count == 1:
                _clear(self._folder)
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_file(self._folder / name, content.getvalue())
            write_file((self._folder / name).with_suffix(_QUESTION), pack(message["arguments"]))
            append_line(self._folder / INDEX, json.dumps(entry | {"what": step.releases}))
        except OSError as error:
            raise FedlensError(
                f"Cannot write the transcript in {self._folder}: {error.strerror}. Mend that, then resume the job."
            ) from None


def _entries(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.npz") if _ENTRY.fullmatch(path.name)]


def _clear(folder: Path) -> None:
    for path in _entries(folder):
        path.unlink()
        path.with_suffix(_QUESTION).unlink(missing_ok=True)
    (folder / INDEX).unlink(missing_ok=True)


def check_transcript(folder: Path, *, overwrite: bool) -> None:
    """Make sure that `folder` will hold one run's transcript and nothing else."""
    if (folder / INDEX).exists():
        if not overwrite:
            raise FedlensError(
                f"{folder} already holds a transcript. Choose another --transcript, or pass --resume or --overwrite."
            )
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FedlensError(f"{folder} exists and is not a transcript. Choose another --transcript.")

"""What `fedlens explain` and `fedlens evaluate` ask of any loaded result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from fedlens.errors import FedlensError
from fedlens.progress import Advance
from fedlens.report.page import Page


@dataclass(frozen=True)
class Options:
    output: str | None = None
    method: str | None = None
    threshold: float | None = None
    top: int | None = None
    set: Sequence[str] | None = None  # KEY=VALUE, for how the file is read

    def allow(self, job: str, *names: str) -> None:
        for option in fields(self):
            if getattr(self, option.name) is not None and option.name not in names:
                raise FedlensError(f"--{option.name} does not apply to a result of {job}.")


@dataclass(frozen=True)
class Answer:
    table: pd.DataFrame
    done: str  # in words
    page: Callable[[], Page]
    beside: Mapping[str, bytes] = field(default_factory=dict)  # files for a folder beside the table
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Scores:
    figures: dict[str, Any]
    warnings: Sequence[str] = ()


class Result(Protocol):
    summary: dict[str, Any]

    def explain_file(self, path: Path, options: Options, advance: Advance) -> Answer: ...

    def evaluate_file(self, path: Path, options: Options) -> Scores: ...

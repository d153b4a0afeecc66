"""What `fedlens explain` and `fedlens evaluate` ask of any loaded result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd

from fedlens.errors import FedlensError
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
class ExplainedFile:
    table: pd.DataFrame
    done: str  # in words
    page: Callable[[], Page]
    beside: Mapping[str, bytes] = field(default_factory=dict)  # files for a folder beside the table
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class EvaluatedFile:
    figures: dict[str, Any]
    warnings: Sequence[str] = ()

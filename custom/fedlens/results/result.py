"""What every loaded result has: its card of the model, and the forms in which it answers the commands."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, TypeVar

import pandas as pd
import safetensors.numpy
import safetensors.torch
from pydantic import ValidationError

from fedlens.arrays import Arrays
from fedlens.config import Section
from fedlens.errors import FedlensError
from fedlens.files import Files
from fedlens.learning import Model
from fedlens.report.page import Page
from fedlens.results.folder import MODEL_FILE, WEIGHTS_FILE, read_result, to_json


class Card(Section):
    """model.json. Each kind of data narrows `model`, and adds what else its explanations need."""

    model: Model

    def files(self) -> Files:
        rest = self.model_dump(mode="json", exclude={"model"})
        model = self.model.model_dump(mode="json", exclude={"weights"})
        return {MODEL_FILE: to_json(rest | {"model": model}), WEIGHTS_FILE: safetensors.numpy.save(self.model.weights)}

    @classmethod
    def read(cls, files: Files) -> Self:
        card = json.loads(files[MODEL_FILE])
        card["model"]["weights"] = safetensors.numpy.load(files[WEIGHTS_FILE])
        try:
            return cls.model_validate(card)
        except ValidationError:
            raise FedlensError(f"The result holds a model of another kind: '{card['model']['family']}'.") from None


C = TypeVar("C", bound=Card)


def starting_point(path: Path | None, card: type[C], rounds: int | str | None) -> tuple[C | None, Arrays]:
    """An earlier result gives its `card`; a safetensors file gives weights alone."""
    if path is None:
        if rounds == 0:
            raise FedlensError("With training.rounds=0 the job needs a model to explain. Give one with --start.")
        return None, {}
    if path.is_dir():
        summary, files = read_result(path)
        try:
            return card.read(files), {}
        except FedlensError:
            raise FedlensError(f"This job cannot start from a result of {summary['job']}.") from None
    try:
        stored = safetensors.torch.load_file(path)  # numpy has no bfloat16
        return None, {name: (one.float() if one.is_floating_point() else one).numpy() for name, one in stored.items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise FedlensError(f"{path.name} is no result folder or safetensors file to start from: {error}.") from None


@dataclass(frozen=True)
class Options:
    output: str | None = None
    method: str | None = None
    threshold: float | None = None
    top: int | None = None
    subgroup: Sequence[str] | None = None
    set: Sequence[str] | None = None  # KEY=VALUE, for how the file is read and explained

    def allow(self, job: str, *names: str) -> None:
        for option in fields(self):
            if getattr(self, option.name) is not None and option.name not in names:
                raise FedlensError(f"--{option.name} does not apply to a result of {job}.")


@dataclass(frozen=True)
class ExplainedFile:
    """The rows are explained as the `blocks` of the table are taken. The page and the warnings come after those."""

    blocks: Iterable[pd.DataFrame]
    done: str  # in words
    page: Callable[[], Page]
    beside: Mapping[str, bytes] = field(default_factory=dict)  # files for a folder beside the table
    warnings: Callable[[], Sequence[str]] = tuple


@dataclass(frozen=True)
class EvaluatedFile:
    figures: dict[str, Any]
    warnings: Sequence[str] = ()

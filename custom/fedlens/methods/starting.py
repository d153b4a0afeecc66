"""Starting from an earlier result, or from given weights."""

from pathlib import Path

import safetensors.numpy
from pydantic import ValidationError

from fedlens.arrays import Arrays
from fedlens.config import S
from fedlens.errors import FedlensError
from fedlens.methods.base import MODEL, WEIGHTS
from fedlens.storage.result_folder import read_result


def starting_point(path: Path | None, card: type[S], rounds: int | None) -> tuple[S | None, Arrays | None]:
    """An earlier result gives its model's `card` and its weights; a safetensors file gives weights alone."""
    if path is None:
        if rounds == 0:
            raise FedlensError("With training.rounds=0 the job needs a model to explain. Give one with --start.")
        return None, None
    if path.is_dir():
        summary, files = read_result(path)
        try:
            return card.model_validate_json(files[MODEL]), safetensors.numpy.load(files[WEIGHTS])
        except ValidationError:
            raise FedlensError(f"This job cannot start from a result of {summary['job']}.") from None
    try:
        return None, safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise FedlensError(
            f"Cannot start from {path.name}: it is no result folder or safetensors file ({error})."
        ) from None

"""Choosing the device on which a process computes, and saying in plain words why a GPU fails."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import torch
from pydantic import Field
from torch import nn

from fedlens.errors import FedlensError, Refusal

_NAME = r"^(auto|cpu|cuda(:\d+)?)$"
DeviceName = Annotated[str, Field(pattern=_NAME)]
_FULL = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED")  # from the driver, and from cuBLAS or cuDNN
_chosen: torch.device | None = None


def current() -> torch.device:
    return _chosen or choose("auto")


def choose(name: str, memory: float | None = None) -> torch.device:
    """Compute on `cpu`, `cuda` or `cuda:N` from now on, within `memory` GiB. `auto` takes a GPU if there is one."""
    global _chosen
    if not re.fullmatch(_NAME, name):
        raise FedlensError(f"A device is auto, cpu, cuda or cuda:N, and not '{name}'.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        _chosen = torch.device("cpu")
    else:
        _chosen = _working_gpu(int(name.partition(":")[2] or 0), memory)
    return _chosen


def in_words() -> str:
    device = current()
    return "cpu" if device.type == "cpu" else f"{device} ({torch.cuda.get_device_name(device)})"


def _working_gpu(number: int, memory: float | None) -> torch.device:
    if number >= (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        found = f"torch {torch.__version__} finds {count} here"
        raise Refusal("no_gpu", detail=f"The GPU cuda:{number} was asked for, and {found}. Check the driver.")
    _compute_exactly()
    device = torch.device("cuda", number)
    with failures_named():
        torch.cuda.set_device(device)
        torch.ones(2, device=device).sum().item()  # a card that this torch has no code for fails only when it is used
    if memory:
        whole = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(memory * 2**30 / whole, 1.0), device)
    return device


def _compute_exactly() -> None:
    """TF32 keeps ten bits of a product, and the quickest kernels add in an order that differs from run to run."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True, warn_only=True)
    # The gradient of resizing an image has no such kernel. Only its last digits vary, and a user can do nothing.
    warnings.filterwarnings("ignore", "(upsample|adaptive_avg_pool).* does not have a deterministic implementation")


@contextmanager
def failures_named() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _FULL):
            advice = "Lower training.batch_size or data.size, free the GPU, or pass --device cpu."
            raise Refusal("gpu_memory", detail=f"The GPU ran out of memory. {advice}") from error
        if "no kernel image" not in str(error):
            raise
        advice = "Install a build of torch for this card, or pass --device cpu."
        raise Refusal("old_gpu", detail=f"The GPU is too old for torch {torch.__version__}. {advice}") from error


def allow_gradients_in_use(network: nn.Module) -> None:
    """cuDNN's recurrent layers give no gradient in eval mode, so they then run on torch's own kernels."""
    for layer in network.modules():
        if isinstance(layer, nn.RNNBase):
            layer.register_forward_pre_hook(_before_recurrence)
            layer.register_forward_hook(_after_recurrence, always_call=True)


def _before_recurrence(layer: nn.Module, _given: object) -> None:
    torch.backends.cudnn.enabled = layer.training or not torch.is_grad_enabled()


def _after_recurrence(*_call: object) -> None:
    torch.backends.cudnn.enabled = True

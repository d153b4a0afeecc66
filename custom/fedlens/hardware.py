"""Tensors on the chosen device, and threads on the cores."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar, cast

import threadpoolctl
import torch
from torch import Tensor

from fedlens import devices
from fedlens.arrays import Array

T = TypeVar("T")
R = TypeVar("R")


def device() -> torch.device:
    return devices.current()


def tensor(array: Array) -> Tensor:
    """Put an array on this machine's device. On a CPU it shares the array's memory."""
    return torch.as_tensor(array, device=device())


def fuses(x: Tensor) -> bool:
    """Tell whether `fused_linear` takes these rows."""
    fits = torch.is_inference_mode_enabled() and x.is_cpu and len(x) >= 256 and x.dtype == torch.float32
    return fits and torch.backends.mkldnn.is_available()


def fused_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    """oneDNN's dense layer is twice as fast on a CPU, and explaining is nearly all forward passes."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu" if relu else "none", [], ""))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    return torch.get_num_threads()


def in_threads(work: Callable[[T], R], parts: Iterable[T]) -> list[R]:
    """Run compiled code on each of `parts`, with as many threads as torch has. The results keep their order."""
    parts = list(parts)
    return list(map(work, parts) if min(threads(), len(parts)) < 2 else _pool(threads()).map(work, parts))


def side_by_side(work: Callable[[T], R], parts: Sequence[T], count: int) -> Iterator[R]:
    """Run torch code on `count` threads of one core each, which beats sharing each small operation among the cores."""
    if min(count, len(parts)) < 2:
        yield from map(work, parts)
        return
    before, pool = threads(), ThreadPoolExecutor(count, initializer=_one_core)
    try:
        yield from pool.map(work, parts)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


def _one_core() -> None:
    threads()  # torch gives a new thread the process's number when that is first read
    torch.set_num_threads(1)


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size)


@cache
def reuse_freed_memory() -> None:
    """Free one large block, after which glibc keeps blocks up to that size instead of returning them to the kernel.

    Otherwise every batch of activations is faulted in anew, which costs more than computing it.
    """
    torch.empty(30 << 20, dtype=torch.uint8)


def limit_threads(count: int) -> None:
    import pyarrow

    torch.set_num_threads(count)
    threadpoolctl.threadpool_limits(count, user_api="blas")
    pyarrow.set_cpu_count(count)

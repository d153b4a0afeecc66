"""Which device computes, and with how many threads."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import threadpoolctl
import torch

from fedlens.arrays import Array

T = TypeVar("T")
R = TypeVar("R")


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tensor(array: Array) -> torch.Tensor:
    """Put an array on this machine's device. On a CPU it shares the array's memory."""
    return torch.as_tensor(array, device=device())


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    return torch.get_num_threads()


def in_threads(work: Callable[[T], R], parts: Iterable[T]) -> list[R]:
    """Run compiled code on each of `parts`, with as many threads as torch has. The results keep their order."""
    parts = list(parts)
    return list(map(work, parts) if min(threads(), len(parts)) < 2 else _pool(threads()).map(work, parts))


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

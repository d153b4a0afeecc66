"""Which device computes, and with how many threads."""

import os

import threadpoolctl
import torch


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limit_threads(count: int) -> None:
    import pyarrow

    torch.set_num_threads(count)
    threadpoolctl.threadpool_limits(count, user_api="blas")
    pyarrow.set_cpu_count(count)

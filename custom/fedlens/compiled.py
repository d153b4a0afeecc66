"""Loops that numba compiles. Their modules are imported where they are used, since numba takes a while to load."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """The machine code is kept on disk for the next process, and other threads run beside it."""
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))

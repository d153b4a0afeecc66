"""What a step can see of the site at which it runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from fedlens.arrays import fingerprint
from fedlens.federation.site_config import Dataset
from fedlens.privacy.policy import Policy, Promise

T = TypeVar("T")


@dataclass(frozen=True)
class DemoShare:
    """A simulated site's part of the job's demo data."""

    job: str
    index: int
    sites: int


@dataclass
class Site:
    name: str
    source: Dataset | DemoShare
    policy: Policy
    state: Path
    run: str = ""
    promise: Promise | None = None
    network: Any = None  # the job's own network component, if it has one
    rng: np.random.Generator = field(default_factory=np.random.default_rng)  # reseeded for each call
    _cache: dict[str, tuple[str, object]] = field(default_factory=dict)

    def cached(self, slot: str, key: object, build: Callable[[], T]) -> T:
        """The value in `slot`, built anew when `key` has changed."""
        stamp = fingerprint(key)
        if self._cache.get(slot, ("", None))[0] != stamp:
            self._cache.pop(slot, None)
            self._cache[slot] = stamp, build()
        return cast(T, self._cache[slot][1])

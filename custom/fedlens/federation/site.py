"""What a step can see of the site at which it runs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import numpy as np

from fedlens.arrays import Rng, fingerprint
from fedlens.federation.site_config import Dataset
from fedlens.privacy.mechanisms import Mechanism
from fedlens.privacy.policy import Policy

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class DemoShare:
    """A simulated site's part of the job's demo data."""

    index: int
    sites: int
    private: bool = False  # whether the job has differential privacy, for which some rows stay outside the sites


DemoWriter = Callable[[Path, DemoShare], Path]
"""Writes a site's share to a path that lacks its suffix, and returns the whole path."""


@dataclass(frozen=True)
class DemoData:
    share: DemoShare
    write: DemoWriter


@dataclass
class Site:
    name: str
    source: Dataset | DemoData
    policy: Policy
    state: Path
    mechanism: Mechanism = field(init=False)  # from when a job is admitted
    run: str = ""
    network: Any = None  # the job's own network component, if it has one
    public: Any = None  # what the server has sent for later steps, such as a catalogue or a backbone
    prepared: Any = None  # a table that an earlier step has made, which steps on columns read in place of the file
    rng: Rng = field(default_factory=np.random.default_rng)  # made anew for each call
    cache: dict[object, tuple[str, Any]] = field(default_factory=dict)
    stage_cache: dict[object, tuple[str, Any]] = field(default_factory=dict)

    @cached_property
    def path(self) -> Path:
        """The site's data. Demo data is written first, so that it is read like anyone's."""
        if isinstance(self.source, Dataset):
            return self.source.path
        share = replace(self.source.share, private=self.mechanism.promise is not None)
        return self.source.write(self.state / "demo", share)


def site_cache(
    compute: Callable[Concatenate[Site, P], T], *, for_one_stage: bool = False
) -> Callable[Concatenate[Site, P], T]:
    """Keep a function's latest value at each site, for as long as its other arguments stay the same."""

    @wraps(compute)
    def cached(site: Site, /, *arguments: P.args, **named: P.kwargs) -> T:
        cache = site.stage_cache if for_one_stage else site.cache
        key = fingerprint(arguments, named)
        if compute not in cache or cache[compute][0] != key:
            cache.pop(compute, None)  # first, so that the site never holds both
            cache[compute] = key, compute(site, *arguments, **named)
        return cast(T, cache[compute][1])

    return cached


def stage_cache(compute: Callable[Concatenate[Site, P], T]) -> Callable[Concatenate[Site, P], T]:
    """Like `site_cache`, for a large value that no later stage needs."""
    return site_cache(compute, for_one_stage=True)

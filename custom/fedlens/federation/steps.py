"""Site steps: named functions of a site's own rows and of public arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec

from pydantic import ConfigDict, validate_call

from fedlens.arrays import plain
from fedlens.federation.answers import Answer
from fedlens.federation.site import Site
from fedlens.privacy.policy import Protection
from fedlens.privacy.ring import SUMS, Ring

P = ParamSpec("P")

STEPS: "dict[str, Step[...]]" = {}
"""All that a site will run. Importing the installed package fills it; no request can."""


EXACT: frozenset[Protection] = frozenset({"none"})
BY_RECORD: frozenset[Protection] = frozenset({"record"})
BY_SITE: frozenset[Protection] = frozenset({"site"})
ALWAYS = EXACT | BY_RECORD | BY_SITE

Sensitivity = Callable[[Mapping[str, Any]], float]
"""From a call's plain arguments to the Euclidean distance by which one privacy unit can move all its cells."""


@dataclass(frozen=True)
class Call:
    step: "Step[...]"
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Step(Generic[P]):
    """Calling a step on the server makes a `Call`; `compute` runs at a site."""

    name: str
    releases: str
    shape: Mapping[str, str]
    ring: Ring
    under: frozenset[Protection]
    sensitivity: Sensitivity
    compute: Callable[..., Answer]

    @property
    def summed(self) -> bool:
        return bool(self.shape) or self.ring is not SUMS

    def __call__(self, *_positional: P.args, **arguments: P.kwargs) -> Call:
        return Call(self, plain(arguments))


def step(
    releases: str,
    shape: Mapping[str, str] | None = None,
    ring: Ring = SUMS,
    *,
    under: frozenset[Protection] = EXACT,
    sensitivity: Sensitivity = lambda _arguments: 0.0,
) -> Callable[[Callable[Concatenate[Site, P], Answer]], Step[P]]:
    """Register a function as a site step.

    `releases` tells a site's administrator what leaves. `shape` names each value of a `Sum` and its axes, such as
    `{"moment": "points inputs"}`. `ring` is the range and precision of the values. A site runs the step only `under`
    these protections, and under differential privacy only if it has a `sensitivity`. Arguments are keyword-only, and
    are validated at the site against their annotations. A step keeps no state beyond `site_cache`.
    """

    def register(function: Callable[Concatenate[Site, P], Answer]) -> Step[P]:
        checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)
        made: Step[P] = Step(function.__name__, releases, shape or {}, ring, under, sensitivity, checked)
        if STEPS.setdefault(made.name, made) is not made:
            raise ValueError(f"Two steps are called {made.name}.")
        return made

    return register

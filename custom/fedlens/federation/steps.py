"""Site steps: named functions of a site's own rows and of public arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec

from pydantic import ConfigDict, validate_call

from fedlens.arrays import plain
from fedlens.federation.answers import Answer
from fedlens.federation.site import Site
from fedlens.privacy.cells import Cells
from fedlens.privacy.policy import Protection, Reads
from fedlens.privacy.ring import SUMS, Ring

P = ParamSpec("P")

STEPS: "dict[str, Step[...]]" = {}
"""All that a site will run. Importing the installed package fills it; no request can."""


WITHOUT_DP: frozenset[Protection] = frozenset({"none"})
BY_RECORD: frozenset[Protection] = frozenset({"record"})
BY_SITE: frozenset[Protection] = frozenset({"site"})
ALWAYS = WITHOUT_DP | BY_RECORD | BY_SITE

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
    cells: Mapping[str, Cells]
    ring: Ring
    under: frozenset[Protection]
    sensitivity: Sensitivity
    reads: Reads
    compute: Callable[..., Answer]

    @property
    def summed(self) -> bool:
        return bool(self.cells) or self.ring is not SUMS

    def __call__(self, *_positional: P.args, **arguments: P.kwargs) -> Call:
        return Call(self, plain(arguments))


def step(
    releases: str,
    cells: Mapping[str, Cells] | None = None,
    ring: Ring = SUMS,
    *,
    under: frozenset[Protection] = WITHOUT_DP,
    sensitivity: Sensitivity = lambda _arguments: 0.0,
    reads: Reads = "all",
) -> Callable[[Callable[Concatenate[Site, P], Answer]], Step[P]]:
    """Register a function as a site step.

    `releases` tells a site's administrator what leaves. `cells` declares each value of a `Sum`, such as
    `{"counts": Blurred("columns bins")}`; the gate lets no other pass. `ring` is the range and precision of the values.
    A site runs the step only `under` these protections, and under differential privacy only if it has a `sensitivity`,
    which is charged to the rows that it `reads`. Arguments are keyword-only, and are validated at the site against
    their annotations. A step keeps no state beyond `site_cache`.
    """

    def register(function: Callable[Concatenate[Site, P], Answer]) -> Step[P]:
        checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)
        made: Step[P] = Step(function.__name__, releases, cells or {}, ring, under, sensitivity, reads, checked)
        if STEPS.setdefault(made.name, made) is not made:
            raise ValueError(f"Two steps are called {made.name}.")
        return made

    return register

"""The kinds of answer that a site step can give. The gate knows how to check and release each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedlens.arrays import Array, Arrays
from fedlens.privacy.mechanisms import LabelCounts

Factors = Mapping[str, float | Mapping[str, Any]]
Weightings = Factors | Callable[[Arrays], Factors]


@dataclass(frozen=True)
class Sum:
    """Statistics of which the server needs only the total over the sites.

    `people` counts who is behind them (rows, or persons where rows are grouped): one number, or one for each
    entry of the values' first axis. `behind` replaces it for single values. `one_person` is what one person adds to
    a cell, for each `Measured` value, and for a `Blurred` one where that is not as declared. Both broadcast to the
    value.
    """

    values: Mapping[str, Any]
    people: int | Array
    one_person: Mapping[str, Any] = field(default_factory=dict)
    behind: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Update:
    """A change of weights, which the site's own NVFLARE filters see in plain form before it is masked.

    The server gets one weighted mean for each of `weightings`. A weighting is one factor for all parameters, or
    one for each that broadcasts to it. Under differential privacy they must be public, or a function of the
    noised change. `one_person` and `behind` are as in a `Sum`, and every parameter counts as `Measured`.
    """

    values: Arrays
    people: int
    weightings: Weightings
    local_steps: int = 1
    one_person: Mapping[str, Any] = field(default_factory=dict)
    behind: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Header:
    """The names of a file's columns. `described` has what else the file stores of them, such as a label for each."""

    names: list[str]
    described: Mapping[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Labels:
    """How many people have each label, by column. Only the labels that enough people share leave, without counts."""

    counts: LabelCounts
    people: int


@dataclass(frozen=True)
class Figures:
    """Figures about this site alone. They leave only where its policy says so."""

    values: Mapping[str, float | None] = field(default_factory=dict)
    people: int = 0


Answer = Sum | Update | Header | Labels | Figures | None

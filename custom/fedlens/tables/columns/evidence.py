"""What the agreement on columns asks, whether the answers are blurred, noised or public."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fedlens.data import Numeric, Plan, Source
from fedlens.data.labels import Named


@dataclass(frozen=True)
class Facts:
    """What the evidence shows of one column. The defaults are those of an ordinary measurement."""

    filled: bool = True
    numeric: bool = True
    dates: bool = False
    identifier: bool = False
    repeats: bool = False  # one value stands in rows that otherwise differ
    free_text: bool = False  # it has so many labels that five rows of one may well be one person's
    few_ids: bool = False  # it is named as an identifier and has few values, like admission_type_id
    mixed_flag: bool = False  # it has two values, which are numbers at some sites and words at others
    many_valued: bool = True  # as a target, it is a value and no set of classes
    two_valued: bool = False  # no site has more than two values
    coded: bool = False  # its numerals are codes, by their leading zeros or by their type in a file
    worded: bool = False  # it has text among its numbers
    assumed_encoding: bool = False  # its letters would be others in another legacy encoding


@dataclass(frozen=True)
class Levels:
    """What a categorical column has beside the categories that were named."""

    other: bool = True
    missing: bool = True
    mostly_rare: bool = False
    untrained: tuple[str, ...] = ()  # named categories that too few of the training people have


@dataclass(frozen=True)
class Counts:
    rows: dict[str, int]  # train, validation, test, and those without a usable target
    people: int  # behind the training rows
    classes: dict[str, float] = field(default_factory=dict)  # training rows by class, where they were counted
    levels: dict[str, Levels] = field(default_factory=dict)

    @property
    def rows_each(self) -> float:
        """How many training rows a person has, on average."""
        return self.rows["train"] / self.people if self.people else 1.0


class Evidence(Protocol):
    too_sparse: str
    """Why a column is set aside of which the evidence shows nothing."""

    def facts(self, source: Source, names: list[str]) -> dict[str, Facts]: ...

    def labels(self, source: Source, names: list[str]) -> Named: ...

    def is_count(self, source: Source, classes: Sequence[str]) -> bool:
        """Tell whether the target's whole numbers go on beyond the `classes` that were named."""

    def piles(self, plan: Plan, names: list[str]) -> dict[str, tuple[float, ...]]:
        """Return the far-off values that many people have, in the numeric columns `names`."""

    def counts(self, plan: Plan, *, by_class: bool) -> Counts:
        """Classes need to be counted only if `by_class`."""

    def scales(self, plan: Plan, names: list[str], counts: Counts) -> dict[str, Numeric]:
        """Describe those of the numeric columns `names` that enough rows fill."""

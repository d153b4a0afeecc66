"""Agreeing on the target: whether it is a value or a set of classes, and which class is the positive one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedlens.data import Numeric, Target
from fedlens.data.labels import MAX_CLASSES, Named, nearly_equal, united
from fedlens.data.targets import RULE, AnyTarget, Binary, Multiclass, Regression, Task
from fedlens.errors import FedlensError, quoted, suggestion
from fedlens.reading import NO_OUTCOME, Entry, label_key, positions, truth
from fedlens.reading.cells import is_number, key, spelling, twins
from fedlens.reading.words import PACKAGE_MARKS
from fedlens.tables.checks.vocabularies import check_classes
from fedlens.tables.columns.evidence import Facts
from fedlens.tables.columns.profile import FEW_VALUES


@dataclass(frozen=True)
class TargetColumn:
    """All that is known of the target before its labels are."""

    entry: Entry
    facts: Facts
    positive: tuple[str, ...]
    task: Task | None
    ones: Collection[str] = ()  # the labels that stand for the code 1

    @property
    def is_declared(self) -> bool:
        return bool(self.task or self.positive or self.entry.type == "numeric" or self.entry.kind == "categorical")

    @property
    def is_text(self) -> bool:
        """Whether its cells are read as they are spelled."""
        return self.entry.keeps_spelling or (not self.entry.kind and (self.facts.coded or not self.facts.numeric))

    @property
    def may_be_classes(self) -> bool:
        if self.positive:
            return self.is_text or self.facts.worded or not RULE.fullmatch(self.positive[0])
        if self.task:
            return self.task != "regression"
        numeric = self.entry.type == "numeric" and not (self.facts.two_valued and len(self.entry.values) == 2)
        return self.is_text or not (numeric or self.facts.many_valued)

    def target(self, named: Named) -> AnyTarget:
        """Return the target, before `positive_last` has put a binary one's classes in order."""
        name = self.entry.name
        if self.facts.coded and self.facts.many_valued and not self.is_declared:
            raise FedlensError(
                f"The target '{name}' has many numerals with leading zeros, or stored as text. Set task=regression if "
                "they are quantities, or task=multiclass if they are codes."
            )
        labels = self._labels(named) if self.may_be_classes else ()
        many_numbers = not self.is_text and len(labels) > FEW_VALUES and not self.is_declared
        if not self.positive and (many_numbers or not self.may_be_classes):
            return Regression(name=name, numeric=Numeric(name=name))
        target = self._named_positive(labels) if self.positive else self._classes(labels)
        if labels and not self.entry.categories and not (isinstance(target, Binary) and target.is_rule):
            positive = target.positive if isinstance(target, Binary) else ()
            check_classes(named, name, positive, self.task, two_valued=self.facts.two_valued)
        return target

    def _labels(self, named: Named) -> tuple[str, ...]:
        labels, listed = united(named, self.entry.name), self.entry.categories
        outcomes = [label for label in labels if label_key(label) not in NO_OUTCOME]
        unlisted = [label for label, at in zip(outcomes, positions(listed, outcomes), strict=True) if at < 0]
        if listed and unlisted:
            raise FedlensError(
                f"The target '{self.entry.name}' has {quoted(unlisted)}, and its declared values are {quoted(listed)}. "
                "Code it alike at every site, or declare these too, as values or as missing."
            )
        return tuple(label for label in labels if not listed or positions(listed, [label])[0] >= 0)

    def _named_positive(self, labels: Sequence[str]) -> Binary:
        name = self.entry.name
        by_label = {key(label): code for code, label in self.entry.values.items()}
        if self.task not in (None, "binary"):
            raise FedlensError(f"data.positive makes the task binary, but task is set to {self.task}. Remove one.")
        positive = tuple(one if one in self.entry.values else by_label.get(key(one), one) for one in self.positive)
        found = positions(labels, positive)
        rules = [one for one, at in zip(positive, found, strict=True) if at < 0 and RULE.fullmatch(one)]
        numbers = all(is_number(label) for label in labels if label_key(label) not in NO_OUTCOME)
        if rules and (numbers or not self.is_text):
            if len(positive) > 1:
                raise FedlensError("data.positive is either one rule or a list of labels.")
            return Binary(name=name, classes=(f"not {rules[0]}", rules[0]), positive=positive)
        shown = " or ".join(spelling(one) if at < 0 else labels[at] for one, at in zip(positive, found, strict=True))
        others = [label for at, label in enumerate(labels) if at not in found and label_key(label) not in NO_OUTCOME]
        codes = twins(labels)
        rest = [
            label for label, at in zip(others, positions(positive, others), strict=True) if at < 0 or label in codes
        ]
        near = [label for label in rest if any(nearly_equal(label, one) for one in positive)]
        if near and not self.task:
            raise FedlensError(
                f"The target '{name}' has {quoted(near)}, which nearly equals the positive {quoted(positive)}. List it "
                "in data.positive too or, if it is negative, set task=binary."
            )
        classes = (rest[0] if len(rest) == 1 else f"not {shown}", shown)
        negative = tuple(label for label in rest if label in near or label in codes)
        return Binary(name=name, classes=classes, positive=positive, negative=negative, literal=True)

    def _classes(self, labels: Sequence[str]) -> Binary | Multiclass:
        name = self.entry.name
        labels = [label for label in labels if label_key(label) not in PACKAGE_MARKS]
        if len(labels) < 2:
            raise FedlensError(
                f"The target '{name}' has {len(labels)} class that enough rows of one site share, and two are needed. "
                "Name a rare positive class with data.positive, or set task=regression. Under differential privacy a "
                "class needs dozens of rows at one site, rows in --public, or its values declared."
            )
        if len(labels) > MAX_CLASSES:
            raise FedlensError(f"The target '{name}' has {len(labels)} classes, and the limit is {MAX_CLASSES}.")
        if self.task == "binary" and len(labels) > 2:
            raise FedlensError(f"The target '{name}' has the classes {quoted(labels)}. Choose with data.positive.")
        flags = None not in map(truth, labels)
        for at, label in enumerate(() if self.task or self.entry.categories else labels):
            synonyms = [other for other in labels[:at] if truth(other) == truth(label)] if flags else []
            if near := synonyms or [other for other in labels[:at] if nearly_equal(label, other)]:
                task = "binary" if len(labels) == 2 else "multiclass"
                raise FedlensError(
                    f"The target '{name}' has both '{near[0]}' and '{label}'. Spell them alike, or list every positive "
                    f"label in data.positive. If they are different classes, set task={task}."
                )
        kind = Binary if len(labels) == 2 and self.task != "multiclass" else Multiclass
        return kind(name=name, classes=tuple(labels))

    def may_be_count(self, target: Target) -> bool:
        """Tell whether classes that no one declared are three or more whole numbers in a row."""
        if self.is_declared or self.is_text or len(target.classes) < 3 or not all(map(str.isdecimal, target.classes)):
            return False
        return bool(np.all(np.diff(list(map(int, target.classes))[:3]) == 1))

    def needs_class_counts(self, target: Target) -> bool:
        """Tell whether nothing but being the rarer class can make one the positive class."""
        return isinstance(target, Binary) and not target.positive and self._saying_yes(target) is None

    def positive_last(self, target: Binary, counts: Mapping[str, float], named: Named) -> Binary:
        """The positive class is the one that the user named, else the one that says yes, else the rarer."""
        first, second = target.classes
        if target.positive:
            if 0 in counts.values():
                hint = suggestion(target.positive[0], united(named, target.name) if self.may_be_classes else ())
                if target.literal and RULE.fullmatch(target.positive[0]):
                    hint += f" For a rule on the numbers behind its labels, set data.types.{target.name}=numeric."
                rows = "no row" if counts[second] == 0 else "every row"
                problem = f"data.positive is {quoted(target.positive)}, which {rows} of '{target.name}' is"
                raise FedlensError(f"{problem}, give or take a few.{hint}")
            return target
        yes = self._saying_yes(target)
        swap = counts.get(first, 0) < counts.get(second, 0) if yes is None else yes == first
        return target.model_copy(update={"classes": (second, first)}) if swap else target

    def _saying_yes(self, target: Binary) -> str | None:
        """A code's label comes before the code, which in 1=no and 2=yes says the opposite."""
        said = {code: truth(self.entry.values.get(code, "")) for code in target.classes}
        if set(said.values()) == {None}:
            said = {code: code in self.ones or truth(code) for code in target.classes}
            if self.entry.values.get("2") and "1" in said:  # here 1 is only the first of a list
                return None
        yes, no = ([code for code in said if said[code] is answer] for answer in (True, False))
        if len(yes) == 1:
            return yes[0]
        labelled_no = len(no) == 1 and self.entry.values.get(no[0])
        return next(code for code in said if code not in no) if labelled_no else None


def scaled_target(target: Regression, numeric: Numeric | None) -> Regression:
    if numeric is None or numeric.low == numeric.high:
        raise FedlensError(f"The target '{target.name}' is the same in nearly all rows, so there is nothing to learn.")
    if numeric.piles:
        name, piles = target.name, ",".join(map(spelling, numeric.piles))
        raise FedlensError(
            f"The target '{name}' is exactly {piles} in many rows, far from its other values. If that means missing, "
            f"set data.missing.{name}={piles}. If it is real, give data.ranges.{name}=LOW,HIGH around all its values."
        )
    return Regression(name=target.name, numeric=numeric.model_copy(update={"missing": False}))

"""Agreeing on categories and classes. A site names only the labels that enough of its people share."""

from collections.abc import Mapping, Sequence

import pandas as pd

from fedlens.arrays import Array
from fedlens.data.cells import label_key, meanings, positions, spelling
from fedlens.data.holdout import count_people
from fedlens.data.schema import UNLABELLED, Target
from fedlens.data.settings import RULE, Task
from fedlens.data.site_rows import Source, site_persons, site_table
from fedlens.errors import FedlensError, quoted, suggestion
from fedlens.federation.answers import Labels
from fedlens.federation.site import Site
from fedlens.federation.steps import step

MAX_CATEGORIES = 1000
MAX_CLASSES = 100
_POSITIVE, _NEGATIVE = ("1", "true", "yes"), ("0", "false", "no")

Named = Mapping[str, Mapping[str, Sequence[str]]]
"""By site and column: the labels that the site named."""


@step("the categories and classes that at least the smallest group of this site's people share")
def common_labels(site: Site, *, source: Source, columns: list[str]) -> Labels:
    table, persons = site_table(site, source), site_persons(site, source)
    counts, copies = {}, pd.factorize(table.row_hashes())[0]
    if not (source.group or site.promise) and copies.max() >= len(table) / 2:
        persons = copies  # where most rows are distinct, the copies of a row are one person
    for name in columns:
        labels = table.labels(name)
        pairs = pd.DataFrame({"person": persons, "label": labels.codes})[labels.codes >= 0]
        # Under differential privacy a person has one vote in each column.
        votes = pairs.drop_duplicates("person" if site.promise else None)["label"].value_counts()
        counts[name] = {labels.names[code]: float(count) for code, count in zip(votes.index, votes, strict=True)}
    return Labels(counts, people=count_people(persons))


def united(named: Named, column: str) -> tuple[str, ...]:
    """The labels that any site named, once each, with numbers in numeric order."""
    labels = sorted(label for answer in named.values() for label in answer[column])
    labels.sort(key=lambda label: label_key(label) not in _POSITIVE + _NEGATIVE)  # so that yes is shown for Y
    # Yes and 1 are one label, unless a site has both.
    apart = any(
        len(set(meanings(labels, own[column]))) < len(set(map(label_key, own[column]))) for own in named.values()
    )
    spellings: dict[str, str] = {}
    for label, key in zip(labels, map(label_key, labels) if apart else meanings(labels, labels), strict=True):
        spellings.setdefault(key, label)
    ordered = sorted(spellings.values(), key=label_key)
    try:
        return tuple(sorted(ordered, key=float))
    except ValueError:
        return tuple(ordered)


def class_target(name: str, labels: Sequence[str], positive: Sequence[str], task: Task | None) -> Target:
    """The target of a classification, before `positive_last` has put a binary one's classes in order."""
    if positive:
        if task not in (None, "binary"):
            raise FedlensError(f"data.positive makes the task binary, but task is set to {task}. Remove one of them.")
        if RULE.fullmatch(positive[0]):
            return Target(
                name=name, task="binary", classes=(f"not {positive[0]}", positive[0]), positive=(positive[0],)
            )
        known = {label_key(label): label for label in labels}
        shown = " or ".join(known.get(label_key(label), spelling(label)) for label in positive)
        negative = (label for label, at in zip(labels, positions(positive, labels), strict=True) if at < 0)
        rest = [label for label in negative if label_key(label) not in UNLABELLED]
        classes = (rest[0] if len(rest) == 1 else f"not {shown}", shown)
        return Target(name=name, task="binary", classes=classes, positive=tuple(positive))
    labels = [label for label in labels if label != "."]  # as SAS and Stata write a missing value
    if len(labels) < 2:
        raise FedlensError(
            f"The target '{name}' has {len(labels)} class that enough rows of one site share, and two are needed. "
            "Name a rare positive class with data.positive, or set task=regression."
        )
    if len(labels) > MAX_CLASSES:
        raise FedlensError(f"The target '{name}' has {len(labels)} classes, and the limit is {MAX_CLASSES}.")
    if task == "binary" and len(labels) > 2:
        raise FedlensError(f"The target '{name}' has the classes {quoted(labels)}. Choose with data.positive.")
    return Target(name=name, task=task or ("binary" if len(labels) == 2 else "multiclass"), classes=tuple(labels))


def positive_last(target: Target, counts: Array, labels: Sequence[str]) -> Target:
    """The positive class is the one that the user named, else 1, true or yes, else the rarer."""
    if target.positive and counts.min() == 0:
        hint = suggestion(target.positive[0], labels)
        share = "no row" if counts[1] == 0 else "every row"
        raise FedlensError(f"data.positive is {quoted(target.positive)}, which {share} of '{target.name}' is.{hint}")
    if target.task != "binary" or target.positive:
        return target
    first, second = (label_key(label) in _POSITIVE for label in target.classes)
    swap = first if first != second else counts[0] < counts[1]
    return target.model_copy(update={"classes": target.classes[::-1]}) if swap else target

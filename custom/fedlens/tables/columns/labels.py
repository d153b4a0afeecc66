"""Agreeing on categories and classes. A site names only the labels that enough of its people share."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from fedlens.data import Source, Target, count_people, site_persons, site_table
from fedlens.data.holdout import one_row_each
from fedlens.data.labels import MAX_CLASSES, label_counts
from fedlens.data.targets import RULE, Binary, Multiclass, Task
from fedlens.errors import FedlensError, quoted, suggestion
from fedlens.federation import BY_RECORD, WITHOUT_DP, Labels, Site, step
from fedlens.reading import NO_OUTCOME, label_key, positions, truth
from fedlens.reading.cells import spelling


@step(
    "the categories and classes that at least the smallest group of this site's people share",
    under=WITHOUT_DP | BY_RECORD,
    sensitivity=lambda arguments: math.sqrt(len(arguments["columns"])),
)
def common_labels(site: Site, *, source: Source, columns: list[str]) -> Labels:
    table, persons, bounded = site_table(site, source), site_persons(site, source), site.mechanism.bounded
    counts, copies = {}, pd.factorize(table.row_hashes())[0]
    if not (source.group or bounded) and copies.max() >= len(table) / 2:
        persons = copies  # where most rows are distinct, the copies of a row are one person
    for name in columns:
        labels = table.labels(name)
        pairs = pd.DataFrame({"person": persons, "label": labels.codes})[labels.codes >= 0]
        # A person has one vote for each of their labels or, if their effect is bounded, for one drawn at random.
        votes = pairs.iloc[one_row_each(pairs["person"].to_numpy(), site.rng)] if bounded else pairs.drop_duplicates()
        counts[name] = label_counts(labels, votes.index.to_numpy())
    return Labels(counts, people=count_people(persons))


def class_target(name: str, labels: Sequence[str], positive: Sequence[str], task: Task | None) -> Binary | Multiclass:
    """Return the target of a classification, before `positive_last` has put a binary one's classes in order."""
    if positive:
        if task not in (None, "binary"):
            raise FedlensError(f"data.positive makes the task binary, but task is set to {task}. Remove one of them.")
        if RULE.fullmatch(positive[0]):
            return Binary(name=name, classes=(f"not {positive[0]}", positive[0]), positive=(positive[0],))
        known = {label_key(label): label for label in labels}
        shown = " or ".join(known.get(label_key(label), spelling(label)) for label in positive)
        negative = (label for label, at in zip(labels, positions(positive, labels), strict=True) if at < 0)
        rest = [label for label in negative if label_key(label) not in NO_OUTCOME]
        classes = (rest[0] if len(rest) == 1 else f"not {shown}", shown)
        return Binary(name=name, classes=classes, positive=tuple(positive))
    labels = [label for label in labels if label != "."]  # as SAS and Stata write a missing value
    if len(labels) < 2:
        raise FedlensError(
            f"The target '{name}' has {len(labels)} class that enough rows of one site share, and two are needed. "
            "Name a rare positive class with data.positive, or set task=regression. Under differential privacy a class "
            "needs dozens of rows at one site, or rows in --public."
        )
    if len(labels) > MAX_CLASSES:
        raise FedlensError(f"The target '{name}' has {len(labels)} classes, and the limit is {MAX_CLASSES}.")
    if task == "binary" and len(labels) > 2:
        raise FedlensError(f"The target '{name}' has the classes {quoted(labels)}. Choose with data.positive.")
    kind = Binary if len(labels) == 2 and task != "multiclass" else Multiclass
    return kind(name=name, classes=tuple(labels))


def needs_class_counts(target: Target) -> bool:
    """Tell whether nothing but being the rarer class can make one the positive class."""
    one_says_yes = sum(truth(name) is True for name in target.classes) == 1
    return isinstance(target, Binary) and not target.positive and not one_says_yes


def positive_last(target: Binary, counts: Mapping[str, float], labels: Sequence[str]) -> Binary:
    """The positive class is the one that the user named, else the one that says yes, else the rarer."""
    first, second = target.classes
    if target.positive:
        if 0 in counts.values():
            hint = suggestion(target.positive[0], labels)
            rows = "no row" if counts[second] == 0 else "every row"
            raise FedlensError(
                f"data.positive is {quoted(target.positive)}, which {rows} of '{target.name}' is, give or take a few."
                + hint
            )
        return target
    swap = counts.get(first, 0) < counts.get(second, 0) if needs_class_counts(target) else truth(first)
    return target.model_copy(update={"classes": (second, first)}) if swap else target

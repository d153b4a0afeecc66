"""Labels that deserve a second look, as where one site writes F and M, and another female and male.

Messages name no site, since only the server learns which site named which label.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedlens.data.labels import Named, united
from fedlens.data.targets import Task
from fedlens.errors import FedlensError, quoted
from fedlens.reading import NO_OUTCOME, label_key, positions
from fedlens.reading.cells import numbers


def _separate_vocabularies(named: Named, column: str) -> list[list[str]]:
    """Return the labels of each group of sites that shares none with the others. One label alone tells too little."""
    labels, vocabularies = united(named, column), list[set[str]]()
    for answer in named.values():
        own = {labels[at] for at in positions(labels, answer[column]) if label_key(labels[at]) not in NO_OUTCOME}
        joined = own.union(*(words for words in vocabularies if words & own))
        vocabularies = [words for words in vocabularies if not words & own] + [joined]
    several = sorted(sorted(words) for words in vocabularies if len(words) > 1)
    return several if len(several) > 1 else []


def _mismatch(column: str, vocabularies: list[list[str]]) -> str:
    first, second = (f"{quoted(words[:4])}, …" if len(words) > 4 else quoted(words) for words in vocabularies[:2])
    return f"Sites share no value of '{column}': some have {first}, and others {second}."


def label_warnings(named: Named, columns: Sequence[str]) -> list[str]:
    advice = "They count as different. If they mean the same, spell them alike."
    separate = {column: _separate_vocabularies(named, column) for column in columns}
    return [f"{_mismatch(column, vocabularies)} {advice}" for column, vocabularies in separate.items() if vocabularies]


def number_warnings(named: Named, columns: Sequence[str]) -> list[str]:
    """Warn of columns of a few numbers and a word or two, which may as well be counts as codes."""
    found = []
    for column in columns:
        labels = pd.Series(united(named, column), dtype="str")
        text = labels[~np.isfinite(numbers(labels).values)]
        if 0 < 2 * len(text) < len(labels) - len(text):
            found.append(
                f"'{column}' has numbers and text, such as '{text.iloc[0]}', and is read as categories. If the text "
                f"means a missing value, list it in data.missing.{column}."
            )
    return found


def check_classes(named: Named, target: str, positive: Sequence[str], task: Task | None) -> None:
    """Two codings of a binary target would otherwise be four classes, or leave some sites without positives."""
    vocabularies = _separate_vocabularies(named, target)
    if task or not vocabularies:
        return
    problem = f"{_mismatch(target, vocabularies)} Spell them alike, or list every positive one in data.positive."
    if positive and any(positions(positive, words).max() < 0 for words in vocabularies):
        raise FedlensError(f"{problem} If some sites have none, set task=binary.")
    if not positive and all(len(words) == 2 for words in vocabularies):
        raise FedlensError(f"{problem} If they are different classes, set task=multiclass.")

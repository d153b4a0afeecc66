"""Sites that code a column differently, as where one writes F and M, and another female and male.

Only the server learns which site named which label, so a message names sites only for a column of two values.
"""

from collections.abc import Collection, Sequence

from fedlens.data.labels import Named, united
from fedlens.data.targets import Task
from fedlens.errors import FedlensError, quoted
from fedlens.reading import NO_OUTCOME, label_key, positions
from fedlens.reading.cells import is_number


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


def _different_pairs(named: Named, column: str) -> str | None:
    """Describe sites that each have two values but not the same two, as with 0 and 1 against 1 and 2."""
    labels, sites = united(named, column), dict[tuple[str, ...], list[str]]()
    for site, answer in named.items():
        own = sorted(set(positions(labels, answer[column]).tolist()) - {-1})
        if len(pair := tuple(labels[at] for at in own if label_key(labels[at]) not in NO_OUTCOME)) == 2:
            sites.setdefault(pair, []).append(site)
    if len(sites) < 2:
        return None
    codings = [f"'{first}' and '{second}' at site {quoted(names)}" for (first, second), names in sites.items()]
    return f"Sites code '{column}' differently: {'; '.join(codings)}."


def coding_warnings(named: Named, columns: Sequence[str], two_valued: Collection[str]) -> list[str]:
    found = []
    for column in columns:
        problem = _different_pairs(named, column) if column in two_valued else None
        if not problem and (vocabularies := _separate_vocabularies(named, column)):
            problem = _mismatch(column, vocabularies)
        if problem:
            found.append(f"{problem} Each value counts as it is written. If they mean the same, code them alike.")
    return found


def check_classes(named: Named, target: str, positive: Sequence[str], task: Task | None, *, two_valued: bool) -> None:
    """Two codings of a binary target would otherwise be more classes, or leave some sites with the wrong positives."""
    if task:
        return
    if vocabularies := _separate_vocabularies(named, target):
        problem = f"{_mismatch(target, vocabularies)} Spell them alike, or list every positive one in data.positive."
        if positive and any(positions(positive, words).max() < 0 for words in vocabularies):
            raise FedlensError(f"{problem} If some sites have none, set task=binary.")
        if not positive and all(len(words) == 2 for words in vocabularies):
            raise FedlensError(f"{problem} If they are different classes, set task=multiclass.")
        return
    labels = united(named, target)
    # Under privacy noise nothing shows that a site has no third value, but 0, 1 and 2 in two pairs is sign enough.
    pairs_only = labels == ("0", "1", "2") and all(len(answer[target]) <= 2 for answer in named.values())
    numerals = all(map(is_number, labels))
    if (two_valued or pairs_only) and (numerals or not positive) and (pairs := _different_pairs(named, target)):
        remedy = "task=binary" if positive else "task=multiclass, or list every positive one in data.positive"
        raise FedlensError(f"{pairs} Code it alike. If each value means the same at every site, set {remedy}.")

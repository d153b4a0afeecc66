"""Columns that give away the target, or that record what came after it.

Each site judges its own rows and sends votes, since a bin of a column's values may hold one person.
"""

import re
from statistics import NormalDist

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data import TRAIN, Plan, Target, count_people, site_part, site_parts, site_table
from fedlens.data.features import Categorical, Numeric
from fedlens.data.holdout import rows_per_person
from fedlens.data.score_estimates import nearest_counts
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, Votes, stage, step
from fedlens.reading import Table
from fedlens.tables.columns.profile import words

_EDGES = np.array([NormalDist().inv_cdf(number / 24) for number in range(1, 24)])
_GIVES_AWAY = 0.95  # of the target's variance
_STRONG, _NEARLY_STRONG, _TELLING = 0.92, 0.88, 0.7  # a column's AUROC by itself
_MOST_STRONG = 2  # where more columns are strong, as with measurements of one tumour, the task is simply easy
_MOSTLY, _NEARLY_ALL = 0.75, 0.95  # a class's share of the rows without a value
_FEWEST = 20  # rows, below which a coincidence is likely
_FOLLOW_UP = re.compile(
    r".*\b(follow ?up|fu ?(time|days|months|years)|surv(ival|time)?|censor\w*|(time|days|months|years) (to|until) "
    r"(event|death|last \w+|relapse|recurrence|progression)|(os|pfs|dfs|rfs) ?(time|days|months|years))\b.*"
    r"|time|days|months|years|tte"
)
_ADVICE = "If it is not known before the outcome, leave it out with data.drop."


@step(
    "votes on how well a column alone predicts the target, and the classes of the rows in which it is missing",
    {"votes": Votes("features questions"), "classes": Blurred("features 2 classes")},
    COUNTS,
)
def giveaway_votes(site: Site, *, plan: Plan) -> Sum:
    """The questions: could it judge, does it give away, could it rank, does it stand out, and does it tell much.

    `classes` counts the rows with a missing cell, and then the others.
    """
    schema, rows, target = plan.columns, site_part(site, plan, TRAIN), plan.columns.target
    table, training = site_table(site, plan.source), site_parts(site, plan) == TRAIN
    terms = target.variance_terms(rows.y)
    verdicts = []
    areas = []
    classes = []
    others = count_people(rows.persons[rows.y != np.sort(rows.y)[len(rows) // 2]])
    ranks = target.task == "binary" and others >= max(_FEWEST / 2, site.policy.min_group)
    half = pd.util.hash_array(rows.persons) % 2 == 0
    for feature in schema.features:
        bins, missing = (whole[training] for whole in _bins(feature, table))
        verdicts.append(_gives_away(bins, terms) if others >= site.policy.min_group else None)
        areas.append(_auroc_alone(bins, rows.y, half) if ranks else 0.5)
        classes.append([[np.sum(some & term) for term in terms[: len(target.classes)]] for some in (missing, ~missing)])
    few_strong = others >= 2 * _FEWEST and sum(area >= _NEARLY_STRONG for area in areas) <= _MOST_STRONG
    votes = [
        [verdict is not None, bool(verdict), ranks, few_strong and area >= _STRONG, area >= _TELLING]
        for verdict, area in zip(verdicts, areas, strict=True)
    ]
    lasting = np.outer([0, 1], site.mechanism.lasting_blur("classes", len(target.classes)))  # most columns miss none
    return Sum({"votes": votes, "classes": classes + lasting}, rows.people, {"classes": rows_per_person(rows.persons)})


def _bins(feature: Numeric | Categorical, table: Table) -> tuple[Array, Array]:
    """Return each row's bin, and whether its cell is missing or in a pile."""
    if isinstance(feature, Categorical):
        codes = feature.codes(table)
        return codes, codes > len(feature.categories)
    values = feature.measured(feature.values(table))
    standard, position = feature.within_range(values), np.zeros(len(values), np.uint8)
    for edge in _EDGES:  # comparing with each edge is much faster than a search
        position += standard > edge
    return np.where(np.isnan(values), len(_EDGES) + 1, position), np.isnan(values)


def _gives_away(bins: Array, terms: list[Array]) -> bool | None:
    """Tell whether the bins explain nearly all of the target's variance; None if the rows are too few to tell."""
    counts = np.bincount(bins)
    coordinates = np.stack([np.bincount(bins, term) for term in terms[:-1]], axis=1)
    if (freedom := len(bins) - np.count_nonzero(counts)) < _FEWEST:
        return None
    spread = terms[-1].sum() - np.square(coordinates.sum(0)).sum() / len(bins)
    unexplained = terms[-1].sum() - (np.square(coordinates[counts > 0]).sum(1) / counts[counts > 0]).sum()
    return bool(unexplained / freedom < (1 - _GIVES_AWAY) * spread / (len(bins) - 1))


def _auroc_alone(bins: Array, y: Array, half: Array) -> float:
    """Rank each half of the people by their bin's outcome rate in the other half."""
    cells = np.bincount(4 * bins.astype(int) + 2 * half + y.astype(int), minlength=4 * (int(bins.max()) + 1))
    counts, areas = cells.reshape(-1, 2, 2), []
    for fitted, scored in ((counts[:, 0], counts[:, 1]), (counts[:, 1], counts[:, 0])):
        negatives, positives = scored[np.argsort((fitted[:, 1] + y.mean()) / (fitted.sum(axis=1) + 1))].T
        pairs = max(negatives.sum() * positives.sum(), 1)
        areas.append(np.sum(positives * (negatives.cumsum() - negatives / 2)) / pairs)
    return float(np.mean(areas))


@stage("giveaways", [giveaway_votes])
def find_giveaways(federation: Federation, *, plan: Plan, rows_each: float) -> list[str]:
    """A person has about `rows_each` rows. There is no privacy mechanism, so there `fedlens check` stands in."""
    if not federation.allows(giveaway_votes):
        return []
    sums = federation.sum(giveaway_votes(plan=plan))
    target = plan.columns.target
    found = list[str | None]()
    labels = {entry.name: entry.label for entry in plan.columns.reading.dictionary}
    for feature, votes, classes in zip(plan.columns.features, sums["votes"], sums["classes"], strict=True):
        name, (judged, gives_away, ranked, stands_out, tells) = feature.name, votes
        timed = any(_FOLLOW_UP.fullmatch(" ".join(words(text))) for text in (name, labels.get(name, "")))
        if gives_away > judged / 2:
            found.append(f"'{name}' alone nearly gives away '{target.name}'. {_ADVICE}")
        elif timed and isinstance(feature, Numeric) and tells > ranked / 2:
            found.append(
                f"'{name}' predicts '{target.name}' well, and is named like a follow-up time, which ends at the event "
                f"and so gives it away. {_ADVICE} Times to an event are not supported."
            )
        elif stands_out > ranked / 2:
            found.append(f"'{name}' alone predicts '{target.name}' with an AUROC above 0.9. {_ADVICE}")
        elif target.classes:
            people = nearest_counts(classes, classes.sum(axis=1)) / rows_each
            found.append(_telling_gaps(target, feature, people, max(_FEWEST, federation.min_group)))
    return [warning for warning in found if warning]


def _telling_gaps(target: Target, feature: Numeric | Categorical, classes: Array, fewest: int) -> str | None:
    missing, others = classes
    if min(missing.sum(), others.sum()) < fewest:
        return None
    likeliest = int(missing.argmax())
    share, elsewhere = missing[likeliest] / missing.sum(), others[likeliest] / others.sum()
    halves_the_doubt = 1 - share <= (1 - elsewhere) / 2
    beyond_chance = share - elsewhere > 2 / np.sqrt(missing.sum())
    if not (share >= _MOSTLY and elsewhere < 0.9 and halves_the_doubt and beyond_chance):
        return None
    says = "nearly gives away" if share >= _NEARLY_ALL and elsewhere <= 0.5 else "says something of"
    state = "missing or far off" if isinstance(feature, Numeric) and feature.piles else "missing"
    return (
        f"'{feature.name}' {says} '{target.name}' by being {state}: about {round(share * 20) * 5}% of those rows are "
        f"'{target.classes[likeliest]}', against {round(elsewhere * 20) * 5}% of the others. The model may learn how "
        "or where it was recorded."
    )

"""Numbers that deserve a second look: they nearly give away the target, stand for a missing value, or differ in unit.

Each site judges its own rows and sends votes, since a bin of a column's values may hold one person.
"""

from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.data import TRAIN, Plan, Target, count_people, site_part, site_parts, site_persons, site_table
from fedlens.data.features import Categorical, Numeric
from fedlens.data.holdout import rows_per_person
from fedlens.data.score_estimates import nearest_counts
from fedlens.data.targets import Regression
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, Votes, stage, step
from fedlens.tables.columns.profile import FEW_VALUES

CODES = np.array([0, -1, -9, -99, -999, -9999, 9, 99, 999, 9999, 99999])
_EDGES = np.array([NormalDist().inv_cdf(number / 24) for number in range(1, 24)])
_GIVES_AWAY = 0.95  # of the target's variance
_FAR = 3.8  # standard deviations of the other values
_OTHER_UNIT = 8  # of the site's own standard deviations; sites that only serve other people are seldom so far off
_MOSTLY, _NEARLY_ALL = 0.75, 0.9  # a class's share of the rows without a value, and of all others
_FEWEST = 20  # rows, below which a coincidence is likely


def _numeric_columns(plan: Plan) -> dict[str, Numeric]:
    columns = {feature.name: feature for feature in plan.columns.features if isinstance(feature, Numeric)}
    if isinstance(target := plan.columns.target, Regression):
        columns[target.name] = target.numeric
    return columns


def _training_values(site: Site, plan: Plan, column: Numeric) -> tuple[Array, Array]:
    """Return the column's values in the training rows that have one, and those rows' persons."""
    values = column.values(site_table(site, plan.source))
    present = (site_parts(site, plan) == TRAIN) & ~np.isnan(values)
    return values[present], site_persons(site, plan.source)[present]


@step(
    "votes on whether a column alone gives away the target, and the classes of the rows in which it is missing",
    {"judged": Votes("features"), "gives_away": Votes("features"), "classes": Blurred("features 2 classes")},
    COUNTS,
)
def giveaway_votes(site: Site, *, plan: Plan) -> Sum:
    """`classes` counts the rows with a missing cell, and then the others."""
    schema, rows, target = plan.columns, site_part(site, plan, TRAIN), plan.columns.target
    table, training = site_table(site, plan.source), site_parts(site, plan) == TRAIN
    terms, verdicts, classes = target.variance_terms(rows.y), [], []
    varies = count_people(rows.persons[rows.y != np.sort(rows.y)[len(rows) // 2]]) >= site.policy.min_group
    for feature in schema.features:
        if isinstance(feature, Categorical):
            bins = feature.codes(table)[training]
            missing = bins > len(feature.categories)
        else:
            missing = np.isnan(values := feature.values(table)[training])
            bins = np.where(missing, len(_EDGES) + 1, _bin_of(feature.within_range(values)))
        verdicts.append(_gives_away(bins, terms) if varies else None)
        classes.append([[np.sum(some & term) for term in terms[: len(target.classes)]] for some in (missing, ~missing)])
    votes = {"judged": [one is not None for one in verdicts], "gives_away": list(map(bool, verdicts))}
    lasting = np.outer([0, 1], site.mechanism.lasting_blur("classes", len(target.classes)))  # most columns miss none
    return Sum(votes | {"classes": classes + lasting}, rows.people, {"classes": rows_per_person(rows.persons)})


def _bin_of(standard: Array) -> Array:
    """Find each value's bin among equally likely ones. Comparing with each edge is much faster than a search."""
    position = np.zeros(len(standard), np.uint8)
    for edge in _EDGES:
        position += standard > edge
    return position


def _gives_away(bins: Array, terms: list[Array]) -> bool | None:
    """Tell whether the bins explain nearly all of the target's variance; None if the rows are too few to tell."""
    counts, coordinates = np.bincount(bins), np.stack([np.bincount(bins, term) for term in terms[:-1]], axis=1)
    if (freedom := len(bins) - np.count_nonzero(counts)) < _FEWEST:
        return None
    spread = terms[-1].sum() - np.square(coordinates.sum(0)).sum() / len(bins)
    unexplained = terms[-1].sum() - (np.square(coordinates[counts > 0]).sum(1) / counts[counts > 0]).sum()
    return bool(unexplained / freedom < (1 - _GIVES_AWAY) * spread / (len(bins) - 1))


@step(
    "each numeric column's sum, and votes on whether a value such as 0, -1 or 999 lies far from the others",
    {"sums": Blurred("columns 2"), "far": Votes("columns codes"), "rows": Blurred("columns codes")},
)
def code_votes(site: Site, *, plan: Plan) -> Sum:
    """`sums` are the rows with a value and their total. `rows` counts only the codes that are far."""
    sums, far, rows, people = [], [], [], []
    for column in _numeric_columns(plan).values():
        values, persons = _training_values(site, plan, column)
        standard = column.within_range(values)
        sums.append([len(standard), standard.sum()])
        far.append([_is_far_code(column, code, values, persons, site.policy.min_group) for code in CODES])
        rows.append([np.sum(values == code) * is_far for code, is_far in zip(CODES, far[-1], strict=True)])
        people.append(count_people(persons))
    cells = {"sums": np.reshape(sums, (-1, 2)), "far": far, "rows": rows}
    each = rows_per_person(site_part(site, plan, TRAIN).persons)
    return Sum(cells, np.array(people), {"sums": each, "rows": each})


def _is_far_code(column: Numeric, code: int, values: Array, persons: Array, min_group: int) -> bool:
    coded = values == code
    few_values = column.high - column.low <= (2 if column.whole else 0)
    if few_values or count_people(persons[coded]) < min_group or np.sum(~coded) < _FEWEST:
        return False
    rest, at = column.within_range(values[~coded]), column.within_range(np.array(code))
    return bool(rest.std() > 1e-3 and abs(at - rest.mean()) > _FAR * rest.std())


@step(
    "for each numeric column, whether this site's values lie far from everyone's mean",
    {"far": Votes("columns")},
    COUNTS,
)
def unit_votes(site: Site, *, plan: Plan, means: dict[str, float], doubt: Array) -> Sum:
    """The blur may have moved each of the `means` by its `doubt`."""
    columns, votes, people = _numeric_columns(plan), [], []
    for (name, mean), slack in zip(means.items(), doubt, strict=True):
        values, persons = _training_values(site, plan, columns[name])
        standard, varied = columns[name].within_range(values), len(np.unique(values)) > FEW_VALUES
        votes.append(varied and abs(standard.mean() - mean) > _OTHER_UNIT * standard.std() + slack + 1e-6)
        people.append(count_people(persons))
    return Sum({"far": votes}, np.array(people))


@stage("checks", [giveaway_votes, code_votes, unit_votes])
def examine(federation: Federation, *, plan: Plan, rows_each: float) -> list[str]:
    """Return the warnings about numbers. They have no privacy mechanism, so `fedlens check` gives them in its place.

    A person has about `rows_each` rows.
    """
    if not federation.allows(giveaway_votes):
        return []
    votes, target = federation.sum(giveaway_votes(plan=plan)), plan.columns.target
    found: list[str | None] = []
    for index, name in enumerate(plan.columns.names):
        if votes["gives_away"][index] > votes["judged"][index] / 2:
            advice = "If it is not known before the outcome, leave it out with data.drop."
            found.append(f"'{name}' alone nearly gives away '{target.name}'. {advice}")
        elif target.classes:
            people = nearest_counts(votes["classes"][index], votes["classes"][index].sum(axis=1)) / rows_each
            found.append(_telling_gaps(target, name, people, max(_FEWEST, federation.min_group)))
    if names := list(_numeric_columns(plan)):
        sums = federation.sum(code_votes(plan=plan))
        found += _missing_codes([name for name in names if name != target.name], sums)
        count = np.maximum(sums["sums"][:, 0], 1)
        means = dict(zip(names, (sums["sums"][:, 1] / count).tolist(), strict=True))
        found += _other_units(federation, plan, means, 4 * federation.blur * rows_each / count)
    return [warning for warning in found if warning]


def _telling_gaps(target: Target, name: str, classes: Array, fewest: int) -> str | None:
    missing, others = classes
    if min(missing.sum(), others.sum()) < fewest:
        return None
    likeliest = int(missing.argmax())
    share, elsewhere = missing[likeliest] / missing.sum(), others[likeliest] / others.sum()
    halves_the_doubt, beyond_chance = 1 - share <= (1 - elsewhere) / 2, share - elsewhere > 2 / np.sqrt(missing.sum())
    if not (share >= _MOSTLY and elsewhere < _NEARLY_ALL and halves_the_doubt and beyond_chance):
        return None
    return (
        f"'{name}' nearly gives away '{target.name}' by being missing: about {round(share * 20) * 5}% of those rows "
        f"are '{target.classes[likeliest]}', against {round(elsewhere * 20) * 5}% of the others. The model may learn "
        "how or where it was recorded."
    )


def _missing_codes(names: list[str], sums: Arrays) -> list[str]:
    found = []
    for name, far, rows in zip(names, sums["far"], sums["rows"], strict=False):
        if far.any():
            code, count = CODES[far.argmax()], max(rows[far.argmax()], 1)
            found.append(
                f"'{name}' is exactly {code} in about {count:.0f} rows, far from its other values. If that means "
                f"missing, set data.missing.{name}={code}."
            )
    return found


def _other_units(federation: Federation, plan: Plan, means: Mapping[str, float], doubt: Array) -> list[str]:
    if len(federation.sites) < 2:
        return []
    votes = federation.sum(unit_votes(plan=plan, means=dict(means), doubt=doubt))["far"]
    return [
        f"At some site, the values of '{name}' lie far from those of the others. Check that the sites use one unit "
        "and one decimal mark; 12% is read as 0.12."
        for name, far in zip(means, votes, strict=True)
        if far
    ]

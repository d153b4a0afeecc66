"""Numbers that deserve a second look: they nearly give away the target, stand for a missing value, or differ in unit.

On units the sites vote, so that none tells its own mean.
"""

from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from fedlens.arrays import Array
from fedlens.data import TRAIN, Plan, Target, count_people, site_part, site_parts, site_persons, site_table
from fedlens.data.features import Categorical, Numeric
from fedlens.data.targets import Regression
from fedlens.federation import COUNTS, Federation, Site, Sum, stage, step
from fedlens.tables.columns.profile import FEW_VALUES

_OTHER_UNIT = 8  # of the site's own standard deviations; sites that only serve other people are seldom so far off


@step("for each numeric column, whether this site's values lie far from everyone's mean", {"far": "columns"}, COUNTS)
def unit_votes(site: Site, *, plan: Plan, means: dict[str, float]) -> Sum:
    table, persons, schema = site_table(site, plan.source), site_persons(site, plan.source), plan.columns
    columns = {feature.name: feature for feature in schema.features if isinstance(feature, Numeric)}
    if isinstance(schema.target, Regression):
        columns[schema.target.name] = schema.target.numeric
    training, votes, people = site_parts(site, plan) == TRAIN, [], []
    for name, mean in means.items():
        values = columns[name].values(table)
        present = training & ~np.isnan(values)
        standard, varied = columns[name].within_range(values[present]), len(np.unique(values[present])) > FEW_VALUES
        votes.append(varied and abs(standard.mean() - mean) > _OTHER_UNIT * standard.std() + 1e-6)
        people.append(count_people(persons[present]))
    return Sum({"far": votes}, np.array(people))


def unit_warnings(federation: Federation, plan: Plan, means: Mapping[str, float]) -> list[str]:
    if not means or len(federation.sites) < 2:
        return []
    votes = federation.sum(unit_votes(plan=plan, means=dict(means)))["far"]
    return [
        f"At some site, the values of '{name}' lie far from those of the others. Check that the sites use one unit "
        "and one decimal mark; 12% is read as 0.12."
        for name, far in zip(means, votes, strict=True)
        if far
    ]


CODES = np.array([0, -1, -9, -99, -999, -9999, 9, 99, 999, 9999, 99999])
_EDGES = np.array([NormalDist().inv_cdf(number / 24) for number in range(1, 24)])
_GIVES_AWAY = 0.95  # of the target's variance
_FAR = 3.8  # standard deviations of the other values
_MOSTLY, _NEARLY_ALL = 0.75, 0.9  # a class's share of the rows without a value, and of all others
_FEWEST = 20  # rows, below which a coincidence is likely


def _bin_of(standard: Array) -> Array:
    """Find each value's bin among equally likely ones. Comparing with each edge is much faster than a search."""
    position = np.zeros(len(standard), np.uint8)
    for edge in _EDGES:
        position += standard > edge
    return position


def _bins(feature: Numeric | Categorical) -> int:
    return feature.width + 1 if isinstance(feature, Categorical) else len(_EDGES) + 2


@step(
    "the target's sums in coarse bins of each column, and counts of values such as 0, -1 and 999",
    {"bins": "bins terms", "codes": "columns codes 2", "moments": "columns 3"},
)
def warning_sums(site: Site, *, plan: Plan) -> Sum:
    """A column's last bin holds its missing cells. The terms are 1, and then the target's `variance_terms`."""
    schema, rows, target = plan.columns, site_part(site, plan, TRAIN), plan.columns.target
    table, training = site_table(site, plan.source), site_parts(site, plan) == TRAIN
    terms = target.variance_terms(rows.y)
    bins, codes, moments = [], [], []
    for feature in schema.features:
        if isinstance(feature, Categorical):
            named = feature.codes(table)[training]
            position = np.where(named > len(feature.categories), feature.width, named)
        else:
            standard = feature.within_range(values := feature.values(table)[training])
            position = np.where(np.isnan(values), len(_EDGES) + 1, _bin_of(standard))
            present = standard[~np.isnan(values)]
            if len(present) < site.policy.min_group:
                present, values = present[:0], np.full(len(values), np.nan)
            coded = (rows.persons[values == code] for code in CODES)
            codes.append([[len(some), count_people(some)] for some in coded])
            moments.append([len(present), present.sum(), present @ present])
        bins.append(np.stack([np.bincount(position, term, _bins(feature)) for term in [None, *terms]], axis=1))
    of_numbers = {"codes": np.reshape(codes, (-1, len(CODES), 2)), "moments": np.reshape(moments, (-1, 3))}
    return Sum({"bins": np.concatenate(bins), **of_numbers}, rows.people)


@stage("checks", [warning_sums, unit_votes])
def examine(federation: Federation, *, plan: Plan) -> list[str]:
    """Return the warnings about numbers. They have no privacy mechanism, so `fedlens check` gives them in its place."""
    if not federation.allows(warning_sums):
        return []
    schema, sums = plan.columns, federation.sum(warning_sums(plan=plan))
    fewest = max(_FEWEST, federation.min_group)
    by_feature = np.split(sums["bins"], np.cumsum([_bins(feature) for feature in schema.features])[:-1])
    found = [_giveaway(schema.target, name, bins, fewest) for name, bins in zip(schema.names, by_feature, strict=True)]
    numeric, means = [feature for feature in schema.features if isinstance(feature, Numeric)], {}
    for feature, counts, moments in zip(numeric, sums["codes"], sums["moments"], strict=True):
        found.append(_missing_code(feature, counts, moments, federation.min_group))
        means[feature.name] = moments[1] / max(moments[0], 1)
    if not schema.target.classes:
        means[schema.target.name] = by_feature[0][:, 1].sum() / by_feature[0][:, 0].sum()
    return [*filter(None, found), *unit_warnings(federation, plan, means)]


def _giveaway(target: Target, name: str, bins: Array, fewest: int) -> str | None:
    counts, values, squares = bins[:, 0], bins[:, 1:-1], bins[:, -1]
    rows = counts.sum()
    overall = np.square(values.sum(0)).sum() / rows
    spread = squares.sum() - overall
    unexplained = spread - (np.square(values[counts > 0]).sum(1) / counts[counts > 0]).sum() + overall
    freedom = rows - np.count_nonzero(counts)
    advice = "If it is not known before the outcome, leave it out with data.drop."
    if freedom >= fewest and unexplained / freedom < (1 - _GIVES_AWAY) * spread / (rows - 1):
        return f"'{name}' alone nearly gives away '{target.name}'. {advice}"
    if target.classes and min(counts[-1], rows - counts[-1]) >= fewest:
        likeliest = int(values[-1].argmax())
        share, elsewhere = values[-1, likeliest] / counts[-1], values[:-1, likeliest].sum() / (rows - counts[-1])
        halves_the_doubt, beyond_chance = 1 - share <= (1 - elsewhere) / 2, share - elsewhere > 2 / np.sqrt(counts[-1])
        if share >= _MOSTLY and elsewhere < _NEARLY_ALL and halves_the_doubt and beyond_chance:
            return (
                f"'{name}' nearly gives away '{target.name}' by being missing: about {round(share * 20) * 5}% of "
                f"those rows are '{target.classes[likeliest]}', against {round(elsewhere * 20) * 5}% of the others. "
                "The model may learn how or where it was recorded."
            )
    return None


def _missing_code(feature: Numeric, counts: Array, moments: Array, min_group: int) -> str | None:
    for code, (count, people), at in zip(CODES, counts, feature.within_range(CODES), strict=True):
        rest, total, squares = moments - count * np.array([1, at, at**2])
        if people >= min_group and rest >= _FEWEST:
            deviation = np.sqrt(max(squares / rest - (total / rest) ** 2, 0))
            few_values = feature.high - feature.low <= (2 if feature.whole else 0)
            if deviation > 1e-3 and abs(at - total / rest) > _FAR * deviation and not few_values:
                return (
                    f"'{feature.name}' is exactly {code} in {count:.0f} rows, far from its other values. If that means "
                    f"missing, set data.missing.{feature.name}={code}."
                )
    return None

"""Sites that measure a column in another unit, such as pounds for kilograms.

Another unit multiplies every value, so the logarithms of the sites' values fall into two camps that hardly overlap.
Hospitals that only serve other people differ by much less than their own patients do.
"""

import math

import numpy as np

from fedlens.arrays import Array
from fedlens.data import TRAIN, Numeric, Plan, count_people, site_parts, site_persons, site_table
from fedlens.data.targets import Regression
from fedlens.errors import quoted
from fedlens.federation import Federation, Labels, Measured, Site, Sizes, Sum, Votes, stage, stage_cache, step
from fedlens.tables.columns.profile import FEW_VALUES

_FEWEST = 20  # people, below which a coincidence is likely
_LEAST_FACTOR, _GREAT_FACTOR = 1.5, 8.0
_APART, _APART_IF_GREAT = 3.0, 2.0  # between the camps, in the deviations within a site
_BETWEEN = 0.6  # from the mean of all towards a camp, in the same deviations
_SIDES = {"greater": 1, "smaller": -1}
_TRIM = 0.02  # of the values at each end, so that no outlier counts for much
_SMALLER_CAMP = 0.85  # its distance from the mean is at least the deviation between the sites, give or take chance


def _numeric_columns(plan: Plan) -> list[Numeric]:
    columns = [feature for feature in plan.columns.features if isinstance(feature, Numeric)]
    if plan.source.target and isinstance(target := plan.columns.target, Regression):
        columns.append(target.numeric)
    return [column for column in columns if not column.whole or column.high - column.low > FEW_VALUES]


@stage_cache
def _logarithms(site: Site, plan: Plan) -> Array:
    """Return for each column its people, and the mean and variance of their logarithms; zeros if they are too few."""
    table, training = site_table(site, plan.source), site_parts(site, plan) == TRAIN
    persons, found = site_persons(site, plan.source), []
    for column in _numeric_columns(plan):
        sizes = np.abs(column.measured(column.values(table)))
        kept = training & (sizes > 0)
        logs = np.log(sizes[kept] / (abs(column.centre) + column.scale))
        people = count_people(persons[kept])
        if people >= max(_FEWEST, site.policy.min_group) and len(np.unique(logs[:5000])) > FEW_VALUES:
            trim = max(_TRIM, 2 / people)
            logs = np.clip(logs, *np.quantile(logs, [trim, 1 - trim]))
            found.append([people, logs.mean(), logs.var()])
        else:
            found.append([0, 0, 0])
    return np.array(found)


@step(
    "the mean and variance of each numeric column's logarithm, times the site's number of training rows",
    {"weight": Sizes("columns"), "moments": Measured("columns 3")},
)
def logarithm_sums(site: Site, *, plan: Plan) -> Sum:
    """`moments` are the mean, its square and the variance."""
    people, mean, variance = _logarithms(site, plan).T
    rows = np.sum(site_parts(site, plan) == TRAIN)
    one_person = np.stack([np.sqrt(variance), 2 * np.abs(mean) * np.sqrt(variance), 1.5 * variance], axis=1)
    sums = {"weight": np.full(len(mean), rows), "moments": rows * np.stack([mean, mean**2, variance], axis=1)}
    return Sum(sums, people, {"moments": rows * one_person / np.maximum(people, 1)[:, None]})


@step("whether this site's values of a numeric column are several times those of the others, or a fraction of them")
def unit_verdicts(site: Site, *, plan: Plan, moments: Array) -> Labels:
    """`moments` has everyone's mean logarithm, and its variance between the sites and within them."""
    verdicts: dict[str, dict[str, float]] = {}
    for column, (people, own, variance), (mean, between, within) in zip(
        _numeric_columns(plan), _logarithms(site, plan), moments, strict=True
    ):
        offset = abs(own - mean)
        if people and offset > _SMALLER_CAMP * math.sqrt(between):
            # Of two camps, the other lies on the far side of the mean at the distance that gives this variance.
            distance = offset + between / offset - 2 * math.sqrt(variance / people)
            apart = _APART_IF_GREAT if distance > math.log(_GREAT_FACTOR) else _APART
            if distance > max(math.log(_LEAST_FACTOR), apart * math.sqrt(within)):
                verdicts[column.name] = {"greater" if own > mean else "smaller": people}
    return Labels(verdicts, count_people(site_persons(site, plan.source)))


@step(
    "for a few numeric columns, votes on whether this site lies between the sites that stand out and the others",
    {"between": Votes("columns sides")},
)
def between_votes(site: Site, *, plan: Plan, moments: Array, outlying: dict[str, list[str]]) -> Sum:
    """`outlying` has the sites that stand out, by column."""
    votes = []
    for column, (people, own, _), (mean, _, within) in zip(
        _numeric_columns(plan), _logarithms(site, plan), moments, strict=True
    ):
        if column.name in outlying:
            asked = people > 0 and site.name not in outlying[column.name]
            votes.append([asked and sign * (own - mean) > _BETWEEN * math.sqrt(within) for sign in _SIDES.values()])
    return Sum({"between": votes}, count_people(site_persons(site, plan.source)))


@stage("units", [logarithm_sums, unit_verdicts, between_votes])
def compare_units(federation: Federation, *, plan: Plan) -> list[str]:
    """Where other sites fill the room between the camps, the sites only differ by degrees."""
    if len(federation.sites) < 2 or not federation.allows(logarithm_sums) or not _numeric_columns(plan):
        return []
    sums = federation.sum(logarithm_sums(plan=plan))
    mean, square, within = (sums["moments"] / np.maximum(sums["weight"], 1)[:, None]).T
    moments = np.stack([mean, np.maximum(square - mean**2, 0), np.maximum(within, 0)], axis=1)
    verdicts, found = federation.each(unit_verdicts(plan=plan, moments=moments)), []
    by_column = {one.name: [site for site in verdicts if one.name in verdicts[site]] for one in _numeric_columns(plan)}
    if not (outlying := {name: sites for name, sites in by_column.items() if sites}):
        return []
    between = federation.sum(between_votes(plan=plan, moments=moments, outlying=outlying))["between"]
    for (name, sites), votes in zip(outlying.items(), between, strict=True):
        for side, refuted in zip(_SIDES, votes, strict=True):
            if (camp := [site for site in sites if side in verdicts[site][name]]) and not refuted:
                found.append(
                    f"At site {quoted(camp)}, the values of '{name}' lie far from those of the others: they are much "
                    f"{side}. Check that the sites use one unit and one decimal mark; 12% is read as 0.12."
                )
                break
    return found

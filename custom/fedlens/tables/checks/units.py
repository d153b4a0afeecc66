"""Numeric columns that some site seems to have in another unit. Sites vote, so none tells its own mean."""

from collections.abc import Mapping

import numpy as np

from fedlens.data.features import Numeric
from fedlens.data.holdout import TRAIN, count_people
from fedlens.data.site_rows import Plan, site_parts, site_persons, site_table
from fedlens.data.targets import Regression
from fedlens.federation.answers import Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.privacy.ring import COUNTS
from fedlens.tables.columns.profile import FEW_VALUES

_FAR = 8  # of the site's own standard deviations; sites that only serve other people are seldom so far off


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
        votes.append(varied and abs(standard.mean() - mean) > _FAR * standard.std() + 1e-6)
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

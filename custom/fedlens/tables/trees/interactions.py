"""Which pairs of features act together in trees: the mean size of their Shapley interaction index."""

import numpy as np

from fedlens.data import TRAIN, Plan, site_part
from fedlens.explain.game import Background
from fedlens.federation import Federation, Measured, Site, Sizes, Sum, stage, step
from fedlens.privacy.cells import one_persons_part
from fedlens.results.summary import Interaction
from fedlens.tables.models.model import Study
from fedlens.tables.trees.model import Trees

_FEATURES, _PAIRS = 16, 10  # the most important features are paired, and the strongest pairs are kept
_ROWS = 1000  # over all sites


@step(
    "the sum of the absolute interactions of pairs of features, over a sample of rows",
    {"total": Measured("pairs"), "rows": Sizes()},
)
def interaction_sums(
    site: Site, *, plan: Plan, model: Trees, background: Background, features: list[int], fraction: float
) -> Sum:
    rows, (first, second) = site_part(site, plan, TRAIN), np.triu_indices(len(features), 1)
    sample = rows[rows.sample(round(fraction * len(rows)), site.policy.min_group, site.rng)]
    values = model.predictor(plan.columns).interactions(sample.x, background, np.array(features))[:, first, second]
    sizes = np.abs(values).mean(axis=2) * len(rows) / plan.columns.target.unit
    one_person = one_persons_part(sizes) / sample.people
    return Sum({"total": sizes.mean(axis=0), "rows": len(rows)}, sample.people, {"total": one_person})


@stage("interactions", [interaction_sums])
def measure_interactions(
    federation: Federation, *, study: Study, background: Background, ranked: list[str]
) -> list[Interaction]:
    """`ranked` has the features' names, the most important first."""
    schema, names, model = study.plan.columns, ranked[:_FEATURES], study.predictor.model
    assert isinstance(model, Trees)
    features, fraction = list(map(schema.names.index, names)), _ROWS / study.rows
    sums = federation.sum(
        interaction_sums(plan=study.plan, model=model, background=background, features=features, fraction=fraction)
    )
    sizes = sums["total"] / sums["rows"] * schema.target.unit
    first, second = np.triu_indices(len(names), 1)
    return [
        Interaction(features=[names[first[at]], names[second[at]]], strength=float(sizes[at]))
        for at in np.argsort(-sizes)[:_PAIRS]
        if sizes[at] > 0
    ]

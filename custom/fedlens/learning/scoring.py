"""Scoring a model on the sites' test rows: overall, by subgroup, and at each site beside a model of its own."""

import math
from typing import Any

import numpy as np

from fedlens.arrays import Arrays, seeded
from fedlens.data.holdout import TEST, TRAIN, VALIDATION, count_people
from fedlens.data.schema import Target
from fedlens.data.site_rows import Part, Plan, person_shares, site_part, site_parts, site_table
from fedlens.data.subgroups import Subgroups
from fedlens.federation.answers import Figures, Sum
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import step
from fedlens.learning.intervals import intervals
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.metrics import Metrics, log_odds, metrics_from, rows_in, table_sums
from fedlens.learning.model import Model, site_model
from fedlens.learning.networks import Architecture, build_network, load_weights, weights_of
from fedlens.learning.table_training import fit, total_loss
from fedlens.privacy.ring import COUNTS

_NOISY_EDGES = np.array([-3, -1.5, -0.5, 0, 0.5, 1.5, 3])  # log-odds
_NOISY_LIMIT = 3.0  # standard deviations of the target


def _sums_by_group(
    site: Site, plan: Plan, architecture: Architecture, weights: Arrays, groups: Subgroups | None, part: int
) -> Sum:
    """The first group is everyone."""
    rows, target = site_part(site, plan, part), plan.columns.target
    logits = site_model(site, plan.columns, architecture, weights).logits(rows.x)
    members = [np.ones(len(rows), bool)]
    if groups:
        codes = groups.codes(site_table(site, plan.source))[site_parts(site, plan) == part]
        members += [codes == number for number in range(len(groups.names))]
    sums = [table_sums(target, logits[chosen], rows.y[chosen]) for chosen in members]
    people = np.array([count_people(rows.persons[chosen]) for chosen in members])
    return Sum({name: np.stack([one[name] for one in sums]) for name in sums[0]}, people)


@step(
    "the confusion matrix and histograms of scores on held-out rows",
    {"confusion": "groups classes classes", "scores": "groups outputs 2 bins"},
    COUNTS,
)
def class_scores(
    site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays, groups: Subgroups | None, part: int
) -> Sum:
    return _sums_by_group(site, plan, architecture, weights, groups, part)


@step("sums and a histogram of errors on held-out rows", {"products": "groups 5 5", "residuals": "groups bins"})
def value_scores(
    site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays, groups: Subgroups | None, part: int
) -> Sum:
    return _sums_by_group(site, plan, architecture, weights, groups, part)


def score(
    federation: Federation,
    plan: Plan,
    architecture: Architecture,
    weights: Arrays,
    groups: Subgroups | None = None,
    part: int = TEST,
) -> list[Arrays]:
    """The sums of everyone, then of each subgroup. A site leaves out a subgroup of which it has too few."""
    scores = class_scores if plan.columns.target.classes else value_scores
    call = scores(plan=plan, architecture=architecture, weights=weights, groups=groups, part=part)
    sums = federation.sum(call, training=part == VALIDATION)
    return [
        {name: values[group] for name, values in sums.items()}
        for group in range(1 + len(groups.names if groups else ()))
    ]


@step("a noised, coarse table of outcomes against predictions on test rows", {"table": "outcomes predictions"})
def noisy_scores(site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays) -> Sum:
    rows, target = site_part(site, plan, TEST), plan.columns.target
    logits, shares = site_model(site, plan.columns, architecture, weights).logits(rows.x), person_shares(rows.persons)
    if target.numeric:
        y = np.clip(target.numeric.standardise(rows.y), -_NOISY_LIMIT, _NOISY_LIMIT) / _NOISY_LIMIT
        error = np.minimum(np.abs(np.nan_to_num(y - logits[:, 0] / _NOISY_LIMIT)), 1)
        table = (np.stack([np.ones_like(y), y, y**2, error**2, error]) @ shares)[None]
    else:
        binary = target.task == "binary"
        predicted = np.searchsorted(_NOISY_EDGES, log_odds(logits)[:, 0], "right") if binary else logits.argmax(axis=1)
        table = np.zeros((len(target.classes), len(_NOISY_EDGES) + 1 if binary else len(target.classes)))
        np.add.at(table, (rows.y.astype(int), predicted), shares)
    return Sum({"table": table}, rows.people, sensitivity=_sensitivity(target))


def _sensitivity(target: Target) -> float:
    return math.sqrt(5) if target.numeric else 1.0


def score_privately(
    federation: Federation, plan: Plan, architecture: Architecture, weights: Arrays, noise: float
) -> tuple[Arrays, float]:
    """Sums in the form that `score` gives, and the deviation of the noise in their entries."""
    target = plan.columns.target
    table = federation.sum(noisy_scores(plan=plan, architecture=architecture, weights=weights), noise=noise)["table"]
    deviation = noise * _sensitivity(target) * math.sqrt(len(federation.sites))
    if target.numeric:
        products = np.zeros((5, 5))
        products[0] = np.maximum(table[0] * _NOISY_LIMIT ** np.array([0, 1, 2, 2, 1]), [0, -np.inf, 0, 0, 0])
        return {"products": products}, deviation * _NOISY_LIMIT**2
    if target.task == "multiclass":
        return {"confusion": np.maximum(table, 0), "scores": np.zeros((len(table), 2, 1))}, deviation
    return {
        "confusion": np.maximum(table.reshape(2, 2, -1).sum(-1), 0),
        "scores": np.maximum(table, 0)[None],
    }, 2 * deviation


def _own_model(site: Site, plan: Plan, architecture: Architecture, local: LocalTraining) -> Model:
    """What this site would have had alone: the same network, trained on its rows and chosen on its validation rows."""
    model = Model(plan.columns, build_network(architecture.model_copy(update={"calibration": None}), site.network))
    rows, validation = site_part(site, plan, TRAIN), site_part(site, plan, VALIDATION)
    steps = min(max(len(rows) // 100, 15), 200)
    settings = local.model_copy(update={"optimiser": "adam", "learning_rate": 0.003, "steps": steps, "epochs": None})
    best, least = weights_of(model.network), np.inf
    for _ in range(10):
        fit(model, rows, settings, site.rng)
        if (loss := total_loss(model, validation)[0]) <= least:
            best, least = weights_of(model.network), loss
    return Model(plan.columns, load_weights(model.network, best))


def _metrics(model: Model, rows: Part) -> Metrics:
    target = model.schema.target
    return with_intervals(target, table_sums(target, model.logits(rows.x), rows.y))


def described(target: Target, sums: Arrays, noise: float = 0.0) -> dict[str, Any]:
    """The `rows`, `metrics` and `intervals` of a group, which are empty if it has no rows."""
    if not sums or not rows_in(sums):
        return {"rows": None, "metrics": {}, "intervals": {}}
    metrics, spans = metrics_from(target, sums), intervals(sums, target.unit, noise)
    defined = {
        name: (min(low, value), max(high, value))
        for name, (low, high) in spans.items()
        if (value := metrics[name]) is not None
    }
    return {"rows": rows_in(sums), "metrics": metrics, "intervals": defined}


def with_intervals(target: Target, sums: Arrays) -> Metrics:
    return flat_figures(described(target, sums))


def flat_figures(group: dict[str, Any]) -> Metrics:
    """Each metric, and the ends of its interval as `…_low` and `…_high`."""
    ends = {
        f"{name}_{end}": value
        for name, span in group["intervals"].items()
        for end, value in zip(("low", "high"), span, strict=True)
    }
    return {**group["metrics"], **ends}


def own_figures(site: Site, plan: Plan, architecture: Architecture, weights: Arrays, local: LocalTraining) -> Metrics:
    """This site's sizes, the federated model's metrics on its test rows and, as `alone_…`, those of its own model."""

    def compute() -> Metrics:
        # Seeded apart from the call, since either of two steps may be the first to ask.
        site.rng, rows = seeded("own model", site.name), site_part(site, plan, TEST)
        federated = _metrics(site_model(site, plan.columns, architecture, weights), rows)
        alone = _metrics(_own_model(site, plan, architecture, local), rows) if len(rows) else {}
        sizes = {"train_rows": len(site_part(site, plan, TRAIN)), "test_rows": len(rows)}
        return {**sizes, **federated, **{f"alone_{name}": value for name, value in alone.items()}}

    return site.cached("figures", (plan, weights), compute)


@step("this site's own row counts and metrics, only if its policy has site_figures")
def site_figures(
    site: Site, *, plan: Plan, architecture: Architecture, weights: Arrays, local: LocalTraining
) -> Figures:
    return Figures(own_figures(site, plan, architecture, weights, local), site_part(site, plan, TEST).people)

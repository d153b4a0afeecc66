"""Scoring a model on the sites' held-out rows or on the server's test rows, overall and by subgroup."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fedlens.arrays import Array, Arrays, seeded
from fedlens.data import TEST, VALIDATION, Plan, count_people, person_shares, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.data.score_cells import SCORE_CELLS, ScoredRows, score_cells
from fedlens.data.score_sums import FINE_BINS
from fedlens.evaluation.exact import Outcomes
from fedlens.evaluation.held_out import FINAL, Estimate, gather_scores
from fedlens.evaluation.intervals import GroupMetrics, Noisy, group_metrics
from fedlens.evaluation.metrics import Metrics
from fedlens.evaluation.repeats import widened
from fedlens.federation import (
    BY_RECORD,
    Blurred,
    Federation,
    Measured,
    Noised,
    Site,
    Step,
    Sum,
    stage,
    stage_cache,
    step,
)
from fedlens.privacy.budget import SCORES
from fedlens.reading import Table
from fedlens.results.summary import Scores
from fedlens.tables.evidence.calibration import all_metrics, calibration_sums, line_gradients
from fedlens.tables.evidence.outcomes import Groups, Scored, scored_outcomes, table_outcomes
from fedlens.tables.evidence.site_metrics import site_figures
from fedlens.tables.evidence.subgroups import Subgroups, members
from fedlens.tables.models.model import Study, TableModel


@stage_cache
def _scored_rows(site: Site, scored: Scored) -> ScoredRows:
    rows = scored_outcomes(site, scored)
    return rows.target.scored_rows(rows.margins, rows.y, rows.threshold)


@step("how many held-out people are in each subgroup", {"people": Blurred("groups")})
def subgroup_sizes(site: Site, *, scored: Scored, groups: Groups) -> Sum:
    rows = scored_outcomes(site, scored)
    return Sum({"people": [count_people(rows.persons[one]) for one in groups.at(site, scored.plan, rows)]}, rows.people)


@step("counts of outcomes or sums of errors on held-out rows, and counts of the rows above a few scores", SCORE_CELLS)
def held_out_scores(site: Site, *, scored: Scored, groups: Groups, edges: Array | None) -> Sum:
    rows = scored_outcomes(site, scored)
    lasting = site.mechanism.lasting_blur("validation", 2) if scored.part == VALIDATION else None
    return score_cells(_scored_rows(site, scored), rows.persons, edges, groups.at(site, scored.plan, rows), lasting)


@step("by how much a person's several rows widen each metric's interval", {"effects": Measured("metrics")})
def repeat_effects(site: Site, *, scored: Scored) -> Sum:
    effects = (rows := scored_outcomes(site, scored)).design_effects()
    return Sum({"effects": effects * len(rows.y)}, rows.people, {"effects": effects * rows_per_person(rows.persons)})


@step(
    "a noised, coarse table of outcomes against predictions on test rows",
    {"table": Noised("outcomes predictions")},
    under=BY_RECORD,
    sensitivity=lambda _arguments: 1.0,
    reads="test",
)
def noisy_scores(site: Site, *, plan: Plan, model: TableModel) -> Sum:
    rows = site_part(site, plan, TEST)
    margins = model.predictor_at(site, plan.columns).margin(rows.x)
    shares = person_shares(rows.persons)
    return Sum({"table": plan.columns.target.coarse_table(margins, rows.y, model.threshold, shares)}, rows.people)


def binary_scores(federation: Federation, scored: Scored, refinements: int = FINAL, *, training: bool) -> Array:
    """Return the histogram `(2, bins)` of each class's log-odds."""
    ask = partial(held_out_scores, scored=scored, groups=Groups())
    (everyone,) = gather_scores(federation, lambda edges: ask(edges=edges), refinements, training=training)
    return np.asarray(everyone.sums["scores"][0]) if everyone.sums else np.zeros((2, FINE_BINS))


_SUMS: list[Step[...]] = [subgroup_sizes, held_out_scores, calibration_sums, line_gradients, repeat_effects]


@stage("scores", [*_SUMS, noisy_scores, site_figures], title="Scoring", share=SCORES)
def score_model(
    federation: Federation, *, study: Study, scored: Scored | None, groups: Sequence[Subgroups], test: Table | None
) -> Scores:
    """Score the `test` rows if there are any, and else those that are `scored` at the sites."""
    plan, target, sites = study.plan, study.plan.columns.target, {}
    noised, sums = bool(scored and not test and federation.accountant), Arrays()
    overall, by_group = group_metrics({}), list[GroupMetrics]()
    if test:
        rows = table_outcomes(study.predictor, test, plan.source.group)
        sums, overall = rows.sums(clipped=False), rows.metrics()
        for column in groups:
            parts = _large_groups(rows, members([column], test, rows.positions), federation.min_group)
            by_group += [_without_few_cases(rows[part], federation.min_group) for part in parts]
    elif noised:
        table = federation.sum(call := noisy_scores(plan=plan, model=study.predictor.model))["table"]
        sums = target.from_coarse(table)
        overall = group_metrics(sums, target.unit, Noisy(table, federation.deviation(call), target.from_coarse))
    elif scored:
        sums, (overall, *by_group) = _at_the_sites(federation, scored, groups)
        sites = federation.figures(site_figures(scored=scored))
    found = iter(by_group)
    by_column = {one.column: {name: next(found, group_metrics({})) for name in one.names} for one in groups}
    return Scores(sums, overall, sites, noised, by_column)


def _at_the_sites(
    federation: Federation, scored: Scored, columns: Sequence[Subgroups]
) -> tuple[Arrays, list[GroupMetrics]]:
    """Return everyone's sums, and the metrics of everyone and of each subgroup."""
    groups = Groups(columns=tuple(columns), asked=tuple(True for one in columns for _ in one.names))
    if columns:
        people = federation.sum(subgroup_sizes(scored=scored, groups=groups))["people"]
        groups = groups.model_copy(update={"asked": tuple(federation.enough(people).tolist())})
    estimates = gather_scores(federation, lambda edges: held_out_scores(scored=scored, groups=groups, edges=edges))
    found = all_metrics(federation, scored, groups, estimates)
    if scored.plan.source.group and (rows := found[0]["rows"]):
        effects = federation.sum(repeat_effects(scored=scored))["effects"] / rows
        found = [widened(one, effects) for one in found]
    asked = iter(found[1:])
    return estimates[0].sums, [found[0], *(next(asked) if large else group_metrics({}) for large in groups.asked)]


@stage("baselines", [held_out_scores, calibration_sums, line_gradients])
def score_baseline(federation: Federation, *, study: Study, scored: Scored, test: Table | None) -> Metrics:
    if test:
        return table_outcomes(study.predictor, test, None).metrics()["metrics"]
    ask = partial(held_out_scores, scored=scored, groups=Groups())
    constant = not scored.model.weights["slopes"].any()
    (everyone,) = gather_scores(federation, lambda edges: ask(edges=edges), 0 if constant else FINAL)
    if constant and "scores" in everyone.sums:  # all its rows have one score and one class, which the blur would spread
        confusion = everyone.sums["confusion"]
        confusion = np.outer(confusion.sum(axis=1), np.eye(len(confusion))[confusion.sum(axis=0).argmax()])
        everyone = Estimate({"confusion": confusion, "scores": everyone.sums["scores"].sum(axis=-1, keepdims=True)})
    return all_metrics(federation, scored, Groups(), [everyone])[0]["metrics"]


def _large_groups(rows: Outcomes, groups: list[Array], least: int) -> list[Array]:
    """Empty the small groups, whose figures would be exact.

    Everyone less the others must not be a few people either, so then the largest group lends the rest a few more.
    """
    groups = [group & (rows[group].people >= least) for group in groups]
    if 0 < (rest := rows[~np.any(groups, axis=0)].people) < least:
        largest = max(groups, key=np.count_nonzero)
        lent = seeded("lent").permutation(np.unique(rows.persons[largest]))[: least - rest]
        largest &= ~np.isin(rows.persons, lent)
        largest &= rows[largest].people >= least
    return groups


def _without_few_cases(rows: Outcomes, least: int) -> GroupMetrics:
    """Exact metrics by class would describe a group's few cases, so such a group keeps only those of all its rows."""
    group = rows.metrics()
    if not any(0 < rows[rows.y == number].people < least for number in range(len(rows.target.classes))):
        return group
    metrics = {name: value if name in ("accuracy", "flag_rate") else None for name, value in group["metrics"].items()}
    intervals = {name: ends for name, ends in group["intervals"].items() if metrics[name] is not None}
    return GroupMetrics(rows=group["rows"], metrics=metrics, intervals=intervals)

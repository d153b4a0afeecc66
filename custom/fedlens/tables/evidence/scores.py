"""Scoring a model on the sites' held-out rows or on the server's test rows, overall and by subgroup."""

from functools import partial

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.config import Section
from fedlens.data import TEST, VALIDATION, Encoded, Plan, Schema, person_shares, site_part, site_parts, site_table
from fedlens.data.features import Categorical, Numeric
from fedlens.data.labels import united
from fedlens.data.score_cells import SCORE_CELLS, ScoredRows, score_cells
from fedlens.errors import FedlensError, quoted
from fedlens.evaluation.held_out import FINAL, Estimate, gather_scores
from fedlens.evaluation.intervals import Noisy, group_metrics
from fedlens.evaluation.metrics import Metrics, metrics_from, rows_in
from fedlens.federation import BY_RECORD, Federation, Noised, Site, Sum, stage, stage_cache, step
from fedlens.privacy.budget import SCORES
from fedlens.reading import Table, find
from fedlens.results.summary import Scores
from fedlens.tables.columns.labels import common_labels
from fedlens.tables.columns.profile import FEW_VALUES
from fedlens.tables.columns.scaling import roundest
from fedlens.tables.evidence.site_metrics import site_figures
from fedlens.tables.models.model import Predictor, Study, TableModel

MAX_GROUPS = 50


class Subgroups(Section):
    column: str
    names: tuple[str, ...]
    edges: tuple[float, ...] = ()

    def members(self, table: Table) -> list[Array]:
        """Return, for each of `names`, which rows belong to it."""
        if self.edges:
            values = table.numbers(self.column)
            codes = np.where(np.isnan(values), -1, np.searchsorted(self.edges, values, "right"))
        else:
            codes = Categorical(name=self.column, categories=self.names).codes(table)
        return [codes == number for number in range(len(self.names))]


@stage("subgroups", [common_labels])
def agree_on_subgroups(federation: Federation, *, plan: Plan, column: str) -> Subgroups:
    features = {feature.name: feature for feature in plan.columns.features}
    feature = features.get(find(column, list(features)) or "")
    if isinstance(feature, Numeric) and not (feature.whole and feature.high - feature.low <= FEW_VALUES):
        # About the thirds of a bell curve.
        low, high = (roundest(*(feature.centre + side * feature.scale * np.array([0.3, 0.55]))) for side in (-1, 1))
        bands = f"below {low:g}", f"{low:g} to {high:g}", f"{high:g} or more"
        return Subgroups(column=column, names=bands, edges=(low, high))
    names = united(federation.each(common_labels(source=plan.source, columns=[column])), column)
    if not 0 < len(names) <= MAX_GROUPS:
        raise FedlensError(f"report.subgroup '{column}' has {len(names)} common labels, and needs 1 to {MAX_GROUPS}.")
    return Subgroups(column=column, names=names)


@stage_cache
def _scored_rows(site: Site, plan: Plan, model: TableModel, part: int) -> ScoredRows:
    rows = site_part(site, plan, part)
    margins = model.predictor_at(site, plan.columns).margin(rows.x)
    return plan.columns.target.scored_rows(margins, rows.y, model.threshold)


@step("counts of outcomes or sums of errors on held-out rows, and counts of the rows above a few scores", SCORE_CELLS)
def held_out_scores(
    site: Site, *, plan: Plan, model: TableModel, groups: Subgroups | None, part: int, edges: Array | None
) -> Sum:
    members = groups.members(site_table(site, plan.source)) if groups else []
    subgroups = [member[site_parts(site, plan) == part] for member in members]
    scored, persons = _scored_rows(site, plan, model, part), site_part(site, plan, part).persons
    lasting = site.mechanism.lasting_blur("validation", 2) if part == VALIDATION else None
    return score_cells(scored, persons, edges, subgroups, lasting)


@step(
    "a noised, coarse table of outcomes against predictions on test rows",
    {"table": Noised("outcomes predictions")},
    under=BY_RECORD,
    sensitivity=lambda _arguments: 1.0,
    reads="test",
)
def noisy_scores(site: Site, *, plan: Plan, model: TableModel) -> Sum:
    rows = site_part(site, plan, TEST)
    margins, shares = model.predictor_at(site, plan.columns).margin(rows.x), person_shares(rows.persons)
    return Sum({"table": plan.columns.target.coarse_table(margins, rows.y, model.threshold, shares)}, rows.people)


def labelled_rows(schema: Schema, table: Table, groups: Subgroups | None) -> tuple[Encoded, Array, list[Array]]:
    """Return the encoded rows, their outcomes, and which of them have one: in all, and then in each of the `groups`."""
    target, y = schema.target, schema.target.values(table)
    if not (usable := np.isfinite(y)).any():
        classes = f", one of {quoted(target.classes)}" if target.classes else ""
        raise FedlensError(f"No row has a value for '{target.name}'{classes}.")
    members = [usable & member for member in groups.members(table)] if groups else []
    return schema.encode_compactly(table), y, [usable, *members]


def table_sums(predictor: Predictor, table: Table, groups: Subgroups | None = None) -> list[Arrays]:
    """Return the metric sums of a whole table, and then those of each of its `groups`."""
    x, y, members = labelled_rows(predictor.schema, table, groups)
    return [predictor.metric_sums(x.among(chosen), y[chosen], clipped=False) for chosen in members]


@stage("scores", [held_out_scores, noisy_scores, site_figures], title="Scoring", share=SCORES)
def score_model(federation: Federation, *, study: Study, groups: Subgroups | None, test: Table | None) -> Scores:
    """A site leaves out a subgroup of which it has too few."""
    plan, target, model, sites = study.plan, study.plan.columns.target, study.predictor.model, {}
    names, noised = groups.names if groups else (), bool(plan.holdout.test and not test and federation.accountant)
    everyone, by_group = Estimate(), list[Estimate]()
    if test:
        whole, *parts = table_sums(study.predictor, test, groups)
        everyone, by_group = Estimate(whole), list(map(Estimate, _large_groups(whole, parts, federation.min_group)))
    elif noised:
        table = federation.sum(call := noisy_scores(plan=plan, model=model))["table"]
        everyone = Estimate(target.from_coarse(table), Noisy(table, federation.deviation(call), target.from_coarse))
    elif plan.holdout.test:
        ask = partial(held_out_scores, plan=plan, model=model, groups=groups, part=TEST)
        everyone, *by_group = gather_scores(federation, lambda edges: ask(edges=edges))
        sites = federation.figures(site_figures(plan=plan, model=model))
    overall, *measured = (group_metrics(one.sums, target.unit, one.noisy) for one in [everyone, *by_group])
    subgroups = dict.fromkeys(names, group_metrics({})) | dict(zip(names, measured, strict=False))
    return Scores(everyone.sums, overall, sites, noised, groups.column if groups else None, subgroups)


@stage("baselines", [held_out_scores])
def score_baseline(federation: Federation, *, study: Study, test: Table | None) -> Metrics:
    if test:
        (sums,) = table_sums(study.predictor, test)
    else:
        ask = partial(held_out_scores, plan=study.plan, model=study.predictor.model, groups=None, part=TEST)
        constant = not study.predictor.model.weights["slopes"].any()
        (everyone,) = gather_scores(federation, lambda edges: ask(edges=edges), 0 if constant else FINAL)
        sums = everyone.sums
        if constant and "scores" in sums:  # all its rows have one score and one class, which the blur would spread
            confusion = sums["confusion"]
            confusion = np.outer(confusion.sum(axis=1), np.eye(len(confusion))[confusion.sum(axis=0).argmax()])
            sums = {"confusion": confusion, "scores": sums["scores"].sum(axis=-1, keepdims=True)}
    return metrics_from(sums, study.plan.columns.target.unit)


def _large_groups(everyone: Arrays, groups: list[Arrays], least: int) -> list[Arrays]:
    """Empty the exact sums of small groups. Everyone less the rest must not be a few, so the smallest may go too."""
    shown = {number: rows for number, sums in enumerate(groups) if (rows := rows_in(sums)) >= least}
    if shown and 0 < rows_in(everyone) - sum(shown.values()) < least:
        del shown[min(shown, key=shown.__getitem__)]
    return [sums if number in shown else {} for number, sums in enumerate(groups)]

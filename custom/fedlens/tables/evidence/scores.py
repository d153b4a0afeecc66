"""Scoring a model on the sites' held-out rows or on the server's test rows, overall and by subgroup."""

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.config import Section
from fedlens.data import TEST, Encoded, Plan, Schema, count_people, person_shares, site_part, site_parts, site_table
from fedlens.data.features import Categorical, Numeric
from fedlens.data.labels import united
from fedlens.errors import FedlensError, quoted
from fedlens.evaluation.intervals import group_metrics
from fedlens.evaluation.metrics import rows_in
from fedlens.federation import BY_RECORD, Federation, Site, Sum, stage, step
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


_OF_CLASSES = {"confusion": "groups classes classes", "scores": "groups outputs 2 bins"}
_OF_VALUES = {"products": "groups 5 5", "residuals": "groups bins"}
_WIDEST = 0.4  # an interval of the accuracy or of R² that is wider than this says little


@step("the confusion matrix and histograms of scores or of errors, on held-out rows", _OF_CLASSES | _OF_VALUES)
def held_out_scores(site: Site, *, plan: Plan, model: TableModel, groups: Subgroups | None, part: int) -> Sum:
    """The first group is everyone."""
    rows, target = site_part(site, plan, part), plan.columns.target
    margins, members = model.predictor_at(site, plan.columns).margin(rows.x), [np.ones(len(rows), bool)]
    if groups:
        members += [member[site_parts(site, plan) == part] for member in groups.members(site_table(site, plan.source))]
    sums = [target.metric_sums(margins[chosen], rows.y[chosen], model.threshold) for chosen in members]
    people = np.array([count_people(rows.persons[chosen]) for chosen in members])
    return Sum({name: np.stack([one[name] for one in sums]) for name in sums[0]}, people)


@step(
    "a noised, coarse table of outcomes against predictions on test rows",
    {"table": "outcomes predictions"},
    under=BY_RECORD,
    sensitivity=lambda _arguments: 1.0,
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
    plan, target, model, noise, sites = study.plan, study.plan.columns.target, study.predictor.model, 0.0, {}
    everyone: Arrays = {}
    by_group: list[Arrays] = []
    if test:
        everyone, *by_group = table_sums(study.predictor, test, groups)
    elif plan.holdout.test and federation.allows(held_out_scores):
        sums = federation.sum(held_out_scores(plan=plan, model=model, groups=groups, part=TEST))
        everyone, *by_group = (dict(zip(sums, values, strict=True)) for values in zip(*sums.values(), strict=True))
        sites = federation.figures(site_figures(plan=plan, model=model))
    elif plan.holdout.test:
        everyone, factor = target.from_coarse(federation.sum(call := noisy_scores(plan=plan, model=model))["table"])
        noise = factor * federation.deviation(call)
    names = groups.names if groups else ()
    shown = _large_groups(everyone, dict(zip(names, by_group, strict=False)), federation.min_group)
    subgroups = {name: group_metrics(shown.get(name, {}), target.unit) for name in names}
    overall = group_metrics(everyone, target.unit, noise)
    return Scores(everyone, overall, sites, bool(noise), groups.column if groups else None, subgroups)


def _large_groups(everyone: Arrays, groups: dict[str, Arrays], least: int) -> dict[str, Arrays]:
    """Everyone less the groups shown must not be a few people, so the smallest group may be withheld too."""
    shown = {name: sums for name, sums in groups.items() if rows_in(sums) >= least}
    if shown and 0 < rows_in(everyone) - sum(map(rows_in, shown.values())) < least:
        del shown[min(shown, key=lambda name: rows_in(shown[name]))]
    return shown


def noise_warnings(scores: Scores) -> list[str]:
    widths = [high - low for name, (low, high) in scores.overall["intervals"].items() if name in ("accuracy", "r2")]
    if not scores.noised or max(widths, default=0) <= _WIDEST:
        return []
    return [
        "There are too few test rows for the privacy noise, so the metrics say little. Each site has exact ones for "
        "its own test rows, in its copy of the report."
    ]

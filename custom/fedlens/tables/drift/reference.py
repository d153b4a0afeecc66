"""reference.json: counts of the training rows in a few bins of each column, and of their predictions."""

import numpy as np

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data import TRAIN, Categorical, Numeric, Plan, Schema, count_people, site_part
from fedlens.data.holdout import TEST, VALIDATION, rows_per_person
from fedlens.data.score_sums import logit
from fedlens.data.site_rows import Part
from fedlens.explain.game import Background
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, stage, step
from fedlens.reading import Table
from fedlens.tables.columns.quantiles import Distribution
from fedlens.tables.evidence.importance import Importance
from fedlens.tables.models.model import Study, TableModel

REFERENCE = "reference.json"
_BINS, _SCORE_BINS = 10, 5
_FEWEST_HELD_OUT = 50  # people


class Grid(Section):
    """The upper ends of each numeric column's bins, and of those of a model's one margin."""

    edges: dict[str, list[float]]
    margins: list[float]

    def column_counts(self, schema: Schema, table: Table, positions: Array) -> list[Array]:
        """A number's piles follow its bins, a category's rare labels follow the others, and the blanks come last."""
        counts = []
        for feature in schema.features:
            if isinstance(feature, Categorical):
                codes, size = feature.codes(table), len(feature.categories) + 2
            else:
                values, edges = feature.values(table), self.edges[feature.name]
                codes, size = np.searchsorted(edges, values), len(edges) + 3
                codes[np.isnan(feature.measured(values))] = size - 2
                codes[np.isnan(values)] = size - 1
            counts.append(np.bincount(codes[positions], minlength=size))
        return counts

    def prediction_counts(self, margins: Array) -> Array:
        """With several outputs, the predicted classes are counted."""
        if margins.shape[1] > 1:
            return np.bincount(margins.argmax(axis=1), minlength=margins.shape[1])
        return np.bincount(np.searchsorted(self.margins, margins[:, 0]), minlength=len(self.margins) + 1)


class Reference(Section):
    """Counts are blurred, and 0 where they are of too few people."""

    grid: Grid
    columns: list[list[int]]
    predictions: list[int]
    rows_each: float
    attributions: list[list[float]]  # the means of `attribution_terms`
    explained: float  # the people behind those


BIN_CELLS = {"columns": Blurred("bins"), "predictions": Blurred("scores")}


def binned(site: Site, plan: Plan, model: TableModel, grid: Grid, scored: list[Part]) -> Sum:
    rows, predictor = site_part(site, plan, TRAIN), model.predictor_at(site, plan.columns)
    columns = np.concatenate(grid.column_counts(plan.columns, rows.x.table, rows.x.positions))
    predictions = sum(grid.prediction_counts(predictor.margin(part.x)) for part in scored)
    each = rows_per_person(rows.persons)
    people = count_people(np.concatenate([part.persons for part in scored]))
    sums = {"columns": columns, "predictions": predictions}
    return Sum(sums, rows.people, dict.fromkeys(sums, each), behind={"predictions": people})


@step("how many rows lie in about ten ranges of each column, and in a few of the predictions", BIN_CELLS, COUNTS)
def reference_counts(site: Site, *, plan: Plan, model: TableModel, grid: Grid, held_out: bool) -> Sum:
    return binned(
        site, plan, model, grid, [site_part(site, plan, one) for one in ((VALIDATION, TEST) if held_out else [TRAIN])]
    )


def by_column(schema: Schema, grid: Grid, counts: Array) -> list[Array]:
    sizes = [
        len(one.categories) + 2 if isinstance(one, Categorical) else len(grid.edges[one.name]) + 3
        for one in schema.features
    ]
    return np.split(counts, np.cumsum(sizes)[:-1])


@stage("reference", [reference_counts])
def measure_reference(
    federation: Federation,
    *,
    study: Study,
    found: dict[str, Distribution],
    background: Background,
    importance: Importance,
    held_out: int,
) -> Reference:
    """A model is surer of the rows that trained it, so its predictions are those of `held_out` rows, if enough."""
    plan, schema, each = study.plan, study.plan.columns, study.rows / study.people
    wanted = max(study.rows / _BINS, 4 * federation.min_group * each)
    numbers = [feature for feature in schema.features if isinstance(feature, Numeric)]
    edges = {one.name: _edges(found[one.name], wanted) if one.name in found else [one.low] for one in numbers}
    grid = Grid(edges=edges, margins=federation.once("margins", lambda: _margin_edges(study, background)))
    sums = federation.sum(
        reference_counts(
            plan=plan, model=study.predictor.model, grid=grid, held_out=held_out >= _FEWEST_HELD_OUT * each
        )
    )
    shown = {name: (counts * federation.enough(counts / each)).round().astype(int) for name, counts in sums.items()}
    return Reference(
        grid=grid,
        columns=[counts.tolist() for counts in by_column(schema, grid, shown["columns"])],
        predictions=shown["predictions"].tolist(),
        rows_each=each,
        attributions=importance.means.tolist(),
        explained=importance.people,
    )


def _edges(distribution: Distribution, wanted: float) -> list[float]:
    """Return the edges on either side of each quantile's value, so that a very common value has a bin of its own."""
    below = distribution.below
    reached = below.searchsorted(np.arange(wanted, below[-1] - wanted / 2, wanted))
    common = [at - 1 for at in reached if at and below[at] - below[at - 1] > wanted]
    return list(map(float, distribution.edges[np.unique([*reached, *common]).astype(int)]))


def _margin_edges(study: Study, background: Background) -> list[float]:
    margins = study.predictor.margin(background.points)[:, 0]
    shares = np.arange(1, _SCORE_BINS) / _SCORE_BINS
    edges = np.quantile(margins, shares, weights=background.weights, method="inverted_cdf")
    flagged = [logit(study.predictor.model.threshold)] if study.plan.columns.target.classes else []
    return list(map(float, np.unique(np.append(edges, flagged).round(3) + 0.0005)))  # between a discrete model's values

"""The rows that score a model, with their margins: a part of a site's hold-out, its folds, or a whole table."""

from itertools import compress

import numpy as np
from pydantic import SerializeAsAny

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data import TEST, Plan, Schema, site_part, site_table
from fedlens.data.holdout import Holdout, persons_if_named
from fedlens.errors import FedlensError, quoted
from fedlens.evaluation.exact import Outcomes
from fedlens.federation import Site, site_cache
from fedlens.reading import Table
from fedlens.tables.evidence.subgroups import Subgroups, members
from fedlens.tables.models.model import Predictor, TableModel


class Fold(Section):
    """In cross-validation, a hold-out and the model that was trained on it."""

    holdout: Holdout
    model: SerializeAsAny[TableModel]


class Scored(Section):
    """Which of a site's rows are scored, and by what. With `folds` that is each one's test rows, by its own model."""

    plan: Plan
    model: SerializeAsAny[TableModel]
    part: int = TEST
    folds: tuple[Fold, ...] = ()


def part_outcomes(site: Site, plan: Plan, predictor: Predictor, part: int) -> Outcomes:
    rows, target = site_part(site, plan, part), plan.columns.target
    return Outcomes(target, predictor.model.threshold, predictor.margin(rows.x), rows.y, rows.persons, rows.x.positions)


@site_cache
def scored_outcomes(site: Site, scored: Scored) -> Outcomes:
    plan, parts = scored.plan, []
    for fold in scored.folds or [Fold(holdout=plan.holdout, model=scored.model)]:
        own = plan.model_copy(update={"holdout": fold.holdout})
        parts.append(part_outcomes(site, own, fold.model.predictor_at(site, plan.columns), scored.part))
    by_row = zip(*((one.margins, one.y, one.persons, one.positions) for one in parts), strict=True)
    return Outcomes(plan.columns.target, scored.model.threshold, *map(np.concatenate, by_row))


def labelled_rows(schema: Schema, table: Table) -> tuple[Array, Array]:
    """Return the positions of the rows that have an outcome, and those outcomes."""
    target, y = schema.target, schema.target.values(table)
    if not np.isfinite(y).any():
        classes = f", one of {quoted(target.classes)}" if target.classes else ""
        raise FedlensError(f"No row has a value for '{target.name}'{classes}.")
    return np.flatnonzero(np.isfinite(y)), y[np.isfinite(y)]


def table_outcomes(predictor: Predictor, table: Table, group: str | None) -> Outcomes:
    """Where the table lacks the column `group`, a row is a person."""
    schema, (positions, y) = predictor.schema, labelled_rows(predictor.schema, table)
    margins = predictor.margin(schema.encode_compactly(table).among(positions))
    owners = persons_if_named(table, group)[positions]
    return Outcomes(schema.target, predictor.model.threshold, margins, y, owners, positions)


class Groups(Section):
    """The subgroups of all columns in turn, and which of them are large enough to be `asked` for."""

    columns: tuple[Subgroups, ...] = ()
    asked: tuple[bool, ...] = ()

    def at(self, site: Site, plan: Plan, rows: Outcomes) -> list[Array]:
        return list(compress(members(self.columns, site_table(site, plan.source), rows.positions), self.asked))

    def outcomes(self, site: Site, scored: Scored) -> list[Outcomes]:
        """Return everyone's, and then those of each subgroup that is asked for."""
        rows = scored_outcomes(site, scored)
        return [rows, *(rows[one] for one in self.at(site, scored.plan, rows))]

"""The groups of rows by which metrics are broken down."""

from collections.abc import Sequence

import numpy as np

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data import Categorical, Numeric, Plan
from fedlens.data.labels import united
from fedlens.errors import FedlensError
from fedlens.federation import Federation, stage
from fedlens.reading import Table, find
from fedlens.tables.columns.labels import common_labels
from fedlens.tables.columns.profile import FEW_VALUES
from fedlens.tables.columns.scaling import roundest

MAX_GROUPS = 50


class Subgroups(Section):
    column: str
    names: tuple[str, ...]
    edges: tuple[float, ...] = ()

    def codes(self, table: Table) -> Array:
        """Return each row's position among `names`, or a number outside them."""
        if not self.edges:
            return Categorical(name=self.column, categories=self.names).codes(table)
        values = table.numbers(self.column)
        return np.where(np.isnan(values), -1, np.searchsorted(self.edges, values, "right"))


def members(groups: Sequence[Subgroups], table: Table, positions: Array) -> list[Array]:
    """Return, for each name of each column in turn, which of the rows at `positions` belong to it."""
    codes = [one.codes(table)[positions] for one in groups]
    return [own == number for one, own in zip(groups, codes, strict=True) for number in range(len(one.names))]


def bands(feature: Numeric | Categorical | None) -> Subgroups | None:
    """Return about the thirds of a bell curve, for a number of many values."""
    if not isinstance(feature, Numeric) or (feature.whole and feature.high - feature.low <= FEW_VALUES):
        return None
    low, high = (roundest(*(feature.centre + side * feature.scale * np.array([0.3, 0.55]))) for side in (-1, 1))
    names = f"below {low:g}", f"{low:g} to under {high:g}", f"{high:g} or more"
    return Subgroups(column=feature.name, names=names, edges=(low, high))


def feature_named(plan: Plan, column: str) -> Numeric | Categorical | None:
    name = find(column, plan.columns.names) if not column.isdecimal() else column
    return next((feature for feature in plan.columns.features if feature.name == name), None)


@stage("subgroups", [common_labels])
def agree_on_subgroups(federation: Federation, *, plan: Plan, column: str) -> Subgroups:
    if banded := bands(feature_named(plan, column)):
        return banded.model_copy(update={"column": column})
    names = united(federation.each(common_labels(source=plan.source, columns=[column])), column)
    if not 0 < len(names) <= MAX_GROUPS:
        raise FedlensError(f"report.subgroup '{column}' has {len(names)} common labels, and needs 1 to {MAX_GROUPS}.")
    return Subgroups(column=column, names=names)

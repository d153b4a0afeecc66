"""The groups by which metrics are broken down: a column's common labels, or three bands of a number."""

import numpy as np

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data.categories import common_labels, united
from fedlens.data.scaling import roundest
from fedlens.data.schema import Categorical, Numeric
from fedlens.data.site_rows import Plan
from fedlens.data.table import Table, find
from fedlens.errors import FedlensError
from fedlens.federation.federation import Federation

MAX_GROUPS = 50


class Subgroups(Section):
    column: str
    names: tuple[str, ...]
    edges: tuple[float, ...] = ()

    def codes(self, table: Table) -> Array:
        """Each row's position in `names`, or a number beyond them."""
        if not self.edges:
            return Categorical(name=self.column, categories=self.names).codes(table)
        values = table.numbers(self.column)
        return np.where(np.isnan(values), len(self.names), np.searchsorted(self.edges, values, "right"))


def agree_on_subgroups(federation: Federation, plan: Plan, column: str) -> Subgroups:
    features = {feature.name: feature for feature in plan.columns.features}
    feature = features.get(find(column, list(features)) or "")
    if isinstance(feature, Numeric) and not (feature.whole and feature.high - feature.low <= 10):
        # About the thirds of a bell curve.
        low, high = (roundest(*(feature.centre + side * feature.scale * np.array([0.3, 0.55]))) for side in (-1, 1))
        return Subgroups(
            column=column, names=(f"below {low:g}", f"{low:g} to {high:g}", f"{high:g} or more"), edges=(low, high)
        )
    names = united(federation.each(common_labels(source=plan.source, columns=[column])), column)
    if not 0 < len(names) <= MAX_GROUPS:
        raise FedlensError(
            f"report.subgroup is '{column}', which has {len(names)} common labels. It needs 1 to {MAX_GROUPS}."
        )
    return Subgroups(column=column, names=names)

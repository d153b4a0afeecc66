"""The groups by which metrics are broken down: a column's common labels, or three bands of a number."""

import numpy as np

from fedlens.arrays import Array
from fedlens.config import Section
from fedlens.data import Categorical, Numeric, Plan
from fedlens.data.labels import united
from fedlens.errors import FedlensError
from fedlens.federation import Federation, stage
from fedlens.reading.table import Table, find
from fedlens.tables.columns.labels import common_labels
from fedlens.tables.columns.profile import FEW_VALUES
from fedlens.tables.columns.scaling import roundest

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
        raise FedlensError(
            f"report.subgroup is '{column}', which has {len(names)} common labels. It needs 1 to {MAX_GROUPS}."
        )
    return Subgroups(column=column, names=names)

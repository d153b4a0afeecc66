"""The one sum that explains trees against all sites' rows: how many rows have each pattern of each leaf."""

from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array, seeded, slices
from fedlens.data import TRAIN, Plan, site_part
from fedlens.data.holdout import rows_per_person
from fedlens.explain.forest import Forest
from fedlens.explain.patterns import Paths, pattern_counts
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, stage, step
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.trees.model import COUNTED, Trees

_MOST_BITS = 12  # a leaf with more features on its path has too many patterns to count
_MOST_CELLS = 1 << 23
_ROWS = 1 << 17


@dataclass(frozen=True)
class _Cells:
    """What is counted, from each leaf's place in `starts`: its patterns, and then the rows that fail each feature.

    Cells of several leaves often stand for the same conditions. Those are asked for once, since their blur would
    otherwise average out: `distinct` has the first of each kind, and `kinds` each cell's place among those.
    """

    starts: Array
    leaves: dict[int, Array]  # those that are counted, by the number of features on their paths
    distinct: Array
    kinds: Array

    @classmethod
    def of(cls, forest: Forest, paths: Paths) -> "_Cells":
        leaves, rooms = {}, np.zeros(len(paths.size), np.int64)
        for size in range(_MOST_BITS + 1):
            some = np.flatnonzero((forest.feature < 0) & (forest.value != 0) & (paths.size == size))
            if len(some) and rooms.sum() + (len(some) << size) <= _MOST_CELLS:
                leaves[size], rooms[some] = some, (1 << size) + size
        starts = np.append(0, rooms.cumsum())
        keys, conditions = np.zeros(starts[-1], np.int64), _condition_keys(forest, rooms > 0)
        for size, some in leaves.items():
            met, failed = np.array([conditions[leaf] for leaf in some.tolist()], np.int64).reshape(len(some), size, 2).T
            own = np.vstack([met.sum(axis=0) + _bits(size) @ (failed - met), failed])
            keys[starts[some] + np.arange(len(own))[:, None]] = own
        return cls(starts, leaves, *np.unique(keys, return_index=True, return_inverse=True)[1:])

    def add_failing(self, counts: Array) -> None:
        for size, some in self.leaves.items():
            patterns, failing = np.split(self.starts[some] + np.arange((1 << size) + size)[:, None], [1 << size])
            counts[failing] = _bits(size).T @ counts[patterns]


def _bits(size: int) -> Array:
    return np.arange(1 << size)[:, None] >> np.arange(size) & 1


def _condition_keys(forest: Forest, counted: Array) -> dict[int, list[tuple[int, int]]]:
    """Return, for each feature on a leaf's path, a random key for the values that meet its conditions, and the rest's.

    A set of values is the bits of an integer: the lowest for a missing cell, then one for each range or category.
    """
    numbers = [np.unique(forest.threshold[forest.feature == feature]) for feature in range(forest.feature.max() + 1)]
    keys: dict[tuple[int, int], int] = {}
    rng = seeded("conditions")
    found = {}
    allowed = {int(root): dict[int, int]() for root in forest.roots[:-1]}

    def key(feature: int, values: int) -> int:
        if (feature, values) not in keys:
            keys[feature, values] = int(rng.integers(2**58))
        return keys[feature, values]

    for node, feature in enumerate(forest.feature.tolist()):
        path = allowed.pop(node)
        if feature < 0:
            if counted[node]:
                found[node] = [(key(one, values), key(one, ~values)) for one, values in path.items()]
            continue
        if (table := forest.table[node]) < 0:
            left = (2 << int(numbers[feature].searchsorted(forest.threshold[node]))) - 1
        else:
            left = sum(1 << int(code) for code in np.flatnonzero(forest.members[table:][: int(forest.threshold[node])]))
        left = left << 1 | int(forest.missing_left[node])
        allowed[node + 1] = path | {feature: path.get(feature, -1) & left}
        allowed[node + int(forest.right[node])] = path | {feature: path.get(feature, -1) & ~left}
    return found


@step(
    "how many training rows meet or fail the conditions of each leaf, feature by feature",
    {"rows": Blurred("patterns")},
    COUNTS,
)
def rows_by_pattern(site: Site, *, plan: Plan, model: Trees) -> Sum:
    rows, predictor = site_part(site, plan, TRAIN), model.predictor(plan.columns)
    cells = _Cells.of(model.forest, predictor.paths)
    counts = np.zeros(cells.starts[-1])
    for block in slices(len(rows), _ROWS):
        counts += pattern_counts(model.forest, predictor.paths, predictor.inputs(rows.x.among(block)), cells.starts)
    cells.add_failing(counts)
    return Sum({"rows": counts[cells.distinct]}, rows.people, {"rows": rows_per_person(rows.persons)})


@stage("patterns", [rows_by_pattern], title="Counting the rows by leaf")
def count_patterns(federation: Federation, *, agreement: Agreement, model: Trees) -> Trees:
    """Return the model with the counts that may be published. Those of an earlier run are replaced.

    A count that leaves out only a few people is published as that of all.
    """
    model, each = model.with_weights(model.forest._asdict()), agreement.counts.rows_each
    cells = _Cells.of(model.forest, Paths.of(model.forest))
    total = agreement.counts.rows["train"]
    counts = federation.sum(rows_by_pattern(plan=agreement.plan, model=model))["rows"][cells.kinds]
    kept = np.flatnonzero(federation.enough(counts / each))
    rows = np.where(federation.enough((total - counts[kept]) / each), counts[kept].round(), total).astype(np.int64)
    places = kept - cells.starts[cells.starts.searchsorted(kept, "right") - 1]
    published = kept.searchsorted(cells.starts), places.astype(np.uint16), rows, np.array([total])
    return model.with_weights(model.weights | dict(zip(COUNTED, published, strict=True)))

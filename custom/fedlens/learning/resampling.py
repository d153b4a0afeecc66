"""KMeans-SMOTEENN as an imbalanced-learn sampler."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from imblearn.base import BaseSampler
from imblearn.over_sampling.base import BaseOverSampler
from scipy.sparse import issparse
from sklearn.cluster import KMeans
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions

from fedlens.arrays import Array
from fedlens.learning.neighbours import kept_by_vote


class KMeansSMOTEENN(BaseSampler):  # type: ignore[misc]
    """Cluster, interpolate within each cluster (SMOTE), then remove the rows that their neighbours outvote (ENN).

    `cluster="minority"` clusters the rare class, as the paper's text has it. `cluster="all"` is its Algorithm 1:
    all rows are clustered, and a cluster is used if (others + 1) / (rare + 1) is below `imbalance_threshold`, by
    default the ratio of the whole set. `categorical_features` are copied from the nearer parent, all together.
    """

    _sampling_type = "over-sampling"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **BaseOverSampler._parameter_constraints,
        "cluster": [StrOptions({"minority", "all"})],
        "n_clusters": [Interval(Integral, 1, None, closed="left")],
        "imbalance_threshold": [Interval(Real, 0, None, closed="neither"), None],
        "k_neighbors": [Interval(Integral, 1, None, closed="left")],
        "enn_neighbors": [Interval(Integral, 1, None, closed="left")],
        "categorical_features": ["array-like", None],
    }

    def __init__(
        self,
        *,
        sampling_strategy: Any = "auto",
        cluster: str = "minority",
        n_clusters: int = 8,
        imbalance_threshold: float | None = None,
        k_neighbors: int = 5,
        enn_neighbors: int = 5,
        categorical_features: Sequence[int] | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(sampling_strategy=sampling_strategy)
        self.cluster = cluster
        self.n_clusters = n_clusters
        self.imbalance_threshold = imbalance_threshold
        self.k_neighbors, self.enn_neighbors = k_neighbors, enn_neighbors
        self.categorical_features, self.random_state = categorical_features, random_state

    def _fit_resample(self, X: Any, y: Array) -> tuple[Any, Array]:
        x, y = self.oversampled(X.toarray() if issparse(X) else X, y, self.sampling_strategy_)
        kept = kept_by_vote(x, y, self.enn_neighbors)
        return type(X)(x[kept]) if issparse(X) else x[kept], y[kept]

    def oversampled(self, x: Array, y: Array, wanted: dict[Any, int]) -> tuple[Array, Array]:
        """Return the rows, followed by the `wanted` number of new ones for each class, before any is edited out."""
        rng, parts, labels = check_random_state(self.random_state), [x], [y]
        for label, count in wanted.items():
            if not count:
                continue
            clusters = self._clusters(x, y == label, rng)
            sizes = np.array([len(cluster) for cluster in clusters])
            for cluster, share in zip(clusters, rng.multinomial(count, sizes / sizes.sum()), strict=True):
                parts.append(self._interpolated(cluster, share, rng).astype(x.dtype))
                labels.append(np.full(share, label, y.dtype))
        return np.concatenate(parts), np.concatenate(labels)

    def _clusters(self, x: Array, rare: Array, rng: np.random.RandomState) -> list[Array]:
        """Return the distinct rare rows of each usable cluster. Where none is usable, all of them are one."""
        distinct = np.unique(x[rare], axis=0)
        count = min(self.n_clusters, len(distinct) // (self.k_neighbors + 1))
        if count < 2:
            return [distinct]
        means = KMeans(count, n_init=1, random_state=rng).fit(distinct if self.cluster == "minority" else x)
        usable = np.ones(count, bool)
        if self.cluster == "all":
            others, own = (np.bincount(means.labels_[rows], minlength=count) + 1 for rows in (~rare, rare))
            usable = others / own < (self.imbalance_threshold or others.sum() / own.sum())
        assigned = means.predict(distinct)
        clusters = [distinct[assigned == number] for number in np.flatnonzero(usable)]
        return [cluster for cluster in clusters if len(cluster) >= 2] or [distinct]

    def _interpolated(self, cluster: Array, count: int, rng: np.random.RandomState) -> Array:
        if len(cluster) == 1:
            return np.repeat(cluster, count, axis=0)
        search = NearestNeighbors(n_neighbors=min(self.k_neighbors, len(cluster) - 1)).fit(cluster)
        neighbours = search.kneighbors(return_distance=False)
        first, along = rng.randint(len(cluster), size=count), rng.uniform(size=(count, 1))
        start = cluster[first]
        end = cluster[neighbours[first, rng.randint(neighbours.shape[1], size=count)]]
        rows: Array = start + along * (end - start.astype(np.float64))
        copied = [] if self.categorical_features is None else list(self.categorical_features)
        rows[:, copied] = np.where(along < 0.5, start[:, copied], end[:, copied])
        return rows

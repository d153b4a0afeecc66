"""A second look at the AUROC of two classes.

Blurred counts can put a row or two of a class anywhere, which moves the AUROC of a small test set or of a rare outcome
by more than it should. So sites sum where their rows rank among the other class, as the counts have shown that.
"""

from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.data.score_sums import FINE_BINS, bins_of
from fedlens.evaluation.intervals import GroupMetrics, within_limits
from fedlens.evaluation.metrics import ranking_metrics


@dataclass(frozen=True)
class Ranks:
    gains: Array  # by class and bin of the log-odds: the share of its pairs that are in order, less the first AUROC

    @classmethod
    def of(cls, sums: Arrays) -> "Ranks | None":
        if "scores" not in sums or sums["scores"].shape != (1, 2, FINE_BINS) or not sums["scores"].sum(axis=2).all():
            return None
        counts = sums["scores"][0]
        below = (counts.cumsum(axis=1) - counts / 2) / counts.sum(axis=1, keepdims=True)
        return cls(np.asarray([1 - below[1], below[0]] - ranking_metrics(sums["scores"])["auroc"], np.float32))

    def terms(self, margins: Array, y: Array) -> Array:
        """Return `(rows, 2)`, with each row's gain under its class."""
        return np.where(y[:, None] == np.arange(2), self.gains[:, bins_of(margins[:, 0])].T, 0.0)

    def corrected(self, group: GroupMetrics, sums: Arrays, totals: Array) -> GroupMetrics:
        """`totals` are the sums of the `terms`. The interval reaches further on the side to which the AUROC moves.

        Its other end stays. The second look has a blur of its own, and that end may have been cut off at 1.
        """
        first, (low, high) = group["metrics"]["auroc"] or 0.0, group["intervals"]["auroc"]
        auroc = float(np.clip(first + np.sum(totals / sums["scores"][0].sum(axis=1)), 0, 1))
        interval = within_limits("auroc", low + min(auroc - first, 0), high + max(auroc - first, 0))
        metrics = group["metrics"] | {"auroc": auroc}
        intervals = group["intervals"] | {"auroc": interval}
        return GroupMetrics(rows=group["rows"], metrics=metrics, intervals=intervals)

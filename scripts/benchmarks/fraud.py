"""The fraud job on the whole card data: its defaults over five splits and by time, and the speed of ENN."""

import argparse
import resource
from itertools import product

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn import metrics

from common import data_folder, publish, run_job, scratch, timed
from fedlens.cli.sites import SiteOptions
from fedlens.data.holdout import TEST, TRAIN, VALIDATION
from fedlens.learning.neighbours import kept_by_vote
from fedlens.learning.resampling import KMeansSMOTEENN

# Where only the model is scored, the evidence that each run also gathers is cut to the least.
LEAN = [
    "background.size=2",
    "background.audit=false",
    "background.frequencies=16",
    "background.method=sketch",
    "explain.importance_rows=1",
]


def cards():
    return data_folder() / "fraud" / "creditcard.parquet"


def figures(result, table: pd.DataFrame) -> dict[str, float]:
    """By scikit-learn, on the pooled test rows. `weighted F1` is the kind of figure that the paper gives."""
    test = table[result.card.plan.holdout.parts(result.schema.table(table)) == TEST]
    truth, scores, flagged = test["Class"], result.predict(test)[:, 1], result.flag(test)
    return {
        "auprc": metrics.average_precision_score(truth, scores),
        "auroc": metrics.roc_auc_score(truth, scores),
        "precision": metrics.precision_score(truth, flagged, zero_division=0),
        "recall": metrics.recall_score(truth, flagged),
        "f1": metrics.f1_score(truth, flagged),
        "weighted F1": metrics.f1_score(truth, flagged, average="weighted"),
    }


def run(folder, *settings, sites=3, data=None):
    where = SiteOptions(data or cards(), sites, "iid")
    return run_job("fraud_fedavg", folder / "out", where, "data.target=Class", *settings, *LEAN)


def defaults() -> None:
    rows, table = [], pd.read_parquet(cards())
    with scratch() as folder:
        for seed in range(5):
            result = run(folder, f"seed={seed}")
            found, kept = (
                figures(result, table),
                next(one for one in result.summary["fraud"]["candidates"] if one["kept"]),
            )
            gap = max(abs(found[name] - result.summary["metrics"][name]) for name in ("auprc", "auroc"))
            pooled = figures(run(folder, f"seed={seed}", sites=1), table)["auprc"]
            rows.append(
                {
                    "split": seed,
                    **found,
                    "pooled auprc": pooled,
                    "ratio": kept["ratio"],
                    "histogram's error": gap,
                }
            )
            print(rows[-1], flush=True)
        rows.append({**pd.DataFrame(rows).mean(), "split": "mean"})
    publish("fraud_defaults", rows)


def by_time() -> None:
    """Beside pooled LightGBM on the same training rows, in the best of four forms on the same validation rows."""
    rows, table = [], pd.read_parquet(cards())
    x, y = table.drop(columns=["Time", "Class"]), table["Class"]
    for share in (0.2, 0.35):
        with scratch() as folder:
            result = run(folder, "data.time=Time", f"data.test={share}")
        parts = result.card.plan.holdout.parts(result.schema.table(table))
        peers = [
            LGBMClassifier(n_estimators=300, learning_rate=0.03, num_leaves=leaves, reg_lambda=penalty, verbose=-1)
            .set_params(colsample_bytree=0.5, min_child_weight=1, n_jobs=1)
            .fit(x[parts == TRAIN], y[parts == TRAIN])
            for leaves, penalty in product((7, 31), (1, 10))
        ]
        areas = [
            [
                metrics.average_precision_score(y[parts == part], peer.predict_proba(x[parts == part])[:, 1])
                for part in (VALIDATION, TEST)
            ]
            for peer in peers
        ]
        rows.append({"last": share, **figures(result, table), "LightGBM's auprc": max(areas)[1]})
        print(rows[-1], flush=True)
    publish("fraud_by_time", rows)


def enn() -> None:
    from imblearn.under_sampling import EditedNearestNeighbours

    from fedlens.data.holdout import parts_by, uniform_draws

    table = pd.read_parquet(cards())[::3]
    table = table[parts_by(uniform_draws(np.arange(len(table), dtype=np.uint64), 0), 0.1, 0.1) == TRAIN]
    x, y = table.drop(columns="Class"), table["Class"].to_numpy()
    x = ((x - x.mean()) / x.std()).to_numpy(np.float32)
    x, y = KMeansSMOTEENN(random_state=0).oversampled(x, y, {1: len(y) - 2 * int(y.sum())})
    kept, ours = timed(lambda: kept_by_vote(x, y))
    peak, peer = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        EditedNearestNeighbours(sampling_strategy="all", n_neighbors=5, kind_sel="mode"),
    )
    _, theirs = timed(lambda: peer.fit_resample(x, y))
    differing = len(np.setxor1d(np.flatnonzero(kept), peer.sample_indices_))
    row = {
        "rows": len(y),
        "removed": int((~kept).sum()),
        "differing": differing,
        "ours, s": ours,
        "imbalanced-learn, s": theirs,
    }
    publish("fraud_enn", [row | {"ratio": theirs / ours, "the process's peak, GiB": peak}])


if __name__ == "__main__":
    parts = {"enn": enn, "defaults": defaults, "by-time": by_time}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()

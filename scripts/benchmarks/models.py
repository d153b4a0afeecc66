"""The default network or boosted trees on real tables, beside pooled LightGBM and a pooled regression.

All are scored on the same outside rows. The peers learn from the rows that trained the model, and LightGBM stops
early on its validation rows. For trees, the explanations of outside rows are held against those of all training rows.
"""

import argparse
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score

from common import publish, relative_error, reopened, run_job, scratch
from fedlens.cli.sites import SiteOptions
from fedlens.data import TRAIN, VALIDATION
from fedlens.reading import read_table
from real_tables import TABLES, RealTable

SEEDS, SITES = (10, 11, 12), 4  # the defaults were chosen on other seeds
BRIEF = ["background.audit=false", "background.method=sketch", "background.size=5", "background.max_size=5"]
BRIEF += ["background.frequencies=128", "explain.importance_rows=1"]


def federated(job: str, table: RealTable, rows: pd.DataFrame, split: str, settings: list[str], folder: Path):
    """Return the job's result, and the sites' files by name."""
    if table.site and split == "skewed":
        files = {f"site-{site}": folder / f"{site}.csv" for site in rows[table.site].unique()}
        for site, own in rows.groupby(table.site):
            own.drop(columns=table.site).to_csv(files[f"site-{site}"], index=False)
        where = SiteOptions(named=[f"{site}={path}" for site, path in files.items()])
    else:
        rows.drop(columns=table.site or []).to_csv(folder / "rows.csv", index=False)
        where = SiteOptions(folder / "rows.csv", SITES, split, policy=["site_figures=false"])
        files = {path.stem: path for path in reopened(job, where.data, SITES, split, settings, folder)[1]}
    return run_job(job, folder / "out", where, *settings), files


def measure(job: str, name: str, split: str, seed: int, changes: tuple[str, ...] = ()) -> dict[str, float]:
    table = TABLES[name]
    rows, outside = table.divided(seed)
    settings = [f"seed={seed}", f"data.target={table.target}", *BRIEF, *changes]
    settings += [f"data.group={table.group}"] if table.group else []
    with scratch() as folder:
        started = time.perf_counter()
        result, files = federated(job, table, rows, split, settings, folder)
        seconds, schema = time.perf_counter() - started, result.schema
        tables = {site: read_table(path, schema.reading, [table.target]) for site, path in files.items()}
    parts = np.concatenate([result.card.plan.holdout.parts(one, site) for site, one in tables.items()])
    everyone = [*tables.values(), schema.table(outside)]
    y = np.concatenate([schema.target.values(one) for one in everyone])
    parts = np.append(parts, np.full(len(outside), -1))
    train, validation, scored = parts == TRAIN, parts == VALIDATION, parts == -1

    cells = pd.concat(map(result.readable, everyone), ignore_index=True).set_axis(range(len(schema.features)), axis=1)
    explained = {}
    if job == "fedshap_trees":
        pooled = result.attribute(outside[:300], background=cells[train].set_axis(schema.names, axis=1)).values
        explained["relative error"] = relative_error(result.attribute(outside[:300]).values, pooled)
    cells = cells.astype(dict.fromkeys(cells.select_dtypes(exclude="number"), "category"))
    boosting = lightgbm.train(
        {"objective": "binary" if result.classes else "l2", "learning_rate": 0.05, "verbose": -1, "num_threads": 1},
        lightgbm.Dataset(cells[train], y[train]),
        2000,
        [lightgbm.Dataset(cells[validation], y[validation])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    x = np.concatenate([schema.encode(one) for one in everyone])
    line = (LogisticRegression(max_iter=1000) if result.classes else LinearRegression()).fit(x[train], y[train])
    score, own = roc_auc_score if result.classes else r2_score, result.predict(outside)
    return {
        "rows": len(rows) + len(outside),
        "model": score(y[scored], own[:, 1] if result.classes else own),
        "LightGBM": score(y[scored], boosting.predict(cells[scored])),
        "regression": score(y[scored], x[scored] @ line.coef_.ravel() + line.intercept_),
        "best round": result.summary["best_round"],
        "seconds": seconds,
        **explained,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    parser.add_argument("--job", choices=["fedshap_fcm", "fedshap_trees"], default="fedshap_fcm")
    chosen, found = parser.parse_args(), []
    for name in chosen.tables:
        for split in ("iid", "skewed"):
            means = pd.DataFrame([measure(chosen.job, name, split, seed) for seed in SEEDS]).mean()
            found.append({"table": name, "tuned on": TABLES[name].tuned_on, "sites": split, **means})
            print(found[-1], flush=True)
    publish(f"models_{chosen.job}", found)

"""The speed of fedshap_trees: explaining, training on many rows, and its exchanges. models.py has its accuracy."""

import argparse
import contextlib
import io
import time
from unittest.mock import patch

import lightgbm
import numpy as np
import pandas as pd
import shap
import torch
import xgboost

from common import publish, run_job, scratch, timed
from fedlens.cli.sites import SiteOptions
from fedlens.federation.in_process import InProcess
from fedlens.tables.trees.export import XGBOOST_FILE
from models import BRIEF, federated
from real_tables import TABLES
from size import Shape, allowed, watched, write_table

ROWS, SHAP_ROWS = 100_000, 2000  # TreeExplainer's time is in proportion to the rows, so it is timed on a few
DELAY = 0.1


def explaining_speed(name: str) -> dict[str, object]:
    """TreeExplainer has one thread, so all are timed on one, and ours on all cores too."""
    from threadpoolctl import threadpool_limits
    from woodelf import WoodelfExplainer

    cores = torch.get_num_threads()
    table = TABLES[name]
    rows, outside = table.divided(10)
    with scratch() as folder:
        settings = [f"data.target={table.target}", "training.rounds=100", *BRIEF]
        result, _ = federated("fedshap_trees", table, rows, "iid", settings, folder)
        booster = xgboost.Booster(model_file=folder / "out" / XGBOOST_FILE)
    many = outside.sample(ROWS, replace=True, random_state=0)
    theirs, background = result.xgboost_rows(many), result.xgboost_rows(rows)
    result.attribute(many[:10])  # the compiled code is loaded
    threaded = timed(lambda: result.explain(many))[1]
    torch.set_num_threads(1)
    with threadpool_limits(1), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        ours = timed(lambda: result.explain(many))[1]
        peer = shap.TreeExplainer(booster, background[:100], feature_perturbation="interventional")
        slow = timed(lambda: peer.shap_values(theirs[:SHAP_ROWS], check_additivity=False))[1]
        woodelf = timed(lambda: WoodelfExplainer(booster, background).shap_values(theirs))[1]
    torch.set_num_threads(cores)
    times = {"µs a row": ours / ROWS * 1e6, "on all cores": threaded / ROWS * 1e6}
    ratios = {"TreeExplainer / ours": slow * ROWS / SHAP_ROWS / ours, "Woodelf / ours": woodelf / ours}
    return {"table": name, "trees": result.summary["best_round"], **times, **ratios}


def explaining() -> None:
    publish("trees_explaining", list(map(explaining_speed, ("powerplant", "phoneme", "magic"))))


def training() -> None:
    """Two sites of a million rows take turns on the cores, where LightGBM has both sites' training rows at once."""
    rounds, stamps = 50, {}
    exchange = InProcess.exchange

    def stamped(self, sites, message):
        stamps.setdefault(message.get("stage"), time.perf_counter())
        return exchange(self, sites, message)

    with scratch() as folder:
        path, size = write_table(folder, Shape(1_000_000))
        sites, settings = [f"north={path}", f"south={path}"], ["data.target=y", f"training.rounds={rounds}"]
        with patch.object(InProcess, "exchange", stamped):
            result = run_job("fedshap_trees", folder / "out", SiteOptions(named=sites), *settings, *BRIEF)
        ours, forest = stamps["patterns"] - stamps["bins"], result.card.model.forest
        rows = pd.concat([pd.read_csv(path, nrows=result.summary["rows"]["train"] // 2)] * 2)
        depth, leaves = 7, round(np.sum(forest.feature < 0) / rounds)
        peer = {"objective": "binary", "max_depth": depth, "num_leaves": leaves, "verbose": -1}
        theirs = timed(lambda: lightgbm.train(peer, lightgbm.Dataset(rows.drop(columns="y"), rows["y"]), rounds))[1]
        flags = [*(f"--site={site}" for site in sites), *(f"--set={setting}" for setting in settings)]
        whole, peaks = watched("run", "fedshap_trees", *flags, f"--out={folder / 'flare'}")
    memory = {"site, MiB": peaks["site"], "bound, MiB": allowed(size)}
    times = {"s": ours, "LightGBM, s": theirs, "ratio": ours / theirs, "whole job through NVFLARE, s": whole}
    publish("trees_training", [{"trees": rounds, "leaves": leaves, **times, **memory}])


def exchanges() -> None:
    """The whole default job on GUSTO's 16 regions. A masked sum is two round trips, and each counts."""
    table, trips, exchange = TABLES["gusto"], [], InProcess.exchange

    def counted(self, sites, message):
        trips.append(message["op"])
        return exchange(self, sites, message)

    with scratch() as folder, patch.object(InProcess, "exchange", counted):
        (result, _), seconds = timed(
            lambda: federated("fedshap_trees", table, table.read(), "skewed", ["data.target=day30"], folder)
        )
    counts = {"rounds": len(result.summary["history"]), "sums": trips.count("step"), "round trips": len(trips)}
    publish("trees_exchanges", [counts | {"s": seconds, "with the delay, s": seconds + DELAY * len(trips)}])


if __name__ == "__main__":
    parts = {"explaining": explaining, "training": training, "exchanges": exchanges}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()

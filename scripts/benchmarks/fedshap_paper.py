"""The FedSHAP paper on its six tables: Table 3, Figs. 11 and 13, Table C.1, and the audit against the truth.

The baselines here pool or perturb rows, which no site would release. They are never steps.
"""

import argparse
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.neural_network import MLPClassifier, MLPRegressor

from common import (
    PAPER_TABLES,
    RESULTS,
    TARGETS,
    Experiment,
    builder_for,
    evenly,
    experiment,
    geometric_mean,
    publish,
    relative_error,
    timed,
)
from fedlens.explain.game import Background
from fedlens.report.drawing import drawing
from fedlens.tables.background.building import BackgroundSettings
from fedlens.tables.background.fcm import from_unit_box, to_unit_box

EXPLAINED_ROWS, ROUGH = 20, 30_000  # ROUGH evaluations suffice for a tenth of the rows, and for a poor background
TABLE_3 = {"phoneme": 0.79, "magic": 0.86, "rice": 0.89, "powerplant": 0.91, "concrete": 0.61, "abalone": 0.60}


def baselines(run: Experiment, rng: np.random.Generator) -> dict[str, Background]:
    schema = run.result.schema
    unit = to_unit_box(schema, rng.permutation(run.train)[:1000])  # their error is far above that of this sampling
    noised = {f"LDP, ε = {epsilon}": unit + rng.laplace(0, 1 / epsilon, unit.shape) for epsilon in (1, 5, 10)}
    return {
        name: evenly(from_unit_box(schema, rows))
        for name, rows in ({"Random": rng.random((500, schema.inputs))} | noised).items()
    }


def pooled_model(run: Experiment, seed: int) -> float:
    """Accuracy or R² of the same layers, trained by scikit-learn on the pooled training rows."""
    target = run.result.schema.target
    y, truth = (target.numeric.standardise(part) if not target.classes else part for part in (run.train_y, run.test_y))
    model = (MLPRegressor if not target.classes else MLPClassifier)(
        hidden_layer_sizes=(128, 128),
        early_stopping=True,
        n_iter_no_change=15,
        max_iter=500,
        learning_rate_init=0.003,
        random_state=seed,
    )
    return model.fit(run.train, y).score(run.test, truth)


def nearer_to_training(points, train, held_out, rng) -> float:
    """The share of points whose nearest row is a training row, with as many of those as held-out ones."""
    to_held_out, to_train = cdist(points, held_out).min(axis=1), cdist(points, train)
    draws = (rng.choice(len(train), len(held_out), replace=False) for _ in range(200))
    return float(np.mean([to_train[:, draw].min(axis=1) < to_held_out for draw in draws]))


def measure(name: str, seed: int) -> dict[str, object]:
    rng = np.random.default_rng(seed)
    with experiment(name, seed) as run:
        rows, default, summary = run.test[:EXPLAINED_ROWS], run.result.stored_background, run.result.summary
        # Values are linear in the background, so the sites' own give the centralized ones at no further cost.
        local = np.array([run.values(rows, evenly(run.train[run.site_of_train == site]), ROUGH) for site in range(10)])
        pooled = np.average(local, axis=0, weights=np.bincount(run.site_of_train))
        fcm = run.background(method="fcm")
        found = {key: run.values(rows, points, ROUGH) for key, points in baselines(run, rng).items()}
        found |= {
            key: run.values(rows, points)
            for key, points in {"FCM": fcm, "sketch": run.background(method="sketch"), "default": default}.items()
        }
    if (name, seed) == ("phoneme", 0):
        draw_consistency(local[:, 0, :, 0], found["default"][0, :, 0], run.result.features)
    return {
        "table": name,
        "federated": summary["metrics"].get("accuracy", summary["metrics"].get("r2")),
        "pooled": pooled_model(run, seed),
        "Local": float(np.mean([relative_error(values, pooled) for values in local])),
        **{key: relative_error(values, pooled) for key, values in found.items()},
        "audit": summary["fidelity"]["relative_error"],
        "nearer to training": nearer_to_training(default.points, run.train, run.held_out, rng),
    }


def draw_consistency(local, ours, features) -> None:
    with drawing(7, 3) as canvas:
        for site, values in enumerate(local):
            canvas.axes.bar(
                np.arange(len(ours)) + 0.07 * site - 0.4,
                values,
                0.06,
                color="#8794a1",
                label="each site's own rows" * (not site),
            )
        canvas.axes.bar(np.arange(len(ours)) + 0.33, ours, 0.12, label="the shared background")
        canvas.axes.set_xticks(range(len(ours)), features)
        canvas.axes.set(ylabel="Shapley value")
        canvas.axes.legend()
        canvas.axes.figure.savefig(RESULTS / "consistency.png", dpi=120)


def draw_discrepancies(runs: pd.DataFrame, methods: list[str]) -> None:
    with drawing(10, 5.4, nrows=2, ncols=3, sharey=True, sharex=True) as canvas:
        for axes, name in zip(canvas.axes.flat, PAPER_TABLES, strict=True):
            axes.boxplot(
                runs[runs["table"] == name][methods], tick_labels=methods, orientation="horizontal", widths=0.6
            )
            axes.set(
                title=name,
                xscale="log",
                ylim=(len(methods) + 0.5, 0.5),
                xticks=[0.01, 0.1, 1],
                xticklabels=["0.01", "0.1", "1"],
            )
        canvas.axes[1, 1].set(xlabel="relative error")
        axes.figure.savefig(RESULTS / "discrepancies.png", dpi=110)


def seconds() -> None:
    """The time that fuzzy c-means takes, as in the paper's Table C.1, once the sites have read their files."""
    rows = []
    for name in PAPER_TABLES:
        with experiment(name, 0, settings=["training.rounds=20", "background.audit=false"]) as run:
            usual = BackgroundSettings()
            builder = builder_for(run.federation, run.result, len(run.train), usual.frequencies)
            rows.append({"table": name, "s": timed(partial(builder.build, "fcm", usual.size))[1]})
    publish("fedshap_seconds", rows)


def main(seeds: range) -> None:
    RESULTS.mkdir(exist_ok=True)
    measured = []
    for seed, name in product(seeds, TARGETS):
        measured.append({"seed": seed, **measure(name, seed)})
        runs = pd.DataFrame(measured)
        runs.to_csv(RESULTS / "fedshap_runs.csv", index=False)
    methods = ["Random", "LDP, ε = 1", "LDP, ε = 5", "LDP, ε = 10", "Local", "FCM", "sketch", "default"]
    runs["audit agrees"] = (runs["audit"] / runs["default"]).between(1 / 1.5, 1.5) | (
        (runs["audit"] - runs["default"]).abs() <= 0.005
    )
    means = (
        runs.groupby("table", sort=False)
        .mean()
        .assign(paper=pd.Series(TABLE_3), worst=runs.groupby("table")["default"].max())
    )
    means["FCM / default"] = means["FCM"] / means["default"]
    views = {
        "fedshap_table_3": ["paper", "federated", "pooled"],
        "fedshap_errors": [*methods, "worst", "FCM / default"],
        "fedshap_audit": ["default", "audit", "audit agrees", "nearer to training"],
    }
    for view, columns in views.items():
        publish(view, means[columns].reset_index().to_dict("records"))
    print(
        "FCM / default in the geometric mean of the six:",
        round(geometric_mean(means["FCM / default"][PAPER_TABLES]), 1),
    )
    draw_discrepancies(runs, methods)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seconds", action="store_true", help="only time the building of backgrounds")
    if (arguments := parser.parse_args()).seconds:
        seconds()
    else:
        main(range(arguments.seeds))

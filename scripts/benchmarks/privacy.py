"""What privacy for each record costs, over ten splits of wdbc.csv, and the error of the private sketch."""

import argparse

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from common import (
    PAPER_TABLES,
    evenly,
    experiment,
    interval,
    publish,
    relative_error,
    run_job,
    scratch,
    table_path,
)
from fedlens.cli.sites import SiteOptions

POOLED = {
    "pooled SVM": lambda seed: SVC(random_state=seed),
    "pooled random forest": lambda seed: RandomForestClassifier(random_state=seed),
    "pooled MLP": lambda seed: MLPClassifier((128, 64, 32), max_iter=500, random_state=seed),
}
# Only the model is scored here, so the evidence that each run also gathers is cut to the least.
LEAN = [
    "background.size=2",
    "background.frequencies=16",
    "background.audit=false",
    "explain.evaluations=100",
    "explain.importance_rows=1",
]


def split(seed: int) -> list[pd.DataFrame]:
    table = pd.read_csv(table_path("wdbc")).dropna(axis=1)
    return train_test_split(table, test_size=114, stratify=table["diagnosis"], random_state=seed)


def scored(test: pd.DataFrame, predicted, scores) -> dict[str, float]:
    truth = test["diagnosis"] == "M"
    figures = {
        name: getattr(metrics, f"{name}_score")(truth, predicted, zero_division=0)
        for name in ("precision", "recall", "f1")
    }
    return {
        "accuracy": metrics.accuracy_score(truth, predicted),
        **figures,
        "auroc": metrics.roc_auc_score(truth, scores),
    }


def pooled(name: str, seed: int) -> dict[str, float]:
    train, test = split(seed)
    x, new = (rows.drop(columns=["id", "diagnosis"]) for rows in (train, test))
    model = make_pipeline(StandardScaler(), POOLED[name](seed)).fit(x, train["diagnosis"] == "M")
    scores = model.decision_function(new) if name == "pooled SVM" else model.predict_proba(new)[:, 1]
    return scored(test, model.predict(new), scores)


def federated(
    seed: int, settings: list[str], how: str = "dirichlet", policy: tuple[str, ...] = ()
) -> tuple[dict[str, float], dict[str, float]]:
    """The metrics on rows outside the run, and the importances."""
    train, test = split(seed)
    with scratch() as folder:
        train.to_csv(folder / "train.csv", index=False)
        test.to_csv(folder / "test.csv", index=False)
        sites, chosen = (
            SiteOptions(folder / "train.csv", 4, how, policy=policy),
            [f"seed={seed}", "data.target=diagnosis", "data.positive=M"],
        )
        result = run_job("fedxai_dp", folder / "out", sites, *chosen, *settings, test=folder / "test.csv")
    scores = result.predict(test)[:, 1]
    return scored(test, scores >= 0.5, scores), result.summary["importance"]


def summarised(name: str, runs: list[dict[str, float]]) -> dict[str, object]:
    print(name, interval([run["accuracy"] for run in runs]), flush=True)
    return {"method": name, **{metric: interval([run[metric] for run in runs]) for metric in runs[0]}}


def tables(seeds: range) -> None:
    plain, fedavg = ["privacy.epsilon=null", *LEAN], "aggregation.shap_weight=0"
    rows = [summarised(name, [pooled(name, seed) for seed in seeds]) for name in POOLED]
    for name, settings, how in [
        ("FedAvg, IID", [*plain, fedavg], "iid"),
        ("FedAvg, Dirichlet", [*plain, fedavg], "dirichlet"),
        ("λ = 0.5 without noise", plain, "dirichlet"),
        ("record, ε = 2, λ = 0", [*LEAN, fedavg], "dirichlet"),
    ]:
        rows.append(summarised(name, [federated(seed, settings, how)[0] for seed in seeds]))
    for epsilon in (1, 5, 10, 20):
        runs = [federated(seed, [*LEAN, f"privacy.epsilon={epsilon}"])[0] for seed in seeds]
        rows.append(summarised(f"record, ε = {epsilon}", runs))
    publish("privacy_utility", rows)


def steadied(seeds: range) -> None:
    """No seed repeats privacy noise, so the headline figures are means over five draws of it."""
    rows = []
    for name, policy in {"each site its own noise": (), "shared noise": ("trusted_sites=3",)}.items():
        draws = ([federated(seed, LEAN, policy=policy)[0] for _ in range(5)] for seed in seeds)
        rows.append(summarised(f"record, ε = 2, {name}", [pd.DataFrame(five).mean().to_dict() for five in draws]))
    publish("privacy_default", rows)


def private_sketch(seeds: range) -> None:
    rows = []
    for name in PAPER_TABLES:
        errors = []
        for seed in seeds:
            with experiment(name, seed, settings=LEAN) as run:
                explained = run.test[:20]
                truth = run.values(explained, evenly(run.train))
                errors.append(relative_error(run.values(explained, run.private_background(epsilon=1)), truth))
        rows.append({"table": name, "sketch, ε = 1": np.mean(errors)})
    publish("private_sketch", rows)


if __name__ == "__main__":
    parts = {"tables": (tables, 10), "default": (steadied, 10), "sketch": (private_sketch, 3)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part, seeds in [parts[only]] if only else parts.values():
        part(range(seeds))

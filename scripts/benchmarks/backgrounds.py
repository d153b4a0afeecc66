"""How far each background's explanations are from those of pooled rows, on ten skewed sites."""

import argparse

import numpy as np
from scipy.spatial.distance import cdist

from common import PAPER_TABLES, TARGETS, evenly, experiment, geometric_mean, publish, relative_error

EXPLAINED_ROWS = 40


def nearer_to_training(points, train, held_out, rng) -> float:
    """The share of points whose nearest row is a training row, with as many of those as held-out ones."""
    to_held_out, to_train = cdist(points, held_out).min(axis=1), cdist(points, train)
    draws = (rng.choice(len(train), len(held_out), replace=False) for _ in range(200))
    return float(np.mean([to_train[:, draw].min(axis=1) < to_held_out for draw in draws]))


def measure(name: str, seed: int) -> dict[str, float]:
    with experiment(name, seed) as run:
        rows, default = run.test[:EXPLAINED_ROWS], run.stored_background()
        pooled = run.values(rows, evenly(run.train))
        backgrounds = {
            "fcm": run.background(method="fcm"),
            "sketch": run.background(method="sketch"),
            "default": default,
        }
        errors = {key: relative_error(run.values(rows, points), pooled) for key, points in backgrounds.items()}
        nearer = nearer_to_training(default.points, run.train, run.held_out, np.random.default_rng(seed))
        return errors | {"nearer to training": nearer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds, rows = range(parser.parse_args().seeds), []
    for name in TARGETS:
        runs = [measure(name, seed) for seed in seeds]
        means = {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}
        worst = max(run["default"] for run in runs)
        rows.append({"table": name, **means, "worst default": worst, "fcm / default": means["fcm"] / means["default"]})
    ratios = [row["fcm / default"] for row in rows if row["table"] in PAPER_TABLES]
    publish("backgrounds", [*rows, {"table": "six tables, geometric mean", "fcm / default": geometric_mean(ratios)}])


if __name__ == "__main__":
    main()

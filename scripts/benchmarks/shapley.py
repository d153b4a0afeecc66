"""Our Shapley values against shap's KernelExplainer: speed where both are exact, accuracy where both sample."""

import numpy as np
import shap
import torch
from shap.utils._legacy import DenseData

from common import PAPER_TABLES, evenly, experiment, geometric_mean, publish, relative_error, timed
from fedlens.explain.shapley import ShapleySettings, shapley_values

BY_FEATURES = {4: "powerplant", 5: "phoneme", 8: "concrete", 10: "magic"}
ROWS = 60
TOLERANCE = 0.03


def kernel_explainer(model, background) -> shap.KernelExplainer:
    """The same network as a user would hand it to shap, with the same weighted background."""
    function = model.function()

    def predict(x):
        with torch.no_grad():
            return function(torch.as_tensor(x, dtype=torch.float32)).numpy()[:, 0]

    groups = [np.arange(block.start, block.stop) for _, block in model.schema.blocks]
    return shap.KernelExplainer(
        predict, DenseData(background.points, model.schema.names, groups, background.weights.copy())
    )


def speed(features: int, name: str) -> dict[str, object]:
    with experiment(name, 0, sites=2, settings=["training.rounds=10"]) as run:
        model, background, rows = run.result.predictor, run.stored_background(), run.test[:ROWS]
    explainer, owners = kernel_explainer(model, background), model.schema.owners
    ours, theirs = [], []
    for _ in range(5):
        found, seconds = timed(lambda: shapley_values(model.function(), rows, background, owners, ShapleySettings(), 0))
        ours.append(seconds)
        expected, seconds = timed(lambda: explainer.shap_values(rows, nsamples=2**features, l1_reg=False, silent=True))
        theirs.append(seconds)
    return {
        "features": features,
        "ours, ms a row": 1000 * np.median(ours) / len(rows),
        "KernelExplainer, ms a row": 1000 * np.median(theirs) / len(rows),
        "ratio": np.median(theirs) / np.median(ours),
        "difference": relative_error(found.values[..., 0], expected),
    }


def accuracy() -> list[dict[str, object]]:
    with experiment("wdbc", 0) as run:
        model, background, rows = run.result.predictor, run.stored_background(), run.test[:20]

    def ours(evaluations, seed):
        settings = ShapleySettings(evaluations=evaluations)
        return shapley_values(model.function(), rows, background, model.schema.owners, settings, seed)

    truth, explainer, results = ours(10_000_000, 99).values[..., 0], kernel_explainer(model, background), []
    for coalitions in (256, 1024, 2048):
        evaluations, found = coalitions * len(background.points), ours(coalitions * len(background.points), 0)
        theirs = explainer.shap_values(rows, nsamples=coalitions, l1_reg=False, silent=True)
        results.append(
            {
                "evaluations": evaluations,
                "our error": relative_error(found.values[..., 0], truth),
                "our own estimate of it": float(np.linalg.norm(found.errors) / np.linalg.norm(truth)),
                "KernelExplainer's error": relative_error(theirs, truth),
            }
        )
    return results


def time_to_tolerance(name: str) -> dict[str, object]:
    """KernelExplainer gets as many random pooled rows as reach a relative error of 0.03 on average."""
    with experiment(name, 0) as run:
        model, background, rows = run.result.predictor, run.stored_background(), run.test[:30]
    pooled, rng, owners = run.values(rows, evenly(run.train)), np.random.default_rng(0), model.schema.owners

    def sample(size: int):
        return evenly(run.train[rng.choice(len(run.train), size, replace=False)])

    # The error of a sample falls as the root of 1/size − 1/all, so ten draws of one size tell the size that is needed.
    error = np.mean([relative_error(run.values(rows, sample(100), 110_000), pooled) for _ in range(10)])
    needed = round(1 / ((TOLERANCE / error) ** 2 * (1 / 100 - 1 / len(run.train)) + 1 / len(run.train)))
    explainer = kernel_explainer(model, sample(needed))
    found, ours = timed(lambda: shapley_values(model.function(), rows, background, owners, ShapleySettings(), 0))
    _, theirs = timed(lambda: explainer.shap_values(rows[:5], l1_reg=False, silent=True))
    return {
        "table": name,
        "our points": len(background.points),
        "our error": relative_error(found.values, pooled),
        "random rows needed": needed,
        "ours, ms a row": 1000 * ours / len(rows),
        "KernelExplainer, ms a row": 1000 * theirs / 5,
        "ratio": theirs / 5 / (ours / len(rows)),
    }


if __name__ == "__main__":
    measured = {
        "shapley_speed": [speed(features, name) for features, name in BY_FEATURES.items()],
        "shapley_time_to_tolerance": [time_to_tolerance(name) for name in PAPER_TABLES],
    }
    for title, rows in measured.items():
        publish(
            title,
            [*rows, {next(iter(rows[0])): "geometric mean", "ratio": geometric_mean([row["ratio"] for row in rows])}],
        )
    publish("shapley_accuracy", accuracy())

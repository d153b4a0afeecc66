"""Our Shapley values against shap's and shapiq's: speed where both are exact, accuracy at equal time where they sample.

The last part needs shapiq 1.8, and so Python 3.12.
"""

import argparse
from functools import partial

import numpy as np
import shap
import torch
from shap.utils._legacy import DenseData

from common import PAPER_TABLES, evenly, experiment, geometric_mean, publish, relative_error, scratch, timed
from fedlens.explain.game import quickest_game
from fedlens.explain.shapley import ShapleySettings, shapley_values
from models import federated
from real_tables import FURTHER_TABLES, TABLES, RealTable, wide_rows

BY_FEATURES = {4: "powerplant", 5: "phoneme", 8: "concrete", 10: "magic"}
SAMPLED_TABLES = ["heavy tails", "gusto", "wdbc", "fifty"]
ROWS, SAMPLED_ROWS = 60, 20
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
        model, background, rows = run.result.predictor, run.result.stored_background, run.test[:ROWS]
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


def sampling(name: str) -> list[dict[str, object]]:
    """Each peer gets the smallest budget, of those that double, with which it takes at least our time."""
    table = (TABLES | FURTHER_TABLES | {"fifty": RealTable(lambda: wide_rows(50), "y")})[name]
    inside, outside = table.divided(0)
    with scratch() as folder:
        settings = [f"data.target={table.target}", "explain.importance_rows=1"]
        result = federated("fedshap_fcm", table, inside, "iid", settings, folder)[0]
    model, background, schema = result.predictor, result.stored_background, result.schema
    rows = schema.encode(schema.table(outside.sample(100, random_state=0)))

    def ours(count: int, seed: int = 0, **settings: float):
        function = model.function()
        return shapley_values(function, rows[:count], background, schema.owners, ShapleySettings(**settings), seed)

    ours(2)  # compiles
    truth = ours(SAMPLED_ROWS, 99, tolerance=0.002, evaluations=2_000_000).values[..., 0]
    (found, seconds), (fixed, fixed_seconds) = timed(lambda: ours(len(rows))), timed(lambda: ours(40, tolerance=0))
    seconds, shape = seconds / len(rows), {"table": name, "features": len(schema.features)}

    def line(estimator: str, values, each: float) -> dict[str, object]:
        error = relative_error(values[:SAMPLED_ROWS], truth)
        return shape | {"estimator": estimator, "ms a row": 1000 * each, "times ours": each / seconds, "error": error}

    claimed = float(np.linalg.norm(found.errors[:SAMPLED_ROWS]) / np.linalg.norm(truth))
    lines = [line("ours", found.values[..., 0], seconds) | {"its standard errors": claimed}]
    lines.append(line("tolerance=0", fixed.values[..., 0], fixed_seconds / 40))
    for peer, estimate in peers(model, background).items():
        coalitions = 4 * len(schema.features)
        while timed(partial(estimate, rows[0], coalitions))[1] < seconds:
            coalitions *= 2
        values, spent = timed(partial(each_row, estimate, rows[:SAMPLED_ROWS], coalitions))
        lines.append(line(peer, values, spent / SAMPLED_ROWS))
    print(*lines, sep="\n", flush=True)
    return lines


def each_row(estimate, rows, coalitions: int):
    return np.array([estimate(row, coalitions) for row in rows])


def peers(model, background) -> dict:
    """shapiq's estimators get their coalitions' worth from our own quickest game."""
    import shapiq.approximator as shapiq

    kernel, game = kernel_explainer(model, background), quickest_game(model.function(), background, model.schema.owners)

    def by_shapiq(make, row, coalitions: int):
        @torch.inference_mode()
        def worth(members):
            found = game.worth(game.parts(torch.tensor(row[None])), torch.tensor(members).bool(), slice(None))
            return (found[0, :, 0] - game.base[0]).numpy()

        return make(game.features, random_state=0).approximate(coalitions, worth).get_n_order_values(1)

    makers = {
        "LeverageSHAP": shapiq.LeverageSHAP,
        "OddSHAP": shapiq.OddSHAP,
        "RegressionMSR": partial(shapiq.RegressionMSR, index="SV"),
    }
    found = {"KernelExplainer": lambda row, count: kernel.shap_values(row, nsamples=count, l1_reg=False, silent=True)}
    found |= {name: partial(by_shapiq, make) for name, make in makers.items()}
    for estimate in found.values():
        estimate(background.points[0] + 1, 20 * game.features)  # a first call imports and compiles
    return found


def time_to_tolerance(name: str) -> dict[str, object]:
    """KernelExplainer gets as many random pooled rows as reach a relative error of 0.03 on average."""
    with experiment(name, 0) as run:
        model, background, rows = run.result.predictor, run.result.stored_background, run.test[:30]
    many = run.train[:1000]
    pooled, rng, owners = run.values(rows, evenly(run.train)), np.random.default_rng(0), model.schema.owners

    def sample(size: int):
        return evenly(run.train[rng.choice(len(run.train), size, replace=False)])

    # The error of a sample falls as the root of 1/size − 1/all, so ten draws of one size tell the size that is needed.
    error = np.mean([relative_error(run.values(rows, sample(100), 110_000), pooled) for _ in range(10)])
    needed = round(1 / ((TOLERANCE / error) ** 2 * (1 / 100 - 1 / len(run.train)) + 1 / len(run.train)))
    explainer = kernel_explainer(model, sample(needed))
    settings = ShapleySettings(exact_up_to=1, tolerance=0.02)  # which leaves room for the background's own error
    explain = partial(shapley_values, model.function(), background=background, owners=owners, settings=settings, seed=0)
    found, ours = explain(rows=rows), timed(lambda: explain(rows=many))[1] / len(many)
    _, theirs = timed(lambda: explainer.shap_values(rows[:5], l1_reg=False, silent=True))
    return {
        "table": name,
        "our points": len(background.points),
        "our error": relative_error(found.values, pooled),
        "random rows needed": needed,
        "ours, ms a row": 1000 * ours,
        "KernelExplainer, ms a row": 1000 * theirs / 5,
        "ratio": theirs / 5 / ours,
    }


def with_mean(rows: list[dict]) -> list[dict]:
    return [*rows, {next(iter(rows[0])): "geometric mean", "ratio": geometric_mean([row["ratio"] for row in rows])}]


if __name__ == "__main__":
    parts = {
        "speed": lambda: with_mean([speed(features, name) for features, name in BY_FEATURES.items()]),
        "time_to_tolerance": lambda: with_mean([time_to_tolerance(name) for name in PAPER_TABLES]),
        "sampling": lambda: [line for name in SAMPLED_TABLES for line in sampling(name)],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        publish(f"shapley_{part}", parts[part]())

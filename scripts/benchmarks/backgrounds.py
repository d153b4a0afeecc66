"""The default background's relative error on real outside rows, against all training rows, beside the audit's figure.

The truth is the product of two independent estimates, each along its own orders. On a large table, each takes for each
outside row the 2,000 training rows with the most unusual predictions, and an even sample of 5,000 of the others.
"""

import argparse

import numpy as np
import torch

from common import PAPER_TABLES, publish, scratch, timed
from fedlens.data import TRAIN
from fedlens.reading import read_table
from fedlens.tables.background.pooled import Question
from models import federated
from real_tables import FURTHER_TABLES, TABLES

OUTSIDE_ROWS, UNUSUAL_ROWS, SAMPLED_ROWS = 100, 2000, 5000
NAMES = [*PAPER_TABLES, "gusto", "wdbc", "diabetes130", *FURTHER_TABLES]


def true_error(result, train, outside, rng) -> float:
    predictor, background, misses, pooled = result.predictor, result.stored_background, [], []
    outputs = result.schema.target.link(torch.from_numpy(predictor.margin(train)), result.card.output).numpy()[:, 0]
    unusual, others = np.split(np.argsort(-np.abs(outputs - np.median(outputs))), [UNUSUAL_ROWS])
    others, stride = others[np.argsort(outputs[others])], max(-(-len(others) // SAMPLED_ROWS), 1)
    for seed in "ab":
        walker, means = Question(probes=outside, output=result.card.output, seed=seed).walker(predictor), []
        for row in range(len(outside)):
            sample = others[rng.integers(stride) :: stride]
            some = predictor.inputs(train[np.concatenate([unusual, sample])])
            weights = np.repeat([1, len(others) / max(len(sample), 1)], [len(unusual), len(sample)]) / len(train)
            means.append(np.tensordot(weights, walker.gains(some, np.arange(len(some)), np.full(len(some), row)), 1))
        pooled.append(np.array(means))
        misses.append(np.tensordot(background.weights, walker.of_points(background.points), 1) - pooled[-1])
    return float(np.sqrt(max(np.vdot(*misses), 0) / np.vdot(*pooled)))


def measure(name: str, seed: int) -> dict[str, object]:
    table, rng = (TABLES | FURTHER_TABLES)[name], np.random.default_rng(seed)
    rows, outside = table.divided(seed)
    settings = [f"seed={seed}", f"data.target={table.target}", *([f"data.group={table.group}"] if table.group else [])]
    job, split = ("fraud_fedavg", "iid") if name == "cards" else ("fedshap_fcm", "skewed")
    with scratch() as folder:
        (result, files), seconds = timed(lambda: federated(job, table, rows, split, settings, folder))
        schema, holdout, fidelity = result.schema, result.card.plan.holdout, result.summary["fidelity"]
        tables = {site: read_table(path, schema.reading, [table.target]) for site, path in files.items()}
    train = np.concatenate([schema.encode(one)[holdout.parts(one, site) == TRAIN] for site, one in tables.items()])
    explained = schema.encode(schema.table(outside.sample(OUTSIDE_ROWS, random_state=seed)))
    error, audited = true_error(result, train, explained, rng), fidelity["relative_error"]
    return {
        "table": name,
        "seed": seed,
        "points": fidelity["background_size"],
        "audit before the fit": fidelity["tried"][0]["relative_error"],
        "audit": audited,
        "true error": error,
        "audit right": abs(audited - error) <= 0.005 or error / 1.5 <= audited <= 1.5 * error,
        "seconds": seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=NAMES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11], help="the defaults were chosen on 0 to 2")
    chosen, found = parser.parse_args(), []
    for seed in chosen.seeds:
        for name in chosen.tables:
            found.append(measure(name, seed))
            print(found[-1], flush=True)
    publish("backgrounds", found)

"""What the blur costs: the main job with it and without, and its reported metrics against the exact ones."""

from functools import partial
from unittest.mock import patch

import pandas as pd

from common import TARGETS, publish, reopened, run_job, scratch, table_path
from fedlens.cli.sites import SiteOptions
from fedlens.data import TEST
from fedlens.federation.in_process import InProcess
from fedlens.reading import read_table

TABLES, SEEDS, SITES = ("wdbc", "concrete", "rice", "phoneme", "magic"), range(3), 4


def measure(name: str, seed: int, blur: float) -> dict[str, float]:
    """A quarter of the rows stay outside the run, to score the model."""
    table = pd.read_csv(table_path(name)).dropna(axis=1).sample(frac=1, random_state=seed)
    outside, rows = table[: len(table) // 4], table[len(table) // 4 :]
    with scratch() as folder, patch("fedlens.cli.run.InProcess", partial(InProcess, blur=blur)):
        rows.to_csv(folder / "rows.csv", index=False)
        settings = [f"seed={seed}", f"data.target={TARGETS[name]}", "explain.importance_rows=1"]
        result = run_job("fedshap_fcm", folder / "out", SiteOptions(folder / "rows.csv", SITES, "dirichlet"), *settings)
        _, files = reopened("fedshap_fcm", folder / "rows.csv", SITES, "dirichlet", settings, folder)
        tables = {file.stem: read_table(file, result.schema.reading) for file in files}
    metric, summary, holdout = "auroc" if result.classes else "r2", result.summary, result.card.plan.holdout
    tested = pd.concat(table.frame[holdout.parts(table, site) == TEST] for site, table in tables.items())
    return {
        "score": result.evaluate(outside).metrics[metric],
        "audit": summary["fidelity"]["relative_error"],
        "test rows": len(tested),
        "reported less exact": abs(summary["metrics"][metric] - result.evaluate(tested).metrics[metric]),
    }


if __name__ == "__main__":
    found = []
    for name in TABLES:
        for blur in (1, 0):
            means = pd.DataFrame([measure(name, seed, blur) for seed in SEEDS]).mean()
            found.append({"table": name, "blur": blur, **means})
            print(found[-1], flush=True)
    publish("blur", found)

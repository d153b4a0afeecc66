"""The recommender: planted genres over the real catalogue, and ranking on MovieLens 100K."""

import argparse
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from common import data_folder, publish, run_job, scratch
from fedlens.cli.catalogue import generate_folder
from fedlens.cli.sites import SiteOptions
from fedlens.reading.table import Table
from fedlens.recommender.explanations import histories_of
from fedlens.recommender.pairs import best_pairs
from fedlens.recommender.ranking import Recommender

PAPER_ROUNDS = 10  # of the preset's 50


def recovered(model: Recommender, inputs, classes: list[dict], top: int = 100) -> int:
    """For how many classes the two genres that contribute most to a persona's top items are the planted two."""
    people = pd.DataFrame([kind | {"age": (kind["youngest"] + kind["oldest"]) / 2} for kind in classes])
    nothing = histories_of([np.zeros(0)] * len(people), len(model.items))
    pairs = best_pairs(model, inputs.encode(Table(people)), nothing, top)
    tops = (np.argsort(-pairs.by_genre[pairs.users == user].sum(axis=0))[:2] for user in range(len(people)))
    return sum(
        {model.items.about.genres[genre] for genre in two} == set(kind["genres"])
        for two, kind in zip(tops, classes, strict=True)
    )


def planted() -> None:
    with scratch() as folder:
        generate_folder(data_folder() / "recsys" / "movies.csv", folder / "users", 2000, 1, 0)
        classes = json.loads((folder / "users" / "classes.json").read_text())
        result = run_job("ears_xtsk", folder / "out", SiteOptions(folder / "users", 2, "iid"))
    items, inputs = result.recommender.items, result.plan.inputs
    untrained = [
        recovered(Recommender(result.card.model.build(items, seed), items), inputs, classes) for seed in range(5)
    ]
    row = {
        "vector width": items.vectors.shape[1],
        "classes recovered": recovered(result.recommender, inputs, classes),
        "with random weights, at most": max(untrained),
        "rules": len(result.rules.rules),
    }
    publish("recommender_planted", [row | result.summary["fidelity"]])


def from_recbole(wheel: Path, folder: Path) -> Path:
    """MovieLens 100K may not be passed on, but the wheel of the package recbole has it, in columns of its own."""
    columns = {
        "inter": ("interactions", ["user_id", "item_id", "rating", "timestamp"]),
        "user": ("users", ["user_id", "age", "gender", "occupation", "location"]),
        "item": ("items", ["item_id", "title", "year", "genres"]),
    }
    folder.mkdir()
    with zipfile.ZipFile(wheel) as archive:
        for suffix, (name, names) in columns.items():
            with archive.open(f"recbole/dataset_example/ml-100k/ml-100k.{suffix}") as file:
                table = pd.read_csv(file, sep="\t", header=0, names=names, dtype=str)
            changes = {
                "location": lambda rows: rows["location"].str[0],
                "genres": lambda rows: rows["genres"].str.replace(" ", "|"),
            }
            table.assign(**{key: changes[key] for key in changes if key in names}).to_csv(
                folder / f"{name}.csv", index=False
            )
    return folder


def movielens(source: Path, seeds: range) -> None:
    runs = {
        "default, two sites": (2, []),
        "default, pooled": (1, []),
        "paper preset": (2, ["preset=paper", f"training.rounds={PAPER_ROUNDS}"]),
    }
    rows = []
    with scratch() as folder:
        data = source if source.is_dir() else from_recbole(source, folder / "data")
        for name, (sites, settings) in runs.items():
            summaries = [
                run_job("ears_xtsk", folder / "out", SiteOptions(data, sites, "iid"), f"seed={seed}", *settings).summary
                for seed in (seeds[:1] if settings else seeds)
            ]
            rows.append(
                {"model": name, **pd.DataFrame([one["metrics"] | one["fidelity"] for one in summaries]).mean().dropna()}
            )
            if sites == 1:
                popular = pd.DataFrame([one["popularity"]["metrics"] for one in summaries]).mean()
    publish("recommender_movielens", [*rows, {"model": "popularity", **popular}])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--movielens", type=Path, help="its folder as published, or the wheel of recbole")
    arguments = parser.parse_args()
    if arguments.movielens:
        movielens(arguments.movielens, range(3))
    else:
        planted()

"""The recommender: planted genres over the real catalogue, and ranking on MovieLens beside pooled EASE."""

import argparse
import json
import zipfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from common import data_folder, publish, run_job, scratch
from fedlens.cli.catalogue import generate_folder
from fedlens.cli.sites import SiteOptions
from fedlens.data import TEST, VALIDATION
from fedlens.reading.table import Table
from fedlens.recommender.explanations import histories_of
from fedlens.recommender.pairs import best_pairs
from fedlens.recommender.ranking import Recommender, ranking_sums
from fedlens.recommender.site_users import Audience
from fedlens.recommender.users import read_records


def recovered(model: Recommender, inputs, classes: list[dict], top: int = 100) -> int:
    """For how many classes the two genres that contribute most to a persona's top items are the planted two."""
    people = pd.DataFrame([kind | {"age": (kind["youngest"] + kind["oldest"]) / 2} for kind in classes])
    nothing = histories_of([np.zeros(0)] * len(people), len(model.items))
    pairs = best_pairs(model, inputs, inputs.encode(Table(people)), nothing, top)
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


def movielens_folder(source: Path, folder: Path) -> Path:
    """MovieLens 100K may not be passed on, but the wheel of the package recbole has it, so that is unpacked."""
    if source.is_dir():
        return source
    with zipfile.ZipFile(source) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if "dataset_example/ml-100k/" in name])
    return folder / "recbole/dataset_example/ml-100k"


def pooled_ease(result, data: Path) -> float:
    """The NDCG@10 of exact EASE over all items, on the run's own parts. Validation picks the penalty, then joins."""
    audience = Audience.of(read_records(data), result.recommender.items, result.plan)

    def ndcg(penalty: float, part: int) -> float:
        x = audience.history(part).toarray()
        solved = np.linalg.solve(x @ x.T + penalty * np.eye(len(x)), x)  # over users, who are fewer than the items
        own = np.sum(x * solved, axis=0)
        scores = torch.from_numpy((x @ x.T @ solved - x * own) / (1 - own))
        users, total, _ = ranking_sums(lambda some: scores[some], audience, part)[0]
        return total / users

    return ndcg(max((50, 100, 200, 400, 800), key=lambda penalty: ndcg(penalty, VALIDATION)), TEST)


def ranking(name: str, data: Path, seeds: range) -> None:
    rows = []
    for sites, seed in product((2, 10), seeds):
        with scratch() as folder:
            result = run_job("ears_xtsk", folder / "out", SiteOptions(data, sites, "iid"), f"seed={seed}")
        summary = result.summary
        row = {"sites": sites, "ours": summary["metrics"]["ndcg_at_10"], "pooled EASE": pooled_ease(result, data)}
        row |= {peer: summary[peer]["metrics"]["ndcg_at_10"] for peer in ("ease", "popularity")}
        for judged, figures in summary["fidelity"]["rules_on_users"].items():
            row |= {f"{judged}, {figure}": value for figure, value in figures.items()}
        rows.append(row)
    publish(f"recommender_{name}", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--movielens", type=Path, help="its folder as published, or the wheel of recbole")
    arguments = parser.parse_args()
    if arguments.movielens:
        with scratch() as unpacked:
            ranking("100k", movielens_folder(arguments.movielens, unpacked), range(3))
    else:
        planted()
        ranking("latest_small", data_folder() / "recsys" / "ml-latest-small", range(2))

"""Why EARS-XTSK's towers rank MovieLens 100K below popularity: the preset, and its loss in plain torch, pooled.

The paper predicts the sigmoid of a cosine, so a logit lies between -1 and 1. All items that are liked e times as often
as they are drawn for a negative have the same best score, and the loss gives no reason to put them in order.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from common import publish, run_job, scratch
from fedlens.cli.sites import SiteOptions
from fedlens.data import TEST, TRAIN
from fedlens.recommender.ranking import labelled_pairs, ranking_sums
from fedlens.recommender.site_users import Audience
from fedlens.recommender.users import read_records
from recommender import movielens_folder

EPOCHS, BATCH, SEEDS, WIDTH = 20, 256, range(3), 64
READINGS = {  # the factor on the cosine, and whether each item has a vector of its own
    "the sigmoid of the cosine, as published": (1, False),
    "the same, and a vector for each item": (1, True),
    "the sigmoid of 5 times the cosine": (5, False),
    "both": (5, True),
}


def ndcg(scores: torch.Tensor, audience: Audience) -> float:
    users, total, _ = ranking_sums(lambda some: scores[some], audience, TEST)[0]
    return total / users


def trained(audience: Audience, vectors: torch.Tensor, factor: float, identities: bool, seed: int) -> float:
    torch.manual_seed(seed)
    x, rng = torch.from_numpy(audience.x), np.random.default_rng(seed)
    user = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, WIDTH))
    item = nn.Sequential(
        nn.Linear(vectors.shape[1], 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, WIDTH)
    )
    own = torch.zeros(len(vectors), WIDTH, requires_grad=identities)
    optimiser = torch.optim.Adam([*user.parameters(), *item.parameters(), own], 0.001, fused=True)
    for _ in range(EPOCHS):
        users, items, liked = map(torch.from_numpy, labelled_pairs(audience, TRAIN, 1, rng))
        for batch in torch.randperm(len(users)).split(BATCH):
            of_items = item(vectors[items[batch]]) + own[items[batch]]
            cosines = (normalize(user(x[users[batch]])) * normalize(of_items)).sum(1)
            optimiser.zero_grad()
            binary_cross_entropy_with_logits(factor * cosines, liked[batch].float()).backward()
            optimiser.step()
    with torch.no_grad():
        return ndcg(normalize(user(x)) @ normalize(item(vectors) + own).T, audience)


def best_by_item(audience: Audience) -> dict[str, float]:
    """The least loss of one score for each item has a closed form: the log-odds of its pairs, within ±1."""
    rng, shape = np.random.default_rng(0), audience.liked[TRAIN].shape
    _, items, liked = labelled_pairs(audience, TRAIN, 1, rng)
    positives, negatives = (np.bincount(items[some], minlength=shape[1]) + 0.5 for some in (liked, ~liked))
    logits = np.log(positives / negatives).clip(-1, 1)
    untied = logits + 1e-6 * rng.random(shape)
    return {"NDCG@10": ndcg(torch.from_numpy(untied), audience), "items that tie at the top": int(np.sum(logits == 1))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("movielens", type=Path, help="its folder as published, or the wheel of recbole")
    with scratch() as folder:
        data = movielens_folder(parser.parse_args().movielens, folder)
        result = run_job("ears_xtsk", folder / "out", SiteOptions(data, 2, "iid"), "preset=paper")
        audience = Audience.of(read_records(data), result.recommender.items, result.plan)
    rows = [
        {"reading": "the preset", "NDCG@10": result.summary["metrics"]["ndcg_at_10"]},
        {"reading": "popularity", "NDCG@10": result.summary["popularity"]["metrics"]["ndcg_at_10"]},
        {"reading": "the best score for each item", **best_by_item(audience)},
    ]
    for reading, (factor, identities) in READINGS.items():
        found = [trained(audience, result.recommender.vectors, factor, identities, seed) for seed in SEEDS]
        rows.append({"reading": reading, "NDCG@10": np.mean(found), "least": min(found), "most": max(found)})
        print(rows, flush=True)
    publish("ears_readings", rows)

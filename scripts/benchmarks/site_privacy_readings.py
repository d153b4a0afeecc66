"""FedXAI-DP's mechanism under each reading that its text allows, in plain torch, and what its noise alone scores.

The paper's AUC of 0.7222 is the mean of its recall and specificity, so its model's outputs were all 0 or 1. Its figures
are the same at three values of σ. Both are what a network does whose weights are one draw of noise, times σ.
"""

import math

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from common import interval, publish
from privacy import split

ROUNDS, STEPS, BATCH, CLIP, SIGMA = 50, 200, 200, 3.0, 17.670  # σ is that of ε = 2 in its Table 4
TABLE_1 = [(90, 12), (75, 262), (2, 6), (1, 5)]  # each site's malignant and benign rows
PUBLISHED, SPLITS, DRAWS = 84 / 114, 3, 2000


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(30, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)
    )


WEIGHTS = len(parameters_to_vector(network().parameters()))
READINGS = {
    "Table 4's σ on each weight": SIGMA,
    "Equation 1's σ of 0.3 on each weight": 0.3,
    "Table 4's σ on the whole update's length": SIGMA / math.sqrt(WEIGHTS),
}


def tables(seed: int) -> tuple[list, torch.Tensor, np.ndarray]:
    train, test = split(seed)
    x, new = (rows.drop(columns=["id", "diagnosis"]) for rows in (train, test))
    x, new = (torch.tensor(((rows - x.mean()) / x.std()).to_numpy(np.float32)) for rows in (x, new))
    y = torch.tensor(train["diagnosis"].eq("M").to_numpy(np.float32))
    ill, well = (
        np.split(np.flatnonzero(y == label), np.cumsum(sizes))
        for label, sizes in zip((1, 0), np.transpose(TABLE_1), strict=True)
    )
    sites = [np.concatenate(rows) for rows in zip(ill[:4], well[:4], strict=True)]
    return [(x[rows], y[rows]) for rows in sites], new, test["diagnosis"].eq("M").to_numpy()


def federated(sites: list, noise: float) -> nn.Module:
    model, rows = network(), sum(len(y) for _, y in sites)
    weights = parameters_to_vector(model.parameters()).detach()
    for _ in range(ROUNDS):
        total = torch.zeros(WEIGHTS)
        for x, y in sites:
            vector_to_parameters(weights.clone(), model.parameters())
            adam = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-4, fused=True)
            for _ in range(STEPS):
                batch = torch.randperm(len(y))[:BATCH]
                adam.zero_grad()
                nn.functional.binary_cross_entropy_with_logits(model(x[batch])[:, 0], y[batch]).backward()
                adam.step()
            change = parameters_to_vector(model.parameters()).detach() - weights
            total += len(y) / rows * (change * CLIP / max(change.norm(), CLIP) + noise * CLIP * torch.randn(WEIGHTS))
        weights += total
    vector_to_parameters(weights, model.parameters())
    return model


@torch.no_grad()
def scores(model: nn.Module, x: torch.Tensor, y: np.ndarray) -> dict[str, float]:
    probabilities = model(x)[:, 0].double().sigmoid().numpy()
    return {
        "accuracy": np.mean((probabilities > 0.5) == y),
        "auroc": roc_auc_score(y, probabilities),
        "outputs of 0 or 1": np.mean(np.minimum(probabilities, 1 - probabilities) < 1e-9),
    }


def noise_alone() -> dict[str, object]:
    """No training at all: the weights are the sum of the 50 rounds' noise, under Table 1's weighting of the sites."""
    (_, x, y), model, shares = tables(0), network(), np.sum(TABLE_1, axis=1) / np.sum(TABLE_1)
    deviation, found = SIGMA * CLIP * math.sqrt(ROUNDS) * np.linalg.norm(shares), []
    for _ in range(DRAWS):
        vector_to_parameters(deviation * torch.randn(WEIGHTS), model.parameters())
        found.append(scores(model, x, y))
    accuracies = np.array([one["accuracy"] for one in found])
    means = {name: float(np.mean([one[name] for one in found])) for name in found[0]}
    return {"reading": "noise alone", **means, "draws that reach the paper's": float(np.mean(accuracies >= PUBLISHED))}


if __name__ == "__main__":
    torch.manual_seed(0)
    lines = [noise_alone()]
    for reading, sigma in READINGS.items():
        runs = [scores(federated(sites, sigma), x, y) for sites, x, y in map(tables, range(SPLITS))]
        lines.append({"reading": reading} | {name: interval([run[name] for run in runs]) for name in runs[0]})
    publish("site_privacy_readings", lines)

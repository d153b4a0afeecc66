"""The chapters that the fraud job adds to a table's report."""

import numpy as np
import pandas as pd
import torch

from fedlens import hardware
from fedlens.arrays import Array
from fedlens.explain.game import Background
from fedlens.explain.local_fit import LocalFit
from fedlens.learning.metrics import logit
from fedlens.learning.model import Model
from fedlens.methods.tables.reasons import in_words
from fedlens.report.chapters import Summary
from fedlens.report.page import Chapter, Grid
from fedlens.report.words import figure

_EXAMPLES = 4


def suspicious_rows(model: Model, background: Background) -> Array:
    """Synthetic rows that the model would flag: background rows, pushed uphill until they pass the threshold."""
    riskiest = np.argsort(-model.logits(background.points)[:, 0])[:_EXAMPLES]
    x = torch.tensor(background.points[riskiest], device=hardware.device(), requires_grad=True)
    for _ in range(200):
        logits = model.network(x)
        slope = torch.nn.functional.normalize(torch.autograd.grad(logits.sum(), x)[0], dim=1)
        x.data += 0.2 * slope * (logits < logit(model.schema.target.threshold) + 1)
    return model.schema.valid(x.detach().cpu().numpy())


def choice_chapter(summary: Summary) -> Chapter:
    fraud, settings = summary["fraud"], summary["settings"]
    rows = [
        [
            tried["network"] + " (kept)" * tried["kept"],
            f"{tried['ratio']:g}" if tried["ratio"] else "none",
            figure(tried["validation_auprc"]),
            "" if tried["gain"] is None else f"{tried['gain']:+.3f}",
        ]
        for tried in fraud["candidates"]
    ]
    rule = "the best F1"
    if settings["threshold"]["cost"]:
        rule = f"the least cost, with a missed fraud at {settings['threshold']['cost']:g} false alerts"
    if budget := settings["threshold"]["alerts"]:
        rule = f"{rule}, and " * bool(settings["threshold"]["cost"]) + f"alerts on at most {100 * budget:g}% of rows"
    blocks: list[str | Grid] = [
        f"A row is flagged from a probability of {fraud['threshold']:.3g}, which gave {rule} on validation rows. "
        "Precision and recall are the fraud class's own, at that threshold. Each site can set another.",
        "Each site resampled its own training rows with KMeans-SMOTEENN. The candidate with the best AUPRC on "
        "validation rows was kept. With few frauds among those, small differences are chance.",
        Grid(["Network", "Resampled to", "Validation AUPRC", "Gained by resampling"], rows),
    ]
    if rate := settings["fraud"]["rate"]:
        blocks.append(
            f"Probabilities and the threshold are for the stated fraud rate of {100 * rate:g}%. The metrics and the "
            "calibration plot describe the downsampled files, in which precision is higher than it will be in use."
        )
    return Chapter("Threshold and resampling", blocks)


def lime_chapter(rows: pd.DataFrame, probabilities: Array, found: LocalFit) -> Chapter:
    reasons = zip(*in_words(rows, found.values, ["the log-odds"] * len(rows), by=found.values).values(), strict=True)
    cells = [
        ["; ".join(filter(None, words)), figure(probability), f"{fit:.2f}"]
        for words, probability, fit in zip(reasons, probabilities, found.fit, strict=True)
    ]
    return Chapter(
        "Reasons by LIME",
        [
            "These synthetic transactions were pushed towards fraud. LIME fits a linear model around each, from the "
            "federation's column statistics and no rows. The fit is the share of the local variation that it explains.",
            Grid(["Top reasons", "Probability", "Local fit"], cells),
        ],
    )

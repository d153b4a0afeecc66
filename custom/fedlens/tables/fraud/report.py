"""The chapters that the fraud job adds to a table's report."""

import numpy as np

from fedlens.arrays import Array
from fedlens.data.score_sums import logit
from fedlens.explain.game import Background
from fedlens.explain.local_fit import LocalFit
from fedlens.report.page import Chapter, Grid
from fedlens.report.words import figure
from fedlens.results.summary import Summary
from fedlens.tables.models.model import Predictor
from fedlens.tables.reasons import top_reasons
from fedlens.tables.wording import Wording

_EXAMPLES = 4
_PUSHES, _PUSH = 200, 0.2  # standard deviations


def suspicious_rows(predictor: Predictor, background: Background) -> Array:
    """Make synthetic rows that the model would flag: background rows, pushed uphill until they pass the threshold."""
    x = background.points[np.argsort(-predictor.margin(background.points)[:, 0])[:_EXAMPLES]]
    for _ in range(_PUSHES):
        slopes = predictor.gradient(x, np.zeros(len(x), int))
        too_low = predictor.margin(x) < logit(predictor.model.threshold) + 1
        x += np.where(too_low, _PUSH * slopes / np.linalg.norm(slopes, axis=1, keepdims=True).clip(1e-12), 0)
    return predictor.schema.valid(x)


def choice_chapter(summary: Summary) -> Chapter:
    fraud, settings = summary["fraud"], summary["settings"]
    rows = []
    for tried in fraud["candidates"]:
        label = f"{tried['network']} (kept)" if tried["kept"] else tried["network"]
        ratio = f"{tried['ratio']:g}" if tried["ratio"] else "none"
        gain = "" if tried["gain"] is None else f"{tried['gain']:+.3f}"
        rows.append([label, ratio, figure(tried["validation_auprc"]), gain])
    blocks: list[str | Grid] = [
        "Each site resampled its own training rows with KMeans-SMOTEENN. The candidate with the best AUPRC on "
        "validation rows was chosen. With few cases among those, small differences are chance.",
        Grid(["Model", "Resampled to", "Validation AUPRC", "Gained by resampling"], rows),
    ]
    if any(tried["network"] == "regression" for tried in fraud["candidates"]):
        blocks.append("That network was not clearly better than a logistic regression, which took its place.")
    if rate := settings["fraud"]["rate"]:
        blocks.append(
            f"Probabilities and the threshold are for the stated rate of {100 * rate:g}%. The metrics and the "
            "calibration plot describe the downsampled files, in which precision is higher than it will be in use."
        )
    return Chapter("The choice of the model", *blocks)


def lime_chapter(predictor: Predictor, x: Array, found: LocalFit) -> Chapter:
    schema, probabilities = predictor.schema, predictor.predict(x)[:, 1]
    columns = top_reasons(Wording(schema), schema.decode(x), found.values, ["the log-odds"] * len(x), towards=1, top=3)
    reasons = zip(
        *(words for name, words in columns.items() if name[-1].isdecimal() and "code" not in name), strict=True
    )
    cells = [
        ["; ".join(filter(None, words)), figure(probability), f"{fit:.2f}"]
        for words, probability, fit in zip(reasons, probabilities, found.fit, strict=True)
    ]
    return Chapter(
        "Reasons by LIME",
        "These synthetic rows were pushed past the threshold. LIME fits a linear model around each, from the "
        "federation's column statistics and no rows. The fit is the share of the local variation that it explains.",
        Grid(["Top reasons", "Probability", "Local fit"], cells),
    )

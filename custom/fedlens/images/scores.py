"""Scoring an image classifier: overall, by class, and against always naming the commonest class."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from fedlens.arrays import Array, Arrays
from fedlens.data import TEST, TRAIN
from fedlens.data.holdout import people_by_code, rows_per_person
from fedlens.data.score_cells import SCORE_CELLS, ScoredRows, score_cells
from fedlens.data.targets import Binary
from fedlens.evaluation.calibration import Line, first_line, with_calibration
from fedlens.evaluation.exact import Outcomes
from fedlens.evaluation.held_out import gather_scores
from fedlens.evaluation.intervals import GroupMetrics, flat_metrics, group_metrics, wilson, within_limits
from fedlens.evaluation.metrics import Metrics, ranking_metrics
from fedlens.evaluation.repeats import EFFECTS, widened
from fedlens.federation import COUNTS, Blurred, Federation, Figures, Measured, Site, Sum, site_cache, stage, step
from fedlens.images.networks import Classifier, in_blocks
from fedlens.images.reading import Images
from fedlens.images.site_images import image_part
from fedlens.results.summary import Scores

_NEWTON_STEPS = 2


def _outcomes(model: Classifier, logits: Array, y: Array, persons: Array) -> Outcomes:
    """Two classes are scored as a table's are, by the log-odds of the second."""
    logits, positions = logits.reshape(len(y), len(model.plan.classes)), np.arange(len(y))
    if logits.shape[1] > 2:
        return Outcomes(model.target, 0.5, logits, y, persons, positions)
    return Outcomes(Binary(name="class", classes=model.plan.classes), 0.5, np.diff(logits), y, persons, positions)


def outcomes_of(model: Classifier, network: nn.Module, images: Images) -> Outcomes:
    """All `images` must have one of the model's classes."""
    persons = np.unique(model.plan.persons(images, strict=False), return_inverse=True)[1]
    return _outcomes(model, in_blocks(network, images.shaped(model.plan.shape)), model.plan.codes(images), persons)


@site_cache
def held_out(site: Site, model: Classifier, part: int = TEST) -> Outcomes:
    images = image_part(site, model.plan, part)
    return _outcomes(model, model.logits_at(site, part), images.y.cpu().numpy(), images.persons)


@step("counts of outcomes on test images, and of the images above a few scores", SCORE_CELLS, COUNTS)
def image_scores(site: Site, *, model: Classifier, edges: Array | None) -> Sum:
    rows = held_out(site, model)
    return score_cells(ScoredRows.of_classes(rows.margins, rows.y), rows.persons, edges)


def _people_by_class(model: Classifier, rows: Outcomes) -> Array:
    """Count the people with an image of each class, and those with an image that is taken for it."""
    taken_for = rows.margins.argmax(axis=1) if rows.margins.shape[1] > 1 else (rows.margins[:, 0] >= 0) * 1
    return np.array([people_by_code(codes, rows.persons, len(model.plan.classes)) for codes in (rows.y, taken_for)])


@step(
    "sums of test images' probabilities and squared errors, the people by class, and by how much a person's several "
    "images widen intervals",
    {"totals": Blurred("3"), "effects": Measured("metrics"), "people": Blurred("2 classes")},
)
def image_calibration(site: Site, *, model: Classifier) -> Sum:
    rows = held_out(site, model)
    effects = rows.design_effects() if model.plan.grouped else np.zeros(len(EFFECTS))
    each = rows_per_person(rows.persons)
    sums = {"totals": rows.calibration_terms().sum(axis=0), "effects": effects * len(rows.y)}
    sums["people"] = _people_by_class(model, rows)
    return Sum(sums, rows.people, {"totals": each, "effects": effects * each})


@step("the gradient of a regression of test images' classes on their log-odds", {"gradient": Blurred("2")})
def image_line_gradient(site: Site, *, model: Classifier, line: Line) -> Sum:
    rows = held_out(site, model)
    gradient = line.terms(rows.margins, rows.y).sum(axis=0)
    return Sum({"gradient": gradient}, rows.people, {"gradient": rows_per_person(rows.persons)})


def own_image_metrics(site: Site, model: Classifier) -> Metrics:
    rows = held_out(site, model)
    sizes = {"train_rows": len(image_part(site, model.plan, TRAIN)), "test_rows": len(rows.y)}
    return {**sizes, **flat_metrics(rows.metrics())}


@step("this site's own image counts and metrics, only if its policy has site_figures")
def image_figures(site: Site, *, model: Classifier) -> Figures:
    return Figures(own_image_metrics(site, model), image_part(site, model.plan, TEST).people)


@dataclass(frozen=True)
class ImageScores:
    scores: Scores
    by_class: dict[str, GroupMetrics]
    baseline: Metrics


@stage("scores", [image_scores, image_calibration, image_line_gradient, image_figures], title="Scoring")
def score_classifier(
    federation: Federation, network: nn.Module, *, model: Classifier, test: Images | None
) -> ImageScores:
    if test:
        rows = outcomes_of(model, network, test)
        scores = Scores(rows.sums(clipped=False), rows.metrics())
        effects = rows.design_effects()
        enough = _people_by_class(model, rows) >= federation.min_group
    else:
        scores, effects, enough = _at_the_sites(federation, model)
        scores = replace(scores, sites=federation.figures(image_figures(model=model)))
    if not scores.overall["rows"]:
        return ImageScores(scores, {}, {})
    effect = max(float(effects[EFFECTS.index("accuracy")]), 1)
    classes = enumerate(model.plan.classes)
    by_class = {name: _of_class(scores.sums, label, effect, enough[:, label]) for label, name in classes}
    shares = scores.sums["confusion"].sum(axis=1) / scores.sums["confusion"].sum()
    brier = (1 - np.square(shares).sum()) / (2 if len(shares) == 2 else 1)
    return ImageScores(scores, by_class, {"accuracy": float(shares.max()), "auroc": 0.5, "brier": float(brier)})


def _at_the_sites(federation: Federation, model: Classifier) -> tuple[Scores, Array, Array]:
    """Also return the design effects, and where `_people_by_class` reach the smallest group."""
    (found,) = gather_scores(federation, lambda edges: image_scores(model=model, edges=edges))
    overall, line = group_metrics(found.sums, noisy=found.noisy), first_line(found.sums)
    if not overall["rows"]:
        return Scores(found.sums, overall), np.ones(len(EFFECTS)), np.zeros(0, bool)
    for _ in range(_NEWTON_STEPS):
        if line:
            gradient = federation.sum(image_line_gradient(model=model, line=line))["gradient"]
            line = line.stepped(found.sums["scores"][0], gradient)
    sums = federation.sum(image_calibration(model=model))
    overall = with_calibration(overall, found.sums, line, sums["totals"], federation.blur)
    effects = sums["effects"] / overall["rows"]
    return Scores(found.sums, widened(overall, effects)), effects, federation.enough(sums["people"])


def _of_class(sums: Arrays, label: int, effect: float, enough: Array) -> GroupMetrics:
    """A person's several images count for 1 / `effect` each. Recall and precision each need `enough` people."""
    confusion, scores = sums["confusion"], sums["scores"]
    totals = {"recall": confusion[label].sum(), "precision": confusion[:, label].sum()}
    totals = {name: total for (name, total), shown in zip(totals.items(), enough, strict=True) if shown and total > 0}
    if "recall" not in totals:
        return GroupMetrics(rows=None, metrics={}, intervals={})
    shares = {name: float(confusion[label, label] / total) for name, total in totals.items()}
    auroc = float(ranking_metrics(scores[min(label, len(scores) - 1), None])["auroc"])
    return GroupMetrics(
        rows=round(float(totals["recall"])),
        metrics={"precision": None, **shares, "auroc": auroc if math.isfinite(auroc) else None},
        intervals={name: within_limits(name, *wilson(share, totals[name] / effect)) for name, share in shares.items()},
    )

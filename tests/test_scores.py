"""Metrics from blurred or noised cells, against scikit-learn on the pooled rows."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn import metrics

import helpers
from fedlens.data import TEST
from fedlens.data.score_cells import ScoredRows, score_cells
from fedlens.data.targets import Binary, Multiclass
from fedlens.evaluation.calibration import calibration_terms, with_calibration
from fedlens.evaluation.held_out import gather_scores
from fedlens.evaluation.intervals import Noisy, group_metrics
from fedlens.evaluation.metrics import metrics_from
from fedlens.evaluation.ranks import Ranks
from fedlens.privacy.cells import one_persons_part


def pooled_metrics(result, rows):
    predicted, truth = result.predict(rows), rows[result.schema.target.name]
    if not result.classes:
        return {"r2": metrics.r2_score(truth, predicted)}
    y = truth.astype(str).map(list(map(str, result.classes)).index)
    members, kind = np.eye(len(result.classes))[y][:, -result.schema.target.outputs :], "macro"
    if len(result.classes) == 2:
        kind = "binary"
    scores, chosen = predicted[:, -members.shape[1] :], predicted.argmax(axis=1)
    return {
        "accuracy": metrics.accuracy_score(y, chosen),
        "f1": metrics.f1_score(y, chosen, average=kind),
        "auroc": metrics.roc_auc_score(members, scores),
        "auprc": metrics.average_precision_score(members, scores),
    }


@pytest.mark.parametrize(
    "settings",
    [
        ["data.target=outcome"],
        ["data.target=outcome", "data.drop=age,dose,pulse,smoker"],  # three scores, each of thousands of rows
        ["data.target=outcome", "data.group=family"],
        ["data.target=ward"],
        ["data.target=age"],
    ],
)
def test_on_a_large_test_set_the_metrics_are_within_0_002_of_the_pooled_ones(tmp_path, settings):
    tables = [helpers.patients(12_000, seed).drop(columns="patient_id") for seed in range(3)]
    if "data.group=family" in settings:
        tables = [table.assign(family=table.index // 2 * 3 + number) for number, table in enumerate(tables)]
    result = helpers.run(tmp_path, tables, *helpers.NO_AUDIT, "training.rounds=15", "data.test=0.6", *settings)
    tested = pd.concat(tables)[helpers.parts(result.card.plan, tables) == TEST]
    expected = pooled_metrics(result, tested)
    assert result.summary["rows"]["scored"] == len(tested)
    assert {name: result.summary["metrics"][name] for name in expected} == pytest.approx(expected, abs=0.002)


def scored(classes, separation, rows, rng):
    y, logits = rng.integers(classes, size=rows), rng.normal(size=(rows, classes))
    logits[np.arange(rows), y] += separation
    return (np.diff(logits) if classes == 2 else logits) * separation, y


@pytest.mark.parametrize(
    ("classes", "separation", "rows", "noise"),
    [(10, 3.2, 1787, 15), (10, 3.2, 180, 4), (3, 1, 300, 5), (2, 1.5, 400, 4)],
)
def test_under_privacy_noise_the_intervals_cover_the_truth_and_no_rows_are_made_up(classes, separation, rows, noise):
    rng, names = np.random.default_rng(0), tuple(map(str, range(classes)))
    target = (Binary if classes == 2 else Multiclass)(name="y", classes=names)
    truth, found = metrics_from(target.metric_sums(*scored(classes, separation, 200_000, rng))), []
    for _ in range(100):
        table = target.coarse_table(*scored(classes, separation, rows, rng), 0.5, np.ones(rows))
        table = table + rng.normal(0, noise, table.shape)
        found.append(group_metrics(target.from_coarse(table), noisy=Noisy(table, noise, target.from_coarse)))
    covered = pd.DataFrame(
        {name: low <= truth[name] <= high for name, (low, high) in one["intervals"].items()} for one in found
    )
    assert covered.drop(columns=["specificity", "npv", "flag_rate"], errors="ignore").to_numpy().mean() >= 0.95
    assert covered.to_numpy().mean() >= 0.94
    assert covered.mean().min() >= 0.9
    assert np.mean([one["rows"] for one in found]) == pytest.approx(rows, rel=0.03)
    assert np.mean([one["metrics"]["accuracy"] for one in found]) == pytest.approx(truth["accuracy"], abs=0.02)
    assert np.mean([np.ptp(one["intervals"]["accuracy"]) for one in found]) < 0.2


def test_a_private_job_on_many_classes_reports_the_accuracy_that_it_has(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=9000)
    rows = pd.DataFrame(rng.normal(size=(9000, 10)) + 3.5 * np.eye(10)[y]).add_prefix("x").assign(kind=y)
    rows[:100].to_csv(tmp_path / "public.csv", index=False)
    settings = ["data.target=kind", "data.test=0.2", *helpers.NO_AUDIT, "training.rounds=30"]
    result = helpers.run(
        tmp_path, [rows[100:4500], rows[4500:]], *settings, job="fedxai_dp", public=tmp_path / "public.csv"
    )
    tested = rows[100:][result.card.plan.holdout.parts(result.schema.table(rows[100:])) == TEST]
    assert result.summary["rows"]["scored"] == pytest.approx(len(tested), abs=40)
    assert result.summary["metrics"]["accuracy"] == pytest.approx(pooled_metrics(result, tested)["accuracy"], abs=0.025)
    assert result.summary["privacy"]["budget"]["metrics"] > result.summary["privacy"]["budget"]["training"]


def blurred_auroc_interval(margins, y, rng):
    rows = ScoredRows.of_classes(margins, y)

    def total(edges, training):
        cells = score_cells(rows, np.arange(len(y)), edges).values
        return {name: one + rng.normal(size=np.shape(one)) * (name != "rows") for name, one in cells.items()}

    (first,) = gather_scores(SimpleNamespace(sum=total, blur=1.0, min_group=5), lambda edges: edges)
    ranks = Ranks.of(first.sums)
    terms = ranks.terms(margins, y)
    totals = terms.sum(axis=0) + rng.normal(size=2) * one_persons_part(terms)
    return ranks.corrected(group_metrics(first.sums, noisy=first.noisy), first.sums, totals)["intervals"]["auroc"]


def test_a_good_models_auroc_on_few_rows_lies_within_its_interval():
    rng, y, separation = np.random.default_rng(0), np.arange(30) % 2, 2.5
    truth, covered = norm.cdf(separation / np.sqrt(2)), []
    for _ in range(100):
        margins = separation * (rng.normal(size=len(y)) + separation * (y - 0.5))
        low, high = blurred_auroc_interval(margins[:, None], y, rng)
        covered.append(low <= truth <= high)
    assert np.mean(covered) >= 0.95


def test_the_blur_does_not_make_a_small_test_sets_brier_score_perfect():
    rng, target = np.random.default_rng(0), Binary(name="y", classes=("no", "yes"))
    margins = rng.normal(0, 12, (57, 1))
    probabilities = target.predictions(margins)
    y = (rng.random(57) < probabilities[:, 1]) * 1
    sums, totals = target.metric_sums(margins, y), calibration_terms(probabilities, y).sum(axis=0)
    assert 0.5 < totals[0] < 2
    found = with_calibration(group_metrics(sums), sums, None, totals - [2, 0, 0], blur=1.0)
    assert found["metrics"]["brier"] == pytest.approx(metrics.brier_score_loss(y, probabilities[:, 1]), rel=0.01)

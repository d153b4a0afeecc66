"""The fraud job: its sampler, its decisions and LIME."""

import json

import numpy as np
import pandas as pd
import pytest
from imblearn.under_sampling import EditedNearestNeighbours
from imblearn.utils.estimator_checks import parametrize_with_checks
from scipy.special import expit
from sklearn import metrics

import helpers
from fedlens.data.score_sums import class_sums
from fedlens.errors import FedlensError
from fedlens.evaluation.decisions import ThresholdSettings, choose_threshold, platt, shift_for
from fedlens.explain.local_fit import Distribution, LimeSettings, lime_weights
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.neighbours import kept_by_vote
from fedlens.learning.resampling import KMeansSMOTEENN
from fedlens.progress import unwatched
from fedlens.results.result import Options
from fedlens.simulation.demo import card_table
from fedlens.tables.fraud import training
from fedlens.tables.fraud.training import ResamplingSettings

QUICK = [
    "data.target=Class",
    *helpers.NO_AUDIT,
    "training.rounds=8",
    "training.learning_rate=0.01",
    "training.steps=40",
    "fraud.regression=false",
    "lime.samples=500",
    "explain.importance_rows=20",
]


@pytest.fixture(scope="module")
def cards():
    table = card_table()
    table = table[(table["Class"] == 1) | (table.index % 5 == 0)]
    return table[
        ["Time", *table.drop(columns="Class").corrwith(table["Class"]).abs().nlargest(6).index, "Class"]
    ].reset_index(drop=True)


@pytest.fixture(scope="module")
def result(cards, tmp_path_factory):
    """One site has two frauds, and one has none."""
    frauds, others = cards[cards["Class"] == 1], cards[cards["Class"] == 0]
    tables = [pd.concat([frauds[2:], others[1000:]]), pd.concat([frauds[:2], others[:500]]), others[500:1000]]
    return helpers.run(tmp_path_factory.mktemp("fraud"), tables, *QUICK, "resampling.ratios=0,0.3", job="fraud_fedavg")


@parametrize_with_checks([KMeansSMOTEENN(random_state=0), KMeansSMOTEENN(cluster="all", random_state=0)])
def test_imbalanced_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("seed", "classes", "columns"), [(0, 2, 2), (1, 2, 12), (2, 3, 4), (3, 2, 30)])
def test_enn_keeps_the_rows_that_imbalanced_learn_keeps(seed, classes, columns):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=3000)
    x = 1000 + rng.normal(size=(3000, columns)) * (1 + y[:, None]) + 5 * y[:, None] / columns**0.5
    theirs = EditedNearestNeighbours(sampling_strategy="all", n_neighbors=5, kind_sel="mode")
    theirs.fit_resample(x, y)
    assert len(theirs.sample_indices_) < len(y)
    np.testing.assert_array_equal(np.flatnonzero(kept_by_vote(x, y)), np.sort(theirs.sample_indices_))


@pytest.mark.parametrize("cluster", ["minority", "all"])
def test_new_rows_stay_within_their_cluster_and_keep_a_valid_category(cluster):
    rng = np.random.default_rng(0)
    numbers = np.r_[rng.normal(0, 1, (400, 2)), rng.normal(20, 0.5, (8, 2)).repeat(2, 0), rng.normal(-20, 0.5, (8, 2))]
    x, y = np.c_[numbers, np.eye(3)[rng.integers(3, size=424)]], np.r_[np.zeros(400, int), np.ones(24, int)]
    x, y = KMeansSMOTEENN(cluster=cluster, n_clusters=3, categorical_features=[2, 3, 4], random_state=0).fit_resample(
        x, y
    )
    assert y.sum() == 400
    assert np.abs(x[y == 1, :2]).min() > 17
    assert set(map(tuple, x[:, 2:])) == set(map(tuple, np.eye(3)))


@pytest.fixture
def scored():
    rng = np.random.default_rng(0)
    logits = rng.normal(-5, 2.5, 60_000)
    return logits, (rng.random(len(logits)) < expit(logits)).astype(int)


def test_calibration_undoes_a_distortion_and_downsampling(scored):
    logits, y = scored
    assert platt(class_sums(2 * logits[:, None] + 6, y)["scores"][0]) == pytest.approx((0.5, -3), abs=0.08)
    kept = (y == 1) | (np.arange(len(y)) % 10 == 0)
    slope, shift = platt(class_sums(logits[kept, None], y[kept])["scores"][0])
    assert expit(slope * logits + shift + shift_for(y[kept].mean(), y.mean())).mean() == pytest.approx(
        y.mean(), rel=0.05
    )


def test_thresholds_meet_their_aims(scored):
    logits, y = scored
    histogram, probability = class_sums(logits[:, None], y)["scores"][0], expit(logits)
    precision, recall, _ = metrics.precision_recall_curve(y, probability)
    best = np.max(2 * precision * recall / (precision + recall + 1e-12))
    assert metrics.f1_score(y, probability >= choose_threshold(histogram, ThresholdSettings())) == pytest.approx(
        best, abs=0.002
    )
    assert 0.009 < np.mean(probability >= choose_threshold(histogram, ThresholdSettings(alerts=0.01))) <= 0.01
    assert choose_threshold(histogram, ThresholdSettings(cost=9)) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("quartiles", [False, True])
def test_lime_from_statistics_agrees_with_lime_from_rows(quartiles):
    from lime.lime_tabular import LimeTabularExplainer

    rng = np.random.default_rng(0)
    rows, columns = rng.normal([0, 5, -3], [1, 2, 0.5], (4000, 3)), []
    for cells in rows.T:
        parts, edges = np.split(np.sort(cells), 4), np.quantile(cells, np.linspace(0, 1, 5))
        columns.append(
            Distribution(
                shares=(0.25,) * 4,
                edges=tuple(edges),
                means=tuple(map(np.mean, parts)),
                deviations=tuple(map(np.std, parts)),
            )
        )

    def function(x):
        return x @ [2, -0.5, 0] + 0.1 * x[:, 0] ** 2

    row = np.array([2.0, 9, -3])
    ours = lime_weights(function, row[None], columns, LimeSettings(samples=20_000, quartiles=quartiles), 0)
    theirs = LimeTabularExplainer(
        rows, "regression", discretize_continuous=quartiles, sample_around_instance=True, random_state=1
    )
    expected = dict(theirs.explain_instance(row, function, num_samples=20_000).local_exp[1])
    np.testing.assert_allclose(ours.weights[0], [expected[column] for column in range(3)], atol=0.12)


def test_a_transaction_gets_the_same_lime_explanation_in_any_call(result, cards):
    frauds = cards[cards["Class"] == 1][:4]
    found = result.lime(frauds)
    np.testing.assert_array_equal(result.lime(frauds[2:3]).values[0], found.values[2])
    assert found.fit.min() > 0.5
    assert np.corrcoef(found.values.ravel(), result.explain(frauds).values.ravel())[0, 1] > 0.8


def test_the_job_ranks_frauds_with_calibrated_probabilities_and_says_what_resampling_gained(result, cards):
    assert result.summary["metrics"]["auprc"] > 0.6
    assert result.predict(cards)[:, 1].mean() == pytest.approx(cards["Class"].mean(), rel=0.35)
    plain, resampled = result.summary["fraud"]["candidates"]
    assert resampled["gain"] == resampled["validation_auprc"] - plain["validation_auprc"]
    assert resampled["kept"] == (resampled["gain"] > 0)
    assert result.threshold == result.summary["fraud"]["threshold"]


@pytest.mark.parametrize("method", ["lime", "shap"])
def test_explain_scores_every_row_and_gives_reasons_for_the_flagged(result, cards, tmp_path, method):
    cards[:600].assign(card="007").to_csv(tmp_path / "new.csv", index=False)
    helpers.cli(
        "explain",
        result.folder,
        tmp_path / "new.csv",
        "--out",
        tmp_path / "out.json",
        "--method",
        method,
        "--threshold",
        0.6,
    )
    answer = pd.DataFrame(json.loads((tmp_path / "out.json").read_text()))
    assert (len(answer), set(answer["card"])) == (600, {"007"})
    assert (
        answer["flagged"].tolist()
        == (result.predict(cards[:600])[:, 1] >= 0.6).tolist()
        == answer["reason_1"].notna().tolist()
    )
    assert answer["reason_1"].dropna().str.contains("raises the log-odds of 1").sum() == answer["flagged"].sum() > 0
    helpers.cli(
        "explain",
        result.folder,
        tmp_path / "new.csv",
        "--out",
        tmp_path / "none.csv",
        "--method",
        method,
        "--threshold",
        1 - 1e-15,
    )
    assert not pd.read_csv(tmp_path / "none.csv")["flagged"].any()


def test_all_six_networks_learn_and_the_best_is_kept(cards, tmp_path):
    networks = "fraud.networks=dnn,fnn,cnn,lstm,autoencoder,stacked"
    settings = [*QUICK, networks, "resampling.ratios=0.2", "training.rounds=3", "training.batch_size=128"]
    tried = helpers.run(tmp_path, [cards[::2], cards[1::2]], *settings, job="fraud_fedavg").summary["fraud"][
        "candidates"
    ]
    assert len(tried) == 6
    assert min(one["validation_auprc"] for one in tried) > 0.5
    assert next(one for one in tried if one["kept"])["validation_auprc"] == max(
        one["validation_auprc"] for one in tried
    )


def test_a_stacks_meta_learner_and_its_members_share_no_row_and_sites_weigh_by_real_rows(cards, tmp_path):
    federation, agreement = helpers.agreed(tmp_path, [pd.concat([cards, cards[:900]])], target="Class")
    recipe = training.Recipe(ratio=1, resampling=ResamplingSettings(), focus=True, seed=0)
    given = {"model": helpers.network(7, hidden=(4,), kind="stacked"), "local": LocalTraining()}
    assert (
        federation.sum(training.resampled_update(plan=agreement.plan, recipe=recipe, **given))["rows/meta.bias"]
        == agreement.counts.rows["train"]
    )
    rows = training._resampled_rows(federation.transport.agents["site-1"]._site, agreement.plan, recipe, stacked=True)
    assert len(rows.meta[0]) > 500
    assert not set(map(tuple, rows.x.tolist())) & set(map(tuple, rows.meta[0].tolist()))


def test_the_preset_runs_on_categories_and_missing_cells(tmp_path):
    rows = helpers.patients(800)
    result = helpers.run(
        tmp_path, [rows[:400], rows[400:]], "preset=paper", *QUICK, "data.target=outcome", job="fraud_fedavg"
    )
    assert np.isfinite(result.lime(rows[:20].assign(ward="new")).values).all()
    with pytest.raises(FedlensError, match="--positive"):
        helpers.run(tmp_path, [rows], *QUICK, "data.target=ward", job="fraud_fedavg")


def test_a_commands_threshold_does_not_stay_with_the_loaded_result(result, cards, tmp_path):
    cards[:50].to_csv(tmp_path / "new.csv", index=False)
    stored, options = result.threshold, Options(threshold=1 - 1e-12)
    result.explain_file(tmp_path / "new.csv", options, unwatched)
    assert result.evaluate_file(tmp_path / "new.csv", options).figures["threshold"] == options.threshold
    assert result.threshold == stored


@pytest.mark.parametrize("bent", [False, True])
def test_a_small_tables_probabilities_are_right_and_its_report_speaks_of_its_own_target(tmp_path, bent):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(45_000, 3)), columns=["debt", "arrears", "noise"])
    logits = rows["arrears"] + (1.3 * rows["debt"] ** 2 - 5.5 if bent else 1.8 * rows["debt"] - 4.5)
    rows["loan"] = np.where(rng.random(len(rows)) < expit(logits), "default", "repaid")
    settings = ["data.target=loan", *helpers.NO_AUDIT[2:], "resampling.ratios=0", "lime.samples=300"]
    result = helpers.run(tmp_path, [rows[start:5000:3] for start in range(3)], *settings, job="fraud_fedavg")
    truth, predicted = rows["loan"][5000:] == "default", result.predict(rows[5000:])[:, 1]
    best = metrics.average_precision_score(truth, logits[5000:])
    assert metrics.average_precision_score(truth, predicted) > best - 0.025
    assert np.mean(predicted < 1e-6) < 0.001
    assert [one["network"] for one in result.summary["fraud"]["candidates"] if one["kept"]] == [
        "dnn" if bent else "regression"
    ]
    if not bent:
        assert result.summary["importance"] == pytest.approx(
            {"debt": 1.44, "arrears": 0.8, "noise": 0}, rel=0.3, abs=0.15
        )
    prose = (result.folder / "report.html").read_text().partition("All settings")[0]
    assert "fraud" not in prose.replace("fraud_fedavg", "")
    rows[:300].to_csv(tmp_path / "new.csv", index=False)
    helpers.cli("explain", result.folder, tmp_path / "new.csv", "--out", tmp_path / "why.csv")
    assert "shap:debt" in pd.read_csv(tmp_path / "why.csv")

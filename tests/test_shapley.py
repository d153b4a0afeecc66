"""Shapley values against shap, the axioms and closed forms; and what a loaded result promises about them."""

import numpy as np
import pandas as pd
import pytest
import shap
import torch
from shap.utils._legacy import DenseData
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import helpers
from fedlens.errors import FedlensError
from fedlens.explain.game import Background
from fedlens.explain.shapley import ShapleySettings, shapley_values

MODES = {
    "exact": ShapleySettings(),
    "regression": ShapleySettings(exact_up_to=1, evaluations=4000, tolerance=0),
    "orders": ShapleySettings(exact_up_to=1, evaluations=500, tolerance=0),
}


def game(seed, features=8, points=6):
    rng = np.random.default_rng(seed)
    network = helpers.network(features, seed, hidden=(16,)).network(None)
    background = Background(rng.normal(size=(points, features)).astype(np.float32), rng.dirichlet([3] * points))
    return (lambda x: network(3 * x).sigmoid()), rng.normal(size=(4, features)).astype(np.float32), background


def values(function, rows, background, settings=MODES["exact"], seed=0):
    return shapley_values(function, rows, background, np.arange(rows.shape[1]), settings, seed)


def kernel_values(function, rows, background, groups=None, **options):
    names = list(map(str, range(len(groups) if groups else rows.shape[1])))
    data = DenseData(background.points, names, groups, background.weights.copy())
    explainer = shap.KernelExplainer(lambda x: function(torch.tensor(x).float()).detach().numpy()[:, 0], data)
    return explainer.shap_values(rows, l1_reg=False, silent=True, **options)


@pytest.mark.parametrize("features", [2, 5, 11])
def test_exact_values_equal_kernel_explainers(features):
    function, rows, background = game(0, features)
    expected = kernel_values(function, rows, background, nsamples=2**features)
    np.testing.assert_allclose(values(function, rows, background).values[..., 0], expected, atol=1e-6)


def test_a_features_inputs_are_one_player():
    (function, rows, background), owners = game(1), np.array([0, 0, 0, 1, 2, 2, 3, 4])
    expected = kernel_values(function, rows, background, [np.flatnonzero(owners == owner) for owner in range(5)])
    found = shapley_values(function, rows, background, owners, ShapleySettings(), 0)
    np.testing.assert_allclose(found.values[..., 0], expected, atol=1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(3))
def test_efficiency_linearity_and_independence_of_the_batch(mode, seed):
    (first, rows, background), second, settings = game(seed), game(seed + 10)[0], MODES[mode]
    found = values(first, rows, background, settings)
    np.testing.assert_allclose(found.values.sum(1) + found.base, first(torch.tensor(rows)).detach(), atol=1e-6)
    mixed = values(lambda x: 2 * first(x) - second(x), rows, background, settings).values
    np.testing.assert_allclose(mixed, 2 * found.values - values(second, rows, background, settings).values, atol=1e-6)
    np.testing.assert_allclose(values(first, rows[2:3], background, settings).values, found.values[2:3], atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_symmetry_and_the_null_player(seed):
    function, rows, background = game(seed)
    rows[:, 1], background.points[:, 1] = rows[:, 0], background.points[:, 0]
    used = torch.tensor([1.0] * 7 + [0.0])
    found = values(lambda x: function(x * used) + function(x[:, [1, 0, *range(2, 8)]] * used), rows, background).values
    np.testing.assert_allclose(found[:, 0], found[:, 1], atol=1e-6)
    np.testing.assert_allclose(found[:, 7], 0, atol=1e-7)


@pytest.mark.parametrize("mode", MODES)
def test_a_linear_model_has_its_closed_form_with_no_feature_dropped(mode):
    (_, rows, background), slopes = game(0, 30), torch.linspace(0.1, 3, 30)
    found = values(lambda x: x @ slopes[:, None], rows, background, MODES[mode]).values[..., 0]
    np.testing.assert_allclose(found, slopes.numpy() * (rows - background.weights @ background.points), atol=1e-4)


@pytest.mark.parametrize("mode", ["regression", "orders"])
def test_standard_errors_match_the_true_errors(mode):
    function, rows, background = game(2, 10)
    runs = [values(function, rows, background, MODES[mode], seed) for seed in range(20)]
    truth = values(function, rows, background).values
    ratio = np.linalg.norm([run.errors for run in runs]) / np.linalg.norm([run.values - truth for run in runs])
    assert 0.7 < ratio < 1.4


def test_a_result_explains_in_the_users_columns(patients):
    result, rows = patients
    assert (result.features, result.classes) == (["age", "dose", "pulse", "ward", "smoker"], ["well", "ill"])
    explanation = result.explain(rows[:30])
    np.testing.assert_allclose(
        explanation.values.sum(1) + explanation.base_values, result.predict(rows[:30])[:, 1], atol=1e-5
    )
    odds, probability = result.explain(rows[:3], output="log_odds"), result.predict(rows[:3])[:, 1]
    np.testing.assert_allclose(
        odds.values.sum(1) + odds.base_values, np.log(probability / (1 - probability)), atol=1e-4
    )
    assert next(iter(result.summary["importance"])) == "age"


PLOTS = {
    "beeswarm": lambda found: shap.plots.beeswarm(found, show=False),
    "bar": lambda found: shap.plots.bar(found, show=False),
    "violin": lambda found: shap.plots.violin(found, show=False),
    "heatmap": lambda found: shap.plots.heatmap(found, show=False),
    "cohorts": lambda found: shap.plots.bar(found.cohorts(2).abs.mean(0), show=False),
    "scatter": lambda found: shap.plots.scatter(found[:, "ward"], color=found[:, "age"], show=False),
    "waterfall": lambda found: shap.plots.waterfall(found[0], show=False),
    "force": lambda found: shap.plots.force(found[0], matplotlib=True, show=False, contribution_threshold=0),
}


@pytest.mark.parametrize("plot", PLOTS)
def test_shap_plots_an_explanation_with_text_columns(patients, plot):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    result, rows = patients
    PLOTS[plot](result.explain(rows[:60]))
    written = " ".join(one.get_text() for one in plt.gcf().findobj(plt.Text))
    plt.close("all")
    assert "ward" in written
    assert plot not in ("scatter", "waterfall", "force") or rows["ward"].iloc[0] in written


def test_rows_in_another_spelling_get_the_same_explanation(patients):
    result, rows = patients
    other = rows[:9].assign(ward=rows["ward"].str.upper() + " ", age=rows["age"].astype(float).astype(str), note="x")
    other = other[other.columns[::-1]].rename(columns=str.title)
    np.testing.assert_array_equal(result.explain(other).values, result.explain(rows[:9]).values)
    assert np.isfinite(result.explain(rows[:1].assign(ward="unheard of")).values).all()
    with pytest.raises(FedlensError, match="no column 'pulse'"):
        result.predict(rows.drop(columns="pulse"))


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_other_tasks_learn_and_add_up(tmp_path, task):
    rows = helpers.patients(900)
    rows["outcome"] = (
        1000 + 30 * rows["age"] + 5 * rows["pulse"]
        if task == "regression"
        else pd.cut(rows["age"], 3, labels=list("abc"))
    )
    result = helpers.run(
        tmp_path, [rows[:400], rows[400:]], "data.target=outcome", *helpers.QUICK, "training.rounds=30"
    )
    assert result.summary["task"] == task
    assert result.summary["metrics"]["r2" if task == "regression" else "accuracy"] > 0.9
    explanation = result.explain(rows[:5])
    assert explanation.values.shape == ((5, 5) if task == "regression" else (5, 5, 3))
    np.testing.assert_allclose(
        explanation.values.sum(1) + explanation.base_values, result.predict(rows[:5]), rtol=1e-5, atol=1e-5
    )


def test_a_scikit_learn_model_is_explained_against_the_weighted_background(patients):
    result, rows = patients
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["ward", "smoker"]), remainder="passthrough"
    )
    model = make_pipeline(encoder, HistGradientBoostingClassifier(max_iter=10)).fit(
        rows[result.features], rows["outcome"]
    )

    def predict(table):
        return model.predict_proba(pd.DataFrame(table, columns=result.features))[:, 0]

    some = rows[result.features].dropna()[:3]
    ours = result.explain_model(predict, some)
    theirs = shap.KernelExplainer(predict, result.shap_background())
    np.testing.assert_allclose(ours.values, theirs.shap_values(some.to_numpy(), l1_reg=False, silent=True), atol=1e-8)
    assert ours.base_values[0] == pytest.approx(result.background_weights @ predict(result.background))


def test_the_repeated_background_keeps_the_weights_for_shaps_maskers(patients):
    (result, rows), numeric = patients, ["age", "pulse"]
    model, repeated = (
        LinearRegression().fit(rows[numeric], rows["outcome"] == "ill"),
        result.repeated_background()[numeric],
    )
    explainer = shap.LinearExplainer(model, shap.maskers.Independent(repeated, max_samples=len(repeated)))
    expected = result.explain_model(lambda table: model.predict(table[numeric]), rows[:5]).values[:, [0, 2]]
    np.testing.assert_allclose(explainer.shap_values(rows[numeric][:5]), expected, atol=0.003)
    np.random.seed(0)  # noqa: NPY002 - shap draws from the global generator
    sampling = shap.SamplingExplainer(lambda x: x @ model.coef_ + model.intercept_, repeated.to_numpy())
    found = sampling.shap_values(rows[numeric][:2].to_numpy(), nsamples=20_000, silent=True)
    np.testing.assert_allclose(found, expected[:2], atol=0.005)

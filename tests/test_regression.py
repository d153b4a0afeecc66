"""The regression from sums against statsmodels on pooled rows, and as every other job's baseline."""

import html

import numpy as np
import pandas as pd
import pytest
import shap
import statsmodels.formula.api as smf
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score

import helpers
from fedlens.data import TEST
from fedlens.errors import FedlensError
from fedlens.tables.regression.coefficients import coefficient_table
from fedlens.tables.regression.design import design_inputs
from fedlens.tables.regression.newton import fit_regression
from fedlens.tables.regression.sums import newton_sums

FORMULA = "y ~ age + income + ward"
BRIEF = ["data.target=y", *helpers.NO_AUDIT[2:]]


def cohort(task, count=4500, seed=0):
    """Three visits of each person, who has a level of their own. It is sorted by the outcome, so sites are skewed."""
    rng, people = np.random.default_rng(seed), count // 3
    age, ward = rng.normal(60, 12, people).repeat(3), rng.choice(["east", "north", "south"], people).repeat(3)
    income = 900 * age + rng.normal(0, 6000, count)
    risk = (age - 60) / 15 - (income - 54_000) / 20_000 + 0.7 * (ward == "north") + rng.normal(size=people).repeat(3)
    noisy = risk + rng.logistic(size=count)
    y = {"binary": (noisy > 1) * 1, "multiclass": np.digitize(noisy, [-1, 1.5]), "regression": 120 + 8 * noisy}[task]
    rows = pd.DataFrame({"person": np.arange(count) // 3, "age": age, "income": income, "ward": ward, "y": y})
    return rows.iloc[np.argsort(rows.groupby("person")["y"].transform("mean"), kind="stable")]


def fitted(folder, rows, **data):
    tables = [rows.iloc[part] for part in np.array_split(np.arange(len(rows)), 3)]
    settings = {"target": "y", "validation": 0, "test": 0} | (data if "group" in data else {"drop": "person"} | data)
    federation, agreement = helpers.agreed(folder, tables, **settings)
    return federation, agreement, fit_regression(federation, agreement=agreement, precise=True)


def by_term(table):
    names = [f"{one['feature']}[T.{one['category']}]" if one["category"] else one["feature"] for one in table]
    return pd.DataFrame(table, names).rename(index={"(intercept)": "Intercept"})


@pytest.mark.parametrize(
    ("task", "grouped"), [("binary", False), ("regression", False), ("binary", True), ("regression", True)]
)
def test_coefficients_and_intervals_are_statsmodels_on_the_pooled_rows(tmp_path, task, grouped):
    rows = cohort(task)
    _, agreement, fit = fitted(tmp_path, rows, **{"group": "person"} if grouped else {})
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": rows["person"]}} if grouped else {}
    pooled = (smf.logit if task == "binary" else smf.ols)(FORMULA, rows).fit(disp=0, **robust)
    ours = by_term(coefficient_table(agreement.plan.columns, fit))
    expected = pooled.conf_int().set_axis(["low", "high"], axis=1).assign(estimate=pooled.params)
    assert (set(ours.index), len(fit.losses), fit.penalty) == (set(expected.index), 12, 0)
    assert (ours[expected.columns] - expected).div(pooled.bse, axis=0).abs().max(axis=None) < 0.1


def test_a_multinomial_regression_is_statsmodels_too(tmp_path):
    rows = cohort("multiclass")
    _, agreement, fit = fitted(tmp_path, rows)
    pooled, ours = smf.mnlogit(FORMULA, rows).fit(disp=0), by_term(coefficient_table(agreement.plan.columns, fit))
    for equation, (_, own) in enumerate(ours.groupby("outcome")):
        assert ((own["estimate"] - pooled.params[equation]) / pooled.bse[equation]).abs().max() < 0.1
        assert ((own["high"] - own["low"]) / 3.92 / pooled.bse[equation] - 1).abs().max() < 0.02


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.assign(sign=rows["y"] * (rows.index % 10 == 0)),
        lambda rows: rows.assign(score=2 * rows["y"] + rows["age"] % 1),
        lambda rows: rows.assign(months=12 * rows["age"]),
    ],
    ids=["a category with one outcome", "complete separation", "collinear columns"],
)
def test_what_the_rows_do_not_determine_gets_the_stated_penalty(tmp_path, change):
    rows = change(cohort("binary", 1500))
    _, agreement, fit = fitted(tmp_path, rows)
    schema = agreement.plan.columns
    x = schema.encode(schema.table(rows))[:, design_inputs(schema)]
    last = schema.features[-1]
    sizes = np.append(np.ones(x.shape[1] - 1), last.scale if last.name == "sign" else 1)  # a flag counts as a category
    ridge = LogisticRegression(C=1 / fit.penalty, tol=1e-8, max_iter=2000).fit(x * sizes, rows["y"])
    misses = np.abs(fit.coefficients[1:, 0] - sizes * ridge.coef_[0]) / np.sqrt(np.diag(fit.covariance))[1:]
    assert misses.max() < 0.6


def test_too_many_coefficients_for_the_people_are_refused_and_are_no_baseline(tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 40))).add_prefix("x").assign(y=[0, 1] * 45)
    with pytest.raises(FedlensError, match=r"41 coefficients for \d+ people, and needs 3 for each"):
        helpers.run(tmp_path, [rows], *BRIEF, job="fedshap_linear")
    summary = helpers.run(tmp_path, [rows], "data.target=y", *helpers.NO_AUDIT).summary
    assert (list(summary["baselines"]), "left out as a baseline" in summary["notes"][0]) == (["constant"], True)


def test_no_mean_of_the_exchanges_gives_the_residual_of_someone_alone_in_a_direction(tmp_path):
    """Two flags differ for one person, so the difference of their cells in the score is that person's outcome."""
    rows = cohort("regression", 900).assign(first=lambda rows: (rows.index % 3 == 0) * 1)
    rows = rows.assign(second=rows["first"].mask(rows.index == 1, 1))
    federation, agreement, _ = fitted(tmp_path, rows)
    plan, basis, misses = agreement.plan, np.eye(7), []
    first, second = plan.columns.features[-2:]
    basis[:, -1] = [second.centre - first.centre, 0, 0, 0, 0, -first.scale, second.scale]
    point = {"coefficients": np.zeros((7, 1)), "basis": basis, "pooled": np.zeros(7), "scatter": 1.0, "sites": 3}
    theirs = plan.columns.target.numeric.standardise(rows["y"][1])
    for seed in range(8):
        federation.begin("test", "default", seed)
        misses.append(
            np.mean([federation.sum(newton_sums(plan=plan, **point))["score"][-1] for _ in range(12)]) / theirs - 1
        )
    assert 0.5 < np.sqrt(np.mean(np.square(misses))) < 2


def test_no_mean_of_the_curvatures_shows_one_person_in_two_rare_categories(tmp_path):
    rows = cohort("regression", 1800).reset_index(drop=True).assign(u="a", v="a")
    rows.loc[100:129, "u"], rows.loc[129:158, "v"] = "rare", "rare"
    federation, agreement, fit = fitted(tmp_path, rows)
    point, misses = {"coefficients": fit.coefficients, "pooled": np.full(7, 1e9), "scatter": 1.0, "sites": 3}, []
    for seed in range(8):
        federation.begin("test", "default", seed)
        rng, cells = np.random.default_rng(seed), []
        for _ in range(12):  # the gate's blur is small in a basis that magnifies the rare categories
            basis = np.linalg.qr(rng.normal(size=(7, 7)))[0] * np.array([1, 1, 1, 1, 1, 9, 9])[:, None]
            hessian, back = np.zeros((7, 7)), np.linalg.inv(basis)
            hessian[np.triu_indices(7)] = federation.sum(newton_sums(plan=agreement.plan, basis=basis, **point))[
                "curvature"
            ]
            cells.append((back.T @ (hessian + np.triu(hessian, 1).T) @ back)[5, 6])
        misses.append(np.mean(cells) - 1)
    assert (fit.penalty, 0.4 < np.sqrt(np.mean(np.square(misses))) < 1.5) == (0, True)


def test_gusto_with_its_collinear_columns_settles_at_the_ridge_fit_across_its_regions(real_data, tmp_path):
    rows = pd.read_csv(real_data / "tabular/gusto.csv.gz")
    tables = [own for _, own in rows.groupby("regl")]
    federation, agreement = helpers.agreed(tmp_path, tables, target="day30", drop="regl", validation=0, test=0)
    schema, fit = agreement.plan.columns, fit_regression(federation, agreement=agreement, precise=False)
    x = schema.encode(schema.table(rows))
    pooled = LogisticRegression(solver="newton-cholesky").fit(x, rows["day30"]).predict_proba(x)
    assert (fit.penalty, np.abs(fit.model(schema).predictor(schema).predict(x) - pooled).mean() < 0.001) == (1, True)


@pytest.mark.parametrize(("task", "centre"), [("binary", 50), ("regression", 2010)])
def test_a_column_beside_its_square_is_well_determined_and_gets_no_penalty(tmp_path, task, centre):
    rng = np.random.default_rng(0)
    a = np.round(rng.uniform(-15, 15, 3000))
    risk = 0.02 * a**2 - 1 + rng.logistic(size=3000)
    rows = pd.DataFrame(
        {"person": 0, "a": a + centre, "b": (a + centre) ** 2, "y": (risk > 0) * 1 if task == "binary" else risk}
    )
    _, agreement, fit = fitted(tmp_path, rows)
    pooled, ours = (
        (smf.logit if task == "binary" else smf.ols)("y ~ a + b", rows).fit(disp=0),
        coefficient_table(agreement.plan.columns, fit),
    )
    assert (fit.penalty, ((by_term(ours)["estimate"] - pooled.params) / pooled.bse).abs().max() < 0.1) == (0, True)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_the_job_reports_its_coefficients_and_explains_in_closed_form(tmp_path, task):
    rows = cohort(task, 1500).drop(columns="person")
    result = helpers.run(tmp_path, [rows[::2], rows[1::2]], *BRIEF, job="fedshap_linear", draw=True)
    table, page = (
        by_term(result.summary["coefficients"])["estimate"],
        html.unescape((result.folder / "report.html").read_text()),
    )
    by_hand = table["Intercept"] + rows[["age", "income"]] @ table[["age", "income"]]
    by_hand += rows["ward"].map(lambda ward: table.get(f"ward[T.{ward}]", 0))
    explained = result.explain(rows)
    np.testing.assert_allclose(explained.values.sum(axis=1) + explained.base_values, by_hand, atol=1e-4)

    def margin(cells):
        predicted = result.predict(pd.DataFrame(cells, columns=result.features))
        return np.log(predicted[:, 1] / predicted[:, 0]) if result.classes else predicted

    peer = shap.KernelExplainer(margin, result.shap_background()).shap_values(rows[result.features][:3], silent=True)
    np.testing.assert_allclose(explained.values[:3], peer, atol=1e-4)
    assert ("ward: north against east" in page, "Forest plot" in page, "Odds ratio" in page) == (
        True,
        True,
        task == "binary",
    )


@pytest.mark.parametrize(
    "setting", ["privacy.epsilon=2", "training.rounds=3", "network.hidden=8", "data.scaling=minmax"]
)
def test_a_setting_that_a_regression_cannot_obey_is_refused(tmp_path, setting):
    with pytest.raises(FedlensError, match=r"no privacy mechanism|trains no network|does not apply"):
        helpers.run(tmp_path, [cohort("binary", 300)], *BRIEF, setting, job="fedshap_linear")


@pytest.mark.parametrize("bent", [False, True])
def test_a_network_is_shown_beside_the_baselines_and_says_when_it_is_no_better(tmp_path, bent):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(6000, 2)), columns=["a", "b"])
    rows["y"] = (rows["a"] + 2 * bent * rows["b"] ** 2 + rng.logistic(size=6000) > 1) * 1
    tables, settings = [rows[:3000], rows[3000:]], ["data.test=0.5", "training.rounds=40", "network.hidden=32"]
    result = helpers.run(tmp_path, tables, *BRIEF, *settings)
    tested, baselines = helpers.parts(result.card.plan, tables) == TEST, result.summary["baselines"]
    x, y = rows[["a", "b"]], rows["y"]
    line = LogisticRegression().fit(x[~tested], y[~tested]).decision_function(x[tested])
    assert baselines["regression"]["auroc"] == pytest.approx(roc_auc_score(y[tested], line), abs=0.005)
    assert (baselines["constant"]["auroc"], baselines["constant"]["accuracy"]) == pytest.approx(
        (0.5, max(y[tested].mean(), 1 - y[tested].mean())), abs=0.002
    )
    assert baselines["constant"]["recall"] in (0, 1)
    assert ("no better than a plain regression" in (result.folder / "report.html").read_text()) != bent


def test_one_far_value_does_not_swamp_the_reported_r2(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"a": rng.normal(size=4000)})
    rows["y"] = np.exp(7 + 0.8 * rows["a"] + rng.normal(size=4000))
    tables = [rows[:2000], rows[2000:]]
    result = helpers.run(tmp_path, tables, *BRIEF, "training.rounds=30", "network.hidden=16")
    tested = rows[helpers.parts(result.card.plan, tables) == TEST]
    assert result.summary["baselines"]["constant"]["r2"] == pytest.approx(0, abs=0.02)
    assert result.summary["metrics"]["r2"] == pytest.approx(r2_score(tested["y"], result.predict(tested)), abs=0.15)

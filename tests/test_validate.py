"""validate_model: outside models against their own libraries, and what it refuses."""

import json
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import cases
import fedlens
import helpers
from fedlens.errors import FedlensError
from fedlens.flare.job import job_inputs

JOB = "validate_model"
BRIEF = [*helpers.QUICK[2:], "explain.importance_rows=30"]
FEATURES = ["income", "loan amount", "purpose", "branch", "owner", "bureau"]


def loans(count, task="binary", seed=0):
    """It has a long tail, a rare purpose, a constant and a nearly empty column, all of which the model reads."""
    rng = np.random.default_rng(seed)
    purpose = pd.Series(rng.choice(["car", "home", "study", "boat"], count, p=[0.5, 0.3, 0.197, 0.003]))
    income, amount = rng.lognormal(10, 1.3, count).round(2), rng.integers(1, 60, count) * 500.0
    owner, branch = rng.random(count) < 0.4, rng.choice([3, 7, 11], count)
    risk = np.log(amount / income) + (purpose == "car") + 3 * (purpose == "boat") - owner + (branch == 7)
    risk = risk + rng.logistic(size=count)
    outcome = {"binary": (risk > 1) * 1, "regression": np.maximum(100 + 9 * risk, 1)}.get(
        task, np.digitize(risk, [-1, 1])
    )
    return pd.DataFrame(
        {
            "loan_id": [f"L{seed}-{number}" for number in range(count)],
            "outcome": outcome,
            "bureau": np.where(rng.random(count) < 0.004, 700.0, np.nan),
            "owner": owner,
            "branch": branch,
            "purpose": purpose.mask(rng.random(count) < 0.05),
            "loan amount": amount,
            "income": np.where(rng.random(count) < 0.1, np.nan, income),
        }
    )


def typed(rows):
    known = {
        "purpose": pd.CategoricalDtype(["boat", "car", "home", "study"]),
        "branch": pd.CategoricalDtype([3, 7, 11]),
    }
    return rows[FEATURES].assign(purpose=rows["purpose"].where(rows["purpose"] != "yacht")).astype(known)


def trained_elsewhere(path, task, **options):
    """Write a model, and return its own library's prediction function."""
    rows = loans(4000, task, 50)
    if path.suffix == ".txt":
        options = {"objective": task, "num_class": 3 if task == "multiclass" else 1, "min_data_per_group": 5} | options
        model = lightgbm.train(
            options | {"verbose": -1, "num_threads": 1}, lightgbm.Dataset(typed(rows), rows["outcome"]), 30
        )
        model.save_model(path)
        return lambda new: model.predict(typed(new))
    if path.suffix != ".onnx":
        kind = xgboost.XGBRegressor if task == "regression" else xgboost.XGBClassifier
        model = kind(n_estimators=40, max_depth=4, enable_categorical=True, early_stopping_rounds=2, **options)
        check = loans(200, task, 51)
        model.fit(typed(rows), rows["outcome"], eval_set=[(typed(check), check["outcome"])], verbose=False).save_model(
            path
        )
        return lambda new: getattr(model, "predict_proba", model.predict)(typed(new))
    from skl2onnx import to_onnx

    def plain(rows):
        return rows[FEATURES].fillna({"purpose": ""}).astype({"purpose": object, "owner": float})

    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer(
        (numbers, ["income", "loan amount", "owner", "bureau"]),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["purpose"]),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["branch"]),
    )
    last = RandomForestRegressor(5, max_depth=3, random_state=0) if task == "regression" else LogisticRegression()
    model = make_pipeline(columns, last).fit(plain(rows), rows["outcome"])
    path.write_bytes(
        to_onnx(
            model, plain(rows[:1]).astype(dict.fromkeys(["income", "loan amount", "owner", "bureau"], np.float32))
        ).SerializeToString()
    )
    return lambda new: getattr(model, "predict_proba", model.predict)(plain(new))


@pytest.mark.parametrize(
    ("name", "task", "options"),
    [
        ("m.txt", "binary", {"sigmoid": 0.7}),
        ("m.txt", "multiclass", {}),
        ("m.txt", "regression", {"objective": "poisson"}),
        ("m.txt", "regression", {"boosting": "rf", "bagging_fraction": 0.7, "bagging_freq": 1}),
        ("m.json", "binary", {}),
        ("m.json", "regression", {}),
        ("m.ubj", "multiclass", {}),
        ("m.onnx", "binary", {}),
        ("m.onnx", "multiclass", {}),
        ("m.onnx", "regression", {}),
    ],
)
def test_predictions_are_the_librarys_own_and_all_rows_are_scored(tmp_path, name, task, options):
    theirs, tables = trained_elsewhere(tmp_path / name, task, **options), [loans(500, task, seed) for seed in range(3)]
    result = helpers.run(
        tmp_path, tables, "data.target=outcome", *BRIEF, "background.audit=false", job=JOB, model=tmp_path / name
    )
    rows = pd.concat([*tables, loans(500, task, 9).assign(income=lambda rows: rows["income"] * 50, purpose="yacht")])
    own, expected = result.predict(rows), theirs(rows)
    own = own[:, 1] if own.ndim > expected.ndim else own
    np.testing.assert_allclose(own, expected, rtol=1e-5, atol=1e-5)
    summary, pooled = result.summary, pd.concat(tables)
    assert (summary["rows"]["scored"], summary["history"], set(result.features)) == (1500, [], set(FEATURES))
    if task == "regression":
        assert summary["metrics"]["r2"] == pytest.approx(r2_score(pooled["outcome"], own[:1500]), abs=0.03)
    else:
        scores = result.predict(pooled)[:, 1] if task == "binary" else result.predict(pooled)
        assert summary["metrics"]["auroc"] == pytest.approx(
            roc_auc_score(pooled["outcome"], scores, multi_class="ovr"), abs=0.005
        )
    found, predicted = result.explain(rows[-8:], output="probability"), result.predict(rows[-8:])
    np.testing.assert_allclose(
        found.values.sum(1) + found.base_values, predicted[:, 1] if task == "binary" else predicted, atol=1e-4
    )


def test_deep_trees_are_explained_close_to_pooled_rows(tmp_path):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(9000, 25)) + rng.normal(size=(9000, 1))).add_prefix("x")
    rows = x.assign(outcome=(np.sin(x).sum(axis=1) + x["x0"] * x["x1"] + rng.logistic(size=9000) > 0) * 1)
    options = {"objective": "binary", "num_leaves": 255, "min_data_in_leaf": 5, "verbose": -1, "num_threads": 1}
    lightgbm.train(options, lightgbm.Dataset(x[:6000], rows["outcome"][:6000]), 12).save_model(tmp_path / "deep.txt")
    tables, settings = (
        [rows[6000:7000], rows[7000:]],
        ["data.target=outcome", "background.frequencies=256", "background.max_size=50"],
    )
    result = helpers.run(tmp_path, tables, *settings, job=JOB, model=tmp_path / "deep.txt")
    found, pooled = result.explain(rows[:50]).values, result.explain(rows[:50], background=rows[6000:]).values
    error = np.linalg.norm(found - pooled) / np.linalg.norm(pooled)
    assert (result.predictor.paths.size.max() > 12, error < 0.02) == (True, True), error
    assert result.summary["fidelity"]["relative_error"] == pytest.approx(error, rel=0.5)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_without_a_target_a_model_is_only_explained(tmp_path, task):
    theirs, rows = trained_elsewhere(tmp_path / "m.txt", task), loans(900, task).drop(columns="outcome")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    flags = ["--model", tmp_path / "m.txt", *helpers.as_flags(BRIEF), "--in-process", "--out", tmp_path / "out"]
    assert "explained and not scored" in helpers.cli("run", JOB, "--data", tmp_path / "rows.csv", *flags)
    helpers.cli("predict", tmp_path / "out", tmp_path / "rows.csv", "--out", tmp_path / "scores.csv")
    scores = pd.read_csv(tmp_path / "scores.csv")
    np.testing.assert_allclose(scores["probability:1" if task == "binary" else "prediction"], theirs(rows), rtol=1e-5)
    summary = json.loads((tmp_path / "out/results.json").read_text())
    assert (summary["metrics"], summary["target"], next(iter(summary["importance"]))) == ({}, None, "income")
    assert list(scores["loan_id"]) == list(rows["loan_id"])
    # The model knows boats, and has its own branch for a blank amount.
    unusual = rows[:2].assign(**{"purpose": "boat", "loan amount": np.nan})
    warnings = fedlens.load(tmp_path / "out").warnings(unusual)
    assert [warning.count("in validation") for warning in warnings] == [1, 1]
    assert "model" not in " ".join(warnings)


def test_a_model_without_names_needs_its_columns_and_labels_need_their_positive_class(tmp_path):
    rows, columns = loans(900), ["loan amount", "income"]
    model = xgboost.XGBClassifier(n_estimators=5).fit(rows[columns].to_numpy(), rows["outcome"])
    model.save_model(tmp_path / "m.json")
    worded = rows.assign(outcome=np.where(rows["outcome"], "bad", "good"))

    def run(*settings):
        return helpers.run(
            tmp_path, [worded], "data.target=outcome", *BRIEF, *settings, job=JOB, model=tmp_path / "m.json"
        )

    with pytest.raises(FedlensError, match=r"2 inputs.*model\.columns"):
        run()
    with pytest.raises(FedlensError, match=r"does not say of which\. Name that class with --positive"):
        run("model.columns=loan amount,income")
    result = run("model.columns=loan amount,income", "data.positive=bad")
    np.testing.assert_allclose(result.predict(rows), model.predict_proba(rows[columns].to_numpy()), atol=1e-6)
    assert result.classes == ["good", "bad"]


@pytest.mark.parametrize("name", ["m.txt", "m.json", "m.onnx"])
def test_labels_are_those_of_the_model_however_they_are_spelled(tmp_path, name):
    rng, spelled = np.random.default_rng(0), ["A", "a", "NA", "?", "North  East ", "west"]
    rows = pd.DataFrame({"grade": rng.choice(spelled, 1200), "size": rng.normal(size=1200).astype(np.float32)})
    y, path = (
        (rng.random(1200) < rows["grade"].map(dict(zip(spelled, np.linspace(0.1, 0.9, 6), strict=True)))) * 1,
        tmp_path / name,
    )
    x = rows if name == "m.onnx" else rows.astype({"grade": "category"})
    if name == "m.onnx":
        from skl2onnx import to_onnx

        columns = make_column_transformer((OneHotEncoder(sparse_output=False), ["grade"]), remainder="passthrough")
        model = make_pipeline(columns, LogisticRegression()).fit(x := x.astype({"grade": object}), y)
        path.write_bytes(to_onnx(model, x[:1]).SerializeToString())
    elif name == "m.json":
        (model := xgboost.XGBClassifier(n_estimators=9, enable_categorical=True).fit(x, y)).save_model(path)
    else:
        (model := lightgbm.LGBMClassifier(n_estimators=9, verbose=-1).fit(x, y)).booster_.save_model(path)
    tables = [rows.assign(outcome=y)[:600], rows.assign(outcome=y, grade=rows["grade"].replace("west", "WEST"))[600:]]
    result = helpers.run(tmp_path, tables, "data.target=outcome", *BRIEF, "background.audit=false", job=JOB, model=path)
    np.testing.assert_allclose(result.predict(pd.concat(tables)), model.predict_proba(x), atol=1e-5)
    assert result.summary["metrics"]["auroc"] == pytest.approx(roc_auc_score(y, model.predict_proba(x)[:, 1]), abs=0.01)


@pytest.mark.parametrize("coded", ["auto", ["branch"]])
def test_lightgbms_lists_of_categories_find_their_columns_and_its_classes_can_be_named(tmp_path, coded):
    rows = loans(1500).assign(
        outcome=lambda rows: np.where(rows["outcome"], "bad", "good"), branch=lambda rows: rows["branch"] % 3
    )
    x = rows[["owner", "branch", "purpose", "income"]].astype(
        {"purpose": pd.CategoricalDtype(["study", "home", "car", "boat"], ordered=True)}
    )
    model = lightgbm.LGBMClassifier(n_estimators=9, verbose=-1).fit(x, rows["outcome"], categorical_feature=coded)
    model.booster_.save_model(tmp_path / "m.txt")
    settings = ["data.target=outcome", "data.positive=bad", "model.classes=bad,good", *BRIEF]
    result = helpers.run(tmp_path, [rows], *settings, job=JOB, model=tmp_path / "m.txt")
    np.testing.assert_allclose(result.predict(rows), model.predict_proba(x)[:, ::-1], atol=1e-9)


def test_naming_the_models_other_class_as_positive_turns_its_scores(tmp_path):
    theirs, rows = trained_elsewhere(tmp_path / "m.txt", "binary"), loans(600)
    result = helpers.run(
        tmp_path, [rows], "data.target=outcome", "data.positive=0", *BRIEF, job=JOB, model=tmp_path / "m.txt"
    )
    np.testing.assert_allclose(result.predict(rows)[:, 1], 1 - theirs(rows), atol=1e-9)
    assert (result.classes, result.summary["metrics"]["auroc"] > 0.7) == ([1, 0], True)


def test_what_cannot_be_validated_is_refused_with_its_cause(tmp_path, prepared):
    trained_elsewhere(good := tmp_path / "good.txt", "binary")
    trained_elsewhere(tmp_path / "linear.txt", "binary", linear_tree=True)
    trained_elsewhere(tmp_path / "hinge.json", "binary", objective="binary:hinge")
    (tmp_path / "model.bin").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "short.txt").write_bytes(good.read_bytes()[:2000])
    (tmp_path / "notes.onnx").write_text("no model")
    (tmp_path / "other.json").write_text('{"tree_info": []}')
    causes = {
        "model.bin": "is a pickle",
        "short.txt": "cut short",
        "linear.txt": "linear_tree",
        "hinge.json": "objective",
    }
    for name, cause in (causes | dict.fromkeys(["notes.onnx", "other.json"], "no model that fedlens can read")).items():
        with pytest.raises(FedlensError, match=cause):
            helpers.cli("export", JOB, "--model", tmp_path / name, "--out", tmp_path / "job")
    rows = loans(300)
    for tables, settings, inputs, cause in [
        (
            [rows, rows.drop(columns="income")],
            [],
            {"model": good},
            "Site 'site-2' has no column 'income', which the model",
        ),
        ([rows], ["data.test=0.2"], {"model": good}, "does not take data.validation or data.test"),
        ([rows], ["data.drop=income"], {"model": good}, "The model reads 'income'"),
        ([rows], [], {}, "Give it with --model"),
        ([rows], [], {"model": prepared("ears_xtsk").result.folder}, "a result of ears_xtsk"),
    ]:
        with pytest.raises(FedlensError, match=cause):
            helpers.run(tmp_path, tables, "data.target=outcome", *settings, job=JOB, **inputs)
    with pytest.raises(FedlensError, match="--model is for validate_model"):
        helpers.run(tmp_path, [rows], "data.target=outcome", model=good)


def test_the_model_travels_in_a_job_without_code(tmp_path, patients):
    for name, model in {"file": cases.lightgbm_file(tmp_path / "m.txt"), "result": patients[0].folder}.items():
        helpers.cli("export", JOB, "--model", model, "--no-custom", "--out", tmp_path / name)
        sent = job_inputs(tmp_path / name / "app/config", None).model
        first, second = (path / "weights.safetensors" if path.is_dir() else path for path in (sent, model))
        assert (first.read_bytes(), (tmp_path / name / "app/custom").exists()) == (second.read_bytes(), False)


def test_a_result_is_scored_on_all_rows_and_the_site_that_drifted_is_named(tmp_path, patients):
    earlier, tables = patients[0], [helpers.patients(400, seed) for seed in (5, 6, 7)]
    tables[2] = tables[2].assign(dose=tables[2]["dose"] / 2)
    result = helpers.run(tmp_path, tables, *BRIEF, job=JOB, model=earlier.folder, draw=True)
    summary, pooled = result.summary, pd.concat(tables)
    np.testing.assert_array_equal(result.predict(pooled), earlier.predict(pooled))
    assert summary["rows"]["scored"] == 1200
    assert summary["metrics"] == pytest.approx(earlier.evaluate(pooled).metrics, abs=0.04)
    assert [name for name, one in summary["drift"]["features"].items() if one["drifted"]] == ["dose"]
    assert [list(one["features"]) for one in summary["drift"]["sites"].values()] == [[], [], ["dose"]]
    assert "What has drifted there" in (result.folder / "report.html").read_text()
    unlabelled = helpers.run(
        tmp_path / "blind", [tables[0].drop(columns="outcome")], *BRIEF, job=JOB, model=earlier.folder
    )
    assert (unlabelled.summary["metrics"], unlabelled.summary["drift"]["drifted"]) == ({}, False)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["data.test=0.9", "data.validation=0"], "run validate_model with --model"),
        (["data.test=0.9"], "run validate_model"),
        (["data.positive=well"], "data.positive differs"),
        (["data.drop=age"], "data.drop differs"),
        (["data.time=age"], "was not split by that data.time"),
        (["report.folds=3"], "has seen the rows"),
    ],
)
def test_a_setting_that_an_earlier_result_overrules_is_refused(tmp_path, patients, settings, cause):
    with pytest.raises(FedlensError, match=cause):
        helpers.run(tmp_path, [patients[1]], "training.rounds=0", *settings, start=patients[0].folder)

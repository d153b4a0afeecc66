"""fedshap_trees: its models beside LightGBM, its export, its explanations, and what its histograms and counts show."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import shap
import xgboost
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, r2_score, roc_auc_score

import cases
import helpers
from fedlens.data import TRAIN, VALIDATION
from fedlens.errors import FedlensError, SiteFailure, SitesLost
from fedlens.explain.forest import MISSING, Node, forest_of
from fedlens.explain.game import Background
from fedlens.explain.patterns import Paths
from fedlens.explain.shapley import ShapleySettings, shapley_values
from fedlens.federation.transcript import Transcript
from fedlens.methods import METHODS
from fedlens.tables.trees import counts
from fedlens.tables.trees.bins import Bins
from fedlens.tables.trees.boosting import Schedule, TreeSettings, boost
from fedlens.tables.trees.growth import cell_layout
from fedlens.tables.trees.kernels import route
from test_transcript import last_plan, read

JOB = "fedshap_trees"
BRIEF = ["data.target=outcome", *helpers.QUICK[2:]]


def clinic(count, task="binary", seed=0):
    """Age and pulse interact, a missing dose tells, and the wards' effects follow no order. 999 is a code."""
    rng = np.random.default_rng(seed)
    age, pulse = rng.integers(20, 90, count), rng.normal(70, 9, count).round(1)
    dose, ward = np.where(rng.random(count) < 0.2, np.nan, rng.lognormal(1, 1, count)), rng.integers(8, size=count)
    visits = np.where(rng.random(count) < 0.05, 999, rng.poisson(3, count))
    risk = 2.0 * ((age > 60) ^ (pulse > 70)) + 1.5 * np.isnan(dose) + np.sin(3 * ward) + (visits == 999) - 1.5
    risk = risk + rng.logistic(size=count) / 2
    outcome = {"binary": (risk > 0) * 1, "regression": 50 + 9 * risk}.get(
        task, np.array(list("abc"))[np.digitize(risk, [-1, 1])]
    )
    wards = pd.Series(np.array([*"ABCDEFG", "Süd"])[ward]).mask(rng.random(count) < 0.03)
    columns = {"age": age, "pulse [bpm]": pulse, "dose": dose, "ward": wards, "visits": visits}
    return pd.DataFrame(columns | {"outcome": outcome})


@pytest.fixture(scope="module", params=["binary", "multiclass", "regression"])
def trained(request, tmp_path_factory):
    """A result on three sites of different ages, their rows by part, and outside rows."""
    rows = clinic(6000, request.param).sort_values("age", kind="stable")
    tables = [rows[:1000], rows[1000:3000], rows[3000:]]
    settings = [*BRIEF, "training.rounds=50", "trees.depth=5"]
    result = helpers.run(tmp_path_factory.mktemp("trees"), tables, *settings, job=JOB, draw=request.param == "binary")
    parts = helpers.parts(result.card.plan, tables)
    return result, rows[parts == TRAIN], rows[parts == VALIDATION], clinic(3000, request.param, 1)


def awkward_rows(result, rows):
    """Rows with cells at and just below each threshold, blanks that training never had, and unknown categories."""
    forest, rows = result.card.model.forest, rows.astype({"age": float, "visits": float})
    for at, name in enumerate(result.features):
        if name != "ward":
            cuts = np.unique(forest.threshold[forest.feature == at]).astype(np.float32)
            cuts = np.concatenate([cuts, np.nextafter(cuts, np.float32(-np.inf)), [np.nan, -1e30, 1e30]])
            rows[name] = np.random.default_rng(at).choice(cuts.astype(float), len(rows))
    return rows.assign(ward=rows["ward"].replace("A", "unheard of"))


def test_the_model_is_as_good_as_pooled_lightgbm(trained):
    result, train, validation, outside = trained
    task, labels = result.summary["task"], {name: at for at, name in enumerate(result.classes or [])}

    def dataset(rows):
        x = result.xgboost_rows(rows).set_axis(list("abcde"), axis=1)
        return x, rows["outcome"].map(labels) if labels else rows["outcome"]

    options = {"objective": task, "num_class": result.schema.target.outputs, "verbose": -1, "num_threads": 1}
    stop = [lightgbm.early_stopping(20, verbose=False)]
    peer = lightgbm.train(
        options, lightgbm.Dataset(*dataset(train)), 50, [lightgbm.Dataset(*dataset(validation))], callbacks=stop
    )
    (x, y), own = dataset(outside), result.predict(outside)
    score = {"binary": roc_auc_score, "regression": r2_score}.get(task, lambda *given: -log_loss(*given) / 3)
    assert score(y, own[:, 1] if task == "binary" else own) > score(y, peer.predict(x)) - 0.015


def test_xgboost_predicts_the_same_from_the_export(trained):
    result, _, _, outside = trained
    rows, booster = (
        pd.concat([outside, awkward_rows(result, outside)]),
        xgboost.Booster(model_file=result.folder / "xgboost.json"),
    )
    theirs, own = result.xgboost_rows(rows), result.predict(rows)
    own = own[:, 1] if result.summary["task"] == "binary" else own
    np.testing.assert_allclose(booster.inplace_predict(theirs), own, rtol=2e-6, atol=2e-6)
    reordered = theirs.assign(ward=theirs["ward"].cat.reorder_categories(theirs["ward"].cat.categories[::-1]))
    np.testing.assert_allclose(booster.predict(xgboost.DMatrix(reordered, enable_categorical=True)), own, 2e-6, 2e-6)


def test_a_split_of_missing_cells_from_all_categories_is_exported(tmp_path):
    rows = clinic(900)
    rows["ward"] = rows["ward"].replace(list("CDEFG"), "A").mask((rows["outcome"] == 0) & (rows.index % 2 == 0))
    result = helpers.run(tmp_path, [rows], *BRIEF, "training.rounds=3", "trees.columns=1", job=JOB)
    forest, booster = result.card.model.forest, xgboost.Booster(model_file=result.folder / "xgboost.json")
    tables = [
        forest.members[start:][: int(size)]
        for start, size in zip(forest.table, forest.threshold, strict=True)
        if start >= 0
    ]
    assert any(table.all() for table in tables)
    np.testing.assert_allclose(
        booster.inplace_predict(result.xgboost_rows(rows)), result.predict(rows)[:, 1], atol=1e-6
    )


def test_a_result_that_replaces_trees_does_not_keep_their_export(tmp_path):
    folder = helpers.run(tmp_path, [clinic(400)], *BRIEF, "training.rounds=1", job=JOB).folder
    (folder / "notes.txt").write_text("mine")
    helpers.run(tmp_path, [clinic(400)], *BRIEF, job="fedshap_linear")
    assert ((folder / "xgboost.json").exists(), (folder / "notes.txt").exists()) == (False, True)


def test_values_against_given_rows_equal_those_of_shaps_tree_explainer(tmp_path):
    """It explains the export. It has no categories, which enumeration covers below."""
    rows = clinic(2000).drop(columns="ward")
    result = helpers.run(tmp_path, [rows[:900], rows[900:]], *BRIEF, "training.rounds=15", job=JOB)
    odd = awkward_rows(result, rows.assign(ward="A")[:200]).query("abs(age) < 1e9")
    background, explained = pd.concat([rows[:60], odd[:40]]), pd.concat([rows[60:100], odd[40:]])
    booster = xgboost.Booster(model_file=result.folder / "xgboost.json")
    peer = shap.TreeExplainer(booster, result.xgboost_rows(background), feature_perturbation="interventional")
    found = result.explain(explained, background=background)
    np.testing.assert_allclose(found.values, peer.shap_values(result.xgboost_rows(explained)), atol=1e-6)
    np.testing.assert_allclose(found.base_values, peer.expected_value, atol=1e-6)


def test_exact_counts_give_the_values_that_enumeration_gives_against_all_rows(tmp_path, monkeypatch):
    tables = [clinic(400, seed=seed) for seed in range(2)]
    federation, agreement = helpers.agreed(tmp_path, tables, blur=0.0)
    model = boost(federation, agreement=agreement, settings=TreeSettings(), schedule=Schedule(8), start=None).model
    monkeypatch.setattr(federation, "enough", lambda people: people > 0.5)
    schema = agreement.plan.columns
    predictor = counts.count_patterns(federation, agreement=agreement, model=model).predictor(schema)
    train = schema.encode_compactly(schema.table(pd.concat(tables))).among(
        helpers.parts(agreement.plan, tables) == TRAIN
    )
    rows = clinic(30, seed=5).assign(age=np.resize(model.forest.threshold[model.forest.feature == 0], 30))
    x, pooled = schema.encode_compactly(schema.table(rows)), Background.evenly(predictor.inputs(train))
    found = predictor.explain(x, Background.evenly(train[:1]), "log_odds", ShapleySettings(), 0)
    expected = shapley_values(
        predictor.function("log_odds"), predictor.inputs(x), pooled, predictor.owners, ShapleySettings(), 0
    )
    assert ((predictor.inputs(x) == MISSING).any(), (model.forest.table >= 0).any()) == (True, True)
    np.testing.assert_allclose(found.values, expected.values, atol=1e-9)
    np.testing.assert_allclose(found.base, expected.base, atol=1e-9)


def test_published_counts_stand_for_enough_people_and_explain_as_pooled_rows_do(trained):
    result, train, _, outside = trained
    found, pooled = result.explain(outside[:200]), result.explain(outside[:200], background=train)
    error = np.linalg.norm(found.values - pooled.values) / np.linalg.norm(pooled.values)
    assert (0 < error < 0.005, result.summary["fidelity"]["relative_error"] < 0.005) == (True, True)
    assert result.summary["fidelity"]["background_error"] > 5 * error
    assert min(result.card.model.weights["pattern_rows"].min(), result.card.model.forest.rows.min()) >= 5
    total, predicted = found.values.sum(axis=1) + found.base_values, result.predict(outside[:200])
    link = {
        "binary": lambda total: np.column_stack([expit(-total), expit(total)]),
        "multiclass": lambda total: softmax(total, axis=1),
    }
    np.testing.assert_allclose(link.get(result.summary["task"], lambda total: total)(total), predicted, atol=1e-9)
    np.testing.assert_allclose(result.explain(outside[7:8]).values, found.values[7:8], atol=1e-12)


def test_probabilities_are_explained_against_the_synthetic_background(trained):
    result, _, _, outside = trained
    rows = awkward_rows(result, outside[:20])
    found, predicted = result.explain(rows, output="probability"), result.predict(rows)
    expected = predicted[:, 1] if result.summary["task"] == "binary" else predicted
    np.testing.assert_allclose(found.values.sum(axis=1) + found.base_values, expected, atol=1e-9)


def test_the_planted_interaction_leads_and_is_in_the_report(trained):
    result = trained[0]
    first, second = result.summary["interactions"][:2]
    assert (set(first["features"]), first["strength"] > 2 * second["strength"]) == ({"age", "pulse [bpm]"}, True)
    assert "Mean absolute interaction" in (result.folder / "report.html").read_text()


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_monotone_constraints_hold_in_every_row_where_the_truth_is_not_monotone(tmp_path, task):
    rows, wanted = clinic(1500, task), ["trees.monotone.Age=increasing", "trees.monotone.dose=decreasing"]
    result = helpers.run(tmp_path, [rows[:700], rows[700:]], *BRIEF, "training.rounds=20", *wanted, job=JOB)

    def rises(column, values):
        swept = [result.predict(rows[:300].assign(**{column: value})).reshape(300, -1)[:, -1] for value in values]
        return np.diff(swept, axis=0)

    assert (rises("age", range(15, 95, 3)).min(), rises("dose", np.geomspace(0.05, 99, 30)).max()) == (0, 0)
    assert (rises("age", [20, 90]).max() > 0, rises("pulse [bpm]", [60, 80]).min() < 0) == (True, True)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("trees.monotone.ward=increasing", "categories have no order"),
        ("trees.monotone.visits=increasing", "data.missing.visits=999"),
        ("trees.monotone.agee=increasing", "Did you mean 'age'"),
        ("network.hidden=8", "trains no network"),
        ("training.batch_size=8", "trains no network"),
        ("privacy.epsilon=3", "no privacy mechanism"),
    ],
)
def test_a_setting_that_trees_cannot_obey_is_refused(tmp_path, setting, cause):
    with pytest.raises(FedlensError, match=cause):
        helpers.run(tmp_path, [clinic(900)], *BRIEF, setting, job=JOB)


def test_a_site_that_requires_differential_privacy_refuses_the_job(tmp_path):
    with pytest.raises(SiteFailure, match="require_dp"):
        helpers.run(tmp_path, [clinic(200)], *BRIEF, job=JOB, policy=["require_dp=true"])


def test_training_stops_early_on_noise_and_goes_on_from_an_earlier_result(trained, tmp_path):
    result, train, _, outside = trained
    settings = [*BRIEF, "trees.depth=3", "training.patience=10"]
    if result.summary["task"] == "binary":
        noise = train.assign(outcome=np.random.default_rng(0).integers(2, size=len(train)))
        summary = helpers.run(tmp_path / "noise", [noise], *settings, job=JOB).summary
        assert summary["best_round"] + 11 == len(summary["history"]) + 1 < 45
    more = helpers.run(tmp_path, [train], *settings, "training.rounds=2", job=JOB, start=result.folder)
    before, after = result.card.model.forest, more.card.model.forest
    np.testing.assert_array_equal(after.first(len(before.outputs)).value, before.value)
    assert len(after.outputs) == len(before.outputs) + 2 * result.schema.target.outputs
    np.testing.assert_allclose(more.predict(outside), result.predict(outside), rtol=0.05, atol=0.1)


def test_training_goes_on_without_a_site_that_is_lost_inside_a_tree(tmp_path):
    asked = []

    def lose(sites, message):
        asked.extend([message] * (message.get("step") == "gradient_sums"))
        if len(asked) > 9 and "site-3" in sites:
            raise SitesLost(["site-3"], "gone")

    transport = helpers.Recorder(
        helpers.configs_for(tmp_path, [helpers.patients(900, seed) for seed in range(3)]), lose
    )
    settings = [*BRIEF, "training.rounds=20", "trees.depth=3", "federation.min_sites=2"]
    summary = helpers.run_over(transport, METHODS[JOB], settings, tmp_path / "out")
    assert (summary["participation"]["site-3"]["lost"]["round"], summary["metrics"]["auroc"] > 0.9) == (3, True)


def test_the_fraud_job_keeps_trees_where_they_are_best(tmp_path):
    rows, settings = clinic(3000), [*cases.SETTINGS["fraud_fedavg"], "resampling.ratios=0", "fraud.networks=fnn,trees"]
    result = helpers.run(tmp_path, [rows[:1500], rows[1500:]], *settings, "trees.depth=3", job="fraud_fedavg")
    assert [one["network"] for one in result.summary["fraud"]["candidates"] if one["kept"]] == ["trees"]
    found, booster = result.explain(rows[:50]), xgboost.Booster(model_file=result.folder / "xgboost.json")
    for probability in (
        expit(found.values.sum(1) + found.base_values),
        booster.inplace_predict(result.xgboost_rows(rows[:50])),
    ):
        np.testing.assert_allclose(probability, result.predict(rows[:50])[:, 1], atol=2e-6)
    assert result.lime(rows[:2]).values.shape == (2, 5)
    again = helpers.run(
        tmp_path / "again", [rows], *settings, "training.rounds=0", job="fraud_fedavg", start=result.folder
    )
    np.testing.assert_array_equal(again.card.model.forest.value, result.card.model.forest.value)


def histograms_seen(folder, tables, blur):
    """Yield each level's released cells with their nodes and features, and the training rows that are truly in each."""
    transport = helpers.Recorder(helpers.configs_for(folder, tables, min_sites=3), blur=blur)
    settings, record = [*BRIEF, "training.rounds=12", "background.audit=false"], Transcript(folder / "seen")
    helpers.run_over(transport, METHODS[JOB], settings, folder / "out", transcript=record)
    exchanges = read(folder / "seen")
    plan, bins = last_plan(exchanges), Bins(**next(one for one in exchanges if one.step == "rows_by_bin").asked["bins"])
    rows = plan.columns.encode_compactly(plan.columns.table(pd.concat(tables))).among(
        helpers.parts(plan, tables) == TRAIN
    )
    binned = bins.of_rows(plan.columns, rows)
    for one in exchanges:
        if one.step == "gradient_sums" and (asked := one.asked["level"]["histograms"]):
            splits, nodes = one.asked["splits"], np.zeros(len(rows), np.int32)
            route(splits["feature"], splits["left"], splits["goes_left"], binned, 0, nodes)
            starts, cells = cell_layout(asked["cells"], bins)
            members = [[] for _ in range(starts[-1])]
            for place, node in enumerate(one.asked["level"]["nodes"]):
                for row in np.flatnonzero(nodes == node):
                    for cell in cells[place, bins.starts[:-1] + binned[:, row]]:
                        members[cell].append(row)
            kept, sums = np.flatnonzero(asked["asked"]), one.seen["cells"]
            telling = np.abs(sums[:, 1]) < 0.99 * (asked["clip"] or np.inf)  # clipped gradients are all alike
            kept, sums = kept[telling], sums[telling]
            yield (
                sums,
                *np.divmod(starts.searchsorted(kept, "right") - 1, len(bins.sizes)),
                [members[at] for at in kept],
            )


@pytest.mark.parametrize(("task", "linked"), [("regression", 0.7), ("rare outcome", 0.25)])
def test_gradients_link_a_persons_cells_in_exact_histograms_and_not_in_ours(tmp_path, task, linked):
    """The server pairs cells that seem to hold one odd row. Columns that go together make many such cells."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1800, 1)) + 0.4 * rng.normal(size=(1800, 12))
    risk = x[:, 0] + np.sin(3 * x[:, 1]) + rng.standard_t(3, 1800)
    rows = pd.DataFrame(x).add_prefix("lab").assign(outcome=risk if task == "regression" else (risk > 2.5) * 1)
    found = {}
    for blur in (0.0, 1.0):
        links = []
        for sums, nodes, features, members in histograms_seen(
            tmp_path / str(blur), [rows[:600], rows[600:1200], rows[1200:]], blur
        ):
            alone = np.flatnonzero((np.abs(sums[:, 0] - 1) < 0.5) & (np.abs(sums[:, 1]) > 0.2))
            for cell in alone:
                others = alone[(nodes[alone] == nodes[cell]) & (features[alone] != features[cell])]
                if len(others):
                    match = others[(gaps := np.abs(sums[others, 1] - sums[cell, 1])).argmin()]
                    links.append((gaps.min(), len(members[cell]) == 1 and members[cell] == members[match]))
        surest = [right for _, right in sorted(links, key=lambda link: link[0])[:20]]
        found[blur] = len(surest), np.mean(surest)
    assert (found[0.0][0], found[1.0][0]) == (20, 20)
    assert (found[0.0][1] > linked, found[1.0][1] <= 0.05) == (True, True), found


def test_a_cell_that_comes_in_every_round_does_not_average_out(tmp_path):
    tables, misses = [helpers.patients(600, seed)[["smoker", "outcome"]] for seed in range(3)], []
    for seed in range(8):
        federation, agreement = helpers.agreed(tmp_path / str(seed), tables)
        federation.begin("test", "default", seed)
        totals, total = [], federation.sum
        federation.sum = lambda call, totals=totals, total=total, **options: (
            totals.append(total(call, **options)) or totals[-1]
        )
        boost(federation, agreement=agreement, settings=TreeSettings(depth=1), schedule=Schedule(50, None), start=None)
        truth = pd.concat(tables)[helpers.parts(agreement.plan, tables) == TRAIN]["smoker"].value_counts().to_numpy()
        seen = np.array([one["cells"][0, 0] for one in totals if "cells" in one])
        misses.append(np.mean(seen - truth[np.abs(seen[:, None] - truth).argmin(axis=1)]))
    assert np.std(misses) > 0.3


def test_the_same_conditions_are_counted_once_in_whatever_order_they_come():
    leaf = Node(value=1.0)

    def tree(first, second):
        return (
            0,
            [
                Node(feature=first, children=(1, 2), threshold=2),
                Node(feature=second, children=(2, 2), threshold=2),
                leaf,
            ],
            0,
        )

    forest = forest_of(np.zeros(1), [tree(0, 1), tree(1, 0)])
    cells = counts._Cells.of(forest, Paths.of(forest))
    assert (len(cells.kinds), len(cells.distinct)) == (30, 8)

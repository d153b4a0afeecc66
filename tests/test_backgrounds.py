"""Backgrounds of tables and their audit, against pooled computation."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import helpers
from common import builder_for, evenly, experiment, relative_error
from fedlens.evaluation import metrics
from fedlens.explain.shapley import ShapleySettings, shapley_values
from fedlens.tables.background.copies import NEAR
from fedlens.tables.background.fcm import federated_fcm, to_unit_box
from fedlens.tables.background.weighting import Weighting
from fedlens.tables.evidence.audit import Audit


@pytest.fixture(scope="module")
def sites(patients, tmp_path_factory):
    result, rows = patients[0], helpers.patients(1500)[:1200]
    federation = helpers.federation_of(tmp_path_factory.mktemp("sites"), [rows[:600], rows[600:]])
    table = result.schema.table(rows)
    return result, federation, result.schema.encode(table)[result.card.plan.holdout.parts(table) == 0]


@pytest.mark.parametrize(("blur", "tolerance"), [(0, 1e-8), (1, 0.01)])
def test_fedfcm_equals_fcm_on_pooled_rows(sites, tmp_path, blur, tolerance):
    (result, _, train), rows = sites, helpers.patients(1500)
    federation = helpers.federation_of(tmp_path, [rows[:600], rows[600:1200]], blur=blur)
    x, start = to_unit_box(result.schema, train), np.random.default_rng(0).random((6, train.shape[1]))
    expected = start
    for _ in range(4):
        distances = cdist(x, expected)
        powers = ((distances[:, :, None] / distances[:, None, :]) ** 2).sum(axis=2) ** -2
        expected = powers.T @ x / powers.sum(axis=0)[:, None]
    np.testing.assert_allclose(federated_fcm(federation, result.card.plan, start, 4)[0], expected, atol=tolerance)


@pytest.mark.parametrize("method", ["refined", "sketch", "fcm"])
def test_points_are_valid_rows_that_copy_none_and_stand_for_a_group(sites, method):
    result, federation, train = sites
    background = builder_for(federation, result, len(train), 256).build(method, 20)
    rows = result.schema.decode(background.points)
    np.testing.assert_array_equal(result.schema.encode(result.schema.table(rows)), background.points)
    assert set(rows["ward"]) <= {"north", "south", "east"}
    assert (rows["age"] % 1 == 0).all()
    assert rows["age"].between(20, 89).all()
    assert cdist(background.points, train, "chebyshev").min() > NEAR
    assert background.weights.sum() == pytest.approx(1)
    assert background.weights.min() * len(train) >= 5 - 1e-6


def test_the_audit_and_the_importance_agree_with_pooled_rows(sites, patients):
    result, _, train = sites
    new, pooled_rows = patients[1][:60], result.schema.decode(train)
    pooled = shapley_values(
        result.predictor.function(),
        result.schema.encode(result.schema.table(new)),
        evenly(train),
        result.schema.owners,
        ShapleySettings(),
        0,
    )
    error, audited = (
        relative_error(result.attribute(new).values, pooled.values),
        result.summary["fidelity"]["relative_error"],
    )
    assert error < 0.012
    assert abs(audited - error) < 0.005 or 1 / 1.5 < audited / error < 1.5
    sizes = np.abs(result.attribute(pooled_rows).values[..., 0]).mean(axis=0)
    assert result.summary["importance"] == pytest.approx(dict(zip(result.features, sizes, strict=True)), abs=0.015)


def test_the_audit_sees_through_its_noise_and_claims_no_error_that_it_cannot_resolve():
    rng = np.random.default_rng(0)
    pooled = np.ones((2, 32, 8))
    without, with_error = (
        [metrics.relative_error(pooled + error + rng.normal(0, 0.1, pooled.shape), pooled) for _ in range(200)]
        for error in (0, 0.1)
    )
    assert np.mean(with_error) == pytest.approx(0.1, rel=0.02)
    assert min(without) > 0.7 * 0.1 / 256**0.25  # the product's standard error is σ² √256, of a size of 256


def test_the_background_grows_to_meet_its_tolerance_and_a_skewed_site_learns_its_own_error(tmp_path):
    import json

    rows = helpers.patients(900).sort_values("age")
    settings = ["background.size=4", "background.max_size=16", "background.tolerance=0.0001", "training.rounds=15"]
    result = helpers.run(tmp_path, [rows[:450], rows[450:]], "data.target=outcome", *helpers.QUICK, *settings)
    audited = result.summary["fidelity"]
    assert [(tried["size"], tried["fitted"]) for tried in audited["tried"]] == [
        (4, False),
        (4, True),
        (8, True),
        (16, True),
    ]
    assert audited["relative_error"] < audited["tried"][0]["relative_error"]
    own = json.loads(next(tmp_path.glob("out.run/sites/site-1/results/*/site.json")).read_text())
    assert own["own_background_error"] > 0.3


def test_growth_that_does_not_help_stops_and_the_smaller_background_stays(tmp_path, monkeypatch):
    errors = iter([0.2, 0.1, 0.095])
    monkeypatch.setattr(Audit, "error", lambda *_: next(errors))
    rows, settings = helpers.patients(900), [*helpers.QUICK, "background.size=4", "background.max_size=32"]
    result = helpers.run(tmp_path, [rows[:450], rows[450:]], "data.target=outcome", *settings)
    assert [one["kept"] for one in result.summary["fidelity"]["tried"]] == [False, True, False]
    assert (len(result.background), result.summary["fidelity"]["relative_error"]) == (4, 0.1)


def test_fitted_points_keep_the_rules_of_all_points(sites):
    result, _, train = sites
    assert next(one for one in result.summary["fidelity"]["tried"] if one["kept"])["fitted"]
    assert cdist(result.stored_background.points, train, "chebyshev").min() > NEAR
    assert result.background_weights.min() * len(train) >= 5 - 0.1  # the count of rows is blurred
    assert result.background_weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
def test_the_weighting_finds_a_planted_mixture_among_many_points(seed):
    rng = np.random.default_rng(seed)
    points, planted = rng.normal(size=(80, 300)), np.array([0.4, 0.3, 0.2, 0.1])
    misses = points - planted @ points[10:14]
    kept, weights = Weighting(misses @ misses.T).chosen(4, floor=0.01)
    assert list(kept) == [10, 11, 12, 13]
    np.testing.assert_allclose(weights, planted, atol=0.002)
    assert Weighting(misses @ misses.T).chosen(4, floor=0.15)[1].min() >= 0.15


def test_a_table_of_categories_alone_gets_no_rare_combination(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.choice(list("abc"), (400, 4)), columns=list("wxyz")).assign(
        outcome=lambda t: t["w"].eq("a") ^ (rng.random(400) < 0.2)
    )
    background = helpers.run(tmp_path, [rows[:200], rows[200:]], "data.target=outcome", *helpers.QUICK).background
    counts = rows.groupby(list("wxyz")).size().reindex(pd.MultiIndex.from_frame(background), fill_value=0)
    assert ((counts == 0) | (counts >= 5)).all()


@pytest.mark.slow
def test_on_a_real_table_the_default_beats_published_fcm_and_the_audit_knows(real_data):
    with experiment("concrete", 0) as run:
        rows = run.test[:40]
        pooled = run.values(rows, evenly(run.train))
        ours, published = (
            relative_error(run.values(rows, points), pooled)
            for points in (run.result.stored_background, run.background(method="fcm"))
        )
    assert ours <= min(0.012, published / 10)
    audited = run.result.summary["fidelity"]["relative_error"]
    assert abs(audited - ours) < 0.005 or 1 / 1.5 < audited / ours < 1.5

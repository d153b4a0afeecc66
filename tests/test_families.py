"""One contract for every family of model on tables, among them one without torch that the product has never seen."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

import fedlens
import helpers
from fedlens.arrays import pack, unpack
from fedlens.data.features import Numeric
from fedlens.data.schema import Schema
from fedlens.data.targets import Binary, Multiclass, Regression
from fedlens.explain.forest import Node, forest_of
from fedlens.explain.game import Background
from fedlens.explain.shapley import ShapleySettings
from fedlens.learning.fedavg import Trained
from fedlens.learning.model import FAMILIES
from fedlens.methods import METHODS, fedshap_fcm
from fedlens.methods.table_conclusion import conclude
from fedlens.methods.table_start import prepare
from fedlens.results.result import Card
from fedlens.tables.models.linear import Linear
from fedlens.tables.models.model import Predictor, TableModel
from fedlens.tables.models.ramps import ramp_weights
from fedlens.tables.trees.model import Trees


class LinePredictor(Predictor):
    def raw_margin(self, rows):
        return rows @ self.model.weights["slopes"] + self.model.weights["shift"]


class Line(TableModel):
    family: str = "a line"

    def predictor(self, schema, own=None):
        return LinePredictor(schema, self)


def line(schema):
    """Near the truth behind `helpers.patients`: the margin rises with age and falls with the dose."""
    slopes = np.zeros((schema.inputs, schema.target.outputs))
    slopes[0, -1], slopes[1, -1] = 4, -2.5
    return Line(weights={"slopes": slopes, "shift": np.full(schema.target.outputs, -2.0)})


def linear(schema):
    slopes = np.random.default_rng(0).normal(size=(schema.inputs, schema.target.outputs))
    return Linear(weights={"slopes": slopes, "intercepts": slopes[0]})


def ramped(schema):
    """Its ramps are wide, since the gradient of a network with ramps is taken over a stretch."""
    model = network(schema, kind="ramped", ramps=2)
    drawn = {"layers.1.weight": np.full((schema.target.outputs, 9), 0.02), **linear(schema).weights}
    fixed = ramp_weights([[-4, 0, 4]]) | {name: value.astype(np.float32) for name, value in drawn.items()}
    return model.with_weights(model.weights | fixed)


def trees(schema):
    """Stumps that step up along the first column, for the last output."""
    age, last = schema.features[0], schema.target.outputs - 1
    leaves = [Node(value=0.0), Node(value=0.1)]
    cuts = np.linspace(age.low, age.high, 30)
    stumps = [(last, [Node(feature=0, children=(1, 2), threshold=cut), *leaves], 0) for cut in cuts]
    return Trees(weights=forest_of(np.zeros(last + 1), stumps)._asdict())


def network(schema, **shape):
    return helpers.network(schema.inputs, outputs=schema.target.outputs, hidden=(9,), **shape)


TARGETS = {
    "binary": Binary(name="outcome", classes=("well", "ill")),
    "multiclass": Multiclass(name="ward", classes=("east", "north", "south")),
    "regression": Regression(name="pulse", numeric=Numeric(name="pulse", low=50, high=90, centre=70, scale=9)),
}
MODELS = [(make, task) for make in (line, linear, network, ramped, trees) for task in TARGETS]
MODELS += [(partial(network, kind=kind), "binary") for kind in ("cnn", "lstm", "autoencoder", "stacked")]


@pytest.fixture(params=MODELS)
def predictor(request, patients):
    make, task = request.param
    schema = Schema(features=patients[0].schema.features, target=TARGETS[task])
    return make(schema).model_copy(update={"calibration": (0.7, 0.2), "threshold": 0.3}).predictor(schema)


@pytest.fixture
def rows(predictor):
    return predictor.schema.random_rows(12, np.random.default_rng(0))


def test_the_contract_covers_every_family():
    assert {tag for tag, family in FAMILIES.items() if issubclass(family, TableModel)} == {
        "network",
        "linear",
        "trees",
        "outside trees",  # test_validate.py holds these two against their own libraries
        "onnx",
        "a line",
    }


def test_a_model_is_the_same_after_the_wire_and_after_the_disk(predictor, rows):
    sent = TableModel.model_validate(unpack(pack(predictor.model)))
    for model in (sent, Card.read(Card(model=predictor.model).files()).model):
        assert (type(model), model.threshold) == (type(predictor.model), 0.3)
        np.testing.assert_array_equal(model.predictor(predictor.schema).margin(rows), predictor.margin(rows))


def test_margins_are_calibrated_and_do_not_depend_on_the_batch(predictor, rows):
    np.testing.assert_allclose(
        predictor.margin(rows), 0.7 * predictor.raw_margin(predictor.inputs(rows)) + 0.2, atol=1e-6
    )
    np.testing.assert_allclose(predictor.margin(rows[3:4]), predictor.margin(rows)[3:4], atol=1e-6)
    assert predictor.margin(rows[:0]).shape == (0, predictor.schema.target.outputs)


def test_the_gradient_is_the_margins_slope(predictor, rows):
    last, nudge = np.full(len(rows), predictor.schema.target.outputs - 1), np.float32(1e-3) * np.sign(rows - 0.1)
    if isinstance(predictor.model, Trees):  # they move in steps
        nudge = np.sign(nudge)
    above, below = (predictor.raw_margin(predictor.inputs(moved)) for moved in (rows + nudge, rows - nudge))
    rise = (above - below)[:, -1]
    assert np.abs(rise).max() > 1e-5
    np.testing.assert_allclose(
        2 * (predictor.gradient(rows, last) * nudge).sum(1), rise, atol=0.05 * np.abs(rise).max()
    )


def test_shapley_values_add_up_to_the_prediction(predictor, rows):
    found = predictor.shapley(rows[:4], Background.evenly(rows[4:]), "probability", ShapleySettings(), 0)
    predicted = predictor.predict(rows[:4]).reshape(4, -1)[:, -predictor.schema.target.outputs :]
    np.testing.assert_allclose(found.values.sum(1) + found.base, predicted, atol=1e-4)


@pytest.mark.parametrize("tag", ["unheard of", "towers"])
def test_an_unknown_family_or_one_for_other_data_is_refused(tag):
    with pytest.raises(ValueError, match="is no family of TableModel"):
        TableModel.model_validate({"family": tag})


@pytest.mark.parametrize("settings", [[], ["privacy.epsilon=50", "privacy.audit=0.2"]], ids=["exact", "private"])
def test_a_family_without_torch_is_scored_audited_stored_and_reported(tmp_path, monkeypatch, settings):
    def run(job):
        start = prepare(job)
        return conclude(job, start, Trained(line(start.agreement.plan.columns)))

    monkeypatch.setitem(METHODS, "fedshap_fcm", replace(fedshap_fcm.METHOD, run=run))
    tables = [helpers.patients(1500, seed) for seed in range(2)]
    result = helpers.run(
        tmp_path, tables, "data.target=outcome", "background.size=30", *settings, policy=["site_figures=true"]
    )
    summary, pooled = result.summary, pd.concat(tables, ignore_index=True)
    assert summary["metrics"]["auroc"] == pytest.approx(result.evaluate(pooled).metrics["auroc"], abs=0.05)
    assert summary["fidelity"]["relative_error"] < 0.2
    assert (list(summary["importance"])[:2], summary["importance"]["ward"]) == (
        ["age", "dose"],
        pytest.approx(0, abs=1e-9),
    )
    x, points = (result.schema.encode(result.schema.table(table)) for table in (pooled[:5], result.background))
    closed_form = 4 * (x[:, 0] - result.background_weights @ points[:, 0])
    np.testing.assert_allclose(result.explain(pooled[:5], output="log_odds").values[:, 0], closed_form, atol=1e-5)
    assert "A model that was trained earlier" in (result.folder / "report.html").read_text()
    (copy,) = tmp_path.glob("out.run/sites/site-1/results/*")
    assert isinstance(fedlens.load(copy).card.model, Line)

"""Training and metrics against NVFLARE's aggregator, torch's optimiser and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from sklearn import metrics

import fedlens
import helpers
from fedlens.data.features import Numeric
from fedlens.data.score_sums import class_sums
from fedlens.data.targets import Regression
from fedlens.errors import FedlensError
from fedlens.evaluation.intervals import intervals
from fedlens.evaluation.metrics import metrics_from
from fedlens.learning.fedavg import BY_ROWS
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.optimisers import Adam
from fedlens.tables.models.training import weight_update

QUICK = ["data.target=outcome", *helpers.NO_AUDIT]
OWN = ["own_network.Small", helpers.ROOT / "tests" / "own_network.py"]


@pytest.fixture
def tables():
    return [helpers.patients(count, count) for count in (90, 300, 170)]


def test_fedavg_equals_nvflares_aggregator(tmp_path, tables):
    from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
    from nvflare.apis.fl_constant import ReservedKey
    from nvflare.apis.fl_context import FLContext
    from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
    from nvflare.app_common.app_constant import AppConstants

    federation, agreement = helpers.agreed(tmp_path, tables)
    model = helpers.network(agreement.plan.columns.inputs, hidden=(8,))
    ours = federation.average(weight_update(plan=agreement.plan, model=model, local=LocalTraining(), reference=None))
    request = next(message for message, _ in federation.transport.received if message.get("update"))
    stock, context = InTimeAccumulateWeightedAggregator(), FLContext()
    stock.handle_event("_start_run", context)
    context.set_prop(AppConstants.CURRENT_ROUND, 0)
    for name, agent in federation.transport.agents.items():
        update = agent.prepare(request).answer
        reply = DXO(
            DataKind.WEIGHT_DIFF, update.values, {MetaKey.NUM_STEPS_CURRENT_ROUND: update.people}
        ).to_shareable()
        reply.set_peer_props({ReservedKey.IDENTITY_NAME: name})
        reply.add_cookie(AppConstants.CONTRIBUTION_ROUND, 0)
        assert stock.accept(reply, context)
    for name, expected in from_shareable(stock.aggregate(context)).data.items():
        np.testing.assert_allclose(ours[BY_ROWS][name], expected, atol=1e-7)


def test_adam_equals_torchs():
    ours, theirs = torch.ones(5), torch.ones(5, requires_grad=True)
    mine, stock = Adam(ours), torch.optim.Adam([theirs], 0.1)
    for gradient in torch.randn(20, 5, generator=torch.Generator().manual_seed(0)):
        theirs.grad = gradient
        stock.step()
        mine.step(gradient, 0.1)
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


@pytest.mark.parametrize("setting", ["average", "adam", "yogi", "momentum"])
def test_each_optimiser_learns(tmp_path, tables, setting):
    history = helpers.run(
        tmp_path, tables, *QUICK, "training.rounds=25", f"training.server_optimiser={setting}"
    ).summary["history"]
    assert min(entry["validation_loss"] for entry in history) < 0.75 * history[0]["validation_loss"]


def test_fedprox_holds_sites_nearer_to_the_global_weights(tmp_path, tables):
    federation, agreement = helpers.agreed(tmp_path, tables)
    model = helpers.network(agreement.plan.columns.inputs, hidden=(8,))
    given = {"plan": agreement.plan, "model": model, "reference": None}
    free, held = (
        np.linalg.norm(
            federation.average(weight_update(**given, local=LocalTraining(steps=30, proximal=pull)))[BY_ROWS][
                "layers.0.weight"
            ]
        )
        for pull in (0, 3)
    )
    assert held < free / 3


@pytest.mark.parametrize("classes", [2, 4])
def test_summed_class_metrics_equal_scikit_learns(classes):
    rng = np.random.default_rng(0)
    y = rng.choice(classes, 6000, p=[0.97, 0.03] if classes == 2 else None)
    logits = 2 * rng.normal(size=(6000, classes)) + 3 * np.eye(classes)[y]
    probabilities, logits = torch.tensor(logits).softmax(1).numpy(), np.diff(logits) if classes == 2 else logits
    parts = [class_sums(logits[part], y[part]) for part in (slice(1000), slice(1000, None))]
    found = metrics_from({name: parts[0][name] + parts[1][name] for name in parts[0]})
    average, truth, scores = (
        ("binary", y, probabilities[:, 1]) if classes == 2 else ("macro", np.eye(classes)[y], probabilities)
    )
    expected = {
        name: getattr(metrics, f"{name}_score")(y, probabilities.argmax(1), average=average)
        for name in ("precision", "recall", "f1")
    }
    expected |= {"accuracy": np.mean(probabilities.argmax(1) == y), "auroc": metrics.roc_auc_score(truth, scores)}
    others = [(y != at, probabilities.argmax(1) != at) for at in range(classes == 2, classes)]
    expected["specificity"] = np.mean([metrics.recall_score(*pair) for pair in others])
    expected["npv"] = np.mean([metrics.precision_score(*pair) for pair in others])
    expected |= {"flag_rate": probabilities.argmax(1).mean()} if classes == 2 else {}
    assert found == pytest.approx(
        expected | {"auprc": metrics.average_precision_score(truth, scores)}, abs=0.002 if classes == 2 else 0.006
    )


def test_summed_regression_metrics_equal_scikit_learns():
    rng = np.random.default_rng(0)
    y, target = (
        rng.normal(50, 8, 500),
        Regression(name="y", numeric=Numeric(name="y", low=20, high=80, centre=48, scale=9)),
    )
    predicted = y + rng.normal(0, 3, 500)
    expected = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    found = metrics_from(target.metric_sums((predicted[:, None] - 48) / 9, y), target.unit)
    assert found == pytest.approx({name: measure(y, predicted) for name, measure in expected.items()})


def test_intervals_cover_the_truth_about_as_often_as_they_say():
    from scipy.stats import norm

    rng, truth, covered = np.random.default_rng(0), {"accuracy": norm.cdf(1), "auroc": norm.cdf(2**0.5)}, []
    for _ in range(40):
        y = rng.integers(2, size=150)
        spans = intervals(class_sums((2 * y - 1 + rng.normal(size=150))[:, None], y))
        covered += [spans[name][0] <= value <= spans[name][1] for name, value in truth.items()]
        assert spans["accuracy"][1] - spans["accuracy"][0] < 0.16
    assert np.mean(covered) >= 0.87


def test_the_metrics_are_those_of_the_test_rows_which_choose_no_round(tmp_path, tables):
    result, pooled = helpers.run(tmp_path, tables, *QUICK, "report.subgroup=ward"), pd.concat(tables, ignore_index=True)
    tested = pooled[helpers.parts(result.card.plan, tables) == 2]
    assert result.summary["rows"]["scored"] == len(tested)
    right = np.sum(np.array(result.classes)[result.predict(tested).argmax(1)] == tested["outcome"])
    assert result.summary["metrics"]["accuracy"] * len(tested) == pytest.approx(right, abs=3)
    groups = result.summary["subgroups"]
    assert set(groups) == {"north", "south", "east"}
    sizes = [group["rows"] for group in groups.values() if group["rows"]]
    assert min(sizes) >= 5
    assert sum(sizes) <= len(tested) + 10


def test_weights_that_diverge_end_the_job_with_advice(tmp_path, tables):
    with pytest.raises(FedlensError, match=r"Site 'site-1'.*training\.learning_rate"):
        helpers.run(tmp_path, tables, *QUICK, "training.learning_rate=1e30")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("settings", [[], ["privacy.epsilon=20", "data.drop=patient_id"]])
def test_a_network_of_ones_own_trains_and_must_be_handed_to_load(tmp_path, tables, settings):
    from own_network import Small

    out = helpers.run(tmp_path, tables, *QUICK, *settings, network=OWN[0], code=OWN[1:])
    assert fedlens.load(out, Small()).explain(tables[0][:2]).values.shape[0] == 2
    assert "norm.weight" in safetensors.numpy.load_file(out / "weights.safetensors")
    with pytest.raises(FedlensError, match="hand it in"):
        fedlens.load(out)


def test_given_weights_must_fit(tmp_path, tables):
    first = helpers.run(tmp_path / "first", tables, *QUICK).folder
    helpers.same_model(
        first, helpers.run(tmp_path, tables, *QUICK, "training.rounds=0", start=first / "weights.safetensors").folder, 0
    )
    with pytest.raises(FedlensError, match="do not fit"):
        helpers.run(tmp_path, tables, *QUICK, "network.hidden=7", start=first / "weights.safetensors")


def test_a_regression_on_ten_sites_too_small_to_validate_is_stable(tmp_path):
    def rows(count, seed):
        table = helpers.patients(count, seed)
        return table.assign(outcome=2 * table["age"] + np.random.default_rng(seed).normal(0, 8, count))

    settings = [
        "data.target=outcome",
        "data.validation=0.02",
        *helpers.NO_AUDIT,
        "training.rounds=60",
        "network.hidden=128,128",
    ]
    result = helpers.run(tmp_path, [rows(20, 10 + site) for site in range(10)], *settings, "seed=1")
    assert any("enough validation rows" in note for note in result.summary["notes"])
    assert result.evaluate(rows(1000, 99)).metrics["r2"] > 0.92


def test_test_rows_less_their_subgroups_are_not_a_few_people(tmp_path, tables):
    rows = helpers.patients(90, 9)
    rows.loc[:1, "ward"] = "west"
    rows.to_csv(path := tmp_path / "test.csv", index=False)
    groups = helpers.run(tmp_path, tables, *QUICK, "report.subgroup=ward", test=path).summary["subgroups"]
    sizes = [group["rows"] for group in groups.values() if group["rows"]]
    assert len(sizes) == 3
    assert not 0 < len(rows) - sum(sizes) < 5, "the rest must not be a few people either"

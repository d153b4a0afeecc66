"""The default network on awkward columns and targets, and networks that users bring."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from scipy.special import expit
from sklearn.metrics import r2_score

import fedlens
import helpers
from fedlens.learning.networks import own_network
from fedlens.learning.optimisers import first_moments, server_step
from fedlens.methods import METHODS
from fedlens.tables.models.knots import find_knots
from fedlens.tables.models.schedule import TableTraining

BRIEF = ["data.target=outcome", *helpers.NO_AUDIT[2:], "network.hidden=32,32", "training.rounds=80"]


def thirds(rows):
    return [rows[start::3] for start in range(3)]


def test_the_servers_adam_is_torchs_on_pooled_gradients():
    ours, theirs = np.ones(5), torch.ones(5, dtype=torch.float64, requires_grad=True)
    moments, stock = first_moments("averaged_adam", ours), torch.optim.Adam([theirs], betas=(0.9, 0.99))
    for number, gradient in enumerate(np.random.default_rng(0).normal(size=(30, 5)), 1):
        theirs.grad, stock.param_groups[0]["lr"] = torch.tensor(gradient), 0.1 * min(number / 10, 1)
        stock.step()
        ours = ours + server_step("averaged_adam", 0.1, -0.15 * gradient, moments, number)
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


def test_knots_are_the_pooled_quantiles_of_a_heavy_tail_and_the_common_values_of_a_count(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"marker": rng.lognormal(3, 2.5, 6000), "visits": rng.poisson(0.8, 6000), "outcome": [0, 1] * 3000}
    )
    federation, agreement = helpers.agreed(tmp_path, thirds(rows.sort_values("marker")), validation=0, test=0)
    (marker, visits), knots = agreement.plan.columns.features, find_knots(federation, agreement=agreement, most=10)
    shares = [np.mean(marker.standardise(rows["marker"].to_numpy()) <= knot) for knot in knots[0]]
    np.testing.assert_allclose(shares, np.linspace(0, 1, 11), atol=0.051)
    np.testing.assert_allclose(np.array(knots[1]) * visits.scale + visits.centre, [0, 1, 2, visits.high], atol=1e-5)


def test_a_heavy_tail_needs_no_logarithm(tmp_path):
    rng = np.random.default_rng(0)
    z = rng.normal(size=4500)
    rows = pd.DataFrame({"marker": np.exp(3 + 2.5 * z), "outcome": (rng.random(4500) < expit(2 * z)) * 1})
    result, probes = helpers.run(tmp_path, thirds(rows), *BRIEF), np.array([-2.0, -1, 0, 1])
    predicted = result.predict(pd.DataFrame({"marker": np.exp(3 + 2.5 * probes)}))[:, 1]
    np.testing.assert_allclose(predicted, expit(2 * probes), atol=0.07)


@pytest.mark.parametrize("skewed", [False, True])
def test_a_target_that_is_never_negative_gets_no_negative_prediction_and_the_right_mean(tmp_path, skewed):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(23_000, 2)), columns=["a", "b"])
    mean = np.exp(5 + 0.8 * rows["a"]) if skewed else np.maximum(3 + 2 * rows["a"], 0)
    rows["outcome"] = mean * (rng.lognormal(-0.32, 0.8, len(rows)) if skewed else rng.uniform(0.7, 1.3, len(rows)))
    result = helpers.run(tmp_path, thirds(rows[:3000]), *BRIEF)
    predicted = result.predict(rows[3000:])
    assert min(predicted.min(), *result.predict(pd.DataFrame({"a": [-9.0, 9], "b": [9.0, -9]}))) >= 0
    assert result.predict(rows[:3000]).mean() == pytest.approx(rows["outcome"][:3000].mean(), rel=0.03)
    assert r2_score(mean[3000:], predicted) > 0.9


def test_the_schedule_follows_the_job_and_yields_to_settings():
    def schedule(private_rounds=None, **chosen):
        found = TableTraining(**chosen).resolved(private_rounds=private_rounds, people=5000, sites=4, validated=True)
        return found.server_optimiser, found.rounds, found.steps

    assert schedule() == ("averaged_adam", 1000, 1)
    assert schedule(rounds=7, steps=3) == ("averaged_adam", 7, 3)
    assert schedule(50) == ("momentum", 50, 2)
    assert schedule(optimiser="adam") == schedule(server_optimiser="momentum") == ("momentum", 150, 2)


@pytest.mark.parametrize(
    ("settings", "hidden"), [(["preset=paper", "training.rounds=1"], (128, 128)), (["network.hidden=none"], ())]
)
def test_the_preset_and_no_hidden_layer_give_a_plain_perceptron(tmp_path, settings, hidden):
    given = ["data.target=outcome", *helpers.NO_AUDIT[2:], "training.rounds=5", *settings]
    shape = helpers.run(tmp_path, [helpers.patients(600)], *given).card.model.architecture
    assert (shape.kind, shape.hidden) == ("mlp", hidden)


def test_a_network_of_ones_own_keeps_its_frozen_weights_and_never_sends_them(tmp_path):
    from own_network import Pretrained

    transport = helpers.Recorder(
        helpers.configs_for(tmp_path, [helpers.patients(400, seed) for seed in range(2)]), network=Pretrained()
    )
    settings = ["data.target=outcome", *helpers.NO_AUDIT, "training.rounds=40"]
    summary = helpers.run_over(transport, METHODS["fedshap_fcm"], settings, tmp_path / "out", network=Pretrained())
    weights = fedlens.load(tmp_path / "out", Pretrained()).card.model.weights
    np.testing.assert_array_equal(weights["body.0.weight"], 3 * np.eye(6))
    np.testing.assert_array_equal(weights["body.1.running_var"], np.ones(6))
    assert (b"last.weight" in transport.raw, b"body." in transport.raw) == (True, False)
    assert summary["metrics"]["auroc"] > 0.85


def test_a_network_that_takes_arguments_is_copied_and_one_logit_serves_two_classes():
    given = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 1).bfloat16(), torch.nn.LazyBatchNorm1d())
    network, x = own_network(given, (1, 2, 2), 2), torch.rand(3, 1, 2, 2)
    torch.testing.assert_close(network(x).softmax(1)[:, 1], given(x).sigmoid()[:, 0])


def test_starting_weights_may_be_bfloat16(patients, tmp_path):
    result, rows = patients
    weights = safetensors.torch.load_file(result.folder / "weights.safetensors")
    halved = {name: value.bfloat16() if value.is_floating_point() else value for name, value in weights.items()}
    safetensors.torch.save_file(halved, path := tmp_path / "half.safetensors")
    tables, settings = [result.folder.with_name(f"site-{site}.csv") for site in (1, 2)], helpers.NO_AUDIT[2:]
    again = helpers.run(tmp_path, tables, "data.target=outcome", "training.rounds=0", *settings, start=path)
    np.testing.assert_allclose(again.predict(rows), result.predict(rows), atol=0.02)


def test_weights_that_were_loaded_after_a_network_was_made_are_kept():
    from own_network import Small

    given = Small()
    given.last.requires_grad_(False).weight.fill_(0.125)
    last = own_network(given, (3,), 1).last.weight
    assert (last.unique().tolist(), last.requires_grad) == ([0.125], False)

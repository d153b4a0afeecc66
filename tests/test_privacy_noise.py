"""Differential privacy: the accounting, the noise, the clipping, and an audit of them together."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import helpers
from fedlens.errors import FedlensError, SiteFailure
from fedlens.learning.clipping import clipped_gradient_sum
from fedlens.learning.fedavg import BY_ROWS
from fedlens.learning.local_training import LocalTraining
from fedlens.learning.networks import MLP
from fedlens.privacy.budget import published_noise
from fedlens.privacy.ledger import Ledger
from fedlens.privacy.noise import affordable_cost, epsilon_of, gaussian, with_noise
from fedlens.privacy.policy import Promise
from fedlens.tables.background.pooled import Question, audit_sums
from fedlens.tables.background.sketch import sketch_sums
from fedlens.tables.columns.blurred import row_counts
from fedlens.tables.models.private_training import linear_start, private_gradient
from fedlens.tables.models.shap_weighting import BY_IMPORTANCE, ShapWeighted, site_importance
from fedlens.tables.models.training import weight_update

PRIVATE = ["data.target=outcome", *helpers.QUICK]


@pytest.mark.parametrize(
    ("epsilon", "published", "exact"), [(2, 17.670, 14.098), (5, 7.458, 6.306), (10, 4.028, 3.535), (20, 2.295, 2.051)]
)
def test_table_4s_noise_and_the_exact_one(epsilon, published, exact):
    assert published_noise(epsilon, 1e-5, 50) == pytest.approx(published, abs=0.003)
    assert math.sqrt(50 / affordable_cost(epsilon, 1e-5)) == pytest.approx(exact, abs=0.002)


def test_epsilon_agrees_with_opacus():
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [(9.0, 1.0, 30), (4.0, 1.0, 2)]
    with np.errstate(divide="ignore"):
        assert epsilon_of(30 / 81 + 2 / 16, 1e-5) == pytest.approx(accountant.get_epsilon(1e-5), abs=0.02)


def test_the_noise_is_gaussian_and_no_seed_repeats_it():
    noise = gaussian((400_000,), 3.0)
    assert (noise.mean(), noise.std(), stats.kurtosis(noise)) == pytest.approx((0, 3, 0), abs=0.05)
    assert stats.kstest(noise / 3, "norm").statistic < 0.005
    assert not np.isin(gaussian((100,), 3.0), noise).any()


@pytest.mark.parametrize("deviation", [0.003, 1.0, 37.5])
def test_a_noised_value_lies_on_a_grid_that_does_not_depend_on_the_value(deviation):
    def finest_step(value):
        return np.diff(np.unique(with_noise(np.full(50_000, value), deviation))).min()

    step = finest_step(0.0)
    assert deviation / 2048 < step <= deviation / 1024
    for value in (1.0, 1 / 3, 1e4 + 0.1):
        assert finest_step(value) == step
        assert not np.any(with_noise(np.full(1000, value), deviation) % step)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_clipping_agrees_with_opacus(own, layers):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    ours = plain if own else MLP(5, (8,), 3)
    ours.load_state_dict(dict(zip(ours.state_dict(), plain.state_dict().values(), strict=True)))
    x, y, loss = torch.randn(40, 5) * 2, torch.randint(3, (40,)), torch.nn.CrossEntropyLoss(reduction="none")
    sums = clipped_gradient_sum(ours.eval(), loss, x, y, torch.ones(40), 2.0, list(ours.state_dict())[: 2 * layers])
    plain[2].requires_grad_(layers == 2)
    theirs = GradSampleModule(plain.train(), loss_reduction="sum")
    optimiser = DPOptimizer(
        torch.optim.SGD(theirs.parameters()),
        noise_multiplier=0,
        max_grad_norm=2.0,
        expected_batch_size=40,
        loss_reduction="sum",
    )
    loss(theirs(x), y).sum().backward()
    optimiser.clip_and_accumulate()
    for found, parameter in zip(sums.values(), optimiser.params, strict=True):
        np.testing.assert_allclose(found, parameter.summed_grad, atol=1e-4)


def audited_epsilon(first, second):
    """A lower bound on ε, at 99.9% confidence, from telling two samples apart at the midpoint of their means."""
    middle, count = (first.mean() + second.mean()) / 2, len(first)
    false, true = (int(np.sum((sample - middle) * (second.mean() - first.mean()) > 0)) for sample in (first, second))
    return math.log(
        max(stats.beta.ppf(0.0005, true, count - true + 1) - 1e-5, 1e-9)
        / stats.beta.ppf(0.9995, false + 1, count - false)
    )


@pytest.mark.parametrize("noised", [True, False])
def test_an_audit_of_neighbouring_tables_stays_within_epsilon_and_fails_without_noise(tmp_path, monkeypatch, noised):
    rows = helpers.patients(40)
    _, agreement = helpers.agreed(tmp_path, [rows], validation=0, test=0)
    canary = rows[:1].assign(patient_id="canary", age=140, dose=60.0, pulse=10.0, outcome="ill")
    model = helpers.network(agreement.plan.columns.inputs, hidden=())
    trained = list(model.weights)
    call = private_gradient(plan=agreement.plan, model=model, trained=trained, clip=0.1, rate=1.0, reference=None)
    monkeypatch.setattr(Ledger, "charge", lambda *_: (0.0, False))  # one release is audited, many times over

    def releases(name, table, count):
        federation = helpers.federation_of(
            tmp_path / name, [table], Promise(epsilon=1, unit="record"), noise=affordable_cost(1, 1e-5) ** -0.5
        )
        means = (federation.average(call)[BY_ROWS] for _ in range(count))
        return np.array([np.concatenate([value.ravel() for value in mean.values()]) for mean in means])

    neighbours = {"without": rows, "with": pd.concat([rows, canary])}
    with monkeypatch.context() as silent:
        silent.setattr("fedlens.privacy.mechanisms.with_noise", lambda value, _deviation: value)
        direction = np.diff([releases(f"exact {name}", table, 1)[0] for name, table in neighbours.items()], axis=0)[0]
        if noised:
            silent.undo()
        found = audited_epsilon(*(releases(name, table, 300) @ direction for name, table in neighbours.items()))
    assert np.linalg.norm(direction) == pytest.approx(0.1, rel=1e-3), (
        "the canary moves the sum by the whole sensitivity"
    )
    assert (found <= 1) == noised


def test_a_private_step_has_no_draws_that_the_server_could_repeat(tmp_path):
    rows = helpers.patients(60)
    plan = helpers.agreed(tmp_path, [rows])[1].plan
    federation = helpers.federation_of(tmp_path, [rows], Promise(epsilon=1, unit="record"), noise=9)
    federation.sum(sketch_sums(plan=plan, slopes=np.ones((4, plan.columns.inputs)), count=16, seed=0))
    agent, (message, _) = federation.transport.agents["site-1"], federation.transport.received[-1]
    first = agent._site.rng.random()
    agent.prepare(message)
    assert agent._site.rng.random() != first


def test_a_step_without_a_mechanism_is_refused(tmp_path):
    rows = helpers.patients(60)
    plan = helpers.agreed(tmp_path, [rows])[1].plan
    with pytest.raises(SiteFailure, match="no privacy mechanism"):
        helpers.federation_of(tmp_path, [rows], Promise(epsilon=1, unit="record"), noise=50).sum(row_counts(plan=plan))


def test_an_audit_that_is_not_clipped_is_refused(tmp_path):
    rows = helpers.patients(60)
    card = helpers.run(tmp_path, [rows], *PRIVATE, "training.rounds=1", "background.audit=false").card
    question = Question(probes=np.zeros((4, card.plan.columns.inputs), np.float32), output="probability", seed="")
    federation = helpers.federation_of(tmp_path, [rows], Promise(epsilon=1, unit="record"), noise=50)
    with pytest.raises(SiteFailure, match="no privacy mechanism"):
        federation.sum(audit_sums(plan=card.plan, model=card.model, question=question))


@pytest.mark.parametrize("settings", [[], ["privacy.audit=0.2"], ["data.group=patient_id", "data.ranges.age=20,90"]])
def test_the_ledger_covers_every_release_and_adds_up_to_the_reported_epsilon(tmp_path, settings):
    tables = [helpers.patients(2500, seed) for seed in range(2)]
    result = helpers.run(tmp_path, tables, *PRIVATE, "privacy.epsilon=3", "training.rounds=25", *settings)
    state, privacy = tmp_path / "out.run/sites/site-1", result.summary["privacy"]
    assert 2.9 < Ledger(state / "ledger.jsonl").spent("default", privacy["delta"]) <= 3 + 1e-6
    log = map(json.loads, (state / "disclosures.jsonl").read_text().splitlines())
    assert {entry["step"] for entry in log if "noise" not in entry} == {"column_names"}
    assert privacy["unit"] == ("person" if "data.group=patient_id" in settings else "record")
    assert ("audit_sums" in privacy["released"]) == ("privacy.audit=0.2" in settings)
    assert result.evaluate(helpers.patients(1000, 9)).metrics["auroc"] > 0.88


def test_a_budget_outlasts_jobs_and_the_seed_repeats_no_noise(tmp_path):
    tables, policy = [helpers.patients(800, seed) for seed in range(2)], ["budget.epsilon=6.5"]
    digests = [
        helpers.run(tmp_path, tables, *PRIVATE, "privacy.epsilon=4", policy=policy).summary["files"] for _ in range(2)
    ]
    assert digests[0]["weights.safetensors"] != digests[1]["weights.safetensors"]
    with pytest.raises(FedlensError, match="too little privacy budget"):
        helpers.run(tmp_path, tables, *PRIVATE, "privacy.epsilon=4", policy=policy)


def test_the_papers_preset_releases_clipped_updates_alone_with_its_noise(tmp_path):
    helpers.patients(50, 7).to_csv(tmp_path / "public.csv", index=False)
    tables, quick = (
        [helpers.patients(60, seed) for seed in range(2)],
        ["training.steps=2", "data.drop=patient_id", *PRIVATE],
    )
    result = helpers.run(tmp_path, tables, "preset=paper", *quick, job="fedxai_dp", public=tmp_path / "public.csv")
    assert set(result.summary["privacy"]["released"]) == {"column_names", "clipped_update"}
    last = json.loads((tmp_path / "out.run/sites/site-1/disclosures.jsonl").read_text().splitlines()[-1])
    assert last["noise"] == pytest.approx(3 * published_noise(2, 1e-5, 4))


def test_shap_weighting_follows_its_formula(tmp_path, monkeypatch):
    tables = [helpers.patients(count, count)[["age", "pulse", "outcome"]] for count in (60, 180)]
    federation, agreement = helpers.agreed(tmp_path, tables, blur=0, validation=0, test=0)
    sizes, importances, changes = np.array([60, 180]), np.array([[0.4, 0.1], [0.1, 0.3]]), iter([1.0, 5.0])
    queue, model = iter(importances), helpers.network(2, hidden=(3,))
    monkeypatch.setattr("fedlens.tables.models.shap_weighting.site_importance", lambda *_: next(queue))

    def change(_network, weights):
        size = next(changes)
        return {name: np.full(value.shape, size) for name, value in weights.items()}

    monkeypatch.setattr("fedlens.learning.updates.change_since", change)
    means = federation.average(
        weight_update(plan=agreement.plan, model=model, local=LocalTraining(), reference=np.zeros((1, 2)))
    )
    found, by_rows = ShapWeighted(0.5).change(means, 1), sizes / sizes.sum()
    for name, phi in {"layers.0.weight": importances.T, "layers.1.bias": importances.sum(1)[None]}.items():
        expected = (0.5 * by_rows + 0.5 * sizes * phi / (sizes * phi).sum(1, keepdims=True)) @ [1, 5]
        np.testing.assert_allclose(np.atleast_2d(found[name])[0], expected, rtol=1e-5)
    assert BY_IMPORTANCE in means
    np.testing.assert_allclose(ShapWeighted(0).change(means, 1)["layers.0.weight"], 4)


def test_importances_of_a_sites_own_rows_are_blurred_by_one_rows_part(patients):
    predictor, rng = patients[0].predictor, np.random.default_rng(0)
    row, reference = (predictor.schema.random_rows(1, rng) for _ in range(2))
    drawn = np.array([site_importance(predictor, row.repeat(10, axis=0), reference, rng).max() for _ in range(100)])
    assert drawn.std() / drawn.mean() == pytest.approx(1 / 10, rel=0.3)


def test_a_model_that_ignores_its_inputs_gives_uniform_importances(patients):
    silent = replace(patients[0].predictor, network=lambda x: torch.zeros(len(x), 1))
    rows = np.random.default_rng(0).normal(size=(5, silent.schema.inputs)).astype(np.float32)
    np.testing.assert_allclose(site_importance(silent, rows, rows, np.random.default_rng(0)), 1 / 5)


@pytest.mark.parametrize(("hidden", "outputs"), [((128, 64, 32), 1), ((5, 9), 3), ((2,), 4)])
@pytest.mark.parametrize("bias", [0.0, 1.0])
def test_private_training_starts_from_a_linear_model(hidden, outputs, bias):
    network = linear_start(helpers.network(7, outputs=outputs, hidden=hidden), 0, bias=bias).network(None)
    one, other = torch.randn(2, 20, 7, generator=torch.Generator().manual_seed(0))
    assert network(one).abs().max() > 0.01
    torch.testing.assert_close(network(one - 3 * other), network(one) - 3 * network(other))


@pytest.mark.parametrize(
    ("epsilon", "hidden", "all_layers"), [(0.5, "8,8", False), (50, "8,8", True), (0.5, "8,1", True)]
)
def test_loud_noise_trains_only_the_first_layer(tmp_path, epsilon, hidden, all_layers):
    helpers.patients(200, 9).to_csv(public := tmp_path / "public.csv", index=False)
    settings = ["data.target=outcome", *helpers.NO_AUDIT, f"privacy.epsilon={epsilon}", f"network.hidden={hidden}"]
    result = helpers.run(tmp_path, [helpers.patients(300, seed) for seed in range(2)], *settings, public=public)
    weights = result.card.model.weights
    assert np.ptp(weights["layers.0.bias"]) > 0
    assert weights["layers.1.bias"].any() == all_layers


@pytest.mark.parametrize(("rows", "epsilon", "warned"), [(300, 0.5, True), (3000, 20, False)])
def test_metrics_that_the_noise_has_drowned_are_warned_of(tmp_path, monkeypatch, rows, epsilon, warned):
    rng = np.random.default_rng(0)
    monkeypatch.setattr("fedlens.privacy.noise.gaussian", lambda shape, deviation: rng.normal(0, deviation, shape))
    helpers.patients(200, 9).to_csv(public := tmp_path / "public.csv", index=False)
    settings = ["data.target=outcome", f"privacy.epsilon={epsilon}", *helpers.NO_AUDIT]
    result = helpers.run(tmp_path, [helpers.patients(rows, seed) for seed in range(2)], *settings, public=public)
    assert any("metrics say little" in warning for warning in result.summary["warnings"]) == warned

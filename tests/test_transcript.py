"""What a curious server can read from a transcript: each test tries one way to get at a single person."""

import json
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import cases
import fedlens
import helpers
from fedlens.arrays import unpack
from fedlens.data import TEST, TRAIN, VALIDATION, Plan
from fedlens.data.score_sums import bins_of
from fedlens.errors import FedlensError, SitesLost
from fedlens.federation.steps import STEPS
from fedlens.federation.transcript import Transcript
from fedlens.methods import METHODS
from fedlens.tables.evidence.outcomes import Groups, Scored
from fedlens.tables.evidence.scores import held_out_scores
from fedlens.tables.models.network import Network


@dataclass
class Exchange:
    stage: str
    step: str
    asked: dict
    seen: dict


def read(folder):
    entries = map(json.loads, (folder / "index.jsonl").read_text().splitlines())
    return [
        Exchange(entry["stage"], entry["step"], unpack(path.with_suffix(".question").read_bytes()), dict(np.load(path)))
        for entry in entries
        if (path := folder / entry["file"])
    ]


class EnoughError(BaseException):
    pass


def transcript_of(
    folder, tables, *settings, job="fedshap_fcm", until=None, before=lambda sites, message: None, **inputs
):
    """Run a job at sites that ask for three, `until` a stage, and return what its server saw."""

    def watch(sites, message):
        before(sites, message)
        if until and message.get("stage") == until:
            raise EnoughError

    transport = helpers.Recorder(helpers.configs_for(folder, tables, min_sites=3), watch)
    with suppress(EnoughError):
        helpers.run_over(
            transport, METHODS[job], settings, folder / "out", transcript=Transcript(folder / "seen"), **inputs
        )
    return read(folder / "seen")


def numbers(exchanges, *, but=()):
    arrays = [value for one in exchanges for name, value in one.seen.items() if (one.step, name) not in but]
    return np.concatenate([value.ravel() for value in arrays if value.dtype.kind == "f"])


def encoded(plan, tables, part):
    table = plan.columns.table(pd.concat(tables, ignore_index=True))
    chosen = helpers.parts(plan, tables) == part
    return plan.columns.encode(table)[chosen], plan.columns.target.values(table)[chosen], np.flatnonzero(chosen)


def last_plan(exchanges):
    return Plan(**[one.asked["plan"] for one in exchanges if "plan" in one.asked][-1])


def salaries(count=1000):
    return [
        helpers.patients(count, seed)
        .drop(columns="outcome")
        .assign(salary=np.random.default_rng(seed).normal(50_000, 9000, count).round(2))
        for seed in range(3)
    ]


def test_the_command_writes_every_exchange_and_mixes_no_two_runs(tmp_path):
    words = ["run", "fedshap_fcm", "--in-process", *helpers.as_flags(helpers.NO_AUDIT), "--out", tmp_path / "out"]
    helpers.cli(*words, "--transcript", tmp_path / "seen")
    exchanges, released = read(tmp_path / "seen"), fedlens.load(tmp_path / "out").summary["privacy"]["released"]
    assert pd.Series([one.step for one in exchanges]).value_counts().to_dict() == {
        step: release["times"] for step, release in released.items()
    }
    assert len(list(tmp_path.glob("seen/*-training-weight_update-round-3.npz"))) == 1
    assert "diagnosis" in exchanges[0].seen["site-1/names"]
    with pytest.raises(FedlensError, match="already holds a transcript"):
        helpers.cli(*words[:-1], tmp_path / "other", "--transcript", tmp_path / "seen")
    with pytest.raises(FedlensError, match="apart from --out"):
        helpers.cli(*words, "--overwrite", "--transcript", tmp_path / "out/seen")
    helpers.cli(*words, "--overwrite", "--transcript", tmp_path / "seen", "--set", "federation.secure=false")
    assert len(list(tmp_path.glob("seen/*.npz"))) == len(unmasked := read(tmp_path / "seen"))
    assert {"rows", "site-1/rows", "site-2/rows"} <= next(
        one for one in unmasked if one.step == "importance_sums"
    ).seen.keys()


@pytest.mark.parametrize("job", sorted(set(cases.JOBS) - {"fedxai_dp"}))
def test_no_total_but_a_vote_counts_one_to_four(prepared, tmp_path, job):
    case = prepared(job)
    exchanges = transcript_of(tmp_path, case.files, *case.settings, job=job, **case.inputs)
    declared = [(step, name, cells) for step in STEPS for name, cells in getattr(STEPS[step], "cells", {}).items()]
    votes = {(step, name) for step, name, cells in declared if type(cells).__name__ == "Votes"}
    assert np.isin(numbers(exchanges, but=votes), (1, 2, 3, 4)).sum() <= 1  # one may be so by chance
    assert cases.secrets_under(tmp_path / "seen") == {}


def test_the_salary_of_the_only_person_in_a_category_or_without_a_value_is_in_no_total(tmp_path):
    tables = salaries()
    tables[0].loc[3, "ward"], tables[1].loc[8, "pulse"] = "west", np.nan
    exchanges = transcript_of(tmp_path, tables, "data.target=salary", until="training")
    plan = last_plan(exchanges)
    assert {3, 1008} <= set(encoded(plan, tables, TRAIN)[2])
    secrets = plan.columns.target.numeric.standardise(np.array([tables[0]["salary"][3], tables[1]["salary"][8]]))
    assert np.abs(numbers(exchanges)[:, None] - secrets).min() > 1e-5


def test_everyone_less_the_subgroups_gives_no_salary(tmp_path):
    misses = []
    for seed in range(4):
        tables, settings = salaries(500), ["data.target=salary", "report.subgroup=ward", f"seed={seed}", *helpers.QUICK]
        for row in range(3, 100):  # until the one person outside the wards is a test row
            tables[0].loc[row - 1 : row, "ward"] = ["north", "west"]
            if row == 3:
                holdout = last_plan(
                    transcript_of(tmp_path / f"{seed}-plan", tables, *settings, until="training")
                ).holdout
            if holdout.parts(fedlens.reading.Table(tables[0]), "site-1")[row] == TEST:
                break
        exchanges = transcript_of(tmp_path / str(seed), tables, *settings, until="sketch")
        sums = next(one for one in exchanges if one.step == "held_out_scores").seen["products"].reshape(4, -1)
        salary = last_plan(exchanges).columns.target.numeric.standardise(tables[0]["salary"][row])
        misses.append((sums[0] - sums[1:].sum(axis=0))[1] - salary)
    assert np.sqrt(np.mean(np.square(misses))) > 1, "the guess must be worse than the mean salary"


def first_layer_gradients(model, x, y, column):
    """Return, for each row, the direction in which it moves the first layer's weights for the input `column`."""
    network, directions = model.network(None), []
    for row, label in zip(torch.tensor(x), y, strict=True):
        (gradient,) = torch.autograd.grad(network(row[None]).sum() * (2 * label - 1), network.layers[0].weight)
        directions.append(torch.nn.functional.normalize(gradient[:, column], dim=0).numpy())
    return np.array(directions)


@pytest.mark.parametrize("optimiser", [[], ["training.optimiser=adam", "training.learning_rate=0.002"]])
@pytest.mark.parametrize(("usual", "rare"), [("north", "west"), (0, 1)])
def test_weight_updates_show_no_row_of_a_rare_category(tmp_path, optimiser, usual, rare):
    tables = [helpers.patients(3000, seed).assign(ward=usual) for seed in range(3)]
    for table in tables:
        table.loc[100:109, "ward"] = rare
    settings = ["data.target=outcome", "training.rounds=25", "training.weight_decay=0", *optimiser]
    updates = [one for one in transcript_of(tmp_path, tables, *settings, until="scores") if one.step == "weight_update"]
    plan = last_plan(updates)
    (x, y, _), column = encoded(plan, tables, TRAIN), plan.columns.blocks[plan.columns.names.index("ward")][1].stop - 1
    trained = x[x[:, column] >= 1], y[x[:, column] >= 1]
    others = plan.columns.table(helpers.patients(len(trained[1]), 77).assign(ward=rare))
    strangers = plan.columns.encode(others), plan.columns.target.values(others)

    def agreement(update, rows):
        """Which units a row switches on pins the row down, and the signs give its label."""
        signs = np.sign(first_layer_gradients(Network(**update.asked["model"]), *rows, column))
        change = update.seen["rows*layers.0.weight"][:, column]
        return np.max(np.sum(signs == np.sign(change), axis=1, where=signs != 0) / np.count_nonzero(signs, 1))

    # In the first round the last layer is zero. People of one category resemble each other, trained on or not.
    own, chance = ([agreement(update, rows) for update in updates[1:]] for rows in (trained, strangers))
    assert len(trained[1]) > 20
    assert (max(own) < 0.85, np.mean(own) < np.mean(chance) + 0.02) == (True, True)


def test_weight_updates_show_no_row_with_a_rare_outcome(tmp_path):
    rng = np.random.default_rng(0)
    tables = [pd.DataFrame(rng.normal(size=(3000, 20))).add_prefix("lab").assign(outcome="no") for _ in range(3)]
    for table in tables:
        table.loc[:8, "outcome"] = "yes"
    settings = ["data.target=outcome", "training.rounds=35", "training.patience=null"]
    updates = [one for one in transcript_of(tmp_path, tables, *settings, until="scores") if one.step == "weight_update"]
    x, misses = encoded(last_plan(updates), tables, TRAIN)[0], []
    for update in updates:  # a row that makes up most of a gradient is its weights' change over its biases'
        weights, biases = (update.seen[f"rows*layers.0.{kind}"] for kind in ("weight", "bias"))
        units = np.linalg.svd(weights)[0][:, 0]
        if weights.any():
            guess = (units @ weights / (units @ biases))[: x.shape[1]]  # the ramps come after the inputs
            misses.append(np.sqrt(np.square(x - guess).mean(axis=1)).min())
    assert min(misses) > 0.35, "in standard deviations; any guess is about 0.6 from some row"


def test_a_sum_that_one_person_dominates_does_not_give_their_value(tmp_path):
    rows, misses = helpers.patients(900).assign(outcome=np.append(np.linspace(2000, 9000, 40), np.zeros(860))), []
    plan = helpers.agreed(tmp_path, [rows])[1].plan
    plan = plan.model_copy(update={"holdout": plan.holdout.model_copy(update={"validation": 0.0, "test": 1.0})})
    federation = helpers.federation_of(tmp_path, [rows[:200].assign(outcome=np.append(6000.0, np.zeros(199)))])
    model = helpers.network(plan.columns.inputs, hidden=())
    for _ in range(20):
        sums = federation.sum(
            held_out_scores(scored=Scored(plan=plan, model=model, part=TEST), groups=Groups(), edges=None)
        )["products"][0]
        zero, theirs = plan.columns.target.numeric.standardise(np.array([0.0, 6000.0]))
        misses += [(sums[1] - 199 * zero) / theirs - 1, (sums[2] + sums[3] - 199 * zero**2) / theirs**2 - 1]
    assert np.sqrt(np.mean(np.square(misses))) > 0.6


def test_a_count_that_comes_in_every_round_does_not_average_out(tmp_path):
    rows, misses = helpers.patients(400), []
    plan = helpers.agreed(tmp_path, [rows])[1].plan
    ill = encoded(plan, [rows], VALIDATION)[1].sum()
    for job in range(8):
        federation = helpers.federation_of(tmp_path / str(job), [rows])
        federation.begin("test", "default", job)
        models = (helpers.network(plan.columns.inputs, seed, hidden=()) for seed in range(60))
        calls = (
            held_out_scores(scored=Scored(plan=plan, model=model, part=VALIDATION), groups=Groups(), edges=None)
            for model in models
        )
        misses.append(np.mean([federation.sum(call)["above"][0, 1, 0] for call in calls]) - ill)
    assert np.std(misses) > 0.4


def test_a_category_that_too_few_training_people_have_gets_no_input(tmp_path):
    tables = [helpers.patients(300, seed) for seed in range(3)]
    tables[0].loc[:11, "ward"] = "west"
    tables[0].loc[:8, "outcome"] = None
    exchanges = transcript_of(tmp_path, tables, "data.target=outcome", until="training")
    assert "west" in next(one for one in exchanges if one.step == "common_labels").seen["site-1/ward"]
    assert "west" not in last_plan(exchanges).columns.model_dump_json()


def test_hardly_a_test_row_is_alone_between_two_scores(tmp_path):
    tables = [helpers.patients(1000, seed) for seed in range(3)]
    exchanges = transcript_of(tmp_path, tables, "data.target=outcome", "training.rounds=10", until="sketch")
    scored = [one for one in exchanges if (one.stage, one.step) == ("scores", "held_out_scores")]
    assert np.sum(numbers(scored) == 1) == 0
    plan = last_plan(exchanges)
    x, y, _ = encoded(plan, tables, TEST)
    bins = bins_of(Network(**scored[0].asked["scored"]["model"]).predictor(plan.columns).margin(x)[:, 0])
    for label in (0, 1):
        edges = np.unique(np.concatenate([one.asked["edges"][0, label] for one in scored[1:]]))
        assert np.sum(np.bincount(edges.searchsorted(bins[y == label], "right")) == 1) < 0.05 * np.sum(y == label)


def survey(count, seed):
    rng = np.random.default_rng(seed)
    answers = pd.DataFrame({f"q{number}": rng.choice(list("abc"), count, p=[0.6, 0.3, 0.1]) for number in range(8)})
    return answers.assign(outcome=np.where((answers["q0"] == "a") ^ (rng.random(count) < 0.2), "ill", "well"))


def test_the_copy_check_confirms_no_row(tmp_path):
    tables = [survey(500, seed) for seed in range(3)]
    settings = ["data.target=outcome", *helpers.NO_AUDIT, "background.size=50", "background.max_size=50"]
    check = next(one for one in transcript_of(tmp_path, tables, *settings) if one.step == "copy_counts")
    schema, rows = Plan(**check.asked["plan"]).columns, pd.concat(tables).drop(columns="outcome").value_counts()
    people = rows.reindex(pd.MultiIndex.from_frame(schema.decode(check.asked["points"])), fill_value=0).to_numpy()
    assert np.sum(people == 1) > 5
    for answer in check.seen.values():
        assert np.mean(people[np.round(answer) == 1] == 1) < 0.7
    published = pd.MultiIndex.from_frame(fedlens.load(tmp_path / "out").background[schema.names])
    assert not rows.reindex(published, fill_value=0).between(1, 4).any()


def test_a_lost_sites_categories_do_not_follow_from_two_totals(tmp_path):
    tables, updates = [helpers.patients(600, seed) for seed in range(4)], []

    def lose(sites, message):
        updates.extend([message] * (message.get("step") == "resampled_update"))
        if len(updates) > 1 and "site-4" in sites:
            raise SitesLost(["site-4"], "gone")

    settings = [*cases.SETTINGS["fraud_fedavg"], "resampling.ratios=0", "federation.min_sites=3"]
    exchanges = transcript_of(tmp_path, tables, *settings, job="fraud_fedavg", before=lose, until="sketch")
    plan = last_plan(exchanges)
    lost = encoded(plan, tables[3:], TRAIN)[0][:, plan.columns.blocks[plan.columns.names.index("ward")][1]].sum(axis=0)
    before = numbers([one for one in exchanges if one.stage in ("columns", "checks")])
    after = numbers([one for one in exchanges if one.stage == "distributions"])
    differences = np.subtract.outer(before[before > 100], after[after > 100])
    assert not any(np.any(differences == count) for count in lost)


def test_the_threshold_is_not_summed_again_without_a_lost_site(tmp_path):
    def lose(sites, message):
        if message.get("stage") == "threshold" and message["arguments"]["edges"] is not None and "site-4" in sites:
            raise SitesLost(["site-4"], "gone")

    tables = [helpers.patients(600, seed) for seed in range(4)]
    settings = [*cases.SETTINGS["fedshap_fcm"], "threshold.sensitivity=0.8", "federation.min_sites=3"]
    with pytest.raises(SitesLost):
        transcript_of(tmp_path, tables, *settings, before=lose, until="sketch")


def test_a_small_class_of_images_is_in_no_total_and_the_background_does_not_tell_its_members(tmp_path):
    digits, areas = load_digits(), []
    images, common = (digits.images * 255 / 16).round().astype(np.uint8), np.flatnonzero(digits.target < 9)[:900]
    settings = [
        *cases.SETTINGS["fedshap_gan"],
        "training.rounds=1",
        "background.method=moments",
        "background.size=2000",
    ]
    for seed in range(3):
        (folder := tmp_path / str(seed)).mkdir()
        members, others = np.split(np.random.default_rng(seed).permutation(np.flatnonzero(digits.target == 9)), [10])
        for site in range(3):
            own = np.append(common[site::3], members[: 10 * (site == 0)])
            np.savez(folder / f"{site}.npz", x=images[own], y=digits.target[own])
        files = [folder / f"{site}.npz" for site in range(3)]
        exchanges = transcript_of(folder, files, *settings, "data.validation=0", "data.test=0", job="fedshap_gan")
        pixels = [value for one in exchanges for value in one.seen.values() if value.shape[-3:] == (8, 8, 1)]
        pixels = np.concatenate([value.reshape(-1, 64) for value in pixels])
        assert np.abs(pixels - images[members].reshape(10, 64).sum(axis=0) / 255).max(axis=1).min() > 3
        products = next(one for one in exchanges if one.stage == "moments").seen["products"]
        assert products.size < 0.05 * images[common].size, "far fewer equations than unknown pixels"
        background = fedlens.load(folder / "out").background.reshape(-1, 64).astype(float)
        candidates = images[np.append(members, others)].reshape(-1, 1, 64)
        areas.append(
            roc_auc_score(np.arange(len(candidates)) < 10, -np.linalg.norm(candidates - background, axis=2).min(1))
        )
    assert np.mean(areas) < 0.65

"""Named stages: what a setting can and cannot move, and what a resumed job does again."""

import os
import time
from contextlib import closing, suppress

import numpy as np
import pytest

import cases
import fedlens
import helpers
from fedlens.arrays import fingerprint, pack, seeded
from fedlens.data.site_rows import Source
from fedlens.errors import FedlensError
from fedlens.federation.journal import JOB, Journal
from fedlens.federation.stages import stage
from fedlens.files import digest
from fedlens.methods import METHODS
from fedlens.privacy.mechanisms import Gaussian
from fedlens.reading.settings import Reading
from fedlens.tables.columns.header import column_names
from fedlens.tables.models.network import NetworkPredictor

AFTER_TRAINING = {
    "fedshap_fcm": ["report.subgroup=ward", "explain.importance_rows=30", "background.size=6", "background.method=fcm"],
    "fedshap_linear": ["report.subgroup=ward", "background.size=6"],
    "fedshap_trees": ["report.subgroup=ward", "background.size=6"],
    "validate_model": ["report.subgroup=ward,smoker", "background.size=6", "threshold.sensitivity=0.9"],
    "fedxai_dp": ["explain.evaluations=500", "background.size=6", "background.method=sketch"],
    "fraud_fedavg": ["report.subgroup=ward", "lime.samples=200", "threshold.cost=5", "background.frequencies=64"],
    "fedshap_gan": ["explain.samples=32", "background.size=60", "background.method=moments", "gan.rounds=1"],
    "ears_xtsk": ["federation.timeout=77"],  # it has no settings for its report or its explanations
}


class KilledError(BaseException):
    pass


def die_at(*prefixes):
    def before(_sites, message):
        if message.get("step", "").startswith(prefixes):
            raise KilledError

    return before


def attempt(case, folder, *settings, before=lambda _sites, _message: None, resume=False):
    """Run the job with its journal in `folder`, and return the steps that the sites were asked for."""
    transport = helpers.Recorder(helpers.configs_for(folder, case.files), before)
    with suppress(KilledError), closing(Journal(folder / "journal", "resume" if resume else "either")) as journal:
        helpers.run_over(
            transport, METHODS[case.job], [*case.settings, *settings], folder / "out", journal, **case.inputs
        )
    return [message for message, _ in transport.received if message["op"] == "step"]


def weights(folder):
    return (folder / "out" / "weights.safetensors").read_bytes()


@pytest.fixture(params=cases.JOBS)
def case(request, prepared):
    return prepared(request.param)


@pytest.fixture
def repeatable_noise(monkeypatch):
    """Privacy noise and a site's private draws that depend on nothing but their shape and their address."""
    monkeypatch.setattr("fedlens.privacy.noise.gaussian", lambda shape, size: seeded(*shape).normal(0, size, shape))
    monkeypatch.setattr(Gaussian, "generator", lambda _self, request: seeded(*request.address))


@pytest.mark.usefixtures("repeatable_noise")
def test_settings_that_follow_training_change_no_weight_and_a_resumed_job_does_not_train_again(case, tmp_path):
    changed = AFTER_TRAINING[case.job]
    first = attempt(case, tmp_path / "resumed", before=die_at("keep_"))
    again = attempt(case, tmp_path / "resumed", *changed, resume=True)
    attempt(case, tmp_path / "fresh", *changed)
    assert weights(tmp_path / "resumed") == weights(tmp_path / "fresh")
    assert (
        cases.fitting_stage(case.job) in {message["stage"] for message in first},
        cases.fitting_stage(case.job) in {message["stage"] for message in again},
    ) == (True, False)
    resumed, fresh = (fedlens.load(tmp_path / name / "out").summary for name in ("resumed", "fresh"))
    assert (resumed["importance"], resumed["fidelity"]) == (fresh["importance"], fresh["fidelity"])
    disclosed = (tmp_path / "resumed/state/site-1/disclosures.jsonl").read_text().splitlines()
    assert sum(release["times"] for release in resumed["privacy"]["released"].values()) == len(disclosed)


def test_another_setting_of_training_finds_no_checkpoint(prepared, tmp_path):
    attempt(prepared("fedshap_fcm"), tmp_path, before=die_at("keep_"))
    with pytest.raises(FedlensError, match="no checkpoint for these settings"):
        attempt(prepared("fedshap_fcm"), tmp_path, "training.learning_rate=0.1", resume=True)


def test_a_share_of_the_budget_is_not_spent_twice(prepared, tmp_path):
    attempt(case := prepared("fedxai_dp"), tmp_path, before=die_at("keep_"))
    ledger = (tmp_path / "state/site-1/ledger.jsonl").read_text()
    with pytest.raises(FedlensError, match="spent its privacy budget for the background under other settings"):
        attempt(case, tmp_path, "background.frequencies=64", resume=True)
    attempt(case, tmp_path, resume=True)
    assert ((tmp_path / "out").exists(), (tmp_path / "state/site-1/ledger.jsonl").read_text()) == (True, ledger)


def test_a_resumed_job_sends_what_it_sent_though_this_machine_computes_other_last_bits(prepared, tmp_path, monkeypatch):
    sent = []

    def die_before_the_reply(_sites, message):
        if message.get("step") == "sketch_sums":
            sent.append(pack(message["arguments"]))
            raise KilledError

    attempt(case := prepared("fedxai_dp"), tmp_path, before=die_before_the_reply)
    gradient = NetworkPredictor.gradient
    monkeypatch.setattr(NetworkPredictor, "gradient", lambda *given: np.nextafter(gradient(*given), 9))
    attempt(case, tmp_path, before=die_before_the_reply, resume=True)
    assert sent[0] == sent[1]


def test_every_check_comes_before_training(prepared, tmp_path):
    case = prepared("fedshap_fcm")
    steps = [message["step"] for message in attempt(case, tmp_path, "report.subgroup=ward", before=die_at("weight_"))]
    assert {"giveaway_votes", "common_piles", "unit_verdicts"} <= set(steps)
    assert steps.count("common_labels") == 2


@pytest.mark.parametrize(("lacking", "cause"), [("outcome", "outcome"), ("smoker", "no column 'smoker'")])
def test_a_fault_in_the_test_rows_shows_before_training(prepared, tmp_path, lacking, cause):
    case, path = prepared("fedshap_fcm"), tmp_path / "test.parquet"
    helpers.patients(50).drop(columns=lacking).to_parquet(path)
    transport = helpers.Recorder(helpers.configs_for(tmp_path, case.files), die_at("weight_"))
    settings = [*case.settings, "data.drop=smoker", "report.subgroup=smoker"]
    with pytest.raises(FedlensError, match=cause):
        helpers.run_over(transport, METHODS[case.job], settings, tmp_path / "out", test=path)


def test_a_stage_runs_only_the_steps_that_it_declares(tmp_path):
    @stage("careless", [])
    def careless(federation) -> dict:
        return federation.each(column_names(source=Source(reading=Reading(), target="outcome")))

    with pytest.raises(TypeError, match="does not declare the step 'column_names'"):
        careless(helpers.federation_of(tmp_path, [helpers.patients(30)]))


def test_a_checkpoint_of_another_version_is_named_and_left_untouched(tmp_path):
    (old := tmp_path / "out.run/journal/539e601728d9ef36cbd9f2f630de1bd1").mkdir(parents=True)
    (old / "run.msgpack").write_bytes(pack({"format": 1, "entry": "20240101-000000-abcdef"}))
    before = digest(old)
    words = ["run", "fedshap_fcm", "--in-process", *helpers.as_flags(helpers.NO_AUDIT), "--out", tmp_path / "out"]
    with pytest.raises(FedlensError, match=f"{old.name} is a checkpoint of another version"):
        helpers.cli(*words, "--resume")
    assert f"{old.name} is a checkpoint of another version" in helpers.cli(*words)
    assert (list(old.parent.iterdir()), digest(old)) == ([old], before)


def test_a_journal_that_no_job_has_touched_for_two_weeks_is_deleted_unless_it_is_in_use_or_foreign(tmp_path):
    journals = {name: Journal(tmp_path) for name in ("abandoned", "recent", "running")}
    names = {fingerprint({JOB: name}): name for name in [*journals, "next"]} | {"foreign": "foreign"}
    for name, journal in journals.items():
        journal.open({JOB: name})
        journal.write("total", [1])
    journals["abandoned"].close()
    journals["recent"].close()
    (tmp_path / "0.0.1-foreign").mkdir()
    for path in tmp_path.rglob("*"):
        os.utime(
            path,
            (time.time() - 86_400 * (13 if fingerprint({JOB: "recent"}) in str(path.relative_to(tmp_path)) else 15),)
            * 2,
        )
    with closing(Journal(tmp_path)) as journal:
        journal.open({JOB: "next"})
    journals["running"].close()
    assert {names[path.name.split("-")[1]] for path in tmp_path.iterdir()} == {"recent", "running", "foreign", "next"}

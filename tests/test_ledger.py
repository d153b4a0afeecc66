"""A site's budget: charged once, reserved at admission, whole after a crash, and shared only as far as it trusts."""

import errno
import fcntl
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, nullcontext
from dataclasses import replace

import numpy as np
import pytest

import fedlens
import helpers
from fedlens.errors import FedlensError, Refusal, SiteFailure, SitesLost
from fedlens.federation import Federation
from fedlens.federation.federation import FederationSettings
from fedlens.federation.journal import Journal
from fedlens.federation.site_config import Dataset
from fedlens.methods import METHODS
from fedlens.privacy import ledger, mechanisms
from fedlens.privacy.ledger import Charge, Ledger, allowance
from fedlens.privacy.policy import Budget, Promise
from fedlens.progress import Progress
from fedlens.tables.background.sketch import sketch_sums
from fedlens.tables.models.private_training import private_gradient

PROMISE = Promise(epsilon=4, unit="record")
SETTINGS = ["data.target=outcome", "privacy.epsilon=4", *helpers.NO_AUDIT]


@pytest.fixture
def tables():
    return [helpers.patients(1200, seed) for seed in range(2)]


def attempt(folder, configs, *settings, job="fedshap_fcm", before=lambda _sites, _message: None, **inputs):
    with closing(Journal(folder / "journal")) as journal, closing(helpers.Recorder(configs, before)) as transport:
        return helpers.run_over(transport, METHODS[job], [*SETTINGS, *settings], folder / "out", journal, **inputs)


def ledger_of(folder):
    return Ledger(folder / "state/site-1/ledger.jsonl")


def admit(configs, promise=PROMISE, dataset="default", secure=True):
    transport = helpers.Recorder(configs)
    federation = Federation(
        transport, list(configs), helpers.Forgetful(), Progress(), FederationSettings(secure=secure)
    )
    federation.transport = transport
    federation.begin("test", dataset, 0, promise)
    return federation


@pytest.fixture
def sketch(tmp_path, tables):
    plan = helpers.agreed(tmp_path / "plan", tables)[1].plan
    return sketch_sums(plan=plan, slopes=np.ones((4, plan.columns.inputs)), count=16, seed=0)


def spend(configs, call, dataset="default", releases=1):
    """Spend a whole promise on `releases` of one step."""
    federation = admit(configs, dataset=dataset)
    federation.position.noise = (releases / allowance(PROMISE, 0)) ** 0.5
    for _ in range(releases):
        federation.sum(call)
    federation.end()


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    ("module", "write"), [(mechanisms, "write_file"), (ledger, "append_line"), (Journal, "_store")]
)
def test_a_job_that_fails_around_every_write_finishes_within_a_budget_that_it_just_fits(
    tmp_path, tables, monkeypatch, module, write, after
):
    configs, real, writes = helpers.configs_for(tmp_path, tables, budget={"epsilon": 4}), getattr(module, write), []

    def failing(*arguments, **options):
        writes.append(write)
        if len(writes) % 4 or after:
            real(*arguments, **options)
        if not len(writes) % 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(module, write, failing)
    for _ in range(40):
        try:
            summary = attempt(tmp_path, configs)
            break
        except (OSError, SiteFailure) as error:
            if getattr(error, "code", "disk") != "disk":
                raise
    charges = ledger_of(tmp_path).charges("default")
    assert len(writes) > 8
    assert len(charges) == sum(
        release["times"] for release in summary["privacy"]["released"].values() if release["noised"]
    )
    assert ledger_of(tmp_path).spent("default", 1e-5) == pytest.approx(4, abs=1e-3)
    assert not list(tmp_path.glob("state/*/noised/*"))


def test_a_request_that_differs_in_its_last_bits_gets_the_old_answer_for_nothing(tmp_path, tables, sketch):
    federation = helpers.federation_of(tmp_path, tables[:1], PROMISE, noise=9)
    federation.sum(sketch)
    message, replies = federation.transport.received[-1]
    nudged = message | {"arguments": message["arguments"] | {"slopes": np.nextafter(sketch.arguments["slopes"], 9)}}
    np.testing.assert_array_equal(
        federation.transport.exchange(["site-1"], nudged)["site-1"]["sum"], replies["site-1"]["sum"]
    )
    assert len(ledger_of(tmp_path).charges("default")) == 1


def test_a_running_job_holds_its_budget_and_a_dead_one_does_not(tmp_path, tables):
    configs = helpers.configs_for(tmp_path, tables, budget={"epsilon": 5})
    first = admit(configs)
    with pytest.raises(SiteFailure, match="too little privacy budget"):
        admit(configs)
    admit(configs, Promise(epsilon=1, unit="record"))
    first.transport.close()
    admit(configs)
    assert ledger_of(tmp_path).charges("default") == []


def test_admission_counts_the_risk_of_naming_a_category(tmp_path, tables):
    with pytest.raises(SiteFailure, match="too little privacy budget"):
        admit(
            helpers.configs_for(tmp_path, tables, budget={"epsilon": 50}), Promise(epsilon=1, delta=2e-4, unit="record")
        )


def test_a_charge_waits_for_another_jobs_charge(tmp_path):
    path, whole = tmp_path / "ledger.jsonl", Charge("d", "first", "s", "record", allowance(PROMISE, 0))
    with ThreadPoolExecutor(1) as pool:
        with path.open("a") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            second = pool.submit(Ledger(path).charge, replace(whole, run="second"), PROMISE, Budget(epsilon=4))
            wait([second], timeout=1)
            print(json.dumps({"format": 2, "charge": vars(whole)}), file=held)
        with pytest.raises(Refusal, match="too little privacy budget"):
            second.result()


def test_training_and_test_rows_cost_side_by_side_within_one_run_only(tmp_path):
    book, whole = Ledger(tmp_path / "ledger.jsonl"), allowance(PROMISE, 0)
    for reads, share in (("all", 0.25), ("train", 0.75), ("test", 0.75)):
        book.charge(Charge("d", "first", "s", "record", share * whole, reads=reads), PROMISE, None)
    assert book.spent("d", 1e-5) == pytest.approx(4, abs=1e-3)
    with pytest.raises(Refusal):
        book.charge(Charge("d", "first", "s", "record", 0.01 * whole, reads="test"), PROMISE, None)
    book.charge(Charge("d", "second", "s", "record", 0.5 * whole, reads="test"), PROMISE, None)
    assert book.spent("d", 1e-5) > 4.9


@pytest.mark.parametrize("kept", [slice(0, -1), slice(1, None), slice(0)])
def test_a_ledger_that_has_lost_lines_stops_the_site(tmp_path, tables, sketch, kept):
    spend(configs := helpers.configs_for(tmp_path, tables), sketch, releases=3)
    admit(configs)
    path = tmp_path / "state/site-1/ledger.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[kept]))
    with pytest.raises(SiteFailure, match=r"site-1.*ledger damaged"):
        admit(configs)


def test_a_damaged_ledger_releases_nothing_and_one_without_its_last_newline_goes_on(tmp_path):
    book, charge = Ledger(path := tmp_path / "ledger.jsonl"), Charge("d", "r", "s", "record", 0.01)
    book.charge(charge, PROMISE, None)
    path.write_text(path.read_text().rstrip())
    book.charge(charge, PROMISE, None)
    assert len(book.charges("d")) == 2
    path.write_text('{"format": 1, "char')
    with pytest.raises(Refusal, match="cannot be read"):
        book.charge(charge, PROMISE, None)


@pytest.mark.parametrize("how", ["same path", "copy", "edited", "other rows"])
def test_one_file_has_one_budget_whatever_it_is_called(tmp_path, tables, sketch, how):
    spend(configs := helpers.configs_for(tmp_path, tables[:1], budget={"epsilon": 5}), sketch)
    path = tmp_path / "site-1.csv"
    if how in ("copy", "other rows"):
        path = shutil.copy(path, tmp_path / "copy.csv")
    if how in ("edited", "other rows"):
        tables[1].to_csv(path, index=False)
    renamed = {"site-1": configs["site-1"].model_copy(update={"datasets": {"again": Dataset(path=path)}})}
    with nullcontext() if how == "other rows" else pytest.raises(SiteFailure, match="too little privacy budget"):
        spend(renamed, sketch, "again")
    assert len(ledger_of(tmp_path).charges("again")) == (how == "other rows")


@pytest.mark.parametrize("unit", ["record", "site"])
@pytest.mark.parametrize(("rows", "labelled"), [(1, 0), (1, 1), (4, 4), (30, 0)])
def test_under_differential_privacy_no_site_is_refused_for_its_size(tmp_path, tables, unit, rows, labelled):
    small = helpers.patients(30, 7)[:rows]
    small.loc[labelled:, "outcome"] = None
    helpers.patients(60, 9).to_csv(public := tmp_path / "public.csv", index=False)
    settings = [
        f"privacy.unit={unit}",
        "data.drop=patient_id",
        "data.test=0.5",
        "background.audit=true",
        "privacy.audit=0.1",
    ]
    summary = attempt(tmp_path, helpers.configs_for(tmp_path, [*tables, small]), *settings, public=public)
    assert len(summary["participation"]) == 3


def test_sites_share_the_noise_as_far_as_the_least_trusting_allows_and_the_result_says_so(tmp_path, tables):
    configs = helpers.configs_for(tmp_path, [*tables, *tables], trusted_sites=3)
    configs["site-2"] = helpers.configs_for(tmp_path, [*tables, *tables], trusted_sites=2)["site-2"]
    summary = attempt(tmp_path, configs, job="fedxai_dp")
    assert summary["privacy"]["trusted_sites"] == 2
    assert "assumes that at least 2 other sites" in (tmp_path / "out/report.html").read_text()
    assert fedlens.load(tmp_path / "out").summary["privacy"]["epsilon"] == 4


@pytest.mark.parametrize(("count", "secure"), [(2, True), (3, False)])
def test_shared_noise_needs_its_roster_in_one_masked_sum(tmp_path, tables, count, secure):
    with pytest.raises(SiteFailure, match="trusted_sites"):
        admit(helpers.configs_for(tmp_path, tables[:1] * count, trusted_sites=2), secure=secure)


def test_training_does_not_go_on_with_fewer_sites_than_share_the_noise(tmp_path, tables):
    def lose(sites, message):
        if message.get("step") == "private_gradient" and "site-3" in sites:
            raise SitesLost(["site-3"], "gone")

    configs = helpers.configs_for(tmp_path, [*tables, tables[0]], trusted_sites=2)
    with pytest.raises(FedlensError, match="Lost contact"):
        attempt(tmp_path, configs, "federation.min_sites=2", before=lose)


def test_a_site_refuses_more_trust_than_it_has_and_anything_that_bends_its_share(tmp_path, tables, sketch):
    federation = helpers.federation_of(tmp_path, tables, PROMISE, noise=50, trusted_sites=1)
    plan, inputs = sketch.arguments["plan"], sketch.arguments["slopes"].shape[1]
    model = helpers.network(inputs, hidden=(4,))
    arguments = dict(plan=plan, model=model, trained=list(model.weights), clip=1.0, rate=1.0)
    federation.average(private_gradient(**arguments, reference=None))
    agent, (message, _) = federation.transport.agents["site-1"], federation.transport.received[-2]
    draft = agent.prepare(message | {"ticket": 99})
    filtered = replace(draft.answer, values={name: value.clip(-1, 1) for name, value in draft.answer.values.items()})
    assert agent.release(replace(draft, answer=filtered))["error"] == "bent_noise"
    with pytest.raises(SiteFailure, match="nothing may change its answer"):
        federation.average(private_gradient(**arguments, reference=np.zeros((2, inputs), np.float32)))
    begin = next(message for message, _ in federation.transport.received if message["op"] == "begin")
    assert agent.prepare(begin | {"trusted": 2, "masked_among": 9})["subject"] == "trusted_sites"


def test_a_private_job_takes_no_hold_out_that_parts_a_persons_rows(tmp_path, tables, sketch):
    earlier = helpers.run(tmp_path, tables, "data.target=outcome", "data.time=pulse", *helpers.NO_AUDIT)
    with pytest.raises(FedlensError, match=r"split by data\.time"):
        helpers.run(tmp_path / "again", tables, *SETTINGS, start=earlier.folder)
    with pytest.raises(SiteFailure, match="no privacy mechanism"):
        helpers.federation_of(tmp_path, tables, PROMISE, noise=50).sum(
            sketch_sums(**sketch.arguments | {"plan": earlier.card.plan})
        )

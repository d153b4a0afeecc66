"""Secure aggregation, the blur and the site's policy."""

import json

import numpy as np
import pytest
from scipy import stats

import helpers
from fedlens.errors import FedlensError, Refusal, SiteFailure, SitesLost
from fedlens.federation import Blurred, Measured, Noised, Sum, Update, Votes
from fedlens.federation.federation import Federation, FederationSettings
from fedlens.federation.steps import step
from fedlens.privacy import ring
from fedlens.privacy.masks import Masker, unmask
from fedlens.privacy.policy import Promise
from fedlens.progress import Progress

RINGS = [ring.COUNTS, ring.WEIGHTS, ring.SUMS, ring.MOMENTS]


@step("a test's numbers", {"values": Blurred("n")})
def given_numbers(site, *, by_site: dict, people: int = 100):
    return Sum({"values": by_site[site.name]}, people)


def keyed(names):
    maskers = {name: Masker(name) for name in names}
    keys = {name: masker.public_key for name, masker in maskers.items()}
    wrapped = maskers[names[0]].deal(keys)
    for masker in maskers.values():
        masker.join(keys, wrapped)
    return maskers


@pytest.fixture
def tables():
    return [helpers.patients(60, seed) for seed in range(3)]


@pytest.mark.parametrize("numbers", RINGS)
def test_masks_cancel_to_the_plain_sum(numbers):
    rng, maskers = np.random.default_rng(0), keyed(list("abcde"))
    values = rng.uniform(-1, 1, (5, 200)) * np.geomspace(numbers.resolution, numbers.limit, 200)
    total = np.zeros((200, numbers.words), np.uint64)
    for masker, own in zip(maskers.values(), values, strict=True):
        total = ring.add(total, masker.mask(numbers.encode(own), 1))
    opened = numbers.decode(unmask(total, maskers["c"].open(1, "abcde")))
    assert np.all(np.abs(opened - values.sum(0)) <= 3 * numbers.resolution + 1e-14 * np.abs(values).sum(0))


@pytest.mark.parametrize("numbers", RINGS)
def test_the_most_sites_at_the_limit_do_not_wrap_around(numbers):
    total = numbers.encode(np.array([numbers.limit, -numbers.limit]))
    for _ in range(10):
        total = ring.add(total, total)
    assert numbers.decode(total).tolist() == [ring.MAX_SITES * numbers.limit, -ring.MAX_SITES * numbers.limit]


def test_a_masked_answer_looks_uniform_and_is_never_masked_alike():
    masker, zeros = keyed(["a", "b"])["a"], ring.COUNTS.encode(np.zeros(4096))
    first, second = masker.mask(zeros, 1), masker.mask(zeros, 2)
    assert abs(np.unpackbits(first.view(np.uint8)).mean() - 0.5) < 0.01
    assert not (first == second).any()
    with pytest.raises(Refusal):
        masker.mask(zeros, 2)


def test_a_void_round_stays_shut_when_the_late_reply_comes():
    maskers, ones = keyed(list("abc")), ring.COUNTS.encode(np.ones(8))
    replies = [masker.mask(ones, 1) for masker in maskers.values()]
    with pytest.raises(Refusal):
        maskers["a"].open(1, "ab")
    assert not np.isclose(ring.COUNTS.decode(ring.add(ring.add(replies[0], replies[1]), replies[2])), 3).any()
    maskers["a"].mask(ones, 2)
    with pytest.raises(Refusal):
        maskers["a"].open(1, "abc")


def test_masks_change_no_total(tmp_path, tables):
    call = given_numbers(by_site={"site-1": [1.5, -2], "site-2": [2, 0], "site-3": [4, 1e9]})
    for secure in (True, False):
        total = helpers.federation_of(tmp_path, tables, secure=secure, blur=0).sum(call)
        assert total["values"].tolist() == [7.5, 1e9 - 2]


def test_one_reply_is_still_uniform_when_its_self_mask_is_opened(tmp_path, tables):
    federation = helpers.federation_of(tmp_path, tables, blur=0)
    federation.sum(given_numbers(by_site=dict.fromkeys(federation.sites, np.zeros(4096))))
    (_, replies), (_, opening) = federation.transport.received[-2:]
    for reply, seed in zip(replies.values(), opening["site-1"]["seeds"], strict=True):
        bare = unmask(reply["sum"], [seed])
        assert stats.chisquare(np.bincount(bare.view(np.uint8).ravel(), minlength=256)).pvalue > 1e-7


@pytest.mark.parametrize(("count", "secure", "deviation"), [(1, True, 1), (3, True, 1), (3, False, 3**0.5)])
def test_whatever_the_server_can_open_has_one_persons_blur(tmp_path, tables, count, secure, deviation):
    federation = helpers.federation_of(tmp_path, tables[:count], secure=secure)
    total = federation.sum(given_numbers(by_site=dict.fromkeys(federation.sites, np.zeros(20_000))))["values"]
    assert (total.mean(), total.std()) == pytest.approx((0, deviation), abs=0.04)


def test_a_provisioned_site_blurs_a_question_alike_in_every_job_and_no_one_else_can(tmp_path, tables):
    def blur(folder, rows=tables, seed=0, value=0.0):
        federation = helpers.federation_of(folder, rows, seeded_blur=False)
        federation.begin("test", "default", seed)
        federation.begin_round(seed)
        return federation.sum(given_numbers(by_site=dict.fromkeys(federation.sites, np.full(500, value))))["values"]

    first = blur(tmp_path / "here")
    np.testing.assert_array_equal(blur(tmp_path / "here", seed=7), first)
    other_keys, other_question = blur(tmp_path / "there"), blur(tmp_path / "here", value=1e-9)
    one_row_less = blur(tmp_path / "here", [rows[1:] for rows in tables])
    assert np.abs(np.corrcoef(first, [other_keys, other_question, one_row_less])[0, 1:]).max() < 0.25


@step("a test's sum, with its axes alone", {"values": "n"})
def only_axes(site):
    raise AssertionError("it must not run")


@step("a test's answers", {"measured": Measured(), "votes": Votes(), "noised": Noised()}, ring.WEIGHTS)
def given_answer(site, *, name: str):
    return Update({"weight": np.ones(3)}, 100, {"rows": 1.0}) if name == "update" else Sum({name: 2.0}, 100)


@pytest.mark.parametrize("name", ["", "other", "measured", "votes", "noised", "update"])
def test_a_step_that_does_not_declare_its_cells_releases_nothing(tmp_path, tables, name):
    with pytest.raises(SiteFailure, match="does not declare what one person adds"):
        helpers.federation_of(tmp_path, tables).sum(given_answer(name=name) if name else only_axes())
    assert not (tmp_path / "state/site-1/disclosures.jsonl").exists()


@pytest.mark.parametrize(("value", "cause"), [(1e30, "outside the range"), (np.nan, "not finite")])
def test_a_value_that_does_not_fit_is_an_error(tmp_path, tables, value, cause):
    with pytest.raises(SiteFailure, match=f"site-2.*{cause}"):
        helpers.federation_of(tmp_path, tables).sum(
            given_numbers(by_site={"site-1": [1], "site-2": [value], "site-3": [1]})
        )


def test_too_few_people_answer_with_zeros_and_the_log_says_so(tmp_path, tables):
    federation = helpers.federation_of(tmp_path, tables, blur=0)
    assert federation.sum(given_numbers(by_site=dict.fromkeys(federation.sites, (7,)), people=4))["values"] == [0]
    entry = json.loads((tmp_path / "state/site-1/disclosures.jsonl").read_text())
    assert (
        entry.items()
        >= {"step": "given_numbers", "shape": {"values": [1]}, "rows": 4, "masked": True, "withheld": 1}.items()
    )


@pytest.mark.parametrize(
    ("count", "options", "named"),
    [
        (2, {"min_sites": 3}, "min_sites"),
        (3, {"min_sites": 3, "secure": False}, "min_sites"),
        (3, {"require_dp": True}, "require_dp"),
        (3, {"budget": {"epsilon": 1}, "promise": Promise(epsilon=2, unit="record")}, "budget"),
    ],
)
def test_a_job_cannot_loosen_a_sites_policy(tmp_path, tables, count, options, named):
    with pytest.raises(SiteFailure, match=named):
        helpers.federation_of(tmp_path, tables[:count], **options)


def test_a_site_runs_registered_steps_only_and_names_a_missing_data_set(tmp_path, tables):
    federation = helpers.federation_of(tmp_path, tables)
    reply = federation.transport.exchange(["site-1"], {"op": "step", "step": "os.getcwd"})["site-1"]
    assert reply == {"error": "unknown_step", "subject": "os.getcwd"}
    with pytest.raises(SiteFailure, match="has no data set called"):
        federation.begin("test", str(tmp_path / "site-1.csv"), 0)


def test_another_version_is_named_before_training(tmp_path, tables, monkeypatch):
    monkeypatch.setattr("fedlens.federation.agent.__version__", "0.0.1")
    with pytest.raises(FedlensError, match=r"Site 'site-1' has fedlens 0\.0\.1"):
        helpers.federation_of(tmp_path, tables)


@pytest.mark.parametrize("training", [True, False])
def test_only_training_is_repeated_without_a_lost_site_and_on_new_keys(tmp_path, tables, training):
    def lose(sites, message):
        if message["op"] == "step" and "site-3" in sites:
            raise SitesLost(["site-3"], "gone")

    transport = helpers.Recorder(helpers.configs_for(tmp_path, tables), lose, blur=0)
    federation = Federation(
        transport, list(transport.agents), helpers.Forgetful(), Progress(), FederationSettings(min_sites=2)
    )
    federation.begin("test", "default", 0)
    call = given_numbers(by_site={"site-1": [1], "site-2": [2], "site-3": [4]})
    if training:
        assert federation.sum(call, training=True)["values"] == [3]
        assert (
            len({replies["site-1"]["key"] for message, replies in transport.received if message["op"] == "keys"}) == 2
        )
    else:
        with pytest.raises(SitesLost, match="site-3"):
            federation.sum(call)

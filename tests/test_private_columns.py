"""One agreement on columns, whether its evidence is blurred, noised or public."""

import re

import numpy as np
import pandas as pd
import pytest

import helpers
from fedlens.data.site_rows import Source
from fedlens.errors import FedlensError
from fedlens.privacy.ledger import Ledger
from fedlens.privacy.policy import Promise
from fedlens.reading.settings import Reading
from fedlens.reading.table import Table
from fedlens.simulation.tables import carve_shard
from fedlens.tables.columns.agreement import agree_on_columns
from fedlens.tables.columns.header import DataSettings
from fedlens.tables.columns.noised import noisy_types

PROMISE = Promise(epsilon=8, unit="record")


@pytest.fixture(autouse=True)
def _seeded_noise(monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr("fedlens.privacy.noise.gaussian", lambda shape, deviation: rng.normal(0, deviation, shape))


def admissions(count, seed):
    rng, rows = np.random.default_rng(seed), helpers.patients(count, seed)
    return rows.assign(
        admission_type_id=rng.integers(1, 7, count),
        batch_id=rng.permutation(10**6)[:count],
        entry=rng.permutation(count) + seed * count,
        salary=rng.lognormal(10.5, 0.5, count).round(),
        version=3.0,
        zeros=0,
        country="NL",
        hospital_size=200 + 900 * seed,
        ticked=np.where(rng.random(count) < 0.4, "x", None),
        flag=(rng.random(count) < 0.2).astype(int),
        seen=(pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(20, size=count), "D")).astype(str),
        remark=[f"note {number}" if number % 4 else "none given" for number in range(count)],
        empty=None,
    )


def kinds(agreement):
    return {feature.name: feature.kind for feature in agreement.plan.columns.features}


def privately(folder, tables, promise=PROMISE, public=None, **data):
    federation = helpers.federation_of(folder, tables, promise)
    return agree_on_columns(federation, data=DataSettings(**{"target": "outcome"} | data), public=public)


@pytest.mark.parametrize("with_public_rows", [False, True])
@pytest.mark.parametrize("target", ["outcome", "ward", "pulse", "flag"])
def test_a_table_gets_the_same_columns_and_types_with_and_without_privacy(tmp_path, target, with_public_rows):
    tables = [admissions(4000, seed) for seed in range(2)]
    public = Table(pd.concat(tables).sample(50, random_state=0)) if with_public_rows else None
    exact, private = (
        helpers.agreed(tmp_path, tables, target=target)[1],
        privately(tmp_path, tables, public=public, target=target),
    )
    assert set(exact.set_aside) == {
        "patient_id",
        "batch_id",
        "entry",
        "version",
        "zeros",
        "country",
        "seen",
        "remark",
        "empty",
    }
    assert kinds(private) == kinds(exact)
    assert kinds(private)["admission_type_id"] == "categorical"
    assert len({(one.plan.columns.target.task, one.plan.columns.target.classes) for one in (exact, private)}) == 1


def test_a_baseline_visit_does_not_stand_for_a_persons_later_ones(tmp_path):
    rows = helpers.patients(6000).assign(patient_id=np.arange(6000) // 3, visit=["baseline", "early", "late"] * 2000)
    rows.loc[rows["visit"] == "baseline", ["pulse", "age"]] = None
    columns = privately(tmp_path, [rows], target="pulse", group="patient_id").plan.columns
    features = {feature.name: feature for feature in columns.features}
    assert (columns.target.task, features["age"].missing) == ("regression", True)
    assert features["visit"].categories == ("baseline", "early", "late")


def test_a_simulations_public_rows_are_of_different_people_and_of_every_visit():
    rows = pd.DataFrame({"patient_id": np.arange(900) // 3, "visit": ["baseline", "early", "late"] * 300})
    shard, remaining = carve_shard(Table(rows), "patient_id", 5, 0)
    assert (shard["patient_id"].nunique(), set(shard["visit"])) == (50, {"baseline", "early", "late"})
    assert remaining.tolist() == (~rows["patient_id"].isin(shard["patient_id"])).tolist()


def test_a_rare_flag_that_the_noise_could_hide_is_not_taken_for_a_constant(tmp_path):
    rows = helpers.patients(3000)
    rows = rows.assign(shock=(rows.index % 50 == 0).astype(int), smoker=np.where(rows.index % 30, "no", "yes"))
    assert {"shock", "smoker"} <= set(kinds(privately(tmp_path, [rows], Promise(epsilon=2, unit="record"))))


def test_a_repeated_identifier_stops_a_private_job_too(tmp_path):
    rows = helpers.patients(1500).assign(patient_id=np.arange(1500) // 3)
    with pytest.raises(FedlensError, match=r"data\.group=patient_id"):
        privately(tmp_path, [rows])


def test_public_rows_that_describe_every_column_cost_only_the_counts(tmp_path):
    rows, public = (helpers.patients(count, count).drop(columns="patient_id") for count in (500, 200))
    privately(tmp_path, [rows], public=Table(public))
    assert [charge.step for charge in Ledger(tmp_path / "state/site-1/ledger.jsonl").charges("default")] == [
        "noisy_counts"
    ]


def test_where_whole_sites_are_protected_public_rows_must_describe_every_column(tmp_path):
    rows, promise = helpers.patients(100), Promise(epsilon=8, unit="site")
    with pytest.raises(FedlensError, match="described by public rows"):
        privately(tmp_path, [rows], promise, Table(rows.drop(columns="age")))


@pytest.mark.parametrize("group", [None, "patient_id"])
def test_one_person_moves_the_counts_of_types_by_no_more_than_their_sensitivity(tmp_path, monkeypatch, group):
    monkeypatch.setattr("fedlens.privacy.mechanisms.with_noise", lambda value, _deviation: value)
    rows = admissions(60, 0).assign(patient_id=np.arange(60), mixed=["1", "x", "2024-01-01", ""] * 15)
    rows = pd.concat([rows] * (3 if group else 1))  # whichever row a person votes with, it is the same
    call = noisy_types(source=Source(reading=Reading(), target="flag", group=group), columns=list(rows.columns))

    def cells(table):
        return helpers.federation_of(tmp_path, [table], PROMISE, noise=9).sum(call)["cells"]

    moves = [np.square(cells(rows) - cells(rows[rows["patient_id"] != person])).sum(axis=1) for person in range(8)]
    assert np.max(moves) == pytest.approx((call.step.sensitivity(call.arguments) ** 2 - 2) / rows.shape[1], abs=1e-3)


def test_check_shows_what_the_chosen_job_will_do(tmp_path):
    helpers.patients(3000).assign(rare=lambda rows: rows["pulse"].where(rows.index < 25)).to_csv(
        path := tmp_path / "rows.csv", index=False
    )
    exact, private = (
        helpers.cli("check", path, "--target", "outcome", "--job", job) for job in ("fedshap_fcm", "fedxai_dp")
    )
    assert re.search(r"rare +│ numbers", exact)
    assert re.search(r"rare +│ set aside: it is too sparse to describe under privacy noise", private)
    assert [("weight_update" in shown, "private_gradient" in shown) for shown in (exact, private)] == [
        (True, False),
        (False, True),
    ]
    with pytest.raises(FedlensError, match="Say which rows to flag"):
        helpers.cli("check", path, "--target", "ward", "--job", "fraud_fedavg")

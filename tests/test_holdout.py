"""The hold-out on any table: parts of the size and the mix that were asked, with copies kept together."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import helpers
from fedlens.data.holdout import TEST, VALIDATION, Holdout
from fedlens.errors import FedlensError, SiteFailure
from fedlens.reading import Reading, Table
from fedlens.reading.dates import times
from fedlens.simulation.splitting import Cut
from fedlens.simulation.tables import split_table


def counts(rng, count):
    return pd.DataFrame(rng.poisson([0.3, 0.2, 0.6, 3], (count, 4)))


def inactive(rng, count):
    return pd.DataFrame(rng.lognormal(3, 1, (count, 12)).round(2) * (rng.random((count, 1)) < 0.3))


def imputed(rng, count):
    rows = pd.DataFrame(rng.normal(50, 9, (count, 10))).where(np.tile(rng.random((count, 1)) < 0.4, 10))
    return rows.fillna(rows.mean()).assign(region=rng.choice(list("abcdef"), count))


def mostly_missing(rng, count):
    return pd.DataFrame(rng.normal(5, 1, (count, 15)).round(1)).where(rng.random((count, 15)) < 0.06)


def rare_flags(rng, count):
    return pd.DataFrame(np.where(rng.random((count, 40)) < 0.03, "yes", "no"))


def products(rng, count):
    return pd.DataFrame(rng.integers(2, 9, (60, 3))[rng.integers(60, size=count)])


def measurements(rng, count):
    return pd.DataFrame(rng.normal(size=(count, 6)).round(4))


SHAPES = [counts, inactive, imputed, mostly_missing, rare_flags, products, measurements]


def labelled(shape, rng, count):
    return shape(rng, count).rename(columns=str).assign(outcome=np.where(rng.random(count) < 0.2, "ill", "well"))


def holdout_for(rows, **changes):
    numeric = tuple(rows.select_dtypes("number"))
    columns = {"numeric": numeric, "categorical": tuple(name for name in rows if name not in numeric)}
    return Holdout(**{"seed": 0, "validation": 0.1, "test": 0.2, "format": 2} | columns | changes)


def parts_at(holdout, rows, sites):
    pieces = np.array_split(np.arange(len(rows)), sites)
    return np.concatenate([holdout.parts(Table(rows.iloc[piece]), f"site-{at}") for at, piece in enumerate(pieces)])


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize(("count", "sites"), [(400, 1), (6000, 1), (3000, 10)])
@pytest.mark.parametrize("shape", SHAPES)
def test_sizes_and_class_shares_are_within_sampling_error(shape, count, sites, stable):
    """If the draw is fair, each class's counts by part have the χ² distribution, and so has their sum over seeds."""
    if (shape, sites, stable) == (imputed, 10, True):
        pytest.xfail("judged by itself, a row of filled-in means is a rich row, and its first copies add up over sites")
    squares = []
    for seed in range(4):
        rows = labelled(shape, np.random.default_rng(seed), count)
        parts = parts_at(holdout_for(rows, seed=seed, stable=stable), rows, sites)
        for _, own in pd.Series(parts).groupby(rows["outcome"]):
            squares.append(stats.chisquare(np.bincount(own, minlength=3), len(own) * np.array([0.7, 0.1, 0.2]))[0])
    assert stats.chi2.sf(sum(squares), 2 * len(squares)) > 1e-4


@pytest.mark.parametrize(("stable", "copies"), [(False, 2), (False, 20), (False, 300), (True, 4)])
def test_copies_of_a_rich_row_stay_together_at_any_site_among_people_who_are_alike(stable, copies):
    rng = np.random.default_rng(0)
    people = labelled(inactive, rng, 3000)
    rich = people[people["0"] > 0][:100]
    rows = pd.concat([people, *[rich] * (copies - 1)]).sample(frac=1, random_state=0)
    parts = pd.Series(parts_at(holdout_for(rows, stable=stable), rows, 2), rows.index)
    assert parts[rich.index].groupby(level=0).nunique().eq(1).all()
    assert parts[people.index[people["0"] == 0]].eq(TEST).mean() == pytest.approx(0.2, abs=0.03)


def test_copies_of_a_wide_row_of_labels_stay_together():
    rows = pd.DataFrame(np.random.default_rng(0).choice(list("abcd"), (500, 14))).rename(columns=str)
    first, second = holdout_for(rows).parts(Table(pd.concat([rows, rows]))).reshape(2, -1)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("shape", SHAPES)
def test_in_a_stable_holdout_a_row_that_goes_moves_no_other(shape):
    rng = np.random.default_rng(1)
    rows = labelled(shape, rng, 150)
    rows = pd.concat([rows, *[rows[:2]] * 4], ignore_index=True)  # one more copy than stay together
    rows = pd.concat([rows, rows[2:12].replace({"ill": "well", "well": "ill"})], ignore_index=True)  # and near misses
    holdout, content = holdout_for(rows, stable=True), pd.Series(Table(rows).row_hashes())

    def tally(kept):
        return pd.DataFrame({"row": content[kept], "part": holdout.parts(Table(rows[kept]))}).value_counts()

    for gone in (0, 1, 70, 155, *range(158, 168)):
        assert tally(rows.index >= 0).sub(tally(rows.index != gone), fill_value=0).abs().sum() == 1


@pytest.mark.parametrize(
    ("coarse", "expected"),
    [(False, "0200201200100100221110122212011000200100"), (True, "2102210012212012020122122120002222210111")],
    ids=["by content", "coarse"],
)
def test_a_holdout_of_format_1_keeps_its_rows_in_their_parts(coarse, expected):
    """The parts are those that 0.2.0 gave."""
    rows = pd.DataFrame({"a_b": np.arange(40) % 20, "a c": np.arange(40) // 20, "outcome": ["ill", "well"] * 20})
    holdout = holdout_for(rows, format=1, coarse=coarse, validation=0.3, test=0.3)
    assert "".join(map(str, holdout.parts(Table(rows), "site-1"))) == expected


def test_a_simulation_spreads_people_who_are_alike_over_its_sites():
    rows = pd.concat([labelled(measurements, np.random.default_rng(0), 600), pd.DataFrame({"outcome": ["well"] * 400})])
    sites = split_table(Table(rows), "outcome", None, Cut(None, "abcd", "iid", None, 0))
    assert np.bincount(sites).tolist() == [250] * 4


def test_a_discrete_table_is_scored_as_logistic_regression_is_on_new_rows(tmp_path):
    rng = np.random.default_rng(0)
    rows = counts(rng, 30_000).add_prefix("visits")
    rows["outcome"] = (0.6 * rows["visits2"] + 0.1 * rows["visits3"] + rng.logistic(size=len(rows)) > 2).astype(int)
    x, y = rows.drop(columns="outcome"), rows["outcome"]
    right = roc_auc_score(y[15_000:], LogisticRegression().fit(x[:15_000], y[:15_000]).decision_function(x[15_000:]))
    settings = ["data.target=outcome", *helpers.NO_AUDIT, "training.rounds=15", "data.test=0.3"]
    summary = helpers.run(tmp_path, [rows[:7500], rows[7500:15_000]], *settings).summary
    assert (summary["metrics"]["auroc"], summary["warnings"]) == (pytest.approx(right, abs=0.03), [])


DAYS = pd.Series(pd.to_datetime(["2023-01-01", "2023-02-01", "2024-12-13"]))


@pytest.mark.parametrize(
    "form",
    [
        "%Y%m%d",
        "%d%m%Y",
        "%d%b%Y",
        "%d%b%Y:00:00:00",
        "%d.%m.%Y",
        "%m/%d/%y 00:00",
        "%Y/%m/%d",
        "%B %d, %Y",
        "%d-%b-%y",
    ],
)
def test_a_time_column_takes_the_usual_spellings(form):
    moments, dated = times(Table(pd.DataFrame({"when": DAYS.dt.strftime(form)})), "when")
    assert (pd.to_datetime(moments, unit="s").tolist(), dated) == (DAYS.tolist(), True)


def test_serials_and_months_are_dates_and_other_numbers_are_not():
    columns = {
        "visit_date": [44927, 44958],
        "a": ["2023-01", "2023-02"],
        "b": ["Jan-23", "Feb-23"],
        "c": [202301, 202302],
        "d": ["01.2023", "02.2023"],
    }
    table = Table(pd.DataFrame(columns | {"Time": [44927, 44958]}))
    for name in columns:
        assert pd.to_datetime(times(table, name)[0], unit="s").tolist() == DAYS[:2].tolist()
    assert times(table, "Time")[0].tolist() == [44927, 44958]
    assert times(table, "c", numbers_as_dates=False)[0].tolist() == [202301, 202302]


def test_a_day_and_month_that_read_two_ways_are_asked_about():
    rows = pd.DataFrame({"when": ["01/02/2024", "02/01/2024"], "both": ["13/01/2024", "01/13/2024"]})
    with pytest.raises(FedlensError, match=r"'01/02/2024', which reads two ways\. Set data\.date_order"):
        times(Table(rows), "when")
    assert [times(Table(rows, Reading(date_order=order)), "when")[0].argmax() for order in ("dmy", "mdy")] == [0, 1]
    with pytest.raises(FedlensError, match="has both"):
        times(Table(rows, Reading(date_order="dmy")), "both")


def test_sites_that_spell_their_dates_differently_are_cut_at_one_moment(tmp_path):
    rows = helpers.patients(1000)
    days = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(rows.index, "D"))
    tables = [rows.assign(when=days.dt.strftime(form))[at::2] for at, form in enumerate(["%Y%m%d", "%d/%m/%Y"])]
    parts = helpers.parts(helpers.agreed(tmp_path, tables, time="when")[1].plan, tables).reshape(2, -1).T.ravel()
    assert (np.diff(parts) >= 0).all()
    assert np.sum(parts == VALIDATION) == pytest.approx(100, abs=6)
    with pytest.raises(FedlensError, match="dates at some sites and plain numbers at others"):
        helpers.agreed(tmp_path, [tables[0], rows.assign(when=rows.index)], time="when")
    with pytest.raises(SiteFailure, match="site-2' has dates that read two ways"):
        helpers.agreed(tmp_path, [tables[0], rows.assign(when="01/02/2021")], time="when")


@pytest.mark.parametrize("target", ["outcome", "pulse"])
def test_test_rows_of_another_kind_head_the_report(tmp_path, target):
    rows = helpers.patients(3000).assign(when=np.arange(3000))
    late = rows["when"] >= 2700
    rows.loc[late, "outcome"] = rows["outcome"].map({"ill": "well", "well": "ill"})
    rows.loc[late, "pulse"] += 12
    settings = [f"data.target={target}", "data.time=when", *helpers.NO_AUDIT, "training.rounds=8"]
    warnings = helpers.run(tmp_path, [rows[::2], rows[1::2]], *settings).summary["warnings"]
    assert ("below chance" in warnings[0]) == (target == "outcome")
    assert "The test rows are unlike the training rows" in warnings[target == "outcome"]

"""Agreeing on the columns of sites that differ."""

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import OneHotEncoder

import helpers
from fedlens.data.features import Categorical, Numeric
from fedlens.errors import FedlensError, SiteFailure
from fedlens.reading.reader import read_table
from fedlens.reading.settings import Reading
from fedlens.reading.table import Table
from fedlens.simulation.splitting import Cut
from fedlens.simulation.tables import split_table
from fedlens.tables.columns.agreement import agree_on_columns
from fedlens.tables.columns.header import DataSettings


def test_sites_that_spell_differently_agree_as_if_they_did_not(tmp_path):
    first, second = (helpers.patients(200, seed).assign(stage=lambda rows: rows["age"] % 3) for seed in range(2))
    other = second.assign(
        smoker=second["smoker"].str.title(), ward=" " + second["ward"].str.upper(), stage=second["stage"].astype(float)
    )
    other = other[other.columns[::-1]].rename(columns=lambda name: name.upper().replace("_", " "))
    other.to_parquet(tmp_path / "other.parquet")
    clean, mixed = (
        helpers.agreed(tmp_path / name, [first, table])[1]
        for name, table in (("a", second), ("b", tmp_path / "other.parquet"))
    )
    assert mixed.counts.rows == clean.counts.rows
    table = Table(second)
    np.testing.assert_array_equal(mixed.plan.columns.encode(table), clean.plan.columns.encode(table))


def test_scaling_is_that_of_pooled_rows_and_tells_no_extreme(tmp_path):
    tables = [helpers.patients(400, seed).assign(empty=None, seen="2024-03-01") for seed in range(2)]
    agreement = helpers.agreed(tmp_path, tables, validation=0, test=0)[1]
    features, pulse = {feature.name: feature for feature in agreement.plan.columns.features}, pd.concat(tables)["pulse"]
    assert set(agreement.set_aside) == {"patient_id", "empty", "seen"}
    assert (features["pulse"].centre, features["pulse"].scale) == pytest.approx((pulse.mean(), pulse.std()), rel=0.02)
    assert pulse.min() < features["pulse"].low < features["pulse"].high < pulse.max()
    assert (features["dose"].missing, features["age"].whole, features["age"].missing) == (True, True, False)
    assert (type(features["ward"]), type(features["age"])) == (Categorical, Numeric)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows.drop(columns="pulse"), "site-2' has no column 'pulse'"),
        (lambda rows: rows.drop(columns="outcome"), "site-2' has no column 'outcome'"),
        (lambda rows: rows.assign(pulse="fast"), "site-2' has text in the numeric column 'pulse'"),
        (lambda rows: rows[:4], "site-2' has too few"),
    ],
)
def test_a_site_whose_file_does_not_fit_is_named(tmp_path, change, cause):
    with pytest.raises(SiteFailure, match=cause):
        helpers.agreed(tmp_path, [helpers.patients(100), change(helpers.patients(100, 1))])


def test_a_class_that_one_site_lacks_is_kept_and_unlabelled_rows_are_counted(tmp_path):
    first, second = helpers.patients(200), helpers.patients(200, 1).query("outcome == 'well'")
    first.loc[:9, "outcome"], first.loc[10:19, "outcome"] = None, "unknown"
    agreement = helpers.agreed(tmp_path, [first, second], positive="ill")[1]
    assert (agreement.plan.columns.target.classes, agreement.counts.rows["without_target"]) == (("well", "ill"), 20)


def test_one_persons_rows_stay_together_and_an_added_row_moves_none(tmp_path):
    rows = helpers.patients(600).assign(patient_id=np.arange(600) // 3 + 1000)
    with pytest.raises(FedlensError, match=r"data\.group=patient_id"):
        helpers.agreed(tmp_path, [rows])
    holdout = helpers.agreed(tmp_path, [rows], group="patient_id")[1].plan.holdout
    parts = holdout.parts(Table(rows))
    assert (rows.assign(part=parts).groupby("patient_id")["part"].nunique() == 1).all()
    assert set(parts) == {0, 1, 2}
    by_content = holdout.model_copy(update={"group": None})
    np.testing.assert_array_equal(
        by_content.parts(Table(pd.concat([rows[5:], rows])))[:595], by_content.parts(Table(rows))[5:]
    )


@pytest.mark.parametrize("dates", [False, True])
def test_a_split_in_time_holds_out_the_latest_rows(tmp_path, dates):
    rows = helpers.patients(1000)
    rows["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rows.index, "h") if dates else rows.index * 7 - 300
    agreement = helpers.agreed(tmp_path, [rows[::2], rows[1::2]], time="when")[1]
    parts = agreement.plan.holdout.parts(Table(rows))
    assert (np.diff(parts) >= 0).all()
    np.testing.assert_allclose(np.bincount(parts), [800, 100, 100], atol=6)
    assert "when" not in agreement.plan.columns.names


@pytest.mark.parametrize(("split", "skewed"), [("iid", False), ("dirichlet", True), ("skewed", True)])
def test_splits_are_as_uneven_as_they_say(split, skewed):
    rows = helpers.patients(2000)
    rates = (
        rows["outcome"]
        .eq("ill")
        .groupby(split_table(Table(rows), "outcome", None, Cut(None, "abcde", split, None, 0)))
        .mean()
    )
    assert len(rates) == 5
    assert (np.ptp(rates) > 0.3) == skewed


def test_a_giveaway_and_a_code_for_missing_are_named(tmp_path):
    rows = helpers.patients(600)
    federation, agreement = helpers.agreed(tmp_path / "clean", [rows])
    assert helpers.examine(federation, agreement) == []
    ill = rows["outcome"] == "ill"
    rows = rows.assign(
        billed=ill * 40 + rows["pulse"] / 10,
        biopsy=rows["age"].mask(~ill),
        pulse=rows["pulse"].mask(rows.index % 15 == 0, -999),
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    shown = helpers.cli("check", tmp_path / "rows.csv", "--target", "outcome")
    report = (
        helpers.run(tmp_path, [rows], "data.target=outcome", *helpers.NO_AUDIT).folder / "report.html"
    ).read_text()
    for words in ("'billed' alone nearly gives away", "'biopsy' alone nearly gives away", "'pulse' is exactly -999"):
        assert words in shown
        assert words.replace("'", "&#39;") in report


def test_the_heart_datas_cholesterol_is_named_and_its_hospitals_have_one_unit(real_data, tmp_path):
    from heart import NAMES, hospitals

    for missing, words in (({}, "'chol' is exactly 0"), ({"chol": "0"}, "'chol' says something of 'num' by being")):
        federation, agreement = helpers.agreed(
            tmp_path, list(hospitals().values()), target="num", positive=">0", names=NAMES, missing=missing
        )
        warnings = "\n".join(agreement.warnings + helpers.examine(federation, agreement))
        assert (words in warnings, "gives away" in warnings, "unit" in warnings) == (True, False, False)


@pytest.mark.parametrize(("column", "form"), [("contact", "p{}@example.org"), ("Last Name", "N{}"), ("who", "W{}")])
def test_people_with_several_rows_are_not_named_as_categories(tmp_path, column, form):
    rows = (
        helpers.patients(480)
        .drop(columns="patient_id")
        .assign(**{column: [form.format(row // 8) for row in range(480)]})
    )
    federation = helpers.federation_of(tmp_path, [rows])
    try:
        said = agree_on_columns(federation, data=DataSettings(target="outcome")).set_aside[column]
    except FedlensError as error:
        said = str(error)
    assert "data.group" in said
    assert form.format(17).encode() not in federation.transport.raw


def test_a_column_that_few_fill_is_set_aside_and_copies_of_a_row_are_one_person(tmp_path):
    rows = helpers.patients(200).assign(rare=lambda rows: rows["pulse"].where(rows.index < 9))
    agreement = helpers.agreed(tmp_path, [pd.concat([rows, *[rows[20:21].assign(patient_id="x", ward="annexe")] * 9])])[
        1
    ]
    assert "rare" in agreement.set_aside
    assert "annexe" not in agreement.plan.model_dump_json()


@pytest.mark.parametrize("positive", [(), ("yes",), ("1",)])
@pytest.mark.parametrize("words", [(1, 0), (True, False), ("Y", "N")])
def test_any_way_to_say_yes_and_no_is_the_same_at_every_site(tmp_path, words, positive):
    first, second = (helpers.patients(200, seed).replace({"ill": "yes", "well": "no"}) for seed in range(2))
    said = dict(zip(("yes", "no"), words, strict=True))
    other = second.assign(smoker=second["smoker"].map(said), outcome=second["outcome"].map(said))
    other.to_parquet(path := tmp_path / "other.parquet")
    schema = helpers.agreed(tmp_path, [first, path], positive=positive)[1].plan.columns
    table = read_table(path, Reading())
    np.testing.assert_array_equal(schema.target.values(table), second["outcome"] == "yes")
    np.testing.assert_array_equal(schema.encode(table), schema.encode(Table(second)))
    assert (schema.features[-1].name, schema.features[-1].width) == ("smoker", 2)


def test_sites_that_share_no_class_are_refused_and_no_category_is_a_warning(tmp_path):
    first, second = helpers.patients(200), helpers.patients(200, 1)
    tables = [first, second.replace({"ill": "sick", "well": "healthy"})]
    for positive in ((), ("ill",)):
        with pytest.raises(FedlensError, match="some have 'healthy', 'sick', and others 'ill', 'well'"):
            helpers.agreed(tmp_path, tables, positive=positive)
    assert helpers.agreed(tmp_path, tables, positive=("ill", "sick"))[1].plan.columns.target.task == "binary"
    federation = helpers.federation_of(tmp_path, tables)
    assert len(agree_on_columns(federation, data=DataSettings(target="outcome"), task="multiclass").counts.classes) == 4
    assert helpers.agreed(tmp_path, [first, second])[1].warnings == []
    (warning,) = helpers.agreed(tmp_path, [first, second.assign(ward=second["ward"].str[0])])[1].warnings
    assert "Sites share no value of 'ward'" in warning


@pytest.mark.parametrize("ranges", [{}, {"pulse": (0, 400)}])
@pytest.mark.parametrize("factor", [1, 1.2, 0.01, 18])
def test_a_site_with_another_unit_is_a_warning(tmp_path, factor, ranges):
    tables = [helpers.patients(300, seed) for seed in range(3)]
    tables[2]["pulse"] *= factor
    federation, agreement = helpers.agreed(tmp_path, tables, ranges=ranges)
    found = helpers.examine(federation, agreement)
    assert ["'pulse'" in warning for warning in found] == [True] * (factor in (0.01, 18))


def test_the_result_warns_of_a_target_in_another_unit_and_of_other_words(tmp_path):
    first, second = helpers.patients(300), helpers.patients(300, 1)
    second = second.assign(pulse=second["pulse"] * 60, ward=second["ward"].str[0])
    words, unit = helpers.run(tmp_path, [first, second], "data.target=pulse", *helpers.NO_AUDIT).summary["warnings"][
        -2:
    ]
    assert ("'ward'" in words, "'pulse' lie far" in unit) == (True, True)


def test_yes_and_no_are_numbers_in_a_flag_and_nowhere_else():
    table = Table(pd.DataFrame({"a": ["1", "No", "TRUE", ""]}))
    np.testing.assert_array_equal(Numeric(name="a", high=1, whole=True).values(table), [1, 0, 1, np.nan])
    with pytest.raises(FedlensError, match="has 'No' in row 2"):
        Numeric(name="a", high=9, whole=True).values(table)


@pytest.mark.parametrize(
    "written",
    [lambda pulse: "<75" if pulse < 75 else pulse, lambda pulse: f"{pulse:.0f} bpm"],
    ids=["mostly below a limit", "with a unit"],
)
def test_measurements_that_are_mostly_text_never_become_categories(tmp_path, written):
    rows = helpers.patients(600)
    with pytest.raises(SiteFailure, match="text in the numeric column 'pulse'"):
        helpers.agreed(tmp_path, [rows.assign(pulse=rows["pulse"].map(written))])


def test_a_few_numbers_among_text_a_dot_for_a_class_and_row_numbers_are_each_named(tmp_path):
    rows = helpers.patients(600)
    rows["births"] = (rows["age"] % 6).astype(object).mask(rows.index % 5 < 3, "not applicable")
    rows.loc[:29, "outcome"] = "."
    rows.set_axis(rows.index % 300).to_csv(tmp_path / "rows.csv")
    agreement = helpers.agreed(tmp_path, [tmp_path / "rows.csv"])[1]
    assert (agreement.plan.columns.target.classes, agreement.counts.rows["without_target"]) == (("well", "ill"), 30)
    assert "row numbers" in agreement.set_aside["column 1"]
    assert ["'births' has numbers and text" in warning for warning in agreement.warnings] == [True]


def test_compact_rows_are_one_hot_rows_in_the_room_of_their_columns(tmp_path):
    rows = helpers.patients(3000).assign(code=lambda rows: "c" + (rows.index % 40).astype(str))
    schema = helpers.agreed(tmp_path, [rows])[1].plan.columns
    rows.loc[5, "code"] = "unseen"
    x, (code, block) = schema.encode_compactly(Table(rows)), schema.blocks[-1]
    expected = OneHotEncoder(categories=[list(code.categories)], handle_unknown="ignore").fit_transform(rows[["code"]])
    chosen = np.array([2999, 5, 0, 5])
    np.testing.assert_array_equal(x[:][:, block], expected.toarray())
    np.testing.assert_array_equal(x.among(chosen)[1:], x[:][chosen[1:]])
    assert x.compact.nbytes <= 8 * len(rows) * len(schema.features)


def test_new_rows_that_are_unlike_the_training_rows_are_named(patients, tmp_path):
    result, rows = patients
    assert result.warnings(rows) == []
    odd = rows.assign(ward=rows["ward"].replace("east", "orient"), pulse=rows["pulse"] / 100)
    odd.assign(outcome=rows["outcome"].replace("ill", "sick")).to_csv(tmp_path / "odd.csv", index=False)
    explained = helpers.cli("explain", result.folder, tmp_path / "odd.csv", "--out", tmp_path / "why.csv")
    assert f"In {rows['ward'].eq('east').sum()} of 300 rows, 'ward' has a category" in explained
    assert "In 300 of 300 rows, 'pulse' has a value well outside" in explained
    assert "does not know, such as 'sick'" in helpers.cli("evaluate", result.folder, tmp_path / "odd.csv")


def test_a_constant_fraction_is_set_aside_and_gaps_at_random_in_grouped_rows_are_no_warning(tmp_path):
    for seed in range(4):
        tables = [helpers.patients(600, 3 * seed + site).assign(unit=7.3) for site in range(3)]
        tables = [rows.assign(patient_id=rows["patient_id"][::20].repeat(20).to_numpy()) for rows in tables]
        federation, agreement = helpers.agreed(tmp_path / str(seed), tables, group="patient_id")
        assert agreement.set_aside["unit"] == "is the same for all but a few"
        assert helpers.examine(federation, agreement) == []

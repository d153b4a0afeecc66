"""Columns that are not what they seem: codes, piles, dates, other units, and targets."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import helpers
from fedlens.data.labels import nearly_equal
from fedlens.errors import FedlensError
from fedlens.privacy.policy import Promise
from fedlens.reading import Reading, Table, read_table
from fedlens.tables.columns.agreement import agree_on_columns
from fedlens.tables.columns.header import DataSettings
from fedlens.tables.columns.piles import far_values


def with_column(values, count=600, seed=0, name="x"):
    rows = helpers.patients(count, seed).drop(columns="patient_id")
    return rows.assign(**{name: np.random.default_rng(seed + 99).choice(values, count)})


def feature(agreement, name="x"):
    return next(one for one in agreement.plan.columns.features if one.name == name)


def with_task(folder, tables, task, **data):
    settings = DataSettings(**{"target": "outcome"} | data)
    return agree_on_columns(helpers.federation_of(folder, tables), data=settings, task=task)


def privately(folder, tables, **data):
    federation = helpers.federation_of(folder, tables, Promise(epsilon=30, unit="record"))
    return agree_on_columns(federation, data=DataSettings(**{"target": "outcome"} | data))


@pytest.mark.parametrize(
    ("codes", "types"),
    [
        (["250.0", "250.00", "401.9"], {"x": "categorical"}),
        (["038.9", "38.9", "401.9"], {}),
        (["0117", "117", "3893"], {}),
        (["1", "1,2", "1,3", "2", "2,3", "3"], {}),
        (["1", "10000000000000001", "10000000000000002"], {}),
    ],
)
def test_codes_keep_their_spelling(tmp_path, codes, types):
    rows = with_column(codes)
    agreement = helpers.agreed(tmp_path, [rows], types=types)[1]
    table = read_table(tmp_path / "site-1.csv", agreement.plan.source.reading, ["outcome"])
    assert sorted(feature(agreement).categories) == sorted(codes)
    assert np.array(feature(agreement).categories)[feature(agreement).codes(table)].tolist() == rows["x"].tolist()


def test_a_site_that_lost_its_zeros_matches_and_one_that_kept_them_does_not(tmp_path):
    kept = with_column(["02139", "10115"])
    for other, expected in (
        (["2139", "10115"], ("02139", "10115")),
        (["2139", "0501"], ("0501", "02139", "2139", "10115")),
    ):
        assert feature(helpers.agreed(tmp_path, [kept, with_column(other, seed=1)])[1]).categories == expected
    mixed = helpers.agreed(tmp_path, [with_column(["1", "1.0", "2.0"])], types={"x": "categorical"})[1]
    assert feature(mixed).categories == ("1", "2")


def test_codes_are_codes_under_privacy_and_in_a_simulations_sites(tmp_path):
    rows = with_column(["02139", "10115", "80331"], 1500)
    assert feature(privately(tmp_path, [rows])).categories == ("02139", "10115", "80331")
    rows.assign(x=rows["x"].str[1:].str.lstrip("0"), dose=rows["dose"].round(1)).to_parquet(tmp_path / "typed.parquet")
    rows.assign(x=[".", *range(1, 1500)]).to_csv(tmp_path / "marked.csv", index=False)
    for name, kind in (("typed.parquet", "categorical"), ("marked.csv", "identifier")):
        words = ["--data", tmp_path / name, "--target", "outcome", *helpers.as_flags(helpers.NO_AUDIT)]
        shown = helpers.cli("run", "fedshap_fcm", *words, "--in-process", "--overwrite", "--out", tmp_path / "out")
        assert ("'x' is read as codes" in shown, "'x' is an identifier" in shown) == (kind[0] == "c", kind[0] == "i")


def test_long_identifiers_with_gaps_pass_through_and_group_unrounded(patients, tmp_path):
    result, rows = patients
    identifiers = pd.array([None, *range(10**17, 10**17 + len(rows) - 1)], "Int64")
    rows.assign(patient_id=identifiers).to_csv(tmp_path / "rows.csv", index=False)
    rows.assign(patient_id=identifiers).to_parquet(tmp_path / "rows.parquet")
    for path in (tmp_path / "rows.csv", tmp_path / "rows.parquet"):
        helpers.cli("explain", result.folder, path, "--out", tmp_path / "why.csv")
        assert pd.read_csv(tmp_path / "why.csv", dtype=str)["patient_id"][1:].tolist() == list(
            map(str, identifiers[1:])
        )
        assert helpers.agreed(tmp_path, [path])[1].set_aside["patient_id"] == "is an identifier"
        counts = helpers.agreed(tmp_path, [path], blur=0, group="patient_id")[1].counts
        assert counts.people == counts.rows["train"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [300, 20_000])
def test_piles_are_found_by_their_shape_and_tails_are_not(seed, count):
    rng = np.random.default_rng(seed)
    bodies = {
        (98,): rng.integers(0, 13, count),
        (-3,): rng.integers(5, 10, count),
        (0,): rng.normal(240, 40, count).round(),
        (-9, 97, 98, 99): rng.integers(1, 8, count),
        (7777, 9999): rng.lognormal(3, 0.5, count).round(1),
        (8, 9): rng.integers(1, 3, count),
        (6666, 7777, 8888, 9999): rng.integers(20, 90, count),
        (555, 999): rng.integers(20, 90, count),
        (-99, -88, -77, -66, -55): rng.integers(20, 90, count),
    }
    for piles, body in bodies.items():
        assert set(piles) <= set(far_values(np.append(body, np.repeat(piles, count // 20))))
    tails = [rng.poisson(0.6, count), rng.negative_binomial(0.5, 0.3, count), rng.pareto(1.2, count).round()]
    tails += [
        rng.choice([5, 10, 20, 40, 80], count),
        rng.choice([3, 6, 7], count),
        rng.lognormal(8, 1, count).round(-3),
    ]
    for tail in tails:
        assert all(np.sum(tail == value) < 5 for value in far_values(tail.astype(float)))


@pytest.mark.parametrize("job", ["fedshap_fcm", "fraud_fedavg"])
def test_a_pile_leaves_its_column_whole_and_is_explained_as_itself(tmp_path, job):
    rng = np.random.default_rng(0)
    score, refused = rng.integers(1, 8, 2400), rng.random(2400) < 0.06
    rows = pd.DataFrame({"score": np.where(refused, 7777, score), "age": rng.normal(60, 9, 2400).round(1)})
    rows["outcome"] = (1.2 * (score - 4) + rng.logistic(size=2400) > 0).astype(int)
    settings = ["data.target=outcome", *helpers.NO_AUDIT, "training.rounds=12"]
    result = helpers.run(tmp_path, [rows[:600], rows[600:1200]], *settings, job=job)
    best = roc_auc_score(rows["outcome"][1200:], np.where(refused, 4, score)[1200:])
    assert roc_auc_score(rows["outcome"][1200:], result.predict(rows[1200:])[:, 1]) > best - 0.02
    assert set(result.background["score"]) <= {*range(1, 8), 7777}
    assert (result.warnings(rows[refused]), set(result.readable(rows[refused])["score"])) == ([], {7777})
    assert "data.missing.score=7777" in result.summary["warnings"][0]


def test_a_pile_that_is_too_rare_to_name_or_under_noise_does_not_stretch_the_range(tmp_path):
    tables = [with_column(range(1, 8), 200, seed) for seed in range(5)]
    for rows in tables:
        rows.loc[:3, "x"] = 7777
    agreement = helpers.agreed(tmp_path, tables)[1]
    assert (feature(agreement).high, feature(agreement).piles) == (7, ())
    rows = with_column([*range(1, 8), 7777], 3000)
    noised = feature(privately(tmp_path, [rows]))
    assert noised.high <= 8
    np.testing.assert_array_equal(noised.encode(Table(rows), False)[:, -1], rows["x"] == 7777)


def test_what_is_far_off_at_one_site_and_ordinary_at_another_is_no_pile(tmp_path):
    tables = [with_column([*range(1, 6), 30]), with_column(range(1, 41), seed=1)]
    found = feature(helpers.agreed(tmp_path, tables)[1])
    assert (found.piles, found.centre) == ((), pytest.approx(pd.concat(tables)["x"].mean(), rel=0.05))


def test_dates_are_set_aside_in_any_spelling_and_amounts_are_not(tmp_path):
    rng, rows = np.random.default_rng(0), helpers.patients(2000)
    days = pd.Series(pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(700, size=2000), "D"))
    forms = {"a": "%Y%m%d", "b": "%Y-%m", "c": "%d%b%Y", "d": "%b-%Y", "e": "%Y%m", "f": "%d%m%Y"}
    serials = (days - pd.Timestamp("1899-12-30")).dt.days
    rows = rows.assign(**{name: days.dt.strftime(form) for name, form in forms.items()}, visitDate=serials)
    rows = rows.assign(salary=rng.normal(45_000, 6000, 2000).round(), price=rng.integers(150_000, 260_000, 2000))
    rows = rows.assign(mandate=rows["salary"] - 5000, paid_to_date=rows["salary"] - 9000)
    for agreement in (helpers.agreed(tmp_path, [rows])[1], privately(tmp_path, [rows])):
        assert {name for name, why in agreement.set_aside.items() if "dates" in why} == {*forms, "visitDate"}
    assert "dates" in helpers.agreed(tmp_path, [rows.assign(seen=serials)])[1].set_aside["seen"]


def weighed(means, deviation=0.19):
    rng = np.random.default_rng(0)
    tables = [helpers.patients(200, seed) for seed in range(len(means))]
    return [
        rows.assign(weight=rng.lognormal(np.log(mean), deviation, 200))
        for rows, mean in zip(tables, means, strict=True)
    ]


@pytest.mark.parametrize(
    ("means", "named"),
    [
        ([78, 80, 172], "'site-3'"),
        ([78, 172], "'site-2'"),
        ([170, 78, 172, 80], "'site-1', 'site-3'"),
        ([172, 170, 175, 165, 78], "'site-5'"),
        ([70, 78, 92], None),
        ([40, 55, 75, 100, 135, 180], None),
    ],
)
def test_a_site_that_weighs_in_pounds_is_named_and_sites_that_differ_by_degrees_are_not(tmp_path, means, named):
    found = helpers.examine(*helpers.agreed(tmp_path, weighed(means)))
    assert [warning.partition(", the values of 'weight'")[0] for warning in found] == [f"At site {named}"] * bool(named)


def test_gustos_regions_raise_no_warning_until_one_has_pounds(real_data, tmp_path):
    regions = [rows for _, rows in pd.read_csv(real_data / "tabular/gusto.csv.gz").groupby("regl")]
    regions = [rows[["age", "height", "weight", "sysbp", "pulse", "sex", "day30"]] for rows in regions]
    regions[4] = regions[4].assign(weight=regions[4]["weight"] * 2.2)
    federation, agreement = helpers.agreed(tmp_path, regions, target="day30")
    (warning,) = agreement.warnings + helpers.examine(federation, agreement)
    assert "At site 'site-5', the values of 'weight'" in warning


@pytest.mark.parametrize(("first", "second"), [([0, 1], [1, 2]), (["F", "M"], ["M", "W"]), ([1, 2], [1, 2])])
def test_two_codings_of_a_two_valued_column_are_named(tmp_path, first, second):
    warnings = helpers.agreed(tmp_path, [with_column(first), with_column(second, seed=1)])[1].warnings
    expected = f"'{first[0]}' and '{first[1]}' at site 'site-1'; '{second[0]}' and '{second[1]}' at site 'site-2'"
    assert [expected in warning for warning in warnings] == [True] * (first != second)


@pytest.mark.parametrize("positive", [(), ("1",)])
def test_two_codings_of_the_target_stop_the_job(tmp_path, positive):
    tables = [with_column([0, 1], name="outcome"), with_column([1, 2], seed=1, name="outcome")]
    for agree in (helpers.agreed, privately):
        with pytest.raises(FedlensError, match="Sites code 'outcome' differently"):
            agree(tmp_path, tables, positive=positive)


@pytest.mark.parametrize(
    ("labels", "positive", "expected"),
    [
        (["NO", ">30", "<30"], "<30", ["<30"]),
        (["NO", ">30", "<30"], "<30,>30", ["<30", ">30"]),
        (["<30", "31", "45", "29"], "<30", ["<30"]),
        (["12", "31", "45", "29"], "<30", ["12", "29"]),
        (["0117", "117", "5"], "117", ["117"]),
    ],
)
def test_the_positive_class_is_a_label_if_the_column_has_it_and_else_a_rule(tmp_path, labels, positive, expected):
    rows = with_column(labels, name="outcome")
    schema = helpers.agreed(tmp_path, [rows], positive=positive)[1].plan.columns
    np.testing.assert_array_equal(schema.target.values(schema.table(rows)), rows["outcome"].isin(expected))


def test_labels_nearly_equal_by_a_slip_and_not_by_their_meaning():
    slips = [(">50K", ">50K."), ("positive", "postive"), ("Décès", "deces"), ("re-admitted", "readmitted")]
    others = [("<30", ">30"), ("type I", "type II"), ("typical", "atypical"), ("A+", "A-"), ("male", "female")]
    others.append(("groupA", "groupB"))
    assert [nearly_equal(*pair) for pair in slips + others] == [True] * len(slips) + [False] * len(others)


def test_a_label_that_nearly_equals_the_positive_one_is_never_silently_negative(tmp_path):
    rows = with_column(["fraud", "fraud.", "legit"], name="outcome")
    for positive in ((), ("fraud",)):
        with pytest.raises(FedlensError, match=r"'fraud\.'"):
            helpers.agreed(tmp_path, [rows], positive=positive)
    new = Table(pd.DataFrame({"outcome": ["fraud", "fraud.", "fruad", "other"]}))
    target = with_task(tmp_path, [rows], "binary", positive="fraud").plan.columns.target
    np.testing.assert_array_equal(target.values(new), [1, 0, np.nan, 0])


def test_a_count_keeps_its_highest_rows_and_a_pile_in_a_value_stops_the_job(tmp_path):
    rows = with_column(range(5), name="outcome")
    assert helpers.agreed(tmp_path, [rows])[1].plan.columns.target.task == "multiclass"
    rows.loc[:2, "outcome"] = [5, 6, 7]
    agreement = helpers.agreed(tmp_path, [rows], blur=0)[1]
    assert (agreement.plan.columns.target.task, sum(agreement.counts.rows.values())) == ("regression", 600)
    rows = with_column([*range(20), 999], name="outcome")
    with pytest.raises(FedlensError, match=r"data\.missing\.outcome=999"):
        helpers.agreed(tmp_path, [rows])
    for remedy in ({"missing": {"outcome": "999"}}, {"ranges": {"outcome": (0, 999)}}):
        assert helpers.agreed(tmp_path, [rows], **remedy)[1].plan.columns.target.task == "regression"


@pytest.mark.parametrize(("name", "words"), [("fu_days", "like a follow-up time"), ("x", "an AUROC above 0.9")])
def test_a_follow_up_time_is_a_warning_by_its_name_or_by_its_strength(tmp_path, name, words):
    rng, rows = np.random.default_rng(0), helpers.patients(1500).drop(columns="age")
    died, left = rng.exponential(500, 1500), rng.uniform(200, 300, 1500) if name == "x" else rng.uniform(0, 900, 1500)
    rows = rows.assign(**{name: np.minimum(died, left).round()}, outcome=(died < left).astype(int))
    rows = rows.assign(outcome=rows["outcome"] * (died < 350))
    (warning,) = helpers.examine(*helpers.agreed(tmp_path, [rows]))
    assert (f"'{name}'" in warning, words in warning) == (True, True)


def test_na_is_a_category_once_it_is_declared(tmp_path):
    rows = with_column(["EU", "NA", "AS", "SA", ""])
    assert "data.values.x=AS,EU,SA,NA" in helpers.agreed(tmp_path, [rows])[1].warnings[0]
    agreement = helpers.agreed(tmp_path, [rows], values={"x": "AS,EU,SA,NA"})[1]
    table = read_table(tmp_path / "site-1.csv", agreement.plan.source.reading, ["outcome"])
    assert (feature(agreement).codes(table) == 3).tolist() == rows["x"].eq("NA").tolist()


@pytest.mark.parametrize(("encoding", "town"), [("cp1250", "Plzeň"), ("cp1251", "да"), ("utf-16-le", "Łódź")])
def test_another_encoding_never_silently_gives_other_categories(tmp_path, encoding, town):
    with_column([town, "Brno"]).to_csv(path := tmp_path / "legacy.csv", index=False, encoding=encoding)
    try:
        said = helpers.agreed(tmp_path, [path])[1].warnings[0]
    except FedlensError:
        with pytest.raises(FedlensError) as refusal:
            read_table(path, Reading())
        said = str(refusal.value)
    assert "data.encoding" in said
    agreement = helpers.agreed(tmp_path, [path, with_column([town, "Brno"], seed=1)], encoding=encoding)[1]
    assert (set(feature(agreement).categories), agreement.warnings) == ({town, "Brno"}, [])


@pytest.fixture(scope="module")
def coded(tmp_path_factory):
    rows = with_column(["None", "statin", "insulin"], 900, name="drug").assign(icd=["250.0", "250.00", "401.9"] * 300)
    settings = ["data.target=outcome", "data.types.icd=categorical", *helpers.NO_AUDIT]
    return helpers.run(tmp_path_factory.mktemp("coded"), [rows[:400], rows[400:800]], *settings), rows[800:]


def test_rows_that_pandas_read_get_the_commands_predictions_or_an_error(coded, tmp_path):
    result, rows = coded
    rows.to_csv(path := tmp_path / "new.csv", index=False)
    helpers.cli("explain", result.folder, path, "--out", tmp_path / "why.csv")
    expected = pd.read_csv(tmp_path / "why.csv")["probability:ill"]
    np.testing.assert_allclose(result.predict(pd.read_csv(path, dtype={"icd": str}))[:, 1], expected, atol=1e-6)
    with pytest.raises(FedlensError, match=r"cannot tell '250\.0', '250\.00'"):
        result.predict(pd.read_csv(path))


def test_blanks_that_training_never_saw_are_a_warning_and_a_blank_column_an_error(coded, tmp_path):
    result, rows = coded
    assert result.warnings(rows) == []
    assert "In 3 of 3 rows, 'age' is blank" in result.warnings(rows[:3].assign(age=None))[0]
    rows.assign(dose=None).to_csv(path := tmp_path / "new.csv", index=False)
    assert "Warning" not in helpers.cli("evaluate", result.folder, path)
    rows.assign(ward=None).to_csv(path, index=False)
    with pytest.raises(FedlensError, match="'ward' is empty in all 100 rows"):
        helpers.cli("evaluate", result.folder, path)


def test_any_word_for_yes_is_positive_and_two_words_for_it_are_no_two_classes(tmp_path):
    for yes, no in ("tf", "+-"):
        rows = with_column([yes, yes, no], name="outcome")
        assert helpers.agreed(tmp_path, [rows])[1].plan.columns.target.classes == (no, yes)
    with pytest.raises(FedlensError, match="has both 'Y' and 'Yes'"):
        helpers.agreed(tmp_path, [with_column(["Yes", "Y", "No"], name="outcome")])

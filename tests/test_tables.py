"""Files as people save them, and sites that differ."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest

import helpers
from fedlens.data.agreement import agree
from fedlens.data.grid import MAX_COLUMNS
from fedlens.data.reading import read_table
from fedlens.data.schema import Categorical, Numeric
from fedlens.data.settings import DataSettings, Reading
from fedlens.data.splitting import split_table
from fedlens.data.table import Table
from fedlens.data.warnings import find_warnings
from fedlens.errors import FedlensError, SiteFailure


def saved(rows, path, rng):
    """`rows` in a form drawn at random. Returns the file, and whether it has a header."""
    separator, header = rng.choice([",", ";", "\t", "|"]), rng.random() < 0.8
    comma, pad = separator != "," and rng.random() < 0.5, " " * (rng.random() < 0.3)
    cells = rows.astype(object).map(
        lambda cell: rng.choice(["", "?", "N/A"]) if pd.isna(cell) else str(cell).replace(".", "," if comma else ".")
    )
    lines = [list(rows.columns)] * header + cells.to_numpy().tolist()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    lines = [[pad + cell + pad for cell in line] for line in lines]
    if rng.random() < 0.3:
        lines = [[*line, ""] for line in lines]
    if rng.random() < 0.4:
        lines.insert(rng.integers(2, len(lines)), rng.choice([0, len(lines[0])]) * [""])
    if header and rng.random() < 0.4:
        lines = [["Export of the ward's patients"], [], *lines]
    kind = rng.choice(["csv", "csv", "csv.gz", "xlsx"] if not comma else ["csv", "csv.gz"])
    if kind == "xlsx":
        pd.DataFrame([line + [""] * (len(lines[-1]) - len(line)) for line in lines]).to_excel(
            path.with_suffix(".xlsx"), header=False, index=False
        )
    else:
        text = io.StringIO()
        csv.writer(
            text, delimiter=separator, quoting=int(quoting), lineterminator=rng.choice(["\n", "\r\n"])
        ).writerows(lines)
        content = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
        path.with_suffix(f".{kind}").write_bytes(gzip.compress(content) if kind == "csv.gz" else content)
    return path.with_suffix(f".{kind}"), header


@pytest.mark.parametrize("seed", range(60))
def test_a_table_reads_back_the_same_in_any_form(tmp_path, seed):
    rows = helpers.patients(40, seed).replace({"north": "Nördlich, alt", "south": 'süd; "neu"'})
    path, header = saved(rows, tmp_path / "rows", np.random.default_rng(seed))
    table = read_table(path, Reading(names=() if header else tuple(rows.columns)), ["outcome"])
    for name in ("age", "dose", "pulse"):
        np.testing.assert_array_equal(table.numbers(name), rows[name])
    for name in ("patient_id", "ward", "outcome"):
        assert list(np.array(table.labels(name).names)[table.labels(name).codes]) == list(rows[name])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("a,outcome\n", "no rows"),
        ("a;outcome\n1,234;x\n2,500;y\n", "data.decimal"),
        ("a,b,outcome\n1,2,x\n3,4,y\n5,y\n6,7,x\n", "line 4 has 2 cells"),
        ("a,b,outcome\np,2,x\nq,4,y\nTotal,6,\n", "last row is marked 'Total'"),
        ('outcome\ta\tb\nx\t1\tp\ny\t2\tp\nx\t2\t"see chart\nx\t3\tp\ny\t4\tp\n', "lone quotation mark in row 3"),
        ("a,outcome\n" + "1.250,x\n" * 30 + '"1,5",y\n', "reads two ways"),
        ("a,A,outcome\n1,2,x\n3,4,y\n", "Two columns"),
        ("a,b,outcom\nx,u,p\ny,v,q\n", "Did you mean 'outcom'"),
        ("\0\1\2" * 50, "not text"),
        (
            ",".join(["1"] * MAX_COLUMNS + ["outcome"]) + "\n" + ",".join(["2"] * (MAX_COLUMNS + 1)),
            "the limit is 2,000",
        ),
    ],
    ids=range(11),
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, text, cause):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(FedlensError, match=cause):
        read_table(tmp_path / "rows.csv", Reading(), ["outcome"])


def test_what_comes_late_in_a_long_file_is_read_as_at_its_start(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b,outcome\n" + "1,0.5,x\n" * 200 + "2.5, 7 ,y\n$3,#N/A,y\n")
    table = read_table(tmp_path / "rows.csv", Reading(), ["outcome"])
    np.testing.assert_array_equal([table.numbers("a")[-2:], table.numbers("b")[-2:]], [[2.5, 3], [7, np.nan]])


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
    assert mixed.rows == clean.rows
    table = Table(second, {})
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
    assert (agreement.plan.columns.target.classes, agreement.rows["without_target"]) == (("well", "ill"), 20)


def test_one_persons_rows_stay_together_and_an_added_row_moves_none(tmp_path):
    rows = helpers.patients(600).assign(patient_id=np.arange(600) // 3 + 1000)
    with pytest.raises(FedlensError, match=r"data\.group=patient_id"):
        helpers.agreed(tmp_path, [rows])
    holdout = helpers.agreed(tmp_path, [rows], group="patient_id")[1].plan.holdout
    parts = holdout.parts(Table(rows, {}))
    assert (rows.assign(part=parts).groupby("patient_id")["part"].nunique() == 1).all()
    assert set(parts) == {0, 1, 2}
    by_content = holdout.model_copy(update={"group": None})
    np.testing.assert_array_equal(
        by_content.parts(Table(pd.concat([rows[5:], rows]), {}))[:595], by_content.parts(Table(rows, {}))[5:]
    )


@pytest.mark.parametrize("dates", [False, True])
def test_a_split_in_time_holds_out_the_latest_rows(tmp_path, dates):
    rows = helpers.patients(1000)
    rows["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rows.index, "h") if dates else rows.index * 7 - 300
    agreement = helpers.agreed(tmp_path, [rows[::2], rows[1::2]], time="when")[1]
    parts = agreement.plan.holdout.parts(Table(rows, {}))
    assert (np.diff(parts) >= 0).all()
    np.testing.assert_allclose(np.bincount(parts), [800, 100, 100], atol=2)
    assert "when" not in agreement.plan.columns.names


@pytest.mark.parametrize(("split", "skewed"), [("iid", False), ("dirichlet", True), ("skewed", True)])
def test_splits_are_as_uneven_as_they_say(split, skewed):
    rows = helpers.patients(2000)
    rates = rows["outcome"].eq("ill").groupby(split_table(Table(rows, {}), "outcome", None, 5, split, 0)).mean()
    assert len(rates) == 5
    assert (np.ptp(rates) > 0.3) == skewed


def test_a_giveaway_and_a_code_for_missing_are_named(tmp_path):
    rows = helpers.patients(600)
    federation, agreement = helpers.agreed(tmp_path / "clean", [rows])
    assert find_warnings(federation, agreement.plan) == []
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


def test_the_heart_datas_cholesterol_is_named(real_data, tmp_path):
    from heart import NAMES, hospitals

    for missing, words in (
        ({}, "'chol' is exactly 0"),
        ({"chol": "0"}, "'chol' nearly gives away 'num' by being missing"),
    ):
        federation, agreement = helpers.agreed(
            tmp_path, list(hospitals().values()), target="num", positive=">0", names=NAMES, missing=missing
        )
        assert any(words in warning for warning in find_warnings(federation, agreement.plan))


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        ("A,1.5,legit\nB,2.5,fraud\nC,3.5,legit\n", "holder,amount,fraud", ["fraud"]),
        ("A,unknown,flu,yes\nB,31,cold,no\nC,45,gout,yes\nD,52,cold,no\n", "", ["4"]),
        ("A,tall,flu,yes\nB,31,cold,no\nC,45,gout,yes\nD,52,cold,no\n", "", ["4"]),
    ],
)
def test_a_row_of_data_never_passes_for_the_header(tmp_path, text, names, expected):
    (tmp_path / "rows.csv").write_text(text)
    assert len(read_table(tmp_path / "rows.csv", Reading(names=names), expected)) == text.count("\n")


@pytest.mark.parametrize(("column", "form"), [("contact", "p{}@example.org"), ("Last Name", "N{}"), ("who", "W{}")])
def test_people_with_several_rows_are_not_named_as_categories(tmp_path, column, form):
    rows = (
        helpers.patients(480)
        .drop(columns="patient_id")
        .assign(**{column: [form.format(row // 8) for row in range(480)]})
    )
    federation = helpers.federation_of(tmp_path, [rows])
    try:
        said = agree(federation, DataSettings(target="outcome"), None, 0).set_aside[column]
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


def test_a_file_far_past_the_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    header = ",".join(f"c{number}" for number in range(50_000)) + ",outcome\n"
    row = gzip.compress(b"1," * 50_000 + b"x\n")
    (tmp_path / "wide.csv.gz").write_bytes(gzip.compress(header.encode()) + row * 50_000)  # 5 GB of text
    refused = helpers.command("check", tmp_path / "wide.csv.gz", "--target", "outcome", preexec_fn=cap)
    assert "it has 50,001 columns, and the limit is 2,000" in refused.stderr


@pytest.mark.parametrize(
    "text",
    [
        'a, who, outcome\n1.5, "x, y", "outcome"\n20.25, "z", "none"\n',
        '  a  who  outcome\n  1.5  "x, y"  outcome\n20.25     z  none\n',
    ],
)
def test_padding_and_a_label_that_is_also_a_name_change_nothing(tmp_path, text):
    (tmp_path / "rows.txt").write_text(text)
    table = read_table(tmp_path / "rows.txt", Reading(), ["outcome"])
    assert (table.numbers("a").tolist(), table.labels("who").names) == ([1.5, 20.25], ["x, y", "z"])


def test_parquet_may_have_decimal_commas_as_text_and_lists(tmp_path):
    pd.DataFrame({"a": ["1,5", "2,25"], "b": [1.234, 5.0], "tags": [["x", "y"], []], "outcome": "z"}).to_parquet(
        tmp_path / "rows.parquet"
    )
    table = read_table(tmp_path / "rows.parquet", Reading())
    assert [table.numbers("a").tolist(), table.numbers("b").tolist(), table.labels("tags").names] == [
        [1.5, 2.25],
        [1.234, 5],
        ["x|y"],
    ]

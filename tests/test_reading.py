"""Files as people save them."""

import csv
import datetime
import gzip
import io

import numpy as np
import pandas as pd
import pyarrow.parquet
import pyreadstat
import pytest

import helpers
from fedlens.errors import FedlensError
from fedlens.reading.reader import read_table
from fedlens.reading.settings import Reading
from fedlens.reading.table import MAX_COLUMNS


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
        ("a,A,outcome\n1,2,x\n3,4,y\n", "'a' and 'A' differ only in letter case"),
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


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("a,outcome\n1.012,x\n1.007,y\n", "comma", [1.012, 1.007]),
        ("a;outcome\n1,012;x\n1,007;y\n", "comma", [1.012, 1.007]),
        ("a;outcome\n1,012;x\n1,007;y\n", "point", [1012, 1007]),
        ("a;b;outcome\n1,012;2,5;x\n1,007;3,5;y\n", "point", [1.012, 1.007]),
        ("a\toutcome\n1.012\tx\n1.007\ty\n", "comma", [1012, 1007]),
        ("a;b;outcome\n1.012;2,5;x\n1.007;3,5;y\n", None, [1012, 1007]),
        ("a;b;outcome\n1.012;2.5;x\n1.007;3;y\n", "comma", [1012, 1007]),
        ('a,b,outcome\n1.012,"2,5",x\n1.007,"3,5",y\n', "point", [1.012, 1.007]),
        ('a,b,outcome\n1.012,"2,5",x\n1.007,"3,5",y\n', None, "Set data.decimal"),
        ("a;b;outcome\n1.012;2,5;x\n1.007;3,5;y\n", "point", "contradict data.decimal"),
    ],
)
def test_the_decimal_setting_settles_only_what_the_file_leaves_open(tmp_path, text, decimal, expected):
    (path := tmp_path / "rows.csv").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(FedlensError, match=expected):
            read_table(path, Reading(decimal=decimal), ["outcome"])
    else:
        assert read_table(path, Reading(decimal=decimal), ["outcome"]).numbers("a").tolist() == expected


def test_under_privacy_no_rows_overrule_the_decimal_setting(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a;b;outcome\n" + "1.012;2.5;x\n" * 9)
    read = [read_table(path, Reading(decimal="comma"), ["outcome"], private=private) for private in (False, True)]
    assert [table.numbers("a")[0] for table in read] == [1.012, 1012]


def test_pairs_of_codes_beside_decimal_points_stay_labels(tmp_path):
    (path := tmp_path / "rows.csv").write_text('a,b,outcome\n"1,2",0.5,x\n"2,3",1.5,y\n')
    assert read_table(path, Reading(), ["outcome"]).labels("a").names == ["1,2", "2,3"]


def test_row_names_as_r_writes_them_shift_no_column(tmp_path):
    (path := tmp_path / "rows.txt").write_text('"a" "outcome"\n"1" 0.5 "x"\n"2" 7.5 "y"\n')
    assert read_table(path, Reading(), ["outcome"]).numbers("a").tolist() == [0.5, 7.5]
    path.write_text("a,outcome\n1,0.5,x\n2,7.5,y\n")
    with pytest.raises(FedlensError, match="header has 2 cells"):
        read_table(path, Reading(), ["outcome"])


def test_a_list_of_variables_is_not_the_table_but_a_second_table_is_named(tmp_path):
    rows = helpers.patients(30).assign(seen=datetime.date(2024, 3, 1))
    sheets = {"codebook": pd.DataFrame({"variable": rows.columns, "meaning": "…"}), "2023": rows}
    for path, more in ((tmp_path / "one.xlsx", {}), (tmp_path / "two.xlsx", {"2024": rows})):
        with pd.ExcelWriter(path) as book:
            for name, sheet in (sheets | more).items():
                sheet.to_excel(book, sheet_name=name, index=False)
    table = read_table(tmp_path / "one.xlsx", Reading(), ["outcome"])
    assert (table.numbers("age").tolist(), table.labels("seen").names) == (rows["age"].tolist(), ["2024-03-01"])
    with pytest.raises(FedlensError, match="'2023', '2024' could be the table"):
        read_table(tmp_path / "two.xlsx", Reading(), ["outcome"])


@pytest.mark.parametrize("form", [{"sep": ";", "decimal": ","}, {"sep": " ", "na_rep": "NA"}])
def test_numbers_are_kept_as_numbers_but_a_long_identifier_is_not_rounded(tmp_path, form):
    rows = helpers.patients(200).assign(patient_id=10**17 + np.arange(200))
    rows.to_csv(tmp_path / "rows.csv", index=False, **form)
    table = read_table(tmp_path / "rows.csv", Reading(), ["outcome"])
    assert (table.column("dose").dtype, len(table.labels("patient_id").names)) == (float, 200)


def test_a_missing_cell_does_not_merge_parquets_long_identifiers(tmp_path):
    identifiers = [10**17 + number for number in range(3)]
    pyarrow.parquet.write_table(pyarrow.table({"id": [*identifiers, None], "y": [1] * 4}), tmp_path / "rows.parquet")
    labels = read_table(tmp_path / "rows.parquet", Reading()).labels("id")
    assert (labels.names, labels.codes.tolist()) == (list(map(str, identifiers)), [0, 1, 2, -1])


def written(path, text, **reading):
    path.write_text(text)
    return read_table(path, Reading(**reading), ["outcome"])


@pytest.mark.parametrize("late", ["0117", "038.9", "10000000000000001"])
def test_a_code_that_comes_late_in_a_long_file_keeps_its_spelling(tmp_path, late):
    early = "1.5" if "." in late else "7"
    table = written(tmp_path / "rows.csv", "a,outcome\n" + f"{early},x\n" * 200 + f",x\n{late},y\n")
    assert table.column("a").iloc[-1] == late


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_thousands_points_and_multiple_choices_are_no_decimals_whatever_the_separator(tmp_path, separator):
    rows = pd.DataFrame({"income": ["987", "12.500", "1.234", "45", "310"] * 8, "outcome": "x"})
    table = written(tmp_path / "a.csv", rows.to_csv(index=False, sep=separator))
    assert table.numbers("income")[:5].tolist() == [987, 12500, 1234, 45, 310]
    text = rows.assign(bmi="25.4").to_csv(index=False, sep=separator)
    with pytest.raises(FedlensError, match=r"'income' has 12\.500, which reads two ways"):
        written(tmp_path / "b.csv", text)
    for decimal, expected in (("comma", 12500), ("point", 12.5)):
        table = written(tmp_path / "b.csv", text, decimal=decimal)
        assert (table.numbers("income")[1], table.numbers("bmi")[0]) == (expected, 25.4)
    rows = pd.DataFrame({"ticks": ["1", "2", "1,2", "2,3", "3"] * 8, "stars": ["1", "1,5", "4,5", "5", "2"] * 8})
    table = written(tmp_path / "c.csv", rows.assign(outcome="x").to_csv(index=False, sep=separator))
    assert (table.labels("ticks").names[2], table.numbers("stars")[1]) == ("1,2", 1.5)


@pytest.mark.parametrize(
    ("second", "is_data"),
    [
        ("Patient,Age in years,Pulse at rest,State", False),
        (",years,1/min,", False),
        (",-,-,", False),
        (",-,,", False),
        ('Q1,Your age?,Your pulse?,State\n{"Id":1},{"Id":2},{"Id":3},{"Id":4}', False),
        ("P0,-,-,ill", True),
        ("P0,-,-,", True),
        ("P0,unknown,NA,", True),
        ("P0,old,fast,ill", True),
        ("P0,>89,,", True),
    ],
)
def test_a_second_header_is_skipped_and_a_first_row_with_gaps_is_not(tmp_path, second, is_data):
    body = "".join(f"P{row},{40 + row},{60 + row},{['ill', 'well'][row % 2]}\n" for row in range(1, 11))
    table = written(tmp_path / "rows.csv", f"id,age,pulse,outcome\n{second}\n{body}")
    pd.read_csv(tmp_path / "rows.csv", keep_default_na=False).to_excel(tmp_path / "rows.xlsx", index=False)
    sheet = read_table(tmp_path / "rows.xlsx", Reading(), ["outcome"])
    assert (len(table), len(sheet), not table.facts.notes) == (10 + is_data, 10 + is_data, is_data)


def test_the_marks_of_statistics_packages_are_missing_and_declared_ones_come_before_numbers(tmp_path):
    table = written(
        tmp_path / "rows.csv", 'a,outcome\n1.5,x\n#NULL!,x\n.a,x\n.Z,x\n"9,999",x\n', missing={"a": ["9,999"]}
    )
    np.testing.assert_array_equal(table.numbers("a"), [1.5, *[np.nan] * 4])


def test_redcaps_names_differ_and_a_repeated_name_can_be_dropped_or_passed_on(tmp_path):
    text = "race___1,race____1,Complete?,Complete?,outcome\n1,0,a,b,x\n0,1,c,d,y\n"
    with pytest.raises(FedlensError, match=r"Two columns are called 'Complete\?'.*data\.drop"):
        written(path := tmp_path / "rows.csv", text)
    assert written(path, text, drop="Complete?").numbers("race____1").tolist() == [0, 1]
    assert read_table(path, Reading(), ["outcome"], verbatim=True).column("Complete? (2)").tolist() == ["b", "d"]


def test_a_hidden_sheet_yields_to_one_that_shows(tmp_path):
    with pd.ExcelWriter(tmp_path / "rows.xlsx") as book:
        for name, count in (("new", 30), ("old", 20)):
            helpers.patients(count).to_excel(book, sheet_name=name, index=False)
        book.sheets["old"].sheet_state = "hidden"
    assert len(read_table(tmp_path / "rows.xlsx", Reading(), ["outcome"])) == 30


def test_a_folder_of_parquet_is_one_table(tmp_path):
    rows = helpers.patients(90).assign(zip=["02139", "10115", "2139"] * 30)
    rows.to_parquet(tmp_path / "rows", partition_cols=["zip", "ward"])
    (tmp_path / "rows/_SUCCESS").touch()
    frame = read_table(tmp_path / "rows", Reading()).frame.sort_values("patient_id")
    assert frame[["age", "zip", "ward"]].to_numpy().tolist() == rows[["age", "zip", "ward"]].to_numpy().tolist()


def test_parquets_structs_durations_lists_and_index_are_read_or_named_truly(tmp_path):
    rows = helpers.patients(200)
    rows["vitals"] = [
        {"pulse": pulse, "cuff": {"high": 100 + age}} for pulse, age in zip(rows["pulse"], rows["age"], strict=True)
    ]
    rows = rows.assign(
        stay=pd.to_timedelta(rows["age"] * 12, "h"), vector=[[dose, 1.0] for dose in rows["pulse"] + rows.index]
    )
    rows.set_index("patient_id", drop=False).to_parquet(path := tmp_path / "rows.parquet")
    table, agreement = read_table(path, Reading()), helpers.agreed(tmp_path, [path])[1]
    np.testing.assert_array_equal(
        [table.numbers("vitals.cuff.high") - 100, table.numbers("stay") * 2], [rows["age"]] * 2
    )
    assert agreement.set_aside["vector"].startswith("holds lists")
    assert [(entry.name, entry.unit) for entry in agreement.plan.source.reading.dictionary] == [("stay", "days")]


def test_text_in_parquet_is_a_code_unless_the_file_has_nothing_but_text(tmp_path):
    rows = helpers.patients(300).assign(grade=lambda rows: (rows["age"] % 4).astype(str))
    for table, kind in ((rows, "categorical"), (rows.astype(str), "numeric")):
        table.to_parquet(path := tmp_path / "rows.parquet")
        assert helpers.agreed(tmp_path, [path])[1].plan.columns.features[-1].kind == kind


@pytest.mark.parametrize("form", ["sav", "dta", "xpt"])
def test_a_statistics_packages_file_is_read_with_its_labels(tmp_path, form):
    rows = helpers.patients(300).drop(columns="patient_id")
    coded = rows.assign(
        ward=rows["ward"].map({"north": 1, "south": 2, "east": 3}), outcome=rows["outcome"].eq("ill") * 1
    )
    labels = {"ward": {1: "north", 2: "south", 3: "east", 4: "Xylotomy"}, "outcome": {0: "well", 1: "ill"}}
    options = {"variable_value_labels": labels | {"age": {98: "not known", 99: "refused"}}}
    path, write = tmp_path / f"rows.{form}", getattr(pyreadstat, f"write_{form.replace('xpt', 'xport')}")
    write(
        rows if form == "xpt" else coded,
        path,
        column_labels={"age": "Age in years"},
        **{} if form == "xpt" else options,
    )
    federation, agreement = helpers.agreed(tmp_path, [path, rows], positive="ill")
    schema, table = agreement.plan.columns, read_table(path, agreement.plan.source.reading)
    np.testing.assert_allclose(schema.encode(table), schema.encode(schema.table(rows)), atol=1e-6)
    np.testing.assert_array_equal(schema.target.values(table), rows["outcome"] == "ill")
    assert [(entry.name, entry.label) for entry in schema.reading.dictionary] == [("age", "Age in years")]
    assert b"Xylotomy" not in federation.transport.raw
    path.write_bytes(b"not such a file")
    with pytest.raises(FedlensError, match="Cannot read"):
        read_table(path, Reading())


def test_a_few_words_in_utf_8_are_not_taken_for_a_legacy_encoding(tmp_path):
    (path := tmp_path / "rows.csv").write_text("name,outcome\n淳患笔困,x\nage,y\n", "utf-8")
    assert read_table(path, Reading(), ["outcome"]).labels("name").names == ["淳患笔困", "age"]


def test_a_labelled_target_keeps_its_1_positive_and_a_labelled_quantity_its_numbers(tmp_path):
    rows = helpers.patients(400).drop(columns="patient_id")
    rows = rows.assign(outcome=rows["outcome"].eq("well") * 1, age=rows["age"] - 20)
    labels = {"outcome": {0: "Alive", 1: "Dead"}, "age": {0: "under a year", 1: "one year"}}
    pyreadstat.write_dta(rows, path := tmp_path / "rows.dta", variable_value_labels=labels)
    schema = helpers.agreed(tmp_path, [path])[1].plan.columns
    assert (schema.target.classes, schema.features[0].kind) == (("Alive", "Dead"), "numeric")
    with pytest.raises(FedlensError, match=r"set data\.types\.outcome=numeric"):
        helpers.agreed(tmp_path, [path], positive=">0")

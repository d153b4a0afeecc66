"""The data dictionary: how it is written, what it binds, and where its words appear."""

import html
import json

import numpy as np
import pandas as pd
import pytest

import cases
import fedlens
import helpers
from fedlens.errors import FedlensError
from fedlens.privacy.ledger import Ledger
from fedlens.privacy.policy import Promise
from fedlens.reading import Entry, read_table
from fedlens.reading.dictionary_file import dictionary_table, read_dictionary
from fedlens.results.table_files import write_table
from fedlens.tables.columns.agreement import agree_on_columns
from fedlens.tables.columns.header import DataSettings

CODEBOOK = """\
name,label,unit,type,values,missing,range,role,reason
pid,Patient,,,,,,group,
a1,Age at admission,years,integer,,99,0 to 120,,R01
w,Ward <b>,,,1=north; 2=south; 3=east,9,,"feature, subgroup",R02
p,Pulse,1/min,,,,20-250,,
note,,,,,,,drop,
num,Readmitted,,,"1, No | 2, Yes",,,target,
"""


def coded_rows(count, seed):
    rows = helpers.patients(count, seed)
    ward = rows["ward"].map({"north": 1, "south": 2, "east": 3}).mask(rows.index % 20 == 0, 9)
    columns = {"pid": rows["patient_id"], "a1": rows["age"].mask(rows.index % 15 == 0, 99), "w": ward}
    return pd.DataFrame(columns | {"p": rows["pulse"], "note": rows["dose"], "num": 1 + rows["outcome"].eq("well")})


@pytest.fixture
def codebook(tmp_path):
    (tmp_path / "codebook.csv").write_text(CODEBOOK)
    return read_dictionary(tmp_path / "codebook.csv")


def entry_from(tmp_path, **cells):
    pd.DataFrame([{"name": "x"} | cells]).to_csv(tmp_path / "one.csv", index=False)
    return read_dictionary(tmp_path / "one.csv")[0]


@pytest.mark.parametrize(
    "text",
    ["1=a, b; 02=<=5", "1 = a, b | 02 = <=5", "1=a, b\n02=<=5", '{"1": "a, b", "02": "<=5"}', "1, a, b | 02, <=5"],
)
def test_codes_are_read_as_codebooks_write_them(tmp_path, text):
    assert entry_from(tmp_path, values=text).values == {"1": "a, b", "02": "<=5"}


@pytest.mark.parametrize("text", ["-5 to 1.5", "-5-1.5", "[-5, 1.5]", "−5–1.5", "-5..1.5"])
def test_a_range_is_read_as_codebooks_write_it(tmp_path, text):
    assert entry_from(tmp_path, range=text).range == (-5, 1.5)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"type": "nummeric"}, "'x' has the type 'nummeric'"),
        ({"role": "targt"}, "has the role 'targt'"),
        ({"role": "target, drop"}, "go together"),
        ({"range": "9 to 1"}, "has the range"),
        ({"range": "0,5 to 1,5"}, "a point for decimals"),
        ({"values": "1=a; 1=b"}, "a code twice"),
        ({"units": "kg"}, "Call it 'unit'"),
        ({"name": "", "label": "Age"}, "has no name"),
    ],
)
def test_a_fault_in_a_dictionary_is_named(tmp_path, cells, cause):
    with pytest.raises(FedlensError, match=cause):
        entry_from(tmp_path, **cells)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_dictionary_reads_back_as_it_was_written(tmp_path, codebook, suffix):
    awkward = Entry(
        name="total", label="=1+1", values={"<=50K": "", "a;b": "", "NA": "x=y"}, missing=("-3",), range=(-5, 0)
    )
    write_table(dictionary_table([*codebook, awkward]), tmp_path / f"again{suffix}")
    assert read_dictionary(tmp_path / f"again{suffix}") == (*codebook, awkward)


def test_a_dictionary_binds_the_reader_and_gives_the_report_and_the_reasons_their_words(tmp_path, codebook):
    coded_rows(1200, 0).to_csv(path := tmp_path / "rows.csv", index=False)
    words = ["--data", path, "--dictionary", tmp_path / "codebook.csv", *helpers.as_flags(helpers.NO_AUDIT)]
    shown = helpers.cli("run", "fedshap_fcm", *words, "--in-process", "--out", tmp_path / "out")
    (tmp_path / "codebook.csv").unlink()
    result, page = fedlens.load(tmp_path / "out"), (tmp_path / "out/report.html").read_text()
    age, ward, _ = result.schema.features
    assert (result.features, result.classes, result.card.plan.holdout.group) == (["a1", "w", "p"], [1, 2], "pid")
    assert (age.missing, age.high < 90, ward.categories, ward.missing) == (True, True, ("1", "2", "3"), True)
    assert "Age at admission (years)" in shown
    assert "Ward <b>" not in page
    for text in ("A federated model of Readmitted", "whether “Readmitted” is “Yes”", "Ward <b>: east", "Pulse (1/min)"):
        assert text in html.unescape(page)
    coded_rows(40, 1).to_csv(path, index=False)
    helpers.cli("explain", tmp_path / "out", path, "--out", tmp_path / "why.csv")
    why = pd.read_csv(tmp_path / "why.csv", keep_default_na=False).iloc[1]
    reasons = {why[f"reason_code_{rank}"]: why[f"reason_{rank}"] for rank in (1, 2, 3)}
    row = helpers.patients(40, 1).iloc[1]
    assert reasons["R01"].startswith(f"Age at admission is {row['age']} years, which")
    assert reasons["R02"].startswith(f"Ward <b> is {row['ward']}, which")
    assert "the probability of Readmitted: Yes by" in reasons["R01"]


def test_an_exported_job_carries_its_dictionary_and_options_come_before_it(tmp_path, codebook):
    helpers.cli(
        "export", "fedxai_dp", "--dictionary", tmp_path / "codebook.csv", "--target", "p", "--out", tmp_path / "job"
    )
    settings = json.loads((tmp_path / "job/app/config/settings.json").read_text())
    assert (DataSettings(**settings["data"]).dictionary, settings["data"]["target"]) == (codebook, "p")
    agreement = helpers.agreed(tmp_path, [coded_rows(400, 0)], **settings["data"])[1]
    assert agreement.set_aside["num"] == "has the role target in the dictionary"


def test_a_site_may_write_labels_for_codes_and_one_with_other_codes_is_named(tmp_path, codebook):
    first, second = coded_rows(400, 0), coded_rows(400, 1)
    worded = second.assign(
        w=second["w"].replace({1: "North", 2: "south", 3: "east"}), num=second["num"].map({1: "no", 2: "yes"})
    )
    agreement = helpers.agreed(tmp_path, [first, worded], target="num", dictionary=codebook, positive="yes")[1]
    schema, table = agreement.plan.columns, read_table(tmp_path / "site-2.csv", agreement.plan.source.reading)
    np.testing.assert_array_equal(schema.encode(table), schema.encode(schema.table(second)))
    np.testing.assert_array_equal(schema.target.values(table), second["num"] == 2)
    assert agreement.warnings == []
    shifted = second.assign(w=second["w"] - 1, p=second["p"] * 60)
    codes, unit = helpers.agreed(tmp_path, [first, shifted], target="num", dictionary=codebook)[1].warnings
    assert ("at site 'site-2' that are not declared, such as '0'" in codes, "beyond the dictionary's" in unit) == (
        True,
        True,
    )
    with pytest.raises(FedlensError, match="has '0', and its declared values are '1', '2'"):
        helpers.agreed(tmp_path, [first, second.assign(num=second["num"] - 1)], target="num", dictionary=codebook)


def test_a_misspelt_name_is_a_warning_and_a_wide_range_does_not_flatten_its_column(tmp_path):
    dictionary = [Entry(name="pulse", range=(0, 1e6)), Entry(name="smokr", type="categorical")]
    agreement = helpers.agreed(tmp_path, [helpers.patients(400)], dictionary=dictionary)[1]
    assert agreement.warnings == ["The dictionary describes 'smokr', which no site has. Did you mean 'smoker'?"]
    assert agreement.plan.columns.features[2].scale == pytest.approx(9, abs=1)


@pytest.mark.parametrize(("unit", "charged"), [("person", ["noisy_counts"]), ("site", [])])
def test_a_whole_dictionary_spares_the_budget_for_types_categories_and_scale(tmp_path, codebook, unit, charged):
    federation = helpers.federation_of(tmp_path, [coded_rows(400, 0)], Promise(epsilon=1, unit=unit))
    agreement = agree_on_columns(federation, data=DataSettings(target="num", group="pid", dictionary=codebook))
    assert [charge.step for charge in Ledger(tmp_path / "state/site-1/ledger.jsonl").charges("default")] == charged
    assert (agreement.plan.columns.names, agreement.plan.columns.target.classes) == (["a1", "w", "p"], ("1", "2"))


def test_a_draft_tells_of_no_one_and_gives_the_same_columns(tmp_path):
    rows = helpers.patients(600).assign(zip=["02139", "10115"] * 300, seen="2024-03-01", hours=[*range(11), 98] * 50)
    rows.loc[7, ["patient_id", "ward", "pulse"]] = cases.IDENTIFIER, cases.RARE, cases.EXTREME
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    helpers.cli("check", path, "--write-dictionary", draft := tmp_path / "draft.csv")
    entries = {entry.name: entry for entry in read_dictionary(draft)}
    assert cases.secrets_under(draft) == {}
    assert (entries["patient_id"].type, entries["seen"].type, entries["hours"].missing) == (
        "identifier",
        "date",
        ("98",),
    )
    assert (entries["zip"].categories, entries["pulse"].range[1] < 110) == (("02139", "10115"), True)
    guessed, declared = (helpers.agreed(tmp_path, [path], dictionary=given)[1] for given in ((), entries.values()))
    assert [(one.name, one.kind) for one in declared.plan.columns.features] == [
        (one.name, one.kind) for one in guessed.plan.columns.features
    ]
    assert declared.warnings == []
    for target, cause in ((draft, "exists already"), (path, "which is the data")):
        with pytest.raises(FedlensError, match=cause):
            helpers.cli("check", path, "--write-dictionary", target)


def test_a_codebooks_habits_are_understood(tmp_path):
    assert entry_from(tmp_path, type="integer", values="0=No; 1=Yes").kind == "categorical"
    assert entry_from(tmp_path, type="integer", values="0=none; 1=one", range="0 to 12").kind == "numeric"
    assert entry_from(tmp_path, values="998=refused; 999=unknown").kind is None
    assert entry_from(tmp_path, missing="97-99; -1").missing == ("97", "98", "99", "-1")


def test_a_draft_leaves_a_count_a_count(tmp_path):
    rows = helpers.patients(600).assign(outcome=[6, 7, *np.arange(598) % 5])
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    helpers.cli("check", path, "--target", "outcome", "--write-dictionary", tmp_path / "draft.csv")
    assert "The task is regression" in helpers.cli("check", path, "--dictionary", tmp_path / "draft.csv")


def test_under_privacy_a_site_with_other_codes_for_the_target_is_a_warning(tmp_path, codebook):
    tables = [coded_rows(900, 0), coded_rows(900, 1).assign(num=lambda rows: rows["num"] + 1)]
    federation = helpers.federation_of(tmp_path, tables, Promise(epsilon=8, unit="person"))
    agreement = agree_on_columns(federation, data=DataSettings(target="num", group="pid", dictionary=codebook))
    assert "'num' is missing or has a value that is not declared" in agreement.warnings[0]

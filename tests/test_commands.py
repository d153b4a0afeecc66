"""The command line, in process: settings, outputs, kits and job folders."""

import json
import subprocess
import sys

import pandas as pd
import pytest

import helpers
from fedlens.cli.kits import TEMPLATES
from fedlens.errors import FedlensError
from fedlens.files import write_folder
from fedlens.flare.local_federation import provision


@pytest.fixture
def table(tmp_path):
    helpers.patients(300).to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--set", "training.round=5"], "Did you mean 'training.rounds'"),
        (["--set", "training.rounds=many"], "'training.rounds' is not valid"),
        (["--set", "background.method=fcm", "--set", "privacy.epsilon=1"], "no privacy mechanism"),
        (["--target", "outcom"], "Did you mean 'outcome'"),
        (["--positive", "sick"], "which no row"),
        (["--data", "nowhere.csv"], "Cannot open nowhere.csv"),
        (["--sites", "50"], "too few for 50 sites"),
        (["--site", "a=b"], "not both"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_result(table, tmp_path, flags, cause):
    with pytest.raises(FedlensError, match=cause):
        helpers.cli(
            "run",
            "fedshap_fcm",
            "--data",
            table,
            "--target",
            "outcome",
            "--out",
            tmp_path / "out",
            "--in-process",
            *flags,
        )
    assert not (tmp_path / "out").exists()


def test_a_run_ends_with_its_figures_and_overwrites_nothing_unasked(table, tmp_path):
    words = [
        "run",
        "fedshap_fcm",
        "--data",
        table,
        "--target",
        "outcome",
        "--out",
        tmp_path / "out",
        "--in-process",
        *helpers.as_flags(helpers.NO_AUDIT),
    ]
    shown = helpers.cli(*words, "--test", table)
    for expected in (
        "the positive class is 'ill'",
        "Set aside: 'patient_id'",
        "round 4/4",
        "Metrics on 300 test rows",
        "Top features: ",
        f"Result: {tmp_path}",
    ):
        assert expected in shown
    with pytest.raises(FedlensError, match="--overwrite"):
        helpers.cli(*words)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    helpers.cli(*words, "--overwrite")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    assert set(json.loads((tmp_path / "out" / "results.json").read_text())["sites"]) == {"site-1", "site-2"}


def test_explanations_pass_identifiers_on_and_stay_text_in_a_spreadsheet(patients, tmp_path):
    result, rows = patients
    rows[:2].assign(patient_id=["007", "=HYPERLINK(1)"], case="12,345", **{"@note": "-2+3"}).to_csv(
        tmp_path / "new.csv", index=False
    )
    helpers.cli("explain", result.folder, tmp_path / "new.csv", "--out", tmp_path / "why.csv")
    answer = pd.read_csv(tmp_path / "why.csv", dtype={"patient_id": str})
    assert (answer["patient_id"].tolist(), answer["'@note"][0]) == (["007", "'=HYPERLINK(1)"], "'-2+3")
    assert (answer.filter(like="shap:").sum(axis=1) + answer["base_value"]).tolist() == pytest.approx(
        answer["probability:ill"].tolist(), abs=1e-5
    )
    assert answer["case"][0] == "12,345"
    assert f"age is {rows['age'].iloc[0]}, which" in " ".join(answer.filter(like="reason").iloc[0])
    with pytest.raises(FedlensError, match="part of the input"):
        helpers.cli("explain", result.folder, tmp_path / "new.csv", "--out", tmp_path / "new.csv")
    with pytest.raises(FedlensError, match="--method does not apply"):
        helpers.cli("explain", result.folder, tmp_path / "new.csv", "--out", tmp_path / "why.csv", "--method", "lime")


def test_a_write_that_fails_leaves_what_was_there(tmp_path):
    write_folder(tmp_path / "out", {"a": b"old"})
    with pytest.raises(OSError, match=r"File exists|Not a directory"):
        write_folder(tmp_path / "out", {"a": b"new", "a/b": b""})
    assert [(path.name, path.read_bytes()) for path in tmp_path.glob("*/*")] == [("a", b"old")]


def test_help_imports_nothing_heavy():
    program = "import sys, fedlens.cli.main; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "pandas", "numpy", "nvflare", "pydantic"} & set(loaded)


def test_export_writes_sites_gpus_and_no_code(tmp_path):
    helpers.cli(
        "export",
        "fedxai_dp",
        "--out",
        tmp_path,
        "--sites",
        "a,b",
        "--gpus",
        1,
        "--no-custom",
        "--set",
        "privacy.epsilon=5",
    )
    meta = json.loads((tmp_path / "meta.json").read_text())
    assert (meta["deploy_map"], meta["resource_spec"]["b"]) == (
        {"app": ["server", "a", "b"]},
        {"num_of_gpus": 1, "mem_per_gpu_in_GiB": 8},
    )
    assert json.loads((tmp_path / "app/config/settings.json").read_text())["privacy"]["epsilon"] == 5
    assert not (tmp_path / "app/custom").exists()


@pytest.mark.parametrize("project", ["localhost", "organisations"])
def test_site_prepares_kits_and_keeps_what_they_have(tmp_path, table, project, monkeypatch):
    monkeypatch.setenv("PATH", helpers.path_with_cards(tmp_path, 2))
    kits = provision(TEMPLATES / f"project.{project}.yml", ["one"], tmp_path)
    local = kits / "one" / "local"
    resources = json.loads((local / "resources.json.default").read_text())
    (local / "resources.json").write_text(json.dumps(resources | {"mine": 1}))
    helpers.cli(
        "site", kits / "one", "--dataset", f"wards={table}", "--policy", "min_group=9", "--gpus", 2, "--gpu-memory", 16
    )
    helpers.cli("site", kits / "one", "--policy", "budget.epsilon=3")
    prepared, config = (json.loads((local / name).read_text()) for name in ("resources.json", "fedlens.json"))
    assert (prepared["mine"], prepared["allow_log_streaming"]) == (1, False)
    assert set(resources["class_allow_list"]) < set(prepared["class_allow_list"])
    assert '"num_of_gpus": 2, "mem_per_gpu_in_GiB": 15' in json.dumps(prepared)
    helpers.cli("site", kits / "one", "--gpu-memory", 10)
    assert "GPUs on offer: 1, with 10 GiB" in helpers.cli("site", kits / "one", "--gpus", 1)
    with pytest.raises(FedlensError, match="nvidia-smi finds 2"):
        helpers.cli("site", kits / "one", "--gpus", 3)
    assert (config["datasets"]["wards"]["path"], config["policy"]["min_group"], config["policy"]["min_sites"]) == (
        str(table),
        9,
        3,
    )
    assert "has spent ε = 0 of 3" in helpers.cli("check", table, "--target", "outcome", "--kit", kits / "one")
    (server,) = (path.parents[1] for path in kits.glob("*/startup/fed_server.json"))
    helpers.cli("site", server, "--no-custom", "--device", "cuda")
    assert json.loads((server / "local/resources.json").read_text())["servers"][0]["max_num_clients"] == 1024
    assert json.loads((server / "local/fedlens_server.json").read_text()) == {"device": "cuda"}
    assert "/tmp/nvflare" not in (server / "local/resources.json").read_text()


def test_explain_takes_settings_for_how_its_file_is_read(patients, tmp_path):
    patients[1][:2].assign(dose="tbd").to_csv(tmp_path / "new.csv", index=False)
    words = ["explain", patients[0].folder, tmp_path / "new.csv", "--out", tmp_path / "why.csv"]
    with pytest.raises(FedlensError, match=r"data\.missing\.dose=tbd"):
        helpers.cli(*words)
    assert "Explained 2 rows" in helpers.cli(*words, "--set", "data.missing.dose=tbd")


def test_a_second_run_to_the_same_folder_is_refused(table, tmp_path):
    from fedlens.cli.run import _locked

    with _locked(tmp_path / "out.run"), pytest.raises(FedlensError, match="Another run"):
        helpers.cli("run", "fedshap_fcm", "--data", table, "--target", "outcome", "--out", tmp_path / "out")

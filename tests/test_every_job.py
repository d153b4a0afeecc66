"""What holds for all jobs, in process: privacy, resumption, the result folder and the commands on it."""

import json
import shutil
from contextlib import closing, suppress

import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter

import cases
import fedlens
import helpers
from fedlens.arrays import pack
from fedlens.errors import FedlensError, SiteFailure
from fedlens.federation.journal import Journal
from fedlens.methods import METHODS
from fedlens.results.summary import Summary


@pytest.fixture(params=cases.JOBS)
def case(request, prepared):
    return prepared(request.param)


def run_recorded(case, folder, transport, journal):
    return helpers.run_over(transport, METHODS[case.job], case.settings, folder / "out", journal, **case.inputs)


def numbers_in(value):
    if isinstance(value, dict | list | tuple):
        return [array for item in (value.values() if isinstance(value, dict) else value) for array in numbers_in(item)]
    return [np.ravel(value).astype(float)] if isinstance(value, float | np.ndarray) else []


def test_nothing_planted_reaches_the_server(case, tmp_path):
    transport, journal = helpers.Recorder(helpers.configs_for(tmp_path, case.files, min_sites=3)), helpers.Forgetful()
    summary = run_recorded(case, tmp_path, transport, journal)
    assert cases.secrets_in(transport.raw + pack(journal.entries)) == []
    assert cases.secrets_under(tmp_path / "out") == {}
    opened = np.concatenate(numbers_in(journal.entries))
    assert not np.isclose(opened, cases.EXTREME, rtol=1e-6).any()
    assert not np.isclose(opened, cases.EXTREME**2, rtol=1e-3).any()
    assert all(release["masked"] for release in summary["privacy"]["released"].values() if release["summed"])
    method = METHODS[case.job]
    listed = {step.name for step in method.steps(method.configured(method.chosen({}, case.settings)))}
    assert set(summary["privacy"]["released"]) <= listed, "`fedlens check` must list all that a job releases"
    log = [json.loads(line) for line in (tmp_path / "state/site-1/disclosures.jsonl").read_text().splitlines()]
    assert len(log) == sum(release["times"] for release in summary["privacy"]["released"].values())


def test_the_search_finds_what_is_planted(case):
    names = b"".join(str(path).encode() for path in case.files[0].rglob("*"))
    assert cases.secrets_under(case.files[0]) or cases.secrets_in(names)


def test_a_failure_tells_the_server_no_cell(case, tmp_path):
    transport = helpers.Recorder(helpers.configs_for(tmp_path, [case.broken, *case.files[1:]]))
    with pytest.raises(SiteFailure, match="Site 'site-1'") as failure:
        run_recorded(case, tmp_path, transport, helpers.Forgetful())
    assert cases.secrets_in(transport.raw + str(failure.value).encode()) == []
    assert (tmp_path / "state/site-1/errors.log").exists()
    assert not (tmp_path / "out").exists()


def test_no_background_point_is_near_the_planted_row(case):
    result = case.result
    if case.job == "fedshap_gan":
        assert np.abs(result.background.astype(int) - cases.planted_image()).mean(axis=(1, 2)).min() > 40
    elif case.job == "ears_xtsk":
        records = map(json.loads, (result.folder / "explanations.jsonl").read_text().splitlines())
        assert {(record["user_id"], record["user_label"], record["y_true"]) for record in records} == {
            (None, None, None)
        }
    else:
        assert result.background["pulse"].max() < 300
        assert cases.RARE not in set(result.background["ward"])


class KilledError(BaseException):
    pass


def test_a_run_that_is_killed_again_and_again_resumes_to_the_same_result(case, tmp_path):
    configs, attempts = helpers.configs_for(tmp_path, case.files, site_figures=True), 0
    while not (tmp_path / "out").exists():
        attempts, steps = attempts + 1, []

        def die(sites, message, steps=steps):
            steps += [message] * (message["op"] == "step")
            if len(steps) > 7:
                raise KilledError

        assert attempts < 40
        with suppress(KilledError), closing(Journal(tmp_path / "journal")) as journal:
            run_recorded(case, tmp_path, helpers.Recorder(configs, die), journal)
    assert attempts > 1
    resumed = fedlens.load(tmp_path / "out").summary
    assert resumed["privacy"]["released"].keys() == case.result.summary["privacy"]["released"].keys()
    if case.repeatable:
        files = [
            {name: digest for name, digest in one["files"].items() if name != "explanations.jsonl"}
            for one in (resumed, case.result.summary)
        ]
        assert files[0] == files[1]
        assert resumed["metrics"] == case.result.summary["metrics"]
    assert not list((tmp_path / "journal").iterdir())


def test_the_result_has_the_documented_keys_and_every_site_has_a_copy(case):
    summary = case.result.summary
    assert Summary.__required_keys__ <= summary.keys() <= Summary.__annotations__.keys()
    assert TypeAdapter(Summary).dump_python(TypeAdapter(Summary).validate_python(summary), mode="json") == summary
    assert (summary["format"], list(summary["sites"])) == (2, cases.SITES if case.repeatable else [])
    manual = (helpers.ROOT / "docs/results.md").read_text()
    for site in cases.SITES:
        (copy,) = (case.folder / "in-process/out.run/sites" / site / "results").iterdir()
        assert fedlens.load(copy).summary == summary
        assert [path.name for path in copy.iterdir() if f"`{path.name}`" not in manual] == []
        assert f"At {site}" in (copy / "report.html").read_text()
    assert "At site-" not in (case.result.folder / "report.html").read_text()


def test_explain_evaluate_and_check_work_on_a_sites_data(case, tmp_path):
    folder, rows = case.result.folder, case.files[1]
    if case.job == "fedshap_gan":
        shutil.copytree(rows / "4", rows := tmp_path / "images" / "4")
        rows = rows.parent
    helpers.cli("explain", folder, rows, "--out", tmp_path / "why.parquet", "--report")
    assert pd.read_parquet(tmp_path / "why.parquet")["prediction"].notna().all()
    assert "<svg" in (tmp_path / "why.html").read_text()
    assert 0 <= json.loads(helpers.cli("evaluate", folder, rows, stream="stdout"))["accuracy"] <= 1
    flags = case.flags if case.job == "validate_model" else helpers.as_flags(case.settings)
    assert "would release" in helpers.cli("check", case.files[1], "--job", case.job, *flags)


@pytest.mark.parametrize("case", cases.WITH_ROUNDS, indirect=True)
def test_without_rounds_a_job_explains_an_earlier_result(case, tmp_path):
    again = helpers.run(
        tmp_path, case.files, *case.settings, "training.rounds=0", job=case.job, start=case.result.folder
    )
    helpers.same_model(case.result.folder, again.folder, 0)
    assert again.summary["history"] == []


def test_a_damaged_or_newer_result_is_refused_by_name(case, tmp_path):
    folder = shutil.copytree(case.result.folder, tmp_path / "copy")
    (folder / "weights.safetensors").write_bytes(b"short")
    with pytest.raises(FedlensError, match=r"copy is damaged: weights\.safetensors"):
        fedlens.load(folder)
    (folder / "results.json").write_text(json.dumps(case.result.summary | {"format": 3}))
    with pytest.raises(FedlensError, match="format 3"):
        fedlens.load(folder)

"""A real federation on loopback: kits from the dashboard, mutual TLS and the admin console.

Its fourth site refuses jobs that bring their own code, and is the only one that offers no GPU. The others' GPUs exist
for nvidia-smi alone. All take their blur from the seed, so that results compare.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from nvflare.fuel.flare_api.flare_api import new_secure_session

import cases
import fedlens
import helpers
from fedlens.flare.local_federation import ADMIN, SERVER, LocalFederation
from fedlens.flare.recipe import FedlensRecipe
from fedlens.methods import METHODS
from fedlens.simulation import demo
from heart import SETTINGS, hospitals
from own_network import Small
from simulated import alive, running

pytestmark = pytest.mark.slow
SITES = [*cases.SITES, "site-4"]


@pytest.fixture(scope="module")
def federation(tmp_path_factory, prepared):
    kits = tmp_path_factory.mktemp("kits")
    subprocess.run([sys.executable, helpers.ROOT / "tests/dashboard_kits.py", kits, *SITES], check=True)
    environment = pytest.MonkeyPatch()
    environment.setenv("PATH", helpers.path_with_cards(kits, 1))
    helpers.cli("site", kits / SERVER)
    (abandoned := kits / SERVER / f"fedlens/journal/{fedlens.__version__}-abandoned").mkdir(parents=True)
    os.utime(abandoned, (0, 0))
    for number, site in enumerate(SITES):
        demo.cancer_table()[number::4].to_csv(kits / f"{site}.csv", index=False)
        datasets = {"default": kits / f"{site}.csv"}
        for case in map(prepared, cases.PROVISIONED) if site in cases.SITES else ():
            datasets |= {
                case.job: case.files[number],
                f"broken_{case.job}": case.files[number] if number else case.broken,
            }
        if "FEDLENS_DATA" in os.environ:
            datasets["heart"] = list(hospitals().values())[number]
        flags = [word for name, path in datasets.items() for word in ("--dataset", f"{name}={path}")]
        flags += ["--no-custom"] if site == "site-4" else ["--gpus", 1, "--gpu-memory", 16]
        helpers.cli("site", kits / site, *flags, "--policy", "seeded_blur=true")
    environment.delenv("CUDA_VISIBLE_DEVICES")  # or NVFLARE would find no card to offer
    with LocalFederation(kits, SITES) as started:
        environment.undo()
        yield started


def submit(federation, folder, job, *flags, sites=cases.SITES):
    helpers.cli("export", job, "--out", folder, "--sites", ",".join(sites), *flags)
    return federation.submit(folder)


def until_round(federation, job_id, number):
    for _ in range(3000):
        if any(event.get("round", 0) >= number for event in federation.events(job_id)):
            return
        time.sleep(0.05)
    raise AssertionError(federation.events(job_id))


def last_words(download):
    return json.loads((download / "progress.jsonl").read_text().splitlines()[-1]).get("text")


def test_the_server_deletes_an_abandoned_journal_though_no_job_comes(federation):
    assert not list(federation.kits.glob(f"{SERVER}/fedlens/journal/*-abandoned"))


def test_the_server_listens_on_loopback_only(federation):
    listening = [
        link
        for process in federation.processes(SERVER)
        for link in process.net_connections()
        if link.status == psutil.CONN_LISTEN
    ]
    assert listening
    assert {link.laddr.ip for link in listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize("job", cases.PROVISIONED)
def test_a_job_gives_the_result_that_it_gives_in_process_and_the_server_keeps_no_secret(
    federation, prepared, job, tmp_path
):
    case = prepared(job)
    job_id = submit(federation, tmp_path / job, job, *case.flags, "--no-custom", "--set", f"data.dataset={job}")
    status, download = federation.wait(job_id, 300), federation.download(job_id)
    assert status == "FINISHED:COMPLETED", last_words(download)
    if case.repeatable:
        helpers.same_model(download / "result", case.result.folder)
    assert not [*download.rglob("*.msgpack"), *download.rglob("global_round*")]
    assert cases.secrets_under(federation.kits / SERVER, federation.kits / f"{SERVER}.out", download) == {}
    copies = (federation.kits / "site-2/fedlens/results").iterdir()
    assert fedlens.load(download / "result").summary in [fedlens.load(copy).summary for copy in copies]


def test_a_sites_failure_is_named_and_leaves_no_cell_at_the_server(federation, prepared, tmp_path):
    flags = [*prepared("fedshap_fcm").flags, "--set", "data.dataset=broken_fedshap_fcm"]
    job_id = submit(federation, tmp_path / "job", "fedshap_fcm", *flags)
    assert federation.wait(job_id, 300) != "FINISHED:COMPLETED"
    assert last_words(download := federation.download(job_id)).startswith("Site 'site-1'")
    assert cases.secrets_under(federation.kits / SERVER, federation.kits / f"{SERVER}.out", download) == {}
    answers = federation.console(f"get_job_log {job_id}", f"list_job {job_id}", "report_version client")
    assert "not authorized" not in answers.lower()
    assert all(site in answers for site in SITES)


def test_a_job_for_all_sites_stops_at_one_that_has_no_gpu(federation, tmp_path):
    job_id = submit(federation, tmp_path / "job", "fedshap_fcm", "--target", "diagnosis", "--gpus", 1, sites=[])
    assert federation.wait(job_id, 120) != "FINISHED:COMPLETED"
    assert last_words(federation.download(job_id)).startswith("Site 'site-4' takes no part")


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the job would find a real card")
def test_an_allotted_gpu_has_memory_reserved_and_is_not_replaced_by_the_cpu(federation, tmp_path):
    flags = ["--target", "diagnosis", "--gpus", 1, "--gpu-memory", 6, "--set", "federation.min_sites=3"]
    job_id = submit(federation, tmp_path / "job", "fedshap_fcm", *flags, sites=[])
    with closing(new_secure_session(ADMIN, str(federation.kits / ADMIN), timeout=30)) as session:
        until_round(federation, job_id, 0)
        assert "'memory': 9" in str(session.report_resources("client", ["site-1"]))
    assert federation.wait(job_id, 120) != "FINISHED:COMPLETED"
    assert "finds no GPU" in last_words(federation.download(job_id))


def test_a_recipe_brings_a_network_and_its_result_lists_the_site_that_refused_it(federation, tmp_path):
    from nvflare.recipe import ProdEnv

    settings = METHODS["fedshap_fcm"].chosen({}, ["data.target=diagnosis", "federation.min_sites=3", *helpers.NO_AUDIT])
    own = {"network": "own_network.Small", "code": [helpers.ROOT / "tests/own_network.py"]}
    environment = ProdEnv(str(federation.kits / ADMIN), login_timeout=30, username=ADMIN)
    run = FedlensRecipe("fedshap_fcm", settings, **own).run(environment)
    result = helpers.Path(run.get_result(timeout=300)) / "workspace/result"
    summary = fedlens.load(result, Small()).summary
    assert (summary["absent"], list(summary["participation"])) == (["site-4"], cases.SITES)
    assert summary["devices"] == dict.fromkeys(["server", *cases.SITES], "cpu")
    assert "was meant to take part" in (result / "report.html").read_text()


def test_a_site_that_forbids_code_refuses_a_job_that_names_it_and_brings_some(federation, tmp_path):
    own = ["--network", "own_network.Small", "--code", helpers.ROOT / "tests/own_network.py"]
    job_id = submit(federation, tmp_path / "job", "fedshap_fcm", "--target", "diagnosis", *own, sites=SITES)
    assert federation.wait(job_id, 120) == "FINISHED:FAILED_TO_RUN"
    assert "BYOC" in federation.console(f"get_job_meta {job_id}")


def test_the_four_hospitals_get_the_simulators_result(federation, real_data, tmp_path):
    settings = [*SETTINGS, "training.rounds=15"]
    job_id = submit(
        federation,
        tmp_path / "job",
        "fedshap_fcm",
        *helpers.as_flags([*settings, "data.dataset=heart"]),
        sites=[],
    )
    simulated = helpers.run(tmp_path, list(hospitals().values()), *settings)
    assert federation.wait(job_id, 300) == "FINISHED:COMPLETED"
    assert fedlens.load(federation.download(job_id) / "result").summary["files"] == simulated.summary["files"]


def test_after_a_killed_site_an_abort_and_a_killed_server_a_resubmission_goes_on_to_the_same_result(
    federation, prepared, tmp_path
):
    case, rounds = prepared("fedshap_fcm"), ["training.rounds=150", "training.patience=null"]
    flags = [*case.flags, *helpers.as_flags([*rounds, "data.dataset=fedshap_fcm", "federation.timeout=8"])]
    first = submit(federation, tmp_path / "job", case.job, *flags)
    until_round(federation, first, 3)
    federation.kill("site-2")
    assert federation.wait(first, 200) != "FINISHED:COMPLETED"
    assert "Lost contact with site 'site-2'" in last_words(federation.download(first))
    federation.restart()
    with closing(new_secure_session(ADMIN, str(federation.kits / ADMIN), timeout=30)) as session:
        until_round(federation, aborted := session.submit_job(str(tmp_path / "job")), 10)
        session.abort_job(aborted)
    assert federation.wait(aborted, 200) == "FINISHED:ABORTED"
    assert "aborted" in last_words(federation.download(aborted))
    until_round(federation, crashed := federation.submit(tmp_path / "job"), 120)
    federation.restart()
    assert "FINISHED:ABANDONED" in federation.console(f"list_jobs {crashed}")
    last = federation.submit(tmp_path / "job")
    unbroken = helpers.run(tmp_path, case.files, *case.settings, *rounds)
    assert federation.wait(last, 300) == "FINISHED:COMPLETED"
    download = federation.download(last)
    assert "round 115/" not in (download / "progress.jsonl").read_text()
    assert fedlens.load(download / "result").summary["files"] == unbroken.summary["files"]


def test_the_demo_federation_prints_its_result_last(tmp_path):
    with running("demo-federation", "--folder", tmp_path) as run:
        run.until("Submitted")
        status, output = run.end()
        assert (status, alive(run.family)) == (0, []), output
    assert fedlens.load(output.splitlines()[-1]).summary["demo"] is False


def test_the_demo_federation_stops_what_it_started_on_ctrl_c(tmp_path):
    with running("demo-federation", "--folder", tmp_path) as run:
        run.until("Starting them")
        while len(run.family) < 8:
            time.sleep(0.2)
            run.family = run.process.children(recursive=True)
        run.process.send_signal(signal.SIGINT)
        assert (run.end()[0] != 0, alive(run.family)) == (True, [])

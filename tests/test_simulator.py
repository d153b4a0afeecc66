"""Every job through NVFLARE's simulator, and NVFLARE's own components around it."""

import json
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.byte_receiver import RxTask
from nvflare.fuel.f3.streaming.stream_const import StreamHeaderKey

import cases
import fedlens
import helpers
from fedlens.files import write_folder
from fedlens.flare.internals import tidy_after_messages
from fedlens.flare.job import JobFolder
from simulated import edit, simulator

pytestmark = pytest.mark.slow
QUICK = {
    "data": {"target": "diagnosis"},
    "network": {"hidden": [8]},
    "training": {"rounds": 1, "server_optimiser": "average"},
    "background": {"size": 5, "audit": False, "frequencies": 64},
}


@pytest.mark.parametrize("job", [job for job in cases.JOBS if job not in [*cases.PROVISIONED, "fedshap_linear"]])
def test_nvflare_agrees_with_the_run_in_process_and_keeps_no_secret(prepared, job, tmp_path):
    case, folder = prepared(job), tmp_path / "my résults"
    outputs = ["--out", folder / "out", "--transcript", folder / "seen"]
    done = helpers.command("run", job, *case.flags, *case.site_flags(), *outputs)
    assert done.returncode == 0, done.stderr
    if case.repeatable:
        helpers.same_model(folder / "out", case.result.folder)
        assert fedlens.load(folder / "out").summary["metrics"] == pytest.approx(
            case.result.summary["metrics"], abs=1e-4
        )
    at_server = [path for path in folder.glob("*.run/*") if path.name != "sites"]
    assert cases.secrets_under(folder / "out", folder / "seen", *at_server) == {}
    assert list(folder.glob(f"seen/*-{cases.fitting_stage(job)}-*-round-2.npz"))


def test_a_sites_failure_is_named_and_leaves_no_cell_at_the_server(prepared, tmp_path):
    case = prepared("fedshap_gan")
    done = helpers.command("run", case.job, *case.flags, *case.site_flags(broken=True)[:4], "--out", tmp_path / "out")
    assert (done.returncode, done.stderr[:20], "Traceback" in done.stderr) == (1, "Error: Site 'site-1'", False)
    assert not (tmp_path / "out").exists()
    assert cases.secrets_under(*(path for path in tmp_path.glob("out.run/*") if path.name != "sites")) == {}


def test_the_bare_command_runs_the_demo_and_says_so(tmp_path):
    (folder := tmp_path / "a földer").mkdir()
    done = simulator(helpers.ROOT / "jobs" / "fedshap_fcm", folder)
    assert done.returncode == 0, done.stdout
    out = folder / "simulator_workspace/server/simulate_job/result"
    result = fedlens.load(out)
    assert (result.classes, result.summary["metrics"]["auroc"] > 0.95) == (["benign", "malignant"], True)
    assert "This is a demo" in done.stdout
    assert "This is a demo" in (out / "report.html").read_text()


def test_stock_filters_aggregator_and_tracking_act(tmp_path, monkeypatch):
    """Each of two sites' filters zeroes the smallest 80% of its change, and the server's cuts the rest to ±0.0001."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    write_folder(tmp_path / "job", JobFolder("fedshap_fcm", QUICK).files())
    percentile = "nvflare.app_common.filters.percentile_privacy.PercentilePrivacy"
    scope = {"name": "default", "task_result_filters": [{"path": percentile, "args": {"percentile": 80, "gamma": 1}}]}
    write_folder(
        tmp_path / "simulator_workspace/local",
        {"privacy.json": json.dumps({"scopes": [scope], "default_scope": "default"}).encode()},
    )

    def server(config):
        config["task_result_filters"] = [
            {"tasks": ["train"], "filters": [{"path": percentile, "args": {"percentile": 0, "gamma": 1e-4}}]}
        ]
        config["components"][0] = {
            "id": "aggregator",
            "path": "nvflare.app_common.aggregators.InTimeAccumulateWeightedAggregator",
        }
        receiver = {
            "id": "board",
            "path": "nvflare.app_opt.tracking.tb.tb_receiver.TBAnalyticsReceiver",
            "args": {"events": ["analytix_log_stats"]},
        }
        mlflow = {"id": "mlflow", "path": "nvflare.app_opt.tracking.mlflow.mlflow_receiver.MLflowReceiver"}
        config["components"] += [receiver, receiver | mlflow]

    edit(tmp_path / "job/app/config/config_fed_server.json", server)
    done = simulator("job", tmp_path)
    assert done.returncode == 0, done.stdout
    run = tmp_path / "simulator_workspace/server/simulate_job"
    start, end = (
        fedlens.load(run / "result").card.model.with_weights({}).initialised(None, 0).weights,
        safetensors.numpy.load_file(run / "result/weights.safetensors"),
    )
    change = np.abs(np.concatenate([(end[name] - start[name]).ravel() for name in end]))
    assert change.max() == pytest.approx(1e-4, rel=0.01)
    assert np.mean(change == 0) >= 0.59
    board = EventAccumulator(str(next(run.rglob("events.out.*")))).Reload()
    (loss,) = board.Scalars("validation_loss")
    client = MlflowClient(f"sqlite:///{next(run.rglob('mlflow.db'))}")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    tracked = {one.info.run_name.partition("-")[0]: one.data.metrics for one in runs if one.data.metrics}
    stored = fedlens.load(run / "result").summary["history"][0]["validation_loss"]
    assert (loss.step, list(tracked)) == (1, ["simulator_server"])
    assert [loss.value, tracked["simulator_server"]["validation_loss"]] == pytest.approx([stored, stored])


def test_a_site_refuses_to_run_without_the_gate(tmp_path):
    write_folder(tmp_path / "job", JobFolder("fedshap_fcm", QUICK).files())
    edit(tmp_path / "job/app/config/config_fed_client.json", lambda config: config.update(task_result_filters=[]))
    done = simulator("job", tmp_path, "-n", "1")
    assert done.returncode != 0
    assert "GateFilter must be the last result filter" in done.stdout + done.stderr


def test_a_recipe_runs_in_a_simenv_on_the_users_files(prepared, tmp_path):
    from nvflare.recipe import SimEnv

    from fedlens.flare.recipe import FedlensRecipe
    from fedlens.methods import METHODS

    case = prepared("fedshap_linear")
    recipe = FedlensRecipe(
        case.job, METHODS[case.job].chosen({}, case.settings), dict(zip(cases.SITES, case.files, strict=True))
    )
    workspace = recipe.run(SimEnv(clients=cases.SITES, workspace_root=str(tmp_path))).get_result(clean_up=False)
    helpers.same_model(helpers.Path(workspace) / "server/simulate_job/result", case.result.folder)


def test_a_wheel_runs_the_main_job_outside_the_checkout_with_a_network_of_ones_own(prepared, tmp_path):
    import os

    from own_network import Small

    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, helpers.ROOT], check=True)
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "installed", *tmp_path.glob("*.whl")], check=True
    )
    package, environment = tmp_path / "installed" / "fedlens", os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    assert sorted(path.name for path in (package / "jobs").iterdir()) == sorted(cases.JOBS)
    assert (package / "templates/site/local/fedlens.json").exists()
    where = subprocess.run(
        [sys.executable, "-c", "import fedlens; print(fedlens.__file__)"],
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    assert where.stdout.startswith(str(package))
    case, code = prepared("fedshap_fcm"), shutil.copy(helpers.ROOT / "tests/own_network.py", tmp_path)
    own = ["--network", "own_network.Small", "--code", code]
    done = helpers.command("run", case.job, *case.flags, *case.site_flags()[:4], *own, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    assert fedlens.load(tmp_path / "out", Small()).predict(helpers.patients(3)).shape == (3, 2)


def test_a_received_message_is_forgotten_in_time_and_without_a_thread():
    def receive(ttl):
        task = RxTask.find_or_create_task(
            Message({StreamHeaderKey.STREAM_ID: ttl, StreamHeaderKey.RELIABLE: True}), None
        )
        task.completed_task_ttl = ttl
        task.stop()
        return task

    tidy_after_messages()
    threads, tasks = threading.active_count(), [receive(ttl) for ttl in (600, 0, 601)]
    assert [task in RxTask.rx_task_map.values() for task in tasks] == [True, False, True]
    assert threading.active_count() <= threads


def test_a_job_folder_that_0_2_0_exported_runs_from_the_result_that_it_holds(tmp_path):
    """It was exported with --no-custom, so the workspace allows fedlens as a prepared kit does."""
    stored = helpers.ROOT / "tests/stored/format-1"
    allowed = {"format_version": 2, "class_allow_list": ["fedlens."]}
    write_folder(tmp_path / "simulator_workspace/local", {"resources.json": json.dumps(allowed).encode()})
    done = simulator(stored / "job", tmp_path)
    assert done.returncode == 0, done.stdout
    result, start = (
        fedlens.load(tmp_path / "simulator_workspace/server/simulate_job/result"),
        fedlens.load(stored / "fedshap_fcm"),
    )
    assert (result.schema, len(result.summary["history"])) == (start.schema, 2)

"""Real processes that are killed, stalled or interrupted, and a disk that is full."""

import errno
import os
import resource
import shutil
import signal
from contextlib import contextmanager

import pytest

import cases
import fedlens.files
import helpers
import kills
from fedlens.errors import FedlensError
from fedlens.results.folder import write_result
from simulated import alive, running

ROUNDS = ["training.rounds=60", "training.patience=null"]


@pytest.fixture
def case(prepared):
    return prepared("fedshap_fcm")


def words(case, out, *settings):
    return ["run", case.job, *case.site_flags(), *case.flags, *helpers.as_flags([*ROUNDS, *settings]), "--out", out]


@pytest.mark.slow
def test_after_a_site_the_server_ctrl_c_and_kill_9_the_run_resumes_to_the_unbroken_result(case, tmp_path):
    command = words(case, tmp_path / "out")
    with running(*command) as run:
        run.until("round 3/")
        run.site("site-2").kill()
        status, output = run.end()
        assert (status, "Error: Lost contact with site 'site-2'" in output, alive(run.family)) == (1, True, [])
    with running(*command, "--resume") as run:
        run.until("round 20/")
        run.server.kill()
        status, output = run.end()
        assert (status, "round 1/" in output, "continue with --resume" in output, alive(run.family)) == (
            1,
            False,
            True,
            [],
        )
    with running(*command, "--resume") as run:
        run.until("round 35/")
        run.process.send_signal(signal.SIGINT)
        assert (run.end()[0] != 0, alive(run.family)) == (True, [])
    with running(*command, "--resume") as run:
        run.until("round 45/")
        scratch = helpers.Path(run.server.environ()["FEDLENS_SCRATCH"])
        assert (scratch / "workspace").exists()
        run.process.kill()
        assert (len(run.family) >= 5, alive(run.family), scratch.exists()) == (True, [], False)
    assert not (tmp_path / "out").exists()
    assert "round 35/" not in helpers.cli(*command, "--resume", "--in-process")
    unbroken = helpers.run(tmp_path / "unbroken", case.files, *case.settings, *ROUNDS)
    assert fedlens.load(tmp_path / "out").summary["files"] == unbroken.summary["files"]


@pytest.mark.slow
def test_with_min_sites_training_goes_on_without_a_stalled_site(case, tmp_path):
    with running(*words(case, tmp_path / "out", "federation.min_sites=2", "federation.timeout=8")) as run:
        run.until("round 3/")
        run.site("site-3").suspend()
        status, output = run.end()
    assert status == 0, output
    summary = fedlens.load(tmp_path / "out").summary
    assert [site for site, part in summary["participation"].items() if part["lost"]] == ["site-3"]
    assert (summary["history"][0]["sites"], summary["history"][-1]["sites"]) == (3, 2)


@pytest.mark.slow
def test_a_slow_site_is_not_taken_for_dead_until_its_step_is_overdue(case, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\nfrom own_network import Small\n\n"
        "class Slow(Small):\n    def forward(self, x):\n        time.sleep(99 * self.training)\n        return "
        "super().forward(x)\n"
    )
    own = ["--network", "slow.Slow", "--code", tmp_path / "slow.py", "--code", helpers.ROOT / "tests/own_network.py"]
    patience = helpers.as_flags(["federation.timeout=6", "federation.step_timeout=14"])
    done = helpers.command(
        "run", case.job, *case.site_flags()[:2], *case.flags, *own, *patience, "--out", tmp_path / "out"
    )
    assert "Training" in done.stdout
    assert "site 'site-1': a step took longer than federation.step_timeout" in done.stderr


@pytest.mark.slow
def test_a_process_that_can_write_no_more_says_so_and_resumes(case, tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    command = [*words(case, tmp_path / "out", "training.rounds=4"), "--in-process"]
    full = helpers.command(*command, preexec_fn=limit)
    assert (full.returncode, "resume the job" in full.stderr, (tmp_path / "out").exists()) == (1, True, False), (
        full.stderr
    )
    helpers.cli(*command, "--resume")
    helpers.same_model(tmp_path / "out", case.result.folder, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("job", "seed"), [("fedshap_trees", 0), ("fedxai_dp", 1)])
def test_a_command_that_is_killed_at_random_moments_resumes(job, seed, prepared, tmp_path):
    case = prepared(job)
    found = kills.trial([job, *case.site_flags(), *case.flags], case.result.folder, ["in process"] * 2, seed, tmp_path)
    assert found["kills"] > 0
    assert found["right"], found


def interrupted(case, folder, monkeypatch, *flags):
    """Leave a checkpoint from after training, and return the command's words."""
    files = [shutil.copy(path, folder) for path in case.files]
    sites = [f"--site={name}={path}" for name, path in zip(cases.SITES, files, strict=True)]
    command = [
        "run",
        case.job,
        *sites,
        *case.flags,
        "--out",
        folder / "out",
        "--in-process",
    ]
    with monkeypatch.context() as patch:
        patch.setattr("fedlens.methods.table_conclusion.measure_sketch", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            helpers.cli(*command, *flags)
    return command


def test_a_checkpoint_is_lost_only_when_asked(case, tmp_path, monkeypatch):
    command = interrupted(case, tmp_path, monkeypatch, "--transcript", tmp_path / "seen")
    with pytest.raises(FedlensError, match=r"Pass --resume .* or --restart"):
        helpers.cli(*command, "--transcript", tmp_path / "seen", "--overwrite")
    assert list(tmp_path.glob("seen/*-training-*"))
    with pytest.raises(FedlensError, match="Did you mean 'outcome'"):
        helpers.cli(*command, "--set", "data.target=outcom")
    shutil.copytree(tmp_path / "out.run", tmp_path / "other.run")
    assert "Training: done earlier" in helpers.cli(*command, "--resume")
    assert "done earlier" not in helpers.cli(*command, "--restart", "--out", tmp_path / "other")


def test_a_run_that_starts_anew_says_what_has_changed(case, tmp_path, monkeypatch):
    command = interrupted(case, tmp_path, monkeypatch)
    with pytest.raises(FedlensError, match=r"differs in the setting training\.rounds\."):
        helpers.cli(*command, "--resume", "--set", "training.rounds=5")
    with pytest.raises(FedlensError, match="differs in the policy of site 'site-1'"):
        helpers.cli(*command, "--resume", "--policy", "min_group=40")
    with pytest.raises(FedlensError, match=r"differs in the presence of site 'site-3'\."):
        helpers.cli(*(word for word in command if "site-3" not in str(word)), "--resume")
    helpers.patients(500, 9).to_csv(tmp_path / "site-2.csv", index=False)
    assert "starts anew. An unfinished run of this job differs in the data of site 'site-2'." in helpers.cli(*command)


def test_a_run_does_not_resume_with_another_networks_code(case, tmp_path, monkeypatch):
    code = helpers.Path(shutil.copy(helpers.ROOT / "tests/own_network.py", tmp_path / "changing.py"))
    own = ["--network", "changing.Small", "--code", code]
    command = interrupted(case, tmp_path, monkeypatch, *own)
    code.write_text(code.read_text() + "\nSCALE = 2\n")
    with pytest.raises(FedlensError, match="differs in the code of --network"):
        helpers.cli(*command, *own, "--resume")


def test_a_result_that_is_being_replaced_is_never_a_mixture(case, tmp_path, monkeypatch):
    folder = shutil.copytree(case.result.folder, tmp_path / "out")
    files, seen, replace = {path.name: b"new" for path in folder.iterdir()}, [], helpers.Path.replace

    def watched(source, target):
        if target.parent == folder:
            seen.append((folder / "results.json").exists())
        return replace(source, target)

    monkeypatch.setattr(helpers.Path, "replace", watched)
    write_result(folder, files)
    assert (seen, (folder / "results.json").read_bytes()) == ([False] * len(files), b"new")


def test_a_damaged_stored_answer_or_checkpoint_is_named(prepared, tmp_path, monkeypatch):
    command = interrupted(prepared("fedxai_dp"), tmp_path, monkeypatch)
    for pattern, cause in (("sites/site-2/noised/*", "Site 'site-2' finds a noised answer"), ("journal/*/run.*", "")):
        (path,) = (tmp_path / "out.run").glob(pattern)
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
        with pytest.raises(FedlensError, match=f"(?s){cause}.*{path.name} is damaged"):
            helpers.cli(*command, "--resume")


def test_a_site_whose_disk_takes_not_even_its_error_is_named(case, tmp_path, monkeypatch):
    def full(path, _line, **_options):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("fedlens.federation.gate.append_line", full)
    with pytest.raises(FedlensError, match="Site 'site-1' cannot write"):
        helpers.run(tmp_path, case.files, *case.settings)


def test_a_result_fills_an_empty_mount_point(case, tmp_path):
    """A mount point cannot be renamed or replaced, so it must still be the same folder."""
    (tmp_path / "out/lost+found").mkdir(parents=True)
    folder = (tmp_path / "out").stat().st_ino
    assert helpers.run(tmp_path, case.files, *case.settings).folder.stat().st_ino == folder


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("journal", "cannot write its checkpoint"),
        ("site-2/results", "Site 'site-2' cannot write"),
        ("/.out.", "Cannot write the result"),
    ],
)
def test_a_full_disk_is_named_and_loses_nothing(case, tmp_path, monkeypatch, where, cause):
    @contextmanager
    def writing(path, real=fedlens.files.writing):
        with real(path) as file:
            yield file
            if where in str(path):
                file.truncate(10)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr(fedlens.files, "writing", writing)
        with pytest.raises(FedlensError, match=cause):
            helpers.run(tmp_path, case.files, *case.settings)
    assert not (tmp_path / "out").exists()
    assert (
        helpers.run(tmp_path, case.files, *case.settings, resume=True).summary["files"] == case.result.summary["files"]
    )

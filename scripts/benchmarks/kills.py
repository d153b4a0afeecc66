"""Kill the server, a site or the command at random moments, and compare each resumed run with an unbroken one."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from common import publish, scratch
from fedlens.methods import METHODS
from fedlens.privacy.ledger import Ledger

VICTIMS = ["in process", "command", "server", "site"]  # the first is the command of a run without NVFLARE
EPSILON = 2.0
TABLE = ["--set=background.size=20", "--set=background.max_size=20"]
ROUNDS = ["--set=training.rounds=60", "--set=training.patience=null"]
IMAGES = ["training.rounds=8", "gan.rounds=8", "gan.steps=3", "background.size=100", "background.audit_samples=64"]
JOBS = {
    "fedshap_fcm": ["fedshap_fcm", *TABLE, *ROUNDS],
    "fedshap_fcm, private": ["fedshap_fcm", *TABLE, *ROUNDS, f"--set=privacy.epsilon={EPSILON}"],
    "fedshap_linear": ["fedshap_linear", *TABLE],
    "fedshap_trees": ["fedshap_trees", *TABLE, "--set=training.rounds=15"],
    "validate_model": ["validate_model", *TABLE],
    "fedxai_dp": ["fedxai_dp", *TABLE, f"--set=privacy.epsilon={EPSILON}"],
    "fraud_fedavg": ["fraud_fedavg", *TABLE, "--set=training.rounds=10", "--set=resampling.ratios=0,1"],
    "fedshap_gan": ["fedshap_gan", *(f"--set={setting}" for setting in IMAGES)],
    "ears_xtsk": ["ears_xtsk", "--set=training.rounds=15"],
}
_BEGUN = "compute on"  # the run has greeted its sites, so it has a journal
_LONGEST_WAIT = 0.15  # seconds after a line of progress


def started(words: Sequence[object], out: Path, *flags: str) -> psutil.Popen:
    """Files are compared by their digests, and the last bits of a sum depend on the number of threads."""
    command = [sys.executable, "-u", "-m", "fedlens", "run", *map(str, words), "--out", str(out), *flags]
    one_thread = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    return psutil.Popen(command, env=one_thread, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def kill_once(process: psutil.Popen, victim: str, lines: int, rng: np.random.Generator) -> tuple[str, int] | None:
    """Kill after so many new `lines` of progress. Return the last, and how many processes outlived the command."""
    progress = (line for line in process.stdout if "done earlier" not in line)
    last = next((line for line in progress if _BEGUN in line), "")
    for _ in range(lines):
        last = next(progress, "")
    time.sleep(rng.uniform(0, _LONGEST_WAIT))
    family = []
    with suppress(psutil.Error, StopIteration):
        family, word = process.children(recursive=True), {"server": "simulator", "site": "--client"}.get(victim)
        shuffled = [family[at] for at in rng.permutation(len(family))]
        (next(member for member in shuffled if word in member.cmdline()) if word else process).kill()
    process.communicate()
    _, left = psutil.wait_procs([member for member in family if _runs(member)], timeout=3)
    return (last.strip(), sum(map(_runs, left))) if process.returncode else None


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def trial(words: Sequence[object], unbroken: Path, victims: Sequence[str], seed: int, folder: Path, lines=12) -> dict:
    """One run meets its `victims` in turn, spread over about so many `lines` of progress, and then runs to its end."""
    rng, out, moments, survivors, flags = np.random.default_rng(seed), folder / "out", [], 0, []
    for victim in victims:
        process = started(words, out, *flags, *["--in-process"] * (victim == "in process"))
        killed = kill_once(process, victim, int(rng.integers(1, max(2 * lines // (len(victims) + 1), 2) + 1)), rng)
        flags = ["--resume"]
        if not killed or (out / "results.json").exists():
            break
        moments.append(f"{victim}: {killed[0]}")
        survivors += killed[1]
    said = "" if (out / "results.json").exists() else started(words, out, *flags, "--in-process").communicate()[0]
    right = (out / "results.json").exists() and _as_promised(out, unbroken) and not survivors
    return {"kills": len(moments), "survivors": survivors, "right": right, "moments": moments, "said": said[-300:]}


def _as_promised(out: Path, unbroken: Path) -> bool:
    found, expected = (json.loads((folder / "results.json").read_text()) for folder in (out, unbroken))
    if promised := found["privacy"]["epsilon"]:
        ledgers = list(out.with_suffix(".run").glob("sites/*/ledger.jsonl"))
        spent = [Ledger(path).spent("default", found["privacy"]["delta"]) for path in ledgers]
        return len(spent) == len(found["participation"]) and max(spent) <= promised * (1 + 1e-6)
    for summary in (found, expected):
        summary["files"].pop("explanations.jsonl", None)  # its records carry the time
    return (found["files"], found["metrics"]) == (expected["files"], expected["metrics"])


def measure(name: str, kills: int, seed: int) -> dict[str, object]:
    rng, trials = np.random.default_rng([seed, list(JOBS).index(name)]), []
    with scratch() as folder:
        output = started(JOBS[name], folder / "unbroken", "--in-process").communicate()[0]
        lines = output.partition(_BEGUN)[2].count("\n") - 4  # less the closing words
        while (left := kills - sum(one["kills"] for one in trials)) > 0:
            victims = rng.choice(VICTIMS, left).tolist()
            with scratch() as own:
                trials.append(trial(JOBS[name], folder / "unbroken", victims, int(rng.integers(2**32)), own, lines))
            print(name, trials[-1], flush=True)
    struck = [moment.partition(":")[0] for one in trials for moment in one["moments"]]
    counts = {victim: struck.count(victim) for victim in VICTIMS}
    return {"job": name, **counts, "runs": len(trials), "right": sum(one["right"] for one in trials)}


if __name__ == "__main__":
    assert {words[0] for words in JOBS.values()} == METHODS.keys()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--kills", type=int, default=12, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    chosen = parser.parse_args()
    publish("kills", [measure(name, chosen.kills, chosen.seed) for name in chosen.jobs])

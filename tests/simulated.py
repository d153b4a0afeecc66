"""Running NVFLARE's simulator from tests, and watching a run that is under way."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

import helpers


def simulator(job, cwd, *flags):
    words = [sys.executable, "-m", "nvflare.cli", "simulator", str(job), *flags]
    return subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=600, check=False)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def alive(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    psutil.wait_procs([process for process in processes if runs(process)], timeout=3)
    return [process for process in processes if runs(process)]


class Running:
    def __init__(self, process):
        self.process, self.lines, self.family = process, [], []

    def until(self, words):
        for line in self.process.stdout:
            self.lines.append(line)
            if words in line:
                self.family = self.process.children(recursive=True)
                return
        raise AssertionError("".join(self.lines))

    def site(self, name):
        return next(member for member in self.family if name in member.cmdline() and "--client" in member.cmdline())

    @property
    def server(self):
        return next(member for member in self.process.children() if "simulator" in member.cmdline())

    def end(self):
        output = "".join(self.lines) + self.process.stdout.read()
        return self.process.wait(60), output


@contextmanager
def running(*arguments, program=(sys.executable, "-u", "-m", "fedlens")):
    process = psutil.Popen(
        [*program, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=helpers.ROOT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    run = Running(process)
    try:
        yield run
    finally:
        for member in [*run.family, process]:
            with suppress(psutil.Error):
                member.kill()

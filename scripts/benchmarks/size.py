"""Time and peak memory of the main job and of `fedlens explain`, as rows, columns and sites grow."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow.csv

from common import publish, scratch

# rows a site, columns, sites, rounds. The first shows what the interpreters take by themselves.
SHAPES = [
    (1000, 20, 2, 20),
    (100_000, 20, 2, 20),
    (100_000, 20, 2, 200),
    (1_000_000, 20, 2, 20),
    (100_000, 200, 2, 20),
    (1_000_000, 200, 2, 20),
    (100_000, 20, 20, 20),
]


def write_table(path: Path, rows: int, columns: int) -> Path:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(columns, rows)).round(4)
    y = (x[:5].sum(axis=0) + x[0] * x[1] + rng.logistic(size=rows) > 0).astype(int)
    pyarrow.csv.write_csv(pyarrow.table({f"x{number}": column for number, column in enumerate(x)} | {"y": y}), path)
    return path


def watched(*arguments: object) -> tuple[float, dict[str, float]]:
    """A command's seconds, and the greatest peak memory in MiB among its processes of each kind. For Linux."""
    start, peaks = time.perf_counter(), {}
    process = psutil.Popen([sys.executable, "-m", "fedlens", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for member in [process, *process.children(recursive=True)]:
                kind = (
                    "site"
                    if "--client" in member.cmdline()
                    else "server"
                    if "simulator" in member.cmdline()
                    else "command"
                )
                peak = Path(f"/proc/{member.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                peaks[kind] = max(peaks.get(kind, 0), int(peak) / 1024)
        time.sleep(0.3)
    if process.returncode:
        sys.exit(f"Failed: {arguments}")
    return time.perf_counter() - start, peaks


def main() -> None:
    runs, explained = [], []
    for rows, columns, sites, rounds in SHAPES:
        with scratch() as folder:
            table, out = write_table(folder / "rows.csv", rows, columns), folder / "out"
            named = [f"--site=site-{number}={table}" for number in range(sites)]
            settings = [
                f"--set=training.rounds={rounds}",
                "--set=training.patience=null",
                "--set=background.max_size=50",
            ]
            seconds, peaks = watched("run", "fedshap_fcm", *named, *settings, "--target=y", "--out", out)
            size = rows * (columns + 1) * 8 / 2**20
            runs.append(
                {
                    "rows a site": rows,
                    "columns": columns,
                    "sites": sites,
                    "rounds": rounds,
                    "s": seconds,
                    "table, MiB": size,
                }
            )
            runs[-1] |= {"site, MiB": peaks["site"], "server, MiB": peaks["server"]}
            runs[-1]["site's growth / table"] = (peaks["site"] - runs[0]["site, MiB"]) / size
            print(runs[-1], flush=True)
            for count in (1000, 10_000) if (rows, columns, sites, rounds) == SHAPES[1] else ():
                pd.read_csv(table, nrows=count).to_csv(folder / "new.csv", index=False)
                seconds, peaks = watched("explain", out, folder / "new.csv", "--out", folder / "why.csv")
                explained.append({"rows": count, "columns": columns, "s": seconds, "MiB": peaks["command"]})
    publish("size", runs)
    publish("size_explain", explained)


if __name__ == "__main__":
    main()

"""Time and peak memory of the main job and of `fedlens explain`, as tables and runs grow."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
import pyarrow.csv

from common import publish, scratch


class Shape(NamedTuple):
    rows: int  # at each site
    columns: int = 20
    sites: int = 2
    rounds: int = 20
    form: str = "numbers"


SHAPES = [
    Shape(1000),  # what the interpreters take by themselves
    Shape(100_000),
    Shape(1_000_000),
    Shape(100_000, columns=200),
    Shape(1_000_000, columns=200),
    Shape(100_000, sites=20),
    Shape(100_000, form="categories"),
    Shape(1_000_000, form="categories"),
    Shape(1_000_000, form="decimal commas"),
    Shape(100_000, form="workbook"),
    *(Shape(1000, rounds=rounds) for rounds in (200, 1500, 3000)),
]
CATEGORIES = [3, 3, 5, 5, 10, 20, 50, 100, 300, 500]


def write_table(folder: Path, shape: Shape) -> tuple[Path, float]:
    """The file, and the MiB that pandas takes for its table."""
    rng, path = np.random.default_rng(0), folder / "rows.csv"
    x = rng.normal(size=(shape.columns, shape.rows)).round(4)
    y = (x[:5].sum(axis=0) + x[0] * x[1] + rng.logistic(size=shape.rows) > 0).astype(int)
    table = pd.DataFrame(x.T, copy=False).add_prefix("x").assign(y=y)
    for name, count in zip(table.columns[-2::-1], CATEGORIES * (shape.form == "categories"), strict=False):
        table[name] = "code " + pd.Series(rng.integers(count, size=shape.rows)).astype("str")
    if shape.form == "workbook":
        table.to_excel(path := path.with_suffix(".xlsx"), index=False)
    elif shape.form == "decimal commas":
        table.to_csv(path, index=False, sep=";", decimal=",")
    else:
        pyarrow.csv.write_csv(pyarrow.table(table), path)
    return path, float(table.memory_usage(deep=True).sum()) / 2**20


def allowed(table: float) -> float:
    """The MiB that the manual tells a site to allow for a table of so many."""
    return 1024 + 4 * table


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
    runs = []
    for shape in SHAPES:
        with scratch() as folder:
            (table, size), out = write_table(folder, shape), folder / "out"
            named = [f"--site=site-{number}={table}" for number in range(shape.sites)]
            settings = [f"training.rounds={shape.rounds}", "training.patience=null", "background.max_size=50"]
            flags = [*named, *(f"--set={setting}" for setting in settings), "--target=y", f"--out={out}"]
            seconds, peaks = watched("run", "fedshap_fcm", *flags)
            memory = {"table": size, "site": peaks["site"], "allowed": allowed(size), "server": peaks["server"]}
            runs.append(shape._asdict() | {"s": seconds} | {f"{name}, MiB": value for name, value in memory.items()})
            print(runs[-1], flush=True)
    publish("size", runs)


def explaining() -> None:
    """A regression's log-odds have a closed form, so this measures the reading, the reasons and the writing."""
    with scratch() as folder:
        table, out = write_table(folder, SHAPES[0])[0], folder / "out"
        watched("run", "fedshap_linear", f"--data={table}", "--target=y", f"--out={out}", "--in-process")
        table, flags = write_table(folder, Shape(1_000_000))[0], ["--output=log_odds", "--report"]
        seconds, peaks = watched("explain", out, table, "--out", folder / "why.parquet", *flags)
    publish("size_explain", [{"s": seconds, "MiB": peaks["command"]}])


if __name__ == "__main__":
    explaining()
    main()

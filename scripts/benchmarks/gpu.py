"""Every job's demo on a GPU and on the CPU: the times, the scores, and one stored model's explanations on both.

It needs the package and a GPU, and neither NVFLARE's processes nor any data. The recommender needs the `text`
extra, or else the `items.safetensors` of its demo's result as --catalogue.
"""

import argparse
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import fedlens
from fedlens import devices
from fedlens.cli.run import Simulation, simulate
from fedlens.cli.sites import SiteOptions
from fedlens.federation.site import DemoShare
from fedlens.methods import METHODS
from fedlens.methods.base import Inputs
from fedlens.results.result import Options


def trained(job: str, device: str, out: Path, inputs: Inputs) -> tuple[float, dict]:
    method, start = METHODS[job], time.perf_counter()
    simulation = Simulation(method, method.demo.settings, SiteOptions(device=device), inputs)
    simulate(simulation, out, in_process=True, start="new", overwrite=False)
    return time.perf_counter() - start, fedlens.load(out).summary


def explained(result: Path, rows: Path, device: str) -> tuple[float, np.ndarray]:
    fedlens.use_device(device)
    start, answer = time.perf_counter(), fedlens.load(result).explain_file(rows, Options(), lambda *_: None)
    numbers = pd.concat(answer.blocks).select_dtypes("float").fillna(0).to_numpy()
    if "values.npz" in answer.beside:  # an image's values are in its heat map, and not in the table
        numbers = np.load(io.BytesIO(answer.beside["values.npz"]))["values"]
    return time.perf_counter() - start, numbers


def compare(job: str, gpu: str, folder: Path, inputs: Inputs) -> dict[str, object]:
    """Training draws otherwise on a GPU, so scores agree only roughly. One model's answers must agree closely."""
    (cpu_seconds, on_cpu), (gpu_seconds, on_gpu) = (
        trained(job, "cpu", folder / "cpu", inputs),
        trained(job, gpu, folder / "gpu", inputs),
    )
    rows = METHODS[job].demo.write(folder / "rows", DemoShare(0, 8))
    (cpu_time, expected), (gpu_time, found) = (explained(folder / "cpu", rows, device) for device in ("cpu", gpu))
    return {
        "job": job,
        "device": devices.in_words(),
        "run, seconds": {"cpu": cpu_seconds, "gpu": gpu_seconds},
        "explain, seconds": {"cpu": cpu_time, "gpu": gpu_time},
        "metrics": {"cpu": on_cpu["metrics"], "gpu": on_gpu["metrics"]},
        "relative difference of the answers": float(np.linalg.norm(found - expected) / np.linalg.norm(expected)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(METHODS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--catalogue", type=Path)
    chosen = parser.parse_args()
    fedlens.use_device(chosen.device)
    for name in chosen.jobs:
        given = Inputs(public=chosen.catalogue if name == "ears_xtsk" else None)
        with tempfile.TemporaryDirectory() as temporary:
            print(json.dumps(compare(name, chosen.device, Path(temporary), given)), flush=True)

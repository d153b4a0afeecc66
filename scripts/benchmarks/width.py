"""The main job's time as a table grows wider, with the longest time in which it says nothing."""

import time

import numpy as np

from common import publish, scratch
from fedlens.cli.run import Simulation, simulate
from fedlens.cli.sites import SiteOptions
from fedlens.methods import METHODS
from real_tables import wide_rows


def measure(columns: int) -> dict[str, object]:
    with scratch() as folder:
        wide_rows(columns).to_csv(folder / "rows.csv", index=False)
        simulation = Simulation(METHODS["fedshap_fcm"], {"data": {"target": "y"}}, SiteOptions(folder / "rows.csv", 3))
        told = [time.perf_counter()]

        def show(_event: object) -> None:
            told.append(time.perf_counter())

        simulate(simulation, folder / "out", show, in_process=True, start="new", overwrite=False)
        show(None)
    return {"columns": columns, "seconds": told[-1] - told[0], "longest silence": np.diff(told).max()}


if __name__ == "__main__":
    publish("width", [measure(columns) for columns in (150, 1500)])

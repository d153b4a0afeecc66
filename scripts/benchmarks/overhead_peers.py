"""The components of the plain NVFLARE jobs that overhead.py compares with."""

import time
from pathlib import Path

import numpy as np
from nvflare.apis.controller_spec import Task
from nvflare.apis.dxo import from_shareable
from nvflare.apis.executor import Executor
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.abstract.model_persistor import ModelPersistor

WEIGHTS = {"w": np.zeros(10, np.float32)}


def note_moment() -> None:
    with Path("moments.txt").open("a") as file:
        file.write(f"{time.perf_counter()}\n")


class OneTask(Controller):
    def start_controller(self, fl_ctx):
        import torch  # noqa: F401

    def stop_controller(self, fl_ctx):
        pass

    def control_flow(self, abort_signal, fl_ctx):
        self.broadcast_and_wait(Task("train", Shareable()), fl_ctx, min_responses=0, abort_signal=abort_signal)


class ImportsTorch(Executor):
    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        import torch  # noqa: F401

        return Shareable()


class Echo(Executor):
    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        return from_shareable(shareable).to_shareable()


class TimedPersistor(ModelPersistor):
    def load_model(self, fl_ctx):
        return make_model_learnable(WEIGHTS, {})

    def save_model(self, model, fl_ctx):
        note_moment()

"""Puts a hundred empty rounds before the main job: filtered, masked, logged and journalled like any other."""

from dataclasses import replace

from fedlens.federation.answers import Update
from fedlens.federation.steps import step
from fedlens.flare.controller import MethodController
from fedlens.flare.executor import SiteExecutor
from fedlens.methods import METHODS
from fedlens.privacy import ring
from overhead_peers import WEIGHTS, note_moment

__all__ = ["MethodController", "SiteExecutor"]
MAIN = METHODS["fedshap_fcm"]


@step("nothing", ring=ring.WEIGHTS)
def no_change(site, *, model):
    return Update(model["weights"], 100, {"rows": 1}, one_person={"w": 0.01})


def run(job):
    for _ in range(100):
        job.federation.average(no_change(model={"weights": WEIGHTS}))
        note_moment()
    return MAIN.run(job)


METHODS[MAIN.name] = replace(MAIN, run=run)

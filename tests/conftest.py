import os
from collections import Counter
from pathlib import Path

# Tests run three at a time, and many start processes of their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The peers compute on the CPU, and a GPU draws other random numbers. test_devices.py has a pretend card.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest

import cases
import helpers


def pytest_collection_modifyitems(items):
    """Files with many slow tests go first, so that no worker is left alone with one at the end."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


@pytest.fixture(scope="session")
def real_data():
    if "FEDLENS_DATA" not in os.environ:
        pytest.skip("FEDLENS_DATA does not name the folder with the real data sets")
    return Path(os.environ["FEDLENS_DATA"])


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """For a job's name: three sites' files with a secret planted at the first, and their result in process."""
    made = {}

    def prepare(job):
        if job not in made:
            made[job] = cases.Case(job, tmp_path_factory.mktemp(job))
        return made[job]

    return prepare


@pytest.fixture(scope="session")
def patients(tmp_path_factory):
    """The main job's result on a mixed table, and new rows for it."""
    folder = tmp_path_factory.mktemp("patients")
    rows = helpers.patients(1500)
    return helpers.run(folder, [rows[:600], rows[600:1200]], "data.target=outcome", "training.rounds=30"), rows[1200:]

"""Sampling to a tolerance, against enumeration; and explaining a file block by block."""

import time
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

import helpers
from common import relative_error
from fedlens import progress
from fedlens.explain.game import Background, FeatureSums, Layered
from fedlens.explain.logistic_sums import logistic_values
from fedlens.explain.shapley import ShapleySettings, shapley_values
from fedlens.tables import result as table_result

EXACT = ShapleySettings(exact_up_to=16, tolerance=0)
OWNERS = np.array([0, 0, 0, *range(1, 14)])


def layered_game(seed, probability=True):
    rng = np.random.default_rng(seed)
    first, second = (torch.tensor(rng.normal(0, 0.4, shape)).float() for shape in ((16, 24), (24, 1)))

    def log_odds(sums):
        return sums.relu() @ second

    def rest(sums):
        return log_odds(sums).sigmoid() if probability else log_odds(sums)

    parts = FeatureSums(first, torch.tensor(OWNERS))
    function = Layered(lambda x: rest(x @ first), parts, rest, log_odds if probability else None)
    background = Background(rng.normal(size=(10, 16)).astype(np.float32), rng.dirichlet([2] * 10))
    return function, rng.normal(size=(12, 16)).astype(np.float32), background


@pytest.mark.parametrize("probability", [True, False])
@pytest.mark.parametrize("tolerance", [0.01, 0.03])
def test_the_error_meets_the_tolerance_and_the_standard_errors_tell_it(probability, tolerance):
    function, rows, background = layered_game(0, probability)
    truth = shapley_values(function.whole, rows, background, OWNERS, EXACT, 0).values
    runs = [
        shapley_values(function, rows, background, OWNERS, ShapleySettings(tolerance=tolerance), s) for s in range(5)
    ]
    misses = np.array([run.values - truth for run in runs])
    assert tolerance / 3 < np.linalg.norm(misses) / np.linalg.norm([truth] * 5) < 1.2 * tolerance
    assert 0.8 < np.linalg.norm([run.errors for run in runs]) / np.linalg.norm(misses) < 1.25
    np.testing.assert_allclose(runs[0].values.sum(1) + runs[0].base, function(torch.tensor(rows)), atol=1e-5)


@pytest.mark.parametrize("layered", [True, False])
def test_a_row_gets_the_same_values_in_any_batch(layered):
    function, rows, background = layered_game(1)

    def values(some):
        given = function if layered else function.whole
        return shapley_values(given, some, background, OWNERS, ShapleySettings(), 0).values

    together = values(rows)
    np.testing.assert_allclose(values(rows[::-1].copy())[::-1], together, atol=1e-5)
    for at in (0, 7):
        np.testing.assert_allclose(values(rows[at : at + 1])[0], together[at], atol=1e-5)


def test_sums_of_a_first_layer_give_the_values_of_whole_rows():
    function, rows, background = layered_game(2)
    whole, quick = (
        shapley_values(function, rows[:2], background, OWNERS, ShapleySettings(exact_up_to=16, tolerance=asked), 0)
        for asked in (0, 0.01)
    )
    np.testing.assert_allclose(quick.values, whole.values, atol=1e-6)


@pytest.mark.parametrize("spread", [0.3, 4])
def test_the_closed_form_for_a_logistic_sum_equals_enumeration(spread):
    rng = np.random.default_rng(0)
    terms, start = rng.normal(0, spread, 9).astype(np.float32), np.float32(-2)
    enumerated = shapley_values(
        lambda x: (x.sum(1, keepdim=True) + start).sigmoid(),
        terms[None],
        Background.evenly(np.zeros((1, 9), np.float32)),
        np.arange(9),
        EXACT,
        0,
    )
    found = logistic_values(np.full((1, 1), start), terms[None, :, None], np.ones(1))
    np.testing.assert_allclose(found, enumerated.values[..., 0], atol=2e-5)


def test_a_result_samples_few_features_when_asked(tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 11)).round(2)).add_prefix("x")
    rows["y"] = rows["x0"] * rows["x1"] * rows["x2"] + rows["x3"]
    result = helpers.run(tmp_path, [rows[:300], rows[300:]], "data.target=y", *helpers.NO_AUDIT)
    exact, sampled = result.attribute(rows[:9]), result.with_settings(exact_up_to=1, tolerance=0.05).attribute(rows[:9])
    assert (exact.sampled, sampled.sampled) == (False, True)
    assert relative_error(sampled.values, exact.values) < 0.06


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".json"])
def test_a_file_explained_in_blocks_equals_the_file_explained_at_once(patients, tmp_path, monkeypatch, suffix):
    result, rows = patients
    late = {"seen": date(2024, 1, 31), "paid": True, "sum": Decimal("12345.67")}
    new = rows[:50].sort_values("dose", na_position="first")
    new.assign(**{name: [None] * 49 + [value] for name, value in late.items()}).to_parquet(tmp_path / "new.parquet")
    read, tables = getattr(pd, f"read_{suffix[1:]}"), []
    for cells in (1 << 18, 15):
        monkeypatch.setattr(table_result, "BLOCK_CELLS", cells)
        helpers.cli("explain", result.folder, tmp_path / "new.parquet", "--out", out := tmp_path / f"{cells}{suffix}")
        tables.append(read(out))
    assert (len(tables[0]), str(tables[0]["seen"].iloc[-1])[:10]) == (50, "2024-01-31")
    pd.testing.assert_frame_equal(*tables, atol=1e-5)


def test_a_long_silence_is_broken_by_saying_who_works(monkeypatch):
    monkeypatch.setattr(progress, "LONGEST_SILENCE", 0.01)
    said = []
    watched = progress.Progress(lambda event: said.append(event["text"]))
    with watched.never_silent(), watched.waiting_for_sites():
        for _ in range(1000):
            time.sleep(0 if said else 0.01)
    assert said[0].endswith("the sites are working on request 1.")

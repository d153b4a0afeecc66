"""The worked examples of the manual, on real data."""

import os
import re
import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.metrics import brier_score_loss, roc_auc_score

import fedlens
import helpers
from fedlens.data import TRAIN

pytestmark = pytest.mark.slow


def follow(page, data, folder, monkeypatch, flags=""):
    """Run a page's blocks in order, beside its data, and return the variables of its programs. Runs get `flags`."""
    monkeypatch.chdir(folder)
    Path(data.name).symlink_to(data)
    variables, path = {}, {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (helpers.ROOT / "docs/examples" / page).read_text()):
        if language == "python":
            exec(code, variables)
        else:
            code = re.sub(r"fedlens run \w+", rf"\g<0> {flags}", code)
            subprocess.run(["bash", "-ec", code], env=os.environ | path, check=True, timeout=600)
    return variables


def test_the_tutorial(real_data, tmp_path, monkeypatch):
    follow("tutorial.md", real_data / "tabular/heart", tmp_path, monkeypatch, " ".join(helpers.as_flags(helpers.QUICK)))
    summary, reasons = fedlens.load("study").summary, pd.read_csv("reasons.csv")
    assert (summary["rows"]["scored"], summary["metrics"]["auroc"] > 0.85) == (pytest.approx(920, abs=5), True)
    assert (len(reasons), reasons["reason_4"].notna().all(), Path("job/meta.json").exists()) == (5, True, True)


def test_gusto_by_region(real_data, tmp_path, monkeypatch):
    found = follow("gusto.md", real_data / "tabular/gusto.csv.gz", tmp_path, monkeypatch)
    result, tables = fedlens.load("gusto"), {f"region-{n}": pd.read_csv(f"region-{n}.csv") for n in range(1, 17)}
    parts = {site: result.card.plan.holdout.parts(result.schema.table(rows), site) for site, rows in tables.items()}

    def fit(sites):
        rows = pd.concat(tables[site][parts[site] == TRAIN] for site in sites)
        return smf.logit("day30 ~ age + sex + Killip + sysbp + pulse + miloc + pmi + dia", rows).fit(disp=0)

    pooled, summary = np.exp(fit(tables).params), result.summary
    assert found["odds_ratios"]["age", None] == pytest.approx(pooled["age"], rel=0.001)
    assert found["odds_ratios"]["Killip", "IV"] == pytest.approx(pooled["Killip[T.IV]"], rel=0.03)
    rows, left_out = tables["region-3"], summary["left_out"]["sites"]
    predicted = fit(set(tables) - {"region-3"}).predict(rows)
    assert (len(left_out), left_out["region-3"]["auroc"]) == (
        16,
        pytest.approx(roc_auc_score(rows["day30"], predicted), abs=0.002),
    )
    assert left_out["region-3"]["observed_expected"] == pytest.approx(rows["day30"].sum() / predicted.sum(), abs=0.01)
    assert (summary["metrics"]["recall"], list(summary["by_subgroup"])) == (
        pytest.approx(0.8, abs=0.08),
        ["age", "sex"],
    )


def test_an_outside_model_at_three_banks(real_data, tmp_path, monkeypatch):
    found = follow("outside_model.md", real_data / "fraud/creditcard.parquet", tmp_path, monkeypatch)
    model, rows, summary = lightgbm.Booster(model_file="model.txt"), found["morning"], fedlens.load("validated").summary
    predicted, evening = (model.predict(some.drop(columns="Class")) for some in (rows, pd.read_csv("evening.csv")))
    np.testing.assert_allclose(pd.read_csv("scores.csv")["probability:1"], evening, atol=1e-9)
    assert (summary["rows"]["scored"], summary["metrics"]["auroc"]) == (
        len(rows),
        pytest.approx(roc_auc_score(rows["Class"], predicted), abs=0.01),
    )
    assert summary["metrics"]["brier"] == pytest.approx(brier_score_loss(rows["Class"], predicted), rel=0.1)
    assert (found["usual"]["moved"], found["later"]["features"]["Amount"]["drifted"]) == ([], True)

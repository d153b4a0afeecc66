"""What a reviewer reads, against scikit-learn, statsmodels and pandas on the pooled rows."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sklearn import metrics
from statsmodels.stats.meta_analysis import combine_effects

import cases
import helpers
from fedlens.data import TEST, VALIDATION
from fedlens.data.score_sums import class_sums
from fedlens.data.targets import Binary
from fedlens.errors import FedlensError
from fedlens.evaluation.comparisons import random_effects
from fedlens.evaluation.decisions import net_benefit
from fedlens.evaluation.exact import Outcomes
from fedlens.methods import METHODS
from fedlens.reading import Entry

BRIEF = ["data.target=outcome", *helpers.NO_AUDIT[2:]]
LINEAR = "fedshap_linear"


def independently(y, probability, threshold):
    flagged, fit = probability >= threshold, sm.Logit(y * 1, sm.add_constant(logit(probability))).fit(disp=0)
    return {
        "auroc": metrics.roc_auc_score(y, probability),
        "recall": metrics.recall_score(y, flagged),
        "specificity": metrics.recall_score(~y, ~flagged),
        "precision": metrics.precision_score(y, flagged),
        "npv": metrics.precision_score(~y, ~flagged),
        "flag_rate": flagged.mean(),
        "brier": metrics.brier_score_loss(y, probability),
        "calibration_slope": fit.params[1],
        "observed_expected": y.sum() / probability.sum(),
    }


def shared(found, expected):
    return {name: found[name] for name in expected}


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    """An outside model on three sites that have more of the ill than it expects."""
    folder, tables = tmp_path_factory.mktemp("review"), [helpers.patients(3000, seed) for seed in range(3)]
    for table in tables:
        table.loc[(table["smoker"] == "yes") & (table.index % 3 == 0), "outcome"] = "ill"
    settings = [*BRIEF, "data.positive=ill", "report.subgroup=smoker,age", "threshold.value=0.3"]
    model = cases.lightgbm_file(folder / "model.txt")
    return helpers.run(folder, tables, *settings, job="validate_model", model=model, draw=True), tables


def test_metrics_agree_with_the_pooled_rows_overall_by_subgroup_and_by_site(validated):
    (result, tables), summary = validated, validated[0].summary
    pooled, groups = pd.concat(tables), summary["by_subgroup"]["smoker"]["groups"]

    def expected(rows):
        return independently(rows["outcome"].eq("ill").to_numpy(), result.predict(rows)[:, 1], 0.3)

    for found, rows, within in [
        (summary["metrics"], pooled, 0.004),
        (groups["yes"]["metrics"], pooled[pooled["smoker"] == "yes"], 0.006),
        (summary["sites"]["site-2"], tables[1], 1e-4),
        (result.evaluate(pooled).metrics, pooled, 1e-4),
    ]:
        assert shared(found, expected(rows)) == pytest.approx(expected(rows), abs=within)
    y, probability = pooled["outcome"].eq("ill"), result.predict(pooled)[:, 1]
    interval = sm.Logit(y * 1.0, sm.add_constant(logit(probability))).fit(disp=0).conf_int().iloc[1]
    assert summary["intervals"]["calibration_slope"] == pytest.approx(list(interval), abs=0.005)
    np.testing.assert_allclose(
        summary["decision"]["confusion"], metrics.confusion_matrix(y, probability >= 0.3), atol=4
    )
    assert (summary["baselines"]["constant"]["brier"], len(summary["by_subgroup"]["age"]["groups"])) == (
        pytest.approx(y.var(), abs=1e-3),
        3,
    )


def test_the_top_of_the_report_names_a_gap_between_groups_and_probabilities_that_are_off(validated):
    summary, page = validated[0].summary, (validated[0].folder / "report.html").read_text()
    gap, top = summary["by_subgroup"]["smoker"]["gaps"]["recall"], page[: page.index("</section>")]
    assert (gap["highest"], gap["lowest"], 0 < gap["interval"][0] < gap["gap"]) == ("no", "yes", True)
    for words in (
        f"Recall is {gap['gap']:.3f} higher for “smoker: no” than for “smoker: yes”",
        "a constant prediction has 0.500",
        "The probabilities are too",
    ):
        assert words in top


def test_table_1_describes_the_pooled_rows(validated):
    cohort, pooled = validated[0].summary["cohort"], pd.concat(validated[1])
    ill, dose, ward = pooled[pooled["outcome"] == "ill"], *(cohort["features"][name] for name in ("dose", "ward"))
    assert (cohort["rows"], cohort["outcomes"]["ill"]) == (9000, pytest.approx(len(ill), abs=4))
    for found, rows in ((dose["overall"], pooled), (dose["by_outcome"]["ill"], ill)):
        assert found == pytest.approx(
            {"missing": rows["dose"].isna().mean(), "mean": rows["dose"].mean(), "sd": rows["dose"].std()},
            rel=0.03,
            abs=0.002,
        )
    shares = ill["ward"].value_counts(normalize=True).to_dict() | {"(other)": 0}
    assert ward["by_outcome"]["ill"]["shares"] == pytest.approx(shares, abs=0.002)


def test_table_1_shows_no_share_of_a_few_people(tmp_path):
    tables = [helpers.patients(500, seed) for seed in range(3)]
    for table in tables:
        table.loc[table.index[table["outcome"] == "well"][:12], "ward"] = "west"
    tables[0].loc[tables[0].index[tables[0]["outcome"] == "ill"][:2], ["ward", "pulse"]] = "west", np.nan
    features = helpers.run(tmp_path, tables, *BRIEF, job=LINEAR).summary["cohort"]["features"]
    ward = features["ward"]["by_outcome"]
    assert (
        ward["well"]["shares"]["west"] > 0,
        ward["ill"]["shares"]["west"],
        features["pulse"]["overall"]["missing"],
    ) == (True, 0, 0)


def test_net_benefit_and_random_effects_are_those_of_their_definitions():
    rng, thresholds = np.random.default_rng(0), np.array([0.05, 0.2, 0.6])
    y = rng.random(5000) < (probability := expit(rng.normal(-1, 1.5, 5000)))
    direct = [np.mean((probability >= one) * np.where(y, 1, -one / (1 - one))) for one in thresholds]
    assert net_benefit(class_sums(logit(probability)[:, None], y)["scores"][0], thresholds) == pytest.approx(
        direct, abs=5e-4
    )
    values, variances = rng.normal(size=7), rng.uniform(0.05, 0.3, 7)
    peer = combine_effects(values, variances, method_re="dl")
    assert random_effects(values, variances) == pytest.approx(
        (peer.mean_effect_re, peer.var_eff_w_re, peer.tau2, peer.i2)
    )


def test_intervals_cover_the_truth_where_a_persons_rows_are_alike():
    rng, target = np.random.default_rng(0), Binary(name="y", classes=("0", "1"))

    def outcomes(people, grouped):
        persons = np.repeat(np.arange(people), 8)
        risk = rng.normal(-0.5, 1.5, people)[persons] + 0.3 * rng.normal(size=len(persons))
        y = (risk + rng.logistic(size=people)[persons] > 0) * 1.0
        return Outcomes(target, 0.5, risk[:, None], y, persons if grouped else np.arange(len(y)), np.arange(len(y)))

    truth, names = (
        outcomes(40_000, False).metrics()["metrics"],
        ["auroc", "recall", "brier", "calibration_slope", "observed_expected"],
    )
    covered = {}
    for grouped in (True, False):
        spans = [outcomes(150, grouped).metrics()["intervals"] for _ in range(40)]
        covered[grouped] = [np.mean([one[name][0] < truth[name] < one[name][1] for one in spans]) for name in names]
    assert (min(covered[True]) >= 0.85, np.mean(covered[True]) < 0.995, max(covered[False]) < 0.75) == (
        True,
        True,
        True,
    ), covered


def test_the_sites_intervals_widen_with_data_group_as_those_of_the_pooled_rows_do(tmp_path):
    tables = [helpers.patients(300, seed).loc[np.repeat(range(300), 5)] for seed in range(3)]
    settings = [*BRIEF, "data.positive=ill", "data.group=patient_id"]
    result = helpers.run(
        tmp_path, tables, *settings, job="validate_model", model=cases.lightgbm_file(tmp_path / "m.txt")
    )
    people = result.evaluate(pd.concat(tables).drop_duplicates()).intervals
    for name in ("auroc", "recall", "brier", "calibration_slope"):
        assert 0.8 < np.ptp(result.summary["intervals"][name]) / np.ptp(people[name]) < 1.6, name


@pytest.mark.parametrize("rule", ["sensitivity=0.95", "alerts=0.1", "cost=9"])
def test_a_rule_chooses_the_threshold_on_validation_rows(tmp_path, rule):
    tables = [helpers.patients(2500, seed) for seed in range(2)]
    result = helpers.run(tmp_path, tables, *BRIEF, "data.validation=0.4", f"threshold.{rule}", job=LINEAR)
    rows = pd.concat(tables)[helpers.parts(result.card.plan, tables) == VALIDATION]
    flagged, ill = result.flag(rows), rows["outcome"] == "ill"
    found = {
        "sensitivity=0.95": (flagged[ill].mean(), 0.95),
        "alerts=0.1": (flagged.mean(), 0.1),
        "cost=9": (result.threshold, 0.1),
    }
    assert found[rule][0] == pytest.approx(found[rule][1], abs=0.05 if rule == "cost=9" else 0.008)
    assert (result.summary["decision"]["threshold"], "validation rows" in result.summary["decision"]["rule"]) == (
        result.threshold,
        True,
    )


def test_a_threshold_on_the_command_decides_predictions_and_metrics(patients, tmp_path):
    result, rows = patients
    rows.to_csv(path := tmp_path / "new.csv", index=False)
    helpers.cli("predict", result.folder, path, "--threshold", "0.1", "--out", tmp_path / "scores.csv")
    scores, flags = pd.read_csv(tmp_path / "scores.csv"), ["--threshold", "0.1", "--subgroup", "ward"]
    assert list(scores) == ["row", "patient_id", "outcome", "prediction", "probability:well", "probability:ill"]
    assert list(scores["prediction"] == "ill") == list(result.predict(rows)[:, 1] >= 0.1)
    found = json.loads(helpers.cli("evaluate", result.folder, path, *flags, stream="stdout"))
    east = rows[rows["ward"] == "east"]
    expected = independently(east["outcome"].eq("ill").to_numpy(), result.predict(east)[:, 1], 0.1)
    assert shared(found["by_subgroup"]["ward"]["groups"]["east"]["metrics"], expected) == pytest.approx(
        expected, abs=2e-3
    )
    assert found["intervals"]["npv"][0] < found["npv"] <= found["intervals"]["npv"][1]


def test_a_model_that_flags_no_one_says_so_at_the_top_and_a_small_table_is_told_of_folds(tmp_path):
    rows, rng = helpers.patients(1500), np.random.default_rng(0)
    rows["outcome"] = np.where(rng.random(1500) < expit(-2.3 + (rows["age"] - 55) / 40), "ill", "well")
    result = helpers.run(
        tmp_path,
        [rows],
        "data.target=outcome",
        "background.size=2",
        "background.max_size=2",
        "background.tolerance=0.001",
        job=LINEAR,
    )
    top = (result.folder / "report.html").read_text().split("</section>")[0]
    for words in (
        "finds only 0.0% of the cases",
        "where flagging no one has",
        "report.folds=5",
        "explanations miss their target",
    ):
        assert words in top


def test_a_group_that_is_small_at_every_site_is_shown_whole(tmp_path):
    tables = [
        helpers.patients(200, seed).assign(sex=["female"] * 30 + ["male"] * 168 + ["x", None]) for seed in range(8)
    ]
    result = helpers.run(tmp_path, tables, *BRIEF, "report.subgroup=sex", job=LINEAR)
    tested = pd.concat(tables)[helpers.parts(result.card.plan, tables) == TEST]
    assert result.summary["subgroups"]["female"]["rows"] == pytest.approx(tested["sex"].eq("female").sum(), abs=5)
    pd.concat(tables[:1]).to_csv(tmp_path / "test.csv", index=False)
    groups = helpers.run(
        tmp_path, tables[1:], *BRIEF, "report.subgroup=sex", job=LINEAR, test=tmp_path / "test.csv"
    ).summary["subgroups"]
    assert (groups["female"]["rows"], groups["male"]["rows"]) == (30, 165), "five rows are in no group"
    few = tables[0].assign(outcome=np.where(tables[0].index.isin([0, *range(30, 90)]), "ill", "well"))
    few.to_csv(tmp_path / "test.csv", index=False)
    again = helpers.run(tmp_path, tables[1:], *BRIEF, "report.subgroup=sex", job=LINEAR, test=tmp_path / "test.csv")
    shown = again.summary["subgroups"]["female"]["metrics"]
    assert {name for name, value in shown.items() if value is not None} == {"accuracy", "flag_rate"}, "it has one case"


def test_cross_validation_scores_every_row_by_a_model_that_has_not_seen_it(tmp_path):
    """On noise, a model is right only about the rows that trained it."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(600, 40))).add_prefix("lab").assign(outcome=rng.integers(2, size=600))
    result = helpers.run(tmp_path, [rows[:300], rows[300:]], *BRIEF, "report.folds=4", job=LINEAR)
    summary, plan, predicted = result.summary, result.card.plan, np.zeros(600)
    for fold in range(4):
        holdout = plan.holdout.model_copy(update={"test": 0.25, "fold": fold})
        tested = helpers.parts(plan.model_copy(update={"holdout": holdout}), [rows[:300], rows[300:]]) == TEST
        x = sm.add_constant(rows.drop(columns="outcome"))
        predicted[tested] += sm.Logit(rows["outcome"][~tested], x[~tested]).fit(disp=0).predict(x[tested])
    assert (summary["rows"]["scored"], summary["rows"]["train"], summary["folds"], predicted.min() > 0) == (
        600,
        600,
        4,
        True,
    )
    assert summary["metrics"]["auroc"] == pytest.approx(metrics.roc_auc_score(rows["outcome"], predicted), abs=0.015)
    assert result.evaluate(rows).metrics["auroc"] > summary["metrics"]["auroc"] + 0.08


@pytest.mark.parametrize("job", ["fedshap_fcm", "fedshap_trees", "fraud_fedavg"])
def test_every_job_that_trains_can_fold_and_leave_sites_out(prepared, tmp_path, job):
    case, more = prepared(job), ["report.folds=2", "report.leave_site_out=true", "background.audit=false"]
    summary = helpers.run(
        tmp_path, case.files, *case.settings, *more, *["resampling.ratios=0"] * (job == "fraud_fedavg"), job=job
    ).summary
    assert (summary["rows"]["scored"], [one["test_rows"] for one in summary["left_out"]["sites"].values()]) == (
        1500,
        [500] * 3,
    )
    assert min(summary["metrics"]["auroc"], summary["left_out"]["pooled"]["auroc"]["mean"]) > 0.85
    method = METHODS[job]
    assert set(summary["privacy"]["released"]) <= {
        step.name for step in method.steps(method.configured(summary["settings"]))
    }


def test_a_site_that_is_left_out_scores_the_fit_of_the_others(tmp_path):
    tables = [helpers.patients(700, seed)[["age", "pulse", "outcome"]] for seed in range(4)]
    tables[3]["age"] = 110 - tables[3]["age"]
    left_out = helpers.run(tmp_path, tables, *BRIEF, "data.test=0", "report.leave_site_out=true", job=LINEAR).summary[
        "left_out"
    ]
    for number in (0, 3):
        others, own = pd.concat(tables[:number] + tables[number + 1 :]), tables[number]
        fit = sm.Logit(others["outcome"].eq("ill"), sm.add_constant(others[["age", "pulse"]])).fit(disp=0)
        expected = independently(
            own["outcome"].eq("ill").to_numpy(), fit.predict(sm.add_constant(own[["age", "pulse"]])).to_numpy(), 0.5
        )
        names = ["auroc", "brier", "observed_expected"]
        assert shared(left_out["sites"][f"site-{number + 1}"], names) == pytest.approx(
            shared(expected, names), abs=0.02
        )
    assert left_out["pooled"]["auroc"]["i2"] > 0.9


def test_no_site_is_left_out_where_that_would_give_away_one_that_does_not_publish(tmp_path):
    configs = helpers.configs_for(tmp_path, [helpers.patients(200, seed) for seed in range(3)], site_figures=True)
    private = configs["site-2"].policy.model_copy(update={"site_figures": False})
    transport = helpers.Recorder(configs | {"site-2": configs["site-2"].model_copy(update={"policy": private})})
    with pytest.raises(FedlensError, match="would give away the totals of site 'site-2'"):
        helpers.run_over(transport, METHODS[LINEAR], [*BRIEF, "report.leave_site_out=true"], tmp_path / "out")
    assert not [message for message, _ in transport.received if message["op"] == "step"]


def test_drift_is_quiet_on_ordinary_samples_and_names_what_moved(patients, tmp_path):
    result = patients[0]
    alarms = [result.drift(helpers.patients(size, seed))["moved"] for seed in range(10, 16) for size in (3, 40, 2000)]
    assert sum(map(bool, alarms)) <= 1, alarms
    moved = helpers.patients(300, 3).assign(age=25, pulse=np.nan).drop(columns="outcome")
    moved.loc[:150, "ward"] = "a new one"
    moved.to_csv(tmp_path / "new.csv", index=False)
    found = json.loads(helpers.cli("drift", result.folder, tmp_path / "new.csv", stream="stdout"))
    assert {name for name, one in found["features"].items() if one["drifted"]} == {"age", "pulse", "ward"}
    assert (
        found["features"]["pulse"]["missing"],
        found["predictions"]["drifted"],
        found["attributions"]["age"]["drifted"],
    ) == (1, True, True)
    assert not found["attributions"]["smoker"]["drifted"]


def test_the_psi_is_that_of_the_kept_bins_and_no_bin_is_of_a_few_people(validated):
    result, pooled = validated[0], pd.concat(validated[1])
    edges, later = (
        [-np.inf, *result.reference.grid.edges["pulse"], np.inf],
        helpers.patients(4000, 8).assign(pulse=lambda rows: rows["pulse"] + 4),
    )
    before, now = (pd.cut(rows["pulse"], edges).value_counts(normalize=True, sort=False) for rows in (pooled, later))
    assert result.drift(later)["features"]["pulse"]["psi"] == pytest.approx(
        ((now - before) * np.log(now / before)).sum(), abs=0.005
    )
    counts = np.concatenate([*result.reference.columns, result.reference.predictions])
    assert (len(edges) > 9, counts[counts > 0].min() >= 5) == (True, True)


def test_reasons_are_grouped_and_a_barred_one_is_told_and_not_replaced(tmp_path):
    dictionary = [
        Entry(name="age", label="Age", roles=("barred",), reason="R01"),
        *(Entry(name=name, reason="R02") for name in ("dose", "pulse")),
        Entry(name="ward", reason="R03"),
    ]
    rows, entries = helpers.patients(900), json.dumps([entry.model_dump() for entry in dictionary])
    result = helpers.run(tmp_path, [rows], *BRIEF, f"data.dictionary={entries}", job=LINEAR)
    person = {"age": 85, "dose": 3.0, "pulse": 70.0, "ward": "north", "smoker": "no"}
    pd.DataFrame([person, person | {"age": 54, "dose": 30.0}]).to_csv(tmp_path / "new.csv", index=False)
    said = helpers.cli("explain", result.folder, tmp_path / "new.csv", "--out", tmp_path / "why.csv")
    old, dosed = pd.read_csv(tmp_path / "why.csv", keep_default_na=False).to_dict("records")
    assert [old[f"reason_code_{rank}"] for rank in (1, 2, 4)] == ["(barred)", "R02", ""], (
        "north speaks against the flag"
    )
    assert (old["barred_reasons"], old["reason_1"].startswith("Age is 85"), "barred from customers: 'age'" in said) == (
        "age",
        True,
        True,
    )
    assert old["reason_2"].startswith("dose is 3 and pulse is 70, which raises")
    assert float(old["reason_2"].split()[-1]) == pytest.approx(old["shap:dose"] + old["shap:pulse"], rel=0.01)
    assert (dosed["prediction"], dosed["reason_code_1"]) == ("well", "R02")
    with pytest.raises(FedlensError, match="at most 4 reasons"):
        helpers.cli("explain", result.folder, tmp_path / "new.csv", "--top", "5", "--out", tmp_path / "why.csv")

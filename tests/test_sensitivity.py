"""Every step that runs under differential privacy, as the registry lists them: its sensitivity, and its noise."""

import math
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import helpers
from fedlens.data import TEST, TRAIN, Plan, site_parts
from fedlens.federation import Labels
from fedlens.federation.steps import STEPS
from fedlens.methods import METHODS
from fedlens.privacy.ledger import Ledger
from fedlens.privacy.mechanisms import Account, Gaussian, Request
from fedlens.privacy.policy import Policy, Promise
from fedlens.reading import Table

UNCHARGED = {"column_names", "keep_table_result"}  # they release names, or nothing
OURS = {name: step for name, step in STEPS.items() if step.compute.__module__.startswith("fedlens.")}
PRIVATE_STEPS = sorted(name for name, step in OURS.items() if step.under - {"none"} and name not in UNCHARGED)


def symptoms(count, seed):
    flags = (rng := np.random.default_rng(seed)).random((count, 6)) < 0.4
    ill = flags[:, :4].sum(axis=1) + rng.logistic(size=count) > 1.8
    return pd.DataFrame(flags.astype(int)).add_prefix("s").assign(outcome=np.where(ill, "ill", "well"))


def strangers(rows):
    """One further person each, with extreme and stray cells. With a group, they have many rows."""
    extremes = dict(
        age=[1e9, -1e30, 40], dose=["junk", 1e-9, 5e4], ward=["west", "", "north"], pulse=[0, 1e6, "2024-01-01"]
    )
    for number in range(12):
        person = helpers.patients(30, 50 + number).assign(patient_id=f"stranger-{number}")
        person = person.assign(**{name: cells[number % 3] for name, cells in extremes.items() if number % 2})
        yield pd.concat([rows, person])


def situation(name):
    """Return the settings, the public rows, a site's rows, and neighbours of those."""
    rows = helpers.patients(400)
    one_more = [table[:401] for table in strangers(rows)]
    if name in ("outcome", "ward", "pulse"):
        return [f"data.target={name}", "data.types.ward=categorical"], None, rows, one_more
    if name == "group":
        return ["data.target=outcome", "data.group=patient_id"], None, rows, list(strangers(rows))
    if name == "site":
        settings = ["data.target=outcome", "data.drop=patient_id", "privacy.unit=site", "privacy.clip=0.01"]
        return settings, helpers.patients(60, 9), rows, [rows[:1].assign(outcome=None)]
    rows = symptoms(600, 0)
    if name == "yes and no":  # the public rows have 1 and 0, so the model reads words that are no numbers
        rows = rows.replace({1: "yes", 0: "no"})
        return ["data.target=outcome"], symptoms(60, 9), rows, [rows.drop(index=row) for row in range(12)]
    rows = rows.assign(person=[f"P{row}" if row % 2 else "" for row in range(600)])
    earlier = [pd.concat([rows[number:60].assign(person=f"new-{number}"), rows]) for number in range(6)]
    return ["data.target=outcome", "data.group=person"], symptoms(60, 9), rows, earlier


SITUATIONS = ["outcome", "ward", "pulse", "group", "site", "yes and no", "blank persons"]


class EnoughError(BaseException):
    pass


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """For each situation: the job's promise, the last request for each step, a site's rows and their neighbours."""
    found = {}
    for name in SITUATIONS:
        folder, (settings, public, rows, neighbours) = tmp_path_factory.mktemp("job"), situation(name)
        settings += ["privacy.epsilon=40", "privacy.audit=0.1", "data.test=0.4", *helpers.QUICK, "training.rounds=2"]
        if public is not None:
            public.to_csv(folder / "public.csv", index=False)

        def stop(_sites, message):
            if message.get("step") == "keep_table_result":
                raise EnoughError

        transport, given = helpers.Recorder(helpers.configs_for(folder, [rows, rows]), stop), folder / "public.csv"
        with suppress(EnoughError):
            helpers.run_over(
                transport, METHODS["fedshap_fcm"], settings, folder, public=given if given.exists() else None
            )
        messages = [message for message, _ in transport.received]
        promise = Promise(**next(message["promise"] for message in messages if message["op"] == "begin"))
        found[name] = promise, {message["step"]: message for message in messages if "step" in message}, rows, neighbours
    return found


@pytest.fixture(scope="module")
def agents(jobs, tmp_path_factory):
    """For each situation: a site with its rows, and then one with each neighbour of those."""
    return {
        name: [
            helpers.federation_of(tmp_path_factory.mktemp("site"), [table], promise).transport.agents["site-1"]
            for table in (rows, *neighbours)
        ]
        for name, (promise, _, rows, neighbours) in jobs.items()
    }


def exact(agent, message):
    """Return a step's answer before the gate, as one number for each cell's name."""
    arguments, agent._site.rng = message["arguments"], np.random.default_rng(0)
    if message["step"] == "audit_sums":  # a linear model's values do not depend on the orders that a site draws
        shape = arguments["model"]["architecture"]
        linear = helpers.network(shape["inputs"], outputs=shape["outputs"], hidden=())
        linear = linear.with_weights({name: 30 * value for name, value in linear.weights.items()})
        output = "probability" if arguments["plan"]["columns"]["target"]["task"] == "regression" else "log_odds"

        arguments = arguments | {"model": linear.model_dump(), "question": arguments["question"] | {"output": output}}
    answer = STEPS[message["step"]].compute(agent._site, **arguments)
    if isinstance(answer, Labels):
        return pd.Series(
            {(column, label): n for column, counts in answer.counts.items() for label, n in counts.items()}
        )
    return pd.Series(np.concatenate([np.ravel(value) for value in answer.values.values()]), dtype=float)


@pytest.mark.parametrize("step", PRIVATE_STEPS)
def test_one_unit_moves_a_step_by_no_more_than_its_sensitivity_and_only_from_the_part_that_it_reads(jobs, agents, step):
    ratios = []
    for name, (_, messages, _, _) in jobs.items():
        if step not in messages or (step, name) == ("audit_sums", "ward"):  # several log-odds are not linear
            continue
        message, (agent, *others) = messages[step], agents[name]
        usual = exact(agent, message)
        for other in others:
            move = np.linalg.norm(usual.sub(exact(other, message), fill_value=0))
            ratios.append(move / STEPS[step].sensitivity(message["arguments"]))
            assert ratios[-1] <= 1.001, name
            if STEPS[step].reads != "all":
                plan, part = Plan(**message["arguments"]["plan"]), {"train": TRAIN, "test": TEST}[STEPS[step].reads]
                if len({np.sum(site_parts(one._site, plan) == part) for one in (agent, other)}) == 1:
                    assert ratios[-1] < 1e-3, name
    assert max(ratios) > 0.5, "no situation comes near the bound, or runs this step at all"


@pytest.mark.parametrize("name", ["yes and no", "blank persons"])
def test_in_a_coarse_table_one_unit_less_leaves_every_other_row_in_its_part(jobs, name):
    _, messages, rows, neighbours = jobs[name]
    plan = Plan(**messages["sketch_sums"]["arguments"]["plan"])
    assert plan.holdout.stable

    def by_part(frame):
        table = Table(frame[~frame.get("person", pd.Series("", frame.index)).str.startswith("new")])
        kept = plan.holdout.parts(Table(frame))[-len(table) :]
        return pd.DataFrame(np.column_stack([plan.columns.encode(table), plan.columns.target.values(table), kept]))

    for table in neighbours:
        moved = by_part(rows).value_counts().sub(by_part(table).value_counts(), fill_value=0).abs().sum()
        assert moved == (len(table) < len(rows))


@pytest.mark.filterwarnings("ignore:divide by zero:RuntimeWarning:dp_accounting")  # at an ε near 0
@pytest.mark.parametrize("trusted", [0, 2])
@pytest.mark.parametrize("step", [name for name in PRIVATE_STEPS if STEPS[name].summed])
def test_the_noise_in_a_total_is_what_each_site_was_charged_for(jobs, tmp_path, step, trusted):
    promise, messages, rows, _ = next(job for job in jobs.values() if step in job[1])
    federation = helpers.federation_of(tmp_path, [rows] * 3, promise, noise=1e5, trusted_sites=trusted)
    call, cells = STEPS[step](**messages[step]["arguments"]), []
    while sum(map(len, cells)) < 500:  # the rows' own part in a total is lost in this much noise
        total = federation.sum(call)
        cells.append(np.concatenate([value.ravel() for name, value in total.items() if "/" not in name]))
    charges = Ledger(tmp_path / "state/site-1/ledger.jsonl").charges("default")
    assert len(charges) == len(cells)
    needed = STEPS[step].sensitivity(call.arguments) / math.sqrt(charges[0].cost)
    assert np.concatenate(cells).std() == pytest.approx(needed * math.sqrt(3 / (trusted + 1)), rel=0.17)
    assert federation.deviation(call) == pytest.approx(needed * math.sqrt(3 / (trusted + 1)))


@pytest.mark.parametrize("trusted", [0, 2])
def test_one_persons_category_is_named_no_more_often_than_was_charged(tmp_path, trusted):
    promise, labels = Promise(epsilon=5, delta=0.5, unit="record"), list(map(str, range(20_000)))
    mechanism = Gaussian(Policy(trusted_sites=trusted), promise, Account(tmp_path, "run", "default", ()), trusted)
    counts = {"alone": dict.fromkeys(labels, 1.0), "common": dict.fromkeys(labels, 25.0)}
    named, _ = mechanism.protect_labels(Request("common_labels", ("place",), {}, ["a"], 8.0, 2**0.5, "all"), counts)
    (charge,) = Ledger(tmp_path / "ledger.jsonl").charges("default")
    noise = stats.norm(scale=math.sqrt(2 / charge.cost))
    assert len(named["alone"]) / len(labels) == pytest.approx(charge.risk / 2, abs=0.006)
    assert len(named["common"]) / len(labels) == pytest.approx(noise.sf(noise.isf(charge.risk / 2) - 24), abs=0.02)

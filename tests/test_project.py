"""The project as a whole: generated files, stored formats, and the docs' commands."""

import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import typer.main
from PIL import Image
from pydantic import TypeAdapter

import cases
import fedlens
import helpers
import regenerate
from fedlens.cli.main import app
from fedlens.federation.site import DemoShare
from fedlens.federation.site_config import read_site_config
from fedlens.federation.steps import STEPS
from fedlens.files import digest
from fedlens.flare.local_federation import provision
from fedlens.learning.model import FAMILIES
from fedlens.privacy.ledger import Ledger
from fedlens.results.summary import Summary
from fedlens.simulation.demo import demo_images
from stored.probes import answers

STORED = helpers.ROOT / "tests" / "stored" / "format-1"
PAGES = [helpers.ROOT / "README.md", *sorted((helpers.ROOT / "docs").glob("*.md"))]


def test_generated_files_are_current():
    expected = regenerate.generated()
    assert {path: path.read_bytes() for path in expected} == expected, "run scripts/regenerate.py"
    assert {path for path in (helpers.ROOT / "jobs").rglob("*") if path.is_file()} <= expected.keys()


@pytest.mark.parametrize("job", sorted(path.parent.name for path in STORED.glob("*/results.json")))
def test_a_result_of_format_1_gives_the_answers_that_it_gave(job):
    expected = json.loads((STORED / "answers.json").read_text())[job]
    for found, stored in zip(answers(fedlens.load(STORED / job)), expected, strict=True):
        np.testing.assert_allclose(found, stored, atol=2e-4)


@pytest.mark.parametrize("job", sorted(path.parent.name for path in STORED.glob("*/results.json")))
def test_a_result_of_format_1_gets_every_key_and_is_left_as_it_is(job):
    before = digest(STORED / job)
    TypeAdapter(Summary).validate_python(fedlens.load(STORED / job).summary)
    assert digest(STORED / job) == before


def test_a_fraud_result_of_format_1_keeps_its_threshold():
    result = fedlens.load(STORED / "fraud_fedavg")
    assert result.threshold == result.summary["fraud"]["threshold"] != 0.5


def test_a_ledger_a_site_config_and_a_catalogue_of_format_1_open(prepared, tmp_path):
    assert Ledger(STORED / "ledger.jsonl").spent("default", 1e-5) == pytest.approx(2, abs=0.03)
    config = read_site_config(STORED / "fedlens.json")
    assert (config.datasets["wards"].group, config.policy.budget.epsilon) == ("patient_id", 8)
    case = prepared("ears_xtsk")
    again = helpers.run(tmp_path, case.files, *case.settings, job=case.job, public=STORED / "catalogue.safetensors")
    helpers.same_model(again.folder, case.result.folder)


def blocks(page, language):
    return [
        re.sub(r"(?m)^" + indent, "", code)
        for indent, code in re.findall(rf"(?ms)^( *)```{language}\n(.*?)^\1```", page.read_text())
    ]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fedlens ")]


@pytest.mark.parametrize("page", [*PAGES, *sorted(helpers.ROOT.glob("docs/examples/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]


@pytest.fixture(scope="module")
def desk(tmp_path_factory, prepared):
    """A folder with every file that the docs name."""
    folder, rows = tmp_path_factory.mktemp("desk"), helpers.patients(900)
    for name, part in {
        "rows": rows,
        "north": rows[:450],
        "south": rows[450:],
        "new": rows[:20],
        "public": helpers.patients(50, 5),
    }.items():
        part.to_csv(folder / f"{name}.csv", index=False)
    rows.rename(columns={"outcome": "Class"}).assign(Time=range(900)).to_csv(folder / "cards.csv", index=False)
    cases.lightgbm_file(folder / "model.txt")
    (movielens := folder / "ml-latest-small").mkdir()
    films = {"movieId": range(1, 31), "title": [f"Film {n} ({1970 + n})" for n in range(30)]}
    pd.DataFrame(films | {"genres": ["Comedy|Drama", "Action", "Horror|Sci-Fi"] * 10}).to_csv(
        movielens / "movies.csv", index=False
    )
    users, items = np.nonzero(np.random.default_rng(0).random((200, 30)) < 0.5)
    pd.DataFrame({"userId": users + 1, "movieId": items + 1, "rating": 4.0}).to_csv(
        movielens / "ratings.csv", index=False
    )
    (folder / "my_shop").mkdir()
    pd.DataFrame({"user_id": users, "sku": items}).to_csv(folder / "my_shop/sales.csv", index=False)
    shutil.copy(helpers.ROOT / "tests/own_network.py", folder)
    for number, (image, label) in enumerate(zip(*demo_images(DemoShare(0, 3)), strict=True)):
        (folder / f"pictures/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"pictures/{label}/{number}.png")
        (patient := folder / f"scans/{label % 2}/{number // 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(patient / f"{number}.png")
    cases.tiny_backbone(folder / "facebook", "dinov2")[0].rename(
        folder / "facebook/dinov2-small"
    )  # the real one is slow
    shutil.copytree(folder / "pictures/4", folder / "new_pictures")
    shutil.copytree(prepared("fedshap_fcm").result.folder, folder / "out")
    kits = provision(helpers.ROOT / "workspace_templates/project.localhost.yml", ["site"], folder / "kits")
    for name, kit in {"site": "site", "server": "localhost"}.items():
        shutil.copytree(kits / kit, folder / name)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) or blocks(page, "python")], ids=lambda page: page.name
)
def test_the_commands_and_programs_of_a_page_run(page, desk, tmp_path, monkeypatch):
    """Runs are cut short and kept in process. Tests elsewhere run the scripts and NVFLARE's own commands."""
    monkeypatch.chdir(shutil.copytree(desk, tmp_path / "desk"))
    monkeypatch.setattr("fedlens.federation.steps.STEPS", dict(STEPS))
    monkeypatch.setattr("fedlens.learning.model.FAMILIES", dict(FAMILIES))
    for words in commands(page):
        if "--omdb" in words:  # it would call the real service, so its options are only parsed
            typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
        elif words[0] == "run":
            short = helpers.as_flags(setting for setting in cases.SETTINGS[words[1]] if not setting.startswith("data."))
            helpers.cli(*words[:2], *short * ("--start" not in words), *words[2:], "--in-process", "--overwrite")
        else:
            helpers.cli(*words)
    exec("\n".join(blocks(page, "python")), {})

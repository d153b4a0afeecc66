"""The recommender on files as people have them."""

import re

import numpy as np
import pandas as pd
import pytest

import fedlens
import helpers
from fedlens.config import leaves
from fedlens.errors import FedlensError
from fedlens.methods.ears_xtsk import Settings
from fedlens.progress import unwatched
from fedlens.recommender.catalogue import read_catalogue
from fedlens.recommender.folder import Layout, table_file
from fedlens.recommender.item_vectors import embed
from fedlens.recommender.site_users import Audience
from fedlens.recommender.users import read_records
from fedlens.results.result import Options

PUBLISHED = {
    "latest-small": {
        "ratings.csv": "userId,movieId,rating,timestamp\n1,2,5.0,9\n1,1,2.0,8\n",
        "movies.csv": "movieId,title,genres\n1,Café (1995),Action|Comedy\n2,Untitled,(no genres listed)\n",
    },
    "1M": {
        "ratings.dat": "1::2::5::9\n1::1::2::8\n",
        "movies.dat": "1::Café (1995)::Action|Comedy\n2::Untitled::(no genres listed)\n",
        "users.dat": "1::F::25::10::48067\n",
    },
    "RecBole": {
        "a.inter": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n1\t2\t5\t9\n1\t1\t2\t8\n",
        "a.item": "item_id:token\tmovie_title:token_seq\trelease_year:token\tclass:token_seq\n"
        "1\tCafé (1995)\t1995\tAction Comedy\n2\tUntitled\tunkonwn\t\n",
        "a.user": "user_id:token\tage:token\tgender:token\toccupation:token\tzip_code:token\n1\t25\tF\t10\t48067\n",
    },
}


@pytest.mark.parametrize("source", PUBLISHED)
def test_published_files_read_alike(tmp_path, source):
    for name, text in PUBLISHED[source].items():
        (tmp_path / name).write_text(text, "latin-1" if source == "1M" else "utf-8")
    catalogue, records = read_catalogue(tmp_path), read_records(tmp_path)
    assert catalogue[["title", "genres"]].to_numpy().tolist() == [
        ["Café (1995)", ["Action", "Comedy"]],
        ["Untitled", []],
    ]
    np.testing.assert_array_equal(catalogue["year"], [1995, np.nan])
    assert records.pairs(embed(catalogue.assign(title="")), 4)["liked"].tolist() == [False, True]
    if source != "latest-small":
        user = records.users.frame.iloc[0]
        assert user[["gender", "age", "location", "occupation"]].tolist() == ["F", "25", "4", "number 10"]


def shop(folder, genders=("women", "men")):
    """Women like the red coats and men the blue ones. Those who love fashion also like the dear ones."""
    rng = np.random.default_rng(0)
    items = pd.DataFrame({"sku": range(60), "colour": ["red", "blue"] * 30, "price": rng.random(60) * 100})
    users = pd.DataFrame(
        {"customer": range(240), "gender": genders * 120, "age": rng.choice(["20-30", "over 60"], 240)}
    )
    users["fashion"], users["email"] = rng.choice(["very", "no"], 240), [f"user{n}@example.org" for n in range(240)]
    rows = []
    for user in users.itertuples():
        for when, item in enumerate(rng.permutation(60)[:30]):
            liked = item % 2 == user.customer % 2 and (user.fashion == "very") == (items["price"][item] > 50)
            rows.append((user.customer, item, 5 if liked else 1, f"2024-01-{when + 1:02}"))
    folder.mkdir(exist_ok=True)
    items.assign(url=[f"/coat/{n}" for n in range(60)]).to_csv(folder / "coats.csv", index=False)
    users.assign(income=rng.normal(500, 90, 240).round(1)).to_csv(
        folder / "users.csv", index=False, sep=";", decimal=","
    )
    pd.DataFrame(rows, columns=["customer", "sku", "stars", "day"]).to_csv(folder / "sales.csv", index=False)
    return folder


NAMED = ["data.files.items=coats.csv", "data.files.interactions=sales.csv", "data.threshold=4", "data.time=day"]
NAMED += ["data.columns.user_id=customer", "data.columns.item_id=sku", "data.columns.rating=stars"]


@pytest.mark.parametrize("genders", [("women", "men"), (2, 1), ("weiblich", "männlich")])
def test_named_files_further_columns_and_other_words_for_gender(tmp_path, genders):
    folder = shop(tmp_path / "shop", genders)
    settings = [part for one in [*NAMED, "training.rounds=15"] for part in ("--set", one)]
    helpers.cli("run", "ears_xtsk", "--data", folder, "--out", tmp_path / "out", "--in-process", *settings)
    result, prices = fedlens.load(tmp_path / "out"), pd.read_csv(folder / "coats.csv")["price"]
    assert result.summary["set_aside"].keys() == {"email", "url"}
    assert "location" not in result.summary["importance"]
    assert min(result.summary["importance"][name] for name in ("gender", "age", "fashion", "colour", "price")) > 0
    assert [one.kind for one in result.plan.inputs.further if one.name == "income"] == ["numeric"]
    for colour, gender in enumerate(genders):
        top = result.recommend({"gender": gender, "fashion": "very", "age": "20-30"}, k=5)["item_id"]
        assert (top % 2 == colour).all()
        assert (prices[top] > 50).all()
    offered, sales = result.explain_file(folder, Options(), unwatched).blocks[0], pd.read_csv(folder / "sales.csv")
    assert not set(zip(offered["user_id"].astype(int), offered["item_id"], strict=True)) & set(
        zip(sales["customer"], sales["sku"], strict=True)
    )
    pairs = Audience.of(read_records(folder, result.plan.layout), result.recommender.items, result.plan).pairs
    latest = pairs[pairs["liked"]].pivot_table("time", "user", "part", "max").dropna()
    assert len(latest) > 100
    assert ((latest[0] < latest[1]) & (latest[1] < latest[2])).all()


@pytest.mark.parametrize(
    ("left_out", "spoil"),
    [(setting, None) for setting in NAMED[1:2] + NAMED[4:6]]
    + [("", lambda users: users.assign(age=["old", *range(20, 259)]))],
)
def test_errors_advise_only_settings_that_the_job_has(tmp_path, left_out, spoil):
    folder = shop(tmp_path / "shop")
    if spoil:
        spoil(pd.read_csv(folder / "users.csv", sep=";")).to_csv(folder / "users.csv", index=False)
    with pytest.raises(FedlensError) as error:
        helpers.run(tmp_path, [folder], *(one for one in NAMED if one != left_out), job="ears_xtsk")
    advised = set(re.findall(r"data\.\w+", str(error.value)))
    assert advised
    assert advised <= {name for name, _ in leaves(Settings)}


def test_a_usual_file_stands_in_for_a_named_one_only_where_no_other_could_be_meant(tmp_path):
    for name in ("interactions.csv", "users.csv", "coats.csv", "tags.csv", "classes.json", "README.txt"):
        (tmp_path / name).touch()
    layout = Layout(files={"interactions": "sale.csv", "items": "coats.csv"})
    assert table_file(tmp_path, "interactions", layout) == tmp_path / "interactions.csv"
    (tmp_path / "sales.csv").touch()
    with pytest.raises(FedlensError, match=r"has no file sale\.csv.*Did you mean 'sales\.csv'"):
        table_file(tmp_path, "interactions", layout)


def test_the_hint_for_a_misspelt_name_is_none_of_the_other_tables(tmp_path):
    for name in ("interactions.csv", "sales.csv", "sale.parquet"):
        (tmp_path / name).touch()
    layout = Layout(files={"interactions": "sale.csv", "items": "sales.csv"})
    with pytest.raises(FedlensError, match=r"Did you mean 'sale\.parquet'"):
        table_file(tmp_path, "interactions", layout)


def test_a_field_that_no_user_had_in_training_changes_no_offer(tmp_path):
    folder = shop(tmp_path / "shop")
    (folder / "users.csv").unlink()
    result = helpers.run(tmp_path, [folder], *NAMED, "training.rounds=2", job="ears_xtsk")
    told = result.recommend({"gender": "F", "age": 31, "location": "urban"}, history=[1, 3])
    pd.testing.assert_frame_equal(told, result.recommend({}, history=[1, 3]))


def test_gender_stays_an_input_beside_a_third_word_that_sites_spell_differently(tmp_path):
    folders = [shop(tmp_path / f"shop-{number}") for number in range(3)]
    for folder, third in zip(folders, ("Other", "other", "OTHER"), strict=True):
        users = pd.read_csv(folder / "users.csv", sep=";").assign(gender=["F", "M", third] * 80)
        users[["customer", "gender"]].to_csv(folder / "users.csv", index=False)
    result = helpers.run(tmp_path, folders, *NAMED, "training.rounds=1", job="ears_xtsk")
    assert result.plan.inputs.absent == ("age", "location")


def test_settings_are_obeyed_or_refused(tmp_path):
    folder, quick = shop(tmp_path / "shop"), [*NAMED, "training.rounds=1"]
    result = helpers.run(tmp_path, [folder], *quick, "data.drop=fashion,price,gender", job="ears_xtsk")
    assert not {"fashion", "price", "gender"} & set(result.features)
    with pytest.raises(FedlensError, match="the model's bands"):
        result.recommend({"age": 25})
    (tmp_path / "again").mkdir()
    for setting, inputs, cause in (
        ("data.drop=fasion", {}, "Did you mean 'fashion'"),
        ("data.columns.location=town", {}, "which no user has"),
        ("data.encoding=latin-99", {}, "no encoding called"),
        ("data.threshold=5", {"start": result.folder}, "has data.threshold=4"),
    ):
        with pytest.raises(FedlensError, match=cause):
            helpers.run(tmp_path / "again", [folder], *quick, setting, job="ears_xtsk", **inputs)
    (folder / "interactions.csv").write_text("user_id,item_id,label\n0,1,1\n0,2,2\n")
    with pytest.raises(FedlensError, match="a label other than 0 or 1"):
        read_records(folder, Layout(columns={"user_id": "customer"})).outcomes(None)
    (folder / "interactions.csv").write_text("user_id,item_id\nU0,1\n")
    with pytest.raises(FedlensError, match="No user_id of the interactions"):
        read_records(folder, Layout(columns={"user_id": "customer"}))

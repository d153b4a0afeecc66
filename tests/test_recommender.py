"""The recommender: its data, its ranking and its explanations."""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlparse

import jsonschema
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import ndcg_score, r2_score

import cases
import helpers
from fedlens.errors import FedlensError
from fedlens.explain.tsk import fit_rules, tsk_score
from fedlens.federation import Site
from fedlens.federation.site_config import Dataset
from fedlens.privacy.policy import Policy
from fedlens.reading.table import Table
from fedlens.recommender.catalogue import as_catalogue, generated_catalogue, genres_of, read_catalogue
from fedlens.recommender.facts import MEANINGS
from fedlens.recommender.generator import CLASSES, generate_users
from fedlens.recommender.item_vectors import derived_keywords, embed
from fedlens.recommender.neighbours import ease, liked_together
from fedlens.recommender.omdb import Omdb
from fedlens.recommender.ranking import Recommender, term_matrix
from fedlens.recommender.site_users import Audience, Holding
from fedlens.recommender.users import read_records
from recommender import recovered

USER = {"gender": "F", "age": 31, "location": "urban"}
KEY = "k3y-0f-the-user"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A folder of generated users, over a catalogue whose last 20 items hardly anyone has met."""
    folder, items = tmp_path_factory.mktemp("shop"), cases.plain_catalogue(220)
    items.to_parquet(folder / "all.parquet")
    items[:200].to_parquet(folder / "met.parquet")
    helpers.cli("generate", folder / "met.parquet", "--out", folder / "data", "--users", 600)
    (folder / "all.parquet").replace(folder / "data" / "items.parquet")
    with (folder / "data" / "interactions.csv").open("a") as file:
        file.write("".join(f"synthetic-1,synthetic-{item},1\n" for item in (201, 202, 203)))
    return folder / "data"


@pytest.fixture(scope="module")
def result(shop):
    import fedlens

    helpers.cli(
        "run", "ears_xtsk", "--data", shop, "--out", shop.parent / "out", "--in-process", "--set", "training.rounds=25"
    )
    return fedlens.load(shop.parent / "out")


def test_the_tsk_score_has_its_known_values():
    np.testing.assert_allclose(tsk_score(np.array([-1, 0, 0.3, 1])), [0.2, 0.5, 0.65, 0.9])


def test_fitted_rules_recover_an_interaction_and_ignore_noise():
    features = dict(zip(["a", "b", "noise"], np.random.default_rng(0).random((3, 2000)), strict=True))
    target = 0.2 + 0.6 * features["a"] * features["b"]
    rules = fit_rules(features, target)
    assert {name for rule in rules.rules for name in rule.conditions} == {"a", "b"}
    assert r2_score(target, rules.predict(features)) > 0.99
    np.testing.assert_allclose(rules.strengths(features).sum(axis=1), 1)


def test_the_generator_follows_the_paper():
    items = generated_catalogue()
    generated = generate_users(list(items["item_id"]), *genres_of(items), negatives=2)
    counts = generated.interactions.groupby(["user_id", "label"]).size().unstack()
    assert (len(generated.users), generated.users["class"].nunique(), len(CLASSES)) == (2000, 10, 10)
    assert (counts[1].min(), counts[1].max()) == (5, 50)
    assert (counts[0] == 2 * counts[1]).all()


def test_explanations_recover_the_planted_genres_and_random_weights_do_not(result, shop):
    classes, items, inputs = (
        json.loads((shop / "classes.json").read_text()),
        result.recommender.items,
        result.plan.inputs,
    )
    assert recovered(result.recommender, inputs, classes, 30) >= 8
    assert recovered(Recommender(result.card.model.build(items), items), inputs, classes, 30) <= 2


def test_the_rules_are_of_checkable_facts_and_beat_their_controls(result, shop):
    judged = result.summary["fidelity"]["rules_on_users"]
    assert judged["rules"]["r2"] > max(0.5, judged["popularity alone"]["r2"] + 0.2)
    assert judged["rules"]["agreement"] > judged["popularity alone"]["agreement"]
    assert len(result.rules.rules) <= 15
    assert result.rules.ramps.keys() <= MEANINGS.keys()
    liked = ["synthetic-3", "synthetic-9", "synthetic-12"]
    pairs, catalogue = result.pairs(USER, liked, 5), read_catalogue(shop).set_index("item_id")
    for row, (_, item) in enumerate(catalogue.iloc[pairs.items].iterrows()):
        shares = [genre in genres for genre in item["genres"] for genres in catalogue["genres"][liked]]
        years = abs(item["year"] - catalogue["year"][liked].mean())
        found = [pairs.facts[name][row] for name in ("share of the history in its genres", "distance in years", "age")]
        assert found == pytest.approx([np.mean(shares), years, 31], abs=1e-3)


def test_liked_items_have_exact_shares_and_contributions_add_up_to_the_score(result):
    model, liked = result.card.model, [f"synthetic-{number}" for number in (3, 9, 12, 40, 77)]
    gains = np.random.default_rng(0).normal(0, 0.1, model.weights["term.gain"].shape).astype(np.float32)
    other = copy.copy(result)
    other.recommender = model.with_weights(model.weights | {"term.gain": gains}).recommender(result.recommender.items)
    top = other.recommend(USER, liked)
    parts = top.filter(like="contribution:").rename(columns=lambda name: name.partition(":")[2])
    np.testing.assert_allclose(
        parts[["genres", "year", "audience", "liked together"]].sum(axis=1), top["score"], atol=1e-5
    )
    np.testing.assert_allclose(
        top.filter(like="_share").sum(axis=1), parts["history"] + parts["liked together"], atol=1e-5
    )
    assert parts["liked together"].abs().min() > 0
    assert top["score"].is_monotonic_decreasing
    assert set(top["liked_1"]) <= set(liked)
    assert f"because the user liked Item {top['liked_1'][0]}" in top["reason"][0]


def test_ease_is_a_ridge_regression_of_each_item_on_the_others():
    x = (np.random.default_rng(0).random((200, 12)) < 0.3).astype(np.float32)
    (term,) = ease(x.T @ x, np.arange(12), [20])
    theirs = Ridge(20, fit_intercept=False).fit(x[:, 1:], x[:, 0]).coef_
    np.testing.assert_allclose(term_matrix(term, 12).toarray()[:, 0], [0, *theirs], atol=1e-5)


def test_a_long_history_counts_for_less_among_the_pairs(result, shop, tmp_path):
    items = result.recommender.items
    rows = [(user, item) for user in range(20) for item in items.about.ids[: 200 if user == 0 else 10]]
    pd.DataFrame(rows, columns=["user_id", "item_id"]).to_csv(tmp_path / "interactions.csv", index=False)
    site = Site("a", Dataset(path=tmp_path), Policy(), tmp_path, public=items.to_bytes())
    plan = result.plan.model_copy(update={"holding": Holding(validation=0, test=0)})
    counts = liked_together.compute(site, plan=plan, items=np.arange(200), before=1).values["together"]
    assert (counts[0], counts[-1]) == pytest.approx((19 + 2 / 200**0.5, 2 / 200**0.5))


def test_ranking_metrics_equal_scikit_learns_and_beat_popularity(result, shop):
    audience = Audience.of(read_records(shop), result.recommender.items, result.plan)
    train, validation, test = (part.toarray() for part in audience.liked)
    assert (train + validation + test).max() == 1
    scores = np.where(audience.met(2).toarray(), -9, result.recommender.scores(audience.x, audience.history(2)).numpy())
    recall = np.take_along_axis(test, np.argsort(-scores)[:, :10], 1).sum(1) / test.sum(1)
    metrics = result.summary["metrics"]
    assert (metrics["ndcg_at_10"], metrics["recall_at_10"]) == pytest.approx(
        (ndcg_score(test, scores, k=10), recall.mean()), abs=3 / len(test)
    )
    assert metrics["ndcg_at_10"] > 2 * result.summary["popularity"]["metrics"]["ndcg_at_10"]


def test_grad_times_input_equals_captums_and_the_items_shares_add_up(result):
    from captum.attr import InputXGradient

    pairs = result.pairs(USER, ["synthetic-3", "synthetic-9"], 4)
    expected = InputXGradient(result.recommender.towers).attribute(
        tuple(part.detach().requires_grad_() for part in pairs.tensors)
    )
    for ours, theirs in zip(pairs.of_prediction(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-6)
    np.testing.assert_allclose(sum(pairs.matches.values()), pairs.cosines, atol=1e-5)
    assert np.abs(pairs.contributions["gender"]).min() > 0, "gender can be a reason for a woman"


def test_new_users_and_new_items_are_served(result, shop):
    liked = set(json.loads((shop / "classes.json").read_text())[0]["genres"])
    top = result.recommend(USER, k=40)
    assert not set(result.recommend(USER, disliked=top["item_id"][:5])["item_id"]) & set(top["item_id"][:5])
    assert all(liked & set(genres.split("|")) for genres in top["genres"][:10])
    assert top["prediction"].is_monotonic_decreasing
    assert top["reason"][0].startswith("Chosen for")
    assert "IF " in top["rules"][0]
    assert not set(result.recommend(USER, top["item_id"][:5])["item_id"]) & set(top["item_id"][:5])
    assert len(result.recommend({}, k=3)) == 3
    new = pd.DataFrame({"item_id": ["fresh"], "genres": ["|".join(liked)], "year": [2000]})
    assert "fresh" in set(result.recommend(USER, k=60, new_items=new)["item_id"])
    for user, history, cause in (
        (USER, ["nothing"], "not in the catalogue"),
        ({"gendre": "F"}, [], "Did you mean 'gender'"),
    ):
        with pytest.raises(FedlensError, match=cause):
            result.recommend(user, history)


def test_logs_follow_their_schema_and_no_rounds_weights_stay_on_the_server(result, shop):
    out = shop.parent / "out"
    schema = json.loads((out / "explanation.schema.json").read_text())
    (named,) = result.log(USER | {"user_id": 7}, k=1, strict=False)
    for record in [*map(json.loads, (out / "explanations.jsonl").read_text().splitlines()), named]:
        jsonschema.validate(record, schema)
        assert len(record["explanation"]["item"]) == len(record["feature_names"]["item"])
    assert (named["user_id"], result.log(USER | {"user_id": 7})[0]["user_id"]) == ("7", None)
    assert not (shop.parent / "out.run/rounds").exists()


def test_the_preset_is_the_papers_towers(shop, tmp_path):
    import fedlens

    helpers.cli(
        "run",
        "ears_xtsk",
        "--data",
        shop,
        "--out",
        tmp_path,
        "--in-process",
        "--preset",
        "paper",
        "--set",
        "training.rounds=2",
    )
    paper = fedlens.load(tmp_path)
    assert paper.recommender.towers.user.layers[0].weight.shape == (64, 3)
    assert paper.summary["metrics"]["auroc"] > 0.6
    manifests = sorted(tmp_path.parent.glob(f"{tmp_path.name}.run/rounds/*/*.json"))
    assert [json.loads(path.read_text())["round_index"] for path in manifests] == [1, 2]
    top = paper.recommend(USER, ["synthetic-1"])
    assert top["prediction"].between(0.26, 0.74).all()
    assert (top["contribution:gender"] == 0).all()


def test_movielens_is_read_as_published_and_a_threshold_makes_negatives(tmp_path):
    (tmp_path / "u.data").write_text("1\t2\t5\t881250949\n1\t1\t2\t881250950\n2\t2\t4\t881250951\n")
    (tmp_path / "u.user").write_text("1|24|M|writer|90210\n2|53|F|other|T8H1N\n")
    flags = "|".join("0100010000000000000")
    (tmp_path / "u.item").write_bytes(
        f"1|Café (1995)|01-Jan-1995||http://x|{flags}\n2|unknown||||1{'|0' * 18}\n".encode("latin-1")
    )
    catalogue, records = read_catalogue(tmp_path), read_records(tmp_path)
    assert catalogue.loc[0, ["title", "year", "genres"]].tolist() == ["Café (1995)", 1995, ["Action", "Comedy"]]
    assert list(records.users.column("location")) == ["9", "T"]
    items = embed(catalogue.assign(title=""))
    assert [records.pairs(items, threshold)["liked"].tolist() for threshold in (None, 4)] == [
        [True] * 3,
        [False, True, True],
    ]


def test_keywords_come_from_the_plot():
    assert (
        derived_keywords(["The lighthouse and the lighthouse keeper", "The keeper of the bees"])[0][0] == "lighthouse"
    )


@pytest.fixture
def omdb(tmp_path):
    """A client for a local server, the names that it was asked for, and replies to give first."""
    asked, scripted = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            query = {name: values[0] for name, values in parse_qs(urlparse(self.path).query).items()}
            asked.append(name := query.get("i") or "/".join(query[key] for key in "ty" if key in query))
            found = {
                "Response": "True",
                "imdbID": name,
                "Title": "A Series",
                "Year": "2011–2012",
                "Genre": "Crime, Drama",
                "Director": "N/A",
            }
            status, reply = (
                scripted.pop(0)
                if scripted
                else (200, found if "i" in query else {"Response": "False", "Error": "Movie not found!"})
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode() if isinstance(reply, dict) else reply)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield (
            lambda limit=9: Omdb(lambda: KEY, tmp_path, limit, f"http://127.0.0.1:{server.server_port}/", 0),
            asked,
            scripted,
        )
        server.shutdown()


def test_omdb_is_cached_resumable_and_copes_with_its_replies(omdb, tmp_path):
    client, asked, scripted = omdb
    wanted = ["tt1", "No Such Film", "tt2"]
    with pytest.raises(FedlensError, match="2 of 3"):
        client(limit=2).catalogue(wanted)
    scripted.append((503, b"<html>busy</html>"))
    table, absent, _ = client().catalogue(wanted)
    assert (asked, absent) == ([*wanted, "tt2"], ["No Such Film"])
    assert as_catalogue(Table(table)).loc[1, ["year", "genres", "directors"]].tolist() == [
        2011,
        ["Crime", "Drama"],
        [],
    ]
    scripted.append((401, {"Response": "False", "Error": f"Request limit reached for {KEY}!"}))
    with pytest.raises(FedlensError, match="Request limit reached") as refusal:
        client().catalogue(["tt3"])
    assert KEY not in str(refusal.value) + "".join(path.name + path.read_text() for path in tmp_path.iterdir())
    assert len(client().catalogue(["tt3"])[0]) == 1
    scripted.append((200, {"Response": "False", "Error": "Error getting data."}))
    assert client().catalogue(["tt4", "Heat (1995)"])[1:] == (["Heat (1995)"], ["tt4"])
    assert len(client().catalogue(["tt4", "Heat (1995)"])[0]) == 1
    assert asked[-3:] == ["tt4", "Heat/1995", "tt4"]


@pytest.mark.slow
def test_item_vectors_are_table_1s_from_the_real_models_and_repeat(tmp_path, monkeypatch):
    monkeypatch.setattr("fedlens.recommender.text_models.cache_folder", lambda: tmp_path)
    catalogue = generated_catalogue(40)
    catalogue.loc[:2, "summary"] = [
        "A ghost haunts an old house.",
        "Ein Geist spukt in einem alten Haus.",
        "Two banks merge.",
    ]
    catalogue.loc[3:4, "summary"] = ["It is a day. " * 40 + end * 30 for end in ("A ghost haunts. ", "Banks merge. ")]
    items = embed(catalogue)
    ends = (items.vectors + items.centre)[3:5, items.groups["summary"]]
    assert ends[0] @ ends[1] < 0.9, "they differ only beyond the model's window"
    assert items.vectors.shape == (40, 929 + len(items.about.genres))
    summaries = (items.vectors + items.centre)[:3, items.groups["summary"]]
    assert summaries[0] @ summaries[1] > 0.8 > 0.3 > summaries[0] @ summaries[2]
    with pytest.raises(FedlensError, match="Cannot load the sentence model"):
        embed(catalogue, str(tmp_path))
    with pytest.raises(FedlensError, match="fastText cannot load"):
        embed(catalogue, fasttext=tmp_path / "none.bin")
    monkeypatch.setattr("fedlens.recommender.text_models._sentence_model", None)
    assert embed(catalogue).digest == items.digest


def test_an_item_that_few_liked_keeps_no_trace_of_them(result, shop):
    likers = Audience.of(read_records(shop), result.recommender.items, result.plan).liked[0].sum(axis=0)
    assert ((likers > 0) & (likers < 5)).any()
    for embedding in (result.recommender.towers.own, result.recommender.towers.echo):
        learnt = embedding.detach().any(dim=1).numpy()
        assert (learnt[likers < 5].any(), learnt[likers > 20].all()) == (False, True)


def test_sites_with_catalogues_of_their_own_share_one(shop, tmp_path):
    from fedlens.simulation.splitting import united_catalogue

    pd.testing.assert_frame_equal(read_catalogue(united_catalogue([shop, shop], tmp_path)), read_catalogue(shop))

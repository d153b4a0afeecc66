"""The image job: its readers, networks, backgrounds and expected gradients."""

import gzip

import numpy as np
import pytest
import shap
import torch
from PIL import Image
from torch import nn

import cases
import helpers
from fedlens.errors import FedlensError
from fedlens.explain.expected_gradients import expected_gradients
from fedlens.federation.site import DemoShare
from fedlens.images import gan
from fedlens.images.audit import frechet_distance
from fedlens.images.groups import describe_groups
from fedlens.images.moments import gather_moments
from fedlens.images.networks import CNN, GAN, ResNet20
from fedlens.images.reading import as_images, read_images
from fedlens.images.site_images import ImagePlan, ImageSettings, agree_on_images, scaled
from fedlens.methods.fedshap_gan import METHOD
from fedlens.simulation.demo import demo_images

X, Y = demo_images(DemoShare(0, 1))
QUICK = cases.SETTINGS["fedshap_gan"]


def sites(folder, *parts):
    for number, (x, y) in enumerate(parts):
        np.savez(folder / f"{number}.npz", x=x, y=y)
    return [folder / f"{number}.npz" for number in range(len(parts))]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """The second site lacks three classes."""
    folder, lacking = tmp_path_factory.mktemp("digits"), Y[900:1700] > 2
    files = sites(folder, (X[:900], Y[:900]), (X[900:1700][lacking], Y[900:1700][lacking]))
    sharper = [
        "training.rounds=20",
        "background.size=500",
        "background.probes=8",
        "background.audit_samples=400",
        "explain.samples=800",
    ]
    return helpers.run(folder, files, *QUICK, *sharper, job="fedshap_gan")


def test_the_networks_have_the_papers_sizes():
    assert sum(parameter.numel() for parameter in CNN((28, 28, 1), 10).parameters()) == 421_642
    assert round(sum(parameter.numel() for parameter in ResNet20((32, 32, 3), 10).parameters()), -4) == 270_000


@pytest.mark.parametrize("kind", ["dense", "convolutional"])
@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 28, 1), (6, 11, 3)])
def test_generators_make_images_of_the_datas_size(kind, shape):
    network, labels = GAN(kind, shape, 3), torch.tensor([0, 2])
    images = network.generate(torch.randn(2, 100), labels)
    assert (images.shape, network.judge(images, labels).shape) == ((2, shape[2], *shape[:2]), (2,))


def test_npz_idx_and_folders_read_alike(tmp_path):
    x, y = X[:30], Y[:30]
    for name, array in (("train-images-idx3-ubyte.gz", x), ("train-labels-idx1-ubyte.gz", y.astype(np.uint8))):
        (tmp_path / name).write_bytes(
            gzip.compress(bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())
        )
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        (folder := tmp_path / "pictures" / str(label)).mkdir(parents=True, exist_ok=True)
        forms = [
            Image.fromarray(image),
            Image.fromarray(image).convert("RGBA"),
            Image.fromarray(image.astype(np.uint16) * 257),
        ]
        forms[number % 3].save(folder / f"{number}.PNG")
        (folder / ".DS_Store").write_text("hidden")
    expected = sorted(zip(map(str, y), map(bytes, x), strict=True))
    for path in (*sites(tmp_path, (x, y)), tmp_path, tmp_path / "train-images-idx3-ubyte.gz", tmp_path / "pictures"):
        images = read_images(path)
        assert (
            sorted(
                zip(
                    np.array(images.labels.names)[images.labels.codes],
                    map(bytes, images.shaped((8, 8, 1))),
                    strict=True,
                )
            )
            == expected
        )
    (tmp_path / "pictures/4/torn.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(FedlensError, match=r"4/torn\.jpg is unreadable"):
        read_images(tmp_path / "pictures")
    with pytest.raises(FedlensError, match="must be uint8"):
        read_images(*sites(tmp_path, (x / 255, y)))
    (tmp_path / "huge.idx").write_bytes(bytes([0, 0, 8, 3]) + np.array([10**6, 999, 999], ">u4").tobytes())
    with pytest.raises(FedlensError, match="the limit is 8 GiB"):
        read_images(tmp_path / "huge.idx")


def test_a_linear_network_has_its_closed_form():
    torch.manual_seed(0)
    network, images, background = (
        nn.Sequential(nn.Flatten(), nn.Linear(64, 2)),
        scaled(X[:3, ..., None]),
        scaled(X[100:140, ..., None]),
    )
    maps = expected_gradients(network, images, background, 80, 0, log_odds=True)
    slopes = (network[1].weight[maps.classes] - network[1].weight[1 - maps.classes]).detach().view(images.shape)
    np.testing.assert_allclose(maps.values, slopes * (images - background.mean(0)), atol=1e-5)


def test_expected_gradients_agree_with_shap_and_know_their_error(result):
    images, background = scaled(X[1700:1704, ..., None]), scaled(X[:200, ..., None])
    truth, rough = (
        expected_gradients(result.network, images, background, samples, samples) for samples in (12_000, 400)
    )
    explainer = shap.GradientExplainer(
        nn.Sequential(result.network, nn.Softmax(1)), background.contiguous(), batch_size=500
    )
    theirs = explainer.shap_values(images.contiguous(), nsamples=8000, ranked_outputs=1, rseed=0)[0][..., 0]
    assert np.linalg.norm(theirs - truth.values) < 0.08 * np.linalg.norm(truth.values)
    assert 0.6 < np.linalg.norm(rough.errors) / np.linalg.norm(rough.values - truth.values) < 1.6


def test_an_image_is_explained_alike_in_any_batch_and_its_values_add_up(result):
    assert result.summary["metrics"]["accuracy"] > 0.9
    explanation = result.explain(X[1700:1705])
    assert explanation.values.shape == (5, 8, 8)
    np.testing.assert_array_equal(result.explain(X[1703:1704]).values[0], explanation.values[3])
    large = X[1700:1705].repeat(3, 1).repeat(2, 2)[..., None].repeat(3, 3)
    for images, found in ((X[1700:1705], explanation), (large, result.explain(large, background=X[:50]))):
        assert found.values.shape == images.shape
        np.testing.assert_allclose(
            found.values.reshape(5, -1).sum(1) + found.base_values, result.predict(images).max(1), atol=1e-5
        )


def test_the_audit_keeps_the_closer_background_and_is_near_the_truth(result):
    fidelity, images = result.summary["fidelity"], X[1700:1712]
    assert fidelity["relative_error"] == min(tried["relative_error"] for tried in fidelity["tried"].values())
    assert set(fidelity["tried"]) == {"gan", "moments"}
    result.card = result.card.model_copy(update={"samples": 4000})
    pooled = result.explain(images, background=np.r_[X[:900], X[900:1700][Y[900:1700] > 2]]).values
    error = np.linalg.norm(result.explain(images).values - pooled) / np.linalg.norm(pooled)
    assert abs(fidelity["relative_error"] - error) < 0.07
    assert error < 0.2


def test_moment_samples_have_the_pooled_mean_and_covariance(tmp_path):
    federation = helpers.federation_of(tmp_path, sites(tmp_path, (X[:900], Y[:900]), (X[900:], Y[900:])))
    plan = agree_on_images(federation, settings=ImageSettings(validation=0, test=0)).plan
    drawn, real = (
        gather_moments(federation, plan=plan, groups=describe_groups(federation, plan=plan))
        .sample(5000, np.random.default_rng(0))
        .reshape(-1, 64)
        / 255,
        X.reshape(-1, 64) / 255,
    )
    np.testing.assert_allclose(drawn.mean(0), real.mean(0), atol=0.02)
    np.testing.assert_allclose(
        np.cov(drawn.T), np.cov(real.T), atol=0.035
    )  # the higher frequencies count as independent


def test_the_frechet_distance_of_two_gaussians():
    features = np.random.default_rng(0).normal([1, 0], [3, 1], (200_000, 2))
    assert frechet_distance(np.zeros(2), np.diag([1.0, 4.0]), features) == pytest.approx(1 + 4 + 1, rel=0.02)


def test_a_generator_that_memorises_ends_the_job(tmp_path, monkeypatch):
    def recite(_gan, _shares, count, rng):
        return np.clip(X[rng.integers(300, size=count), ..., None] + rng.normal(0, 6, (count, 8, 8, 1)), 0, 255).astype(
            np.uint8
        )

    monkeypatch.setattr(gan, "_sample", recite)
    with pytest.raises(FedlensError, match=r"from the GAN, .* are near copies"):
        helpers.run(tmp_path, sites(tmp_path, (X[:150], Y[:150]), (X[150:300], Y[150:300])), *QUICK, job="fedshap_gan")
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.glob("out.run/sites/*/results"))


def test_the_preset_on_colour_uses_resnet_and_the_convolutional_gan_alone(tmp_path):
    colour = np.stack([X, 255 - X, X // 2], axis=3)[:200, :, :7]
    short = ["training.rounds=1", "training.epochs=1", "gan.rounds=1"]
    result = helpers.run(
        tmp_path,
        sites(tmp_path, (colour[::2], Y[:200:2] % 2), (colour[1::2], Y[1:200:2] % 2)),
        "preset=paper",
        *QUICK,
        *short,
        job="fedshap_gan",
    )
    assert (result.summary["network"], list(result.summary["fidelity"]["tried"])) == ("resnet20", ["gan"])
    assert result.background.shape[1:] == result.explain(colour[:1]).values.shape[1:] == (8, 7, 3)
    assert result.network.body[1].running_mean.abs().sum() > 0


def test_batch_normalisation_gets_plain_averaging_unless_the_user_chose_otherwise():
    usual, chosen = (METHOD.configured(METHOD.chosen({}, given)) for given in ([], ["training.learning_rate=0.1"]))
    assert (usual.training.server_optimiser, usual.for_batch_norm().training.server_optimiser) == (
        "momentum",
        "average",
    )
    assert chosen.for_batch_norm() == chosen


def test_classes_match_between_sites_as_a_tables_do():
    plan = ImagePlan(shape=(4, 4, 1), classes=("no", "yes"), seed=0, validation=0, test=0)
    assert plan.codes(as_images(np.zeros((3, 4, 4), np.uint8), ["1", "No", "cat"])).tolist() == [1, 0, -1]


def test_a_class_with_many_images_of_few_people_gets_no_figures(tmp_path):
    """Sixteen people have all images of the class 0, so a few of them have dozens of test images."""
    people = np.where(Y == 0, -1 - np.arange(len(Y)) % 16, np.arange(len(Y)))
    for site in range(2):
        own = people % 2 == site
        np.savez(tmp_path / f"{site}.npz", x=X[own], y=Y[own], patient=people[own])
    np.savez(tmp_path / "test.npz", x=X[:400], y=Y[:400], patient=np.maximum(people, -2)[:400])
    settings = [*QUICK, "data.group=patient", "data.test=0.15", "background.method=moments", "training.rounds=1"]
    for inputs in ({}, {"test": tmp_path / "test.npz"}):
        found = helpers.run(tmp_path, sorted(tmp_path.glob("?.npz")), *settings, job="fedshap_gan", **inputs).summary
        assert (found["by_class"]["0"]["rows"], found["by_class"]["1"]["rows"] > 10) == (None, True)


def test_the_summary_counts_each_part_under_its_own_name(result):
    kept = np.r_[:900, 900 + np.flatnonzero(Y[900:1700] > 2)]
    images = as_images(X[kept], Y[kept])
    train, validation, test = np.bincount(result.plan.parts(images, result.plan.persons(images)))
    expected = {"train": train, "validation": validation, "test": test, "without_target": 0, "scored": test}
    assert result.summary["rows"] == expected

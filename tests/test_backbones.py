"""Pretrained backbones, patients through the whole image job, and what its reports show."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import shap
import torch
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import brier_score_loss, recall_score

import cases
import fedlens
import helpers
from fedlens.errors import FedlensError
from fedlens.federation.site import DemoShare
from fedlens.images.backbone import Backbone, Features, fetch_backbone
from fedlens.images.backgrounds import near_copies
from fedlens.images.networks import in_blocks
from fedlens.images.reading import as_images
from fedlens.simulation.demo import demo_images

X, Y = demo_images(DemoShare(0, 1))
QUICK = [*cases.SETTINGS["fedshap_gan"], "background.method=moments"]


@pytest.mark.parametrize("kind", cases.BACKBONES)
def test_a_carried_backbone_computes_what_the_library_does(tmp_path, kind):
    folder, model = cases.tiny_backbone(tmp_path, kind)
    features = Features(Backbone.read(fetch_backbone(str(folder)).for_images(48, enlarge=True).files()))
    images = torch.rand(3, 3, 48, 48)
    given = (images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    hidden = model(given).last_hidden_state.detach()
    theirs = hidden.mean((2, 3)) if hidden.ndim == 4 else torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], dim=1)
    torch.testing.assert_close(features(images), theirs / theirs.norm(dim=1, keepdim=True))
    assert len(features.blocks()) == 2


def test_a_site_builds_only_known_networks_and_takes_only_their_sizes(tmp_path):
    backbone = fetch_backbone(str(cases.tiny_backbone(tmp_path, "vit")[0]))
    backbone.config.update({"_attn_implementation_internal": "some/code", "attn_implementation": "some/code"})
    assert Features(backbone).body.config._attn_implementation == "sdpa"
    backbone.config["model_type"] = "timm_wrapper"
    with pytest.raises(FedlensError, match="must be one of"):
        Features(backbone)
    with pytest.raises(FedlensError, match="Cannot load the backbone"):
        fetch_backbone(str(tmp_path))


@pytest.mark.slow
def test_timms_resnet_is_the_one_that_microsoft_converted():
    images = torch.rand(2, 3, 64, 64)
    one, other = (
        Features(fetch_backbone(name).for_images(64, enlarge=False))(images)
        for name in ("timm/resnet50.a1_in1k", "microsoft/resnet-50")
    )
    torch.testing.assert_close(one, other, atol=1e-5, rtol=1e-3)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The two sites have no class in common."""
    folder = tmp_path_factory.mktemp("backbone")
    for name, rows in (
        ("a", np.flatnonzero(Y[:1400] < 4)),
        ("b", np.flatnonzero(Y[:1400] >= 4)),
        ("new", np.s_[1400:]),
    ):
        np.savez(folder / f"{name}.npz", x=X[rows], y=Y[rows])
    backbone = f"network.backbone={cases.tiny_backbone(folder, 'resnet')[0]}"
    return folder, [folder / "a.npz", folder / "b.npz"], backbone


def test_the_head_is_as_good_as_a_pooled_one_and_the_result_stands_alone(study, tmp_path):
    folder, files, backbone = study
    result = helpers.run(tmp_path, files, *QUICK, backbone, job="fedshap_gan")
    features = in_blocks(Features(fetch_backbone(str(folder / "resnet")).for_images(8, enlarge=True)), X[..., None])
    images = as_images(X[:1400], Y[:1400])
    train = np.flatnonzero(result.plan.parts(images, result.plan.persons(images)) == 0)
    pooled = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.01).fit(features[train], Y[train])
    predicted = result.predict(X[1400:])
    assert np.mean(predicted.argmax(1) == Y[1400:]) > pooled.score(features[1400:], Y[1400:]) - 0.03 > 0.6
    assert abs(predicted.max(1).mean() - np.mean(predicted.argmax(1) == Y[1400:])) < 0.1
    assert (result.summary["backbone"], result.summary["history"]) == ("resnet", [])
    assert "backbone.safetensors" in result.summary["files"]
    explanation = result.explain(X[1400:1403])
    np.testing.assert_allclose(
        explanation.values.sum((1, 2)) + explanation.base_values, predicted[:3].max(1), atol=1e-4
    )
    shap.plots.image(explanation, show=False)
    drawn = [axes.images[-1].get_array() for axes in plt.gcf().axes[:6]]
    np.testing.assert_array_equal(drawn[::2], X[1400:1403])
    np.testing.assert_array_equal(drawn[1::2], explanation.values)
    plt.close()

    (tmp_path / "again").mkdir()
    again = helpers.run(tmp_path / "again", files, *QUICK, "training.rounds=0", job="fedshap_gan", start=result.folder)
    np.testing.assert_array_equal(again.predict(X[1400:]), predicted)


def test_tuning_trains_the_last_block_alone(study, tmp_path):
    folder, files, backbone = study
    settings = [backbone, "network.tune=1", "training.rounds=6", "training.learning_rate=0.0002"]
    result = helpers.run(tmp_path, files, *QUICK, *settings, job="fedshap_gan")
    before, weights = fetch_backbone(str(folder / "resnet")).weights, result.card.model.weights
    moved = {
        name: not np.array_equal(value, before[name.replace("tuned.0", "encoder.stages.1.layers.0")])
        for name, value in weights.items()
        if not name.startswith("head")
    }
    assert result.summary["best_round"]
    assert moved["tuned.0.layer.0.convolution.weight"]
    assert not moved["tuned.0.layer.0.normalization.running_mean"]
    assert np.mean(fedlens.load(tmp_path / "out").predict(X[1400:]).argmax(1) == Y[1400:]) > 0.6


def test_patients_are_held_out_together_and_widen_the_interval(tmp_path):
    """A third of the people have a random class, which their other slices would give away."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(X))  # the digits come writer by writer
    x, y = X[order], np.where(rng.random(len(Y)) < 1 / 3, rng.integers(2, size=len(Y)), Y[order] % 2)
    for site in range(2):
        for person in range(site, 400, 2):
            for number in range(4):
                path = tmp_path / f"{site}/{'ab'[y[person]]}/patient{person:05}_slice{number}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray((x[person] + rng.normal(0, 5, (8, 8))).clip(0, 255).astype(np.uint8)).save(path)
    np.savez(tmp_path / "public.npz", x=X[-3:])
    sites, settings = [tmp_path / "0", tmp_path / "1"], [*QUICK, "training.rounds=8", "data.test=0.3"]
    with pytest.raises(FedlensError, match="several images of one person"):
        helpers.run(tmp_path, sites, *settings, job="fedshap_gan")
    public = dict(public=tmp_path / "public.npz", draw=True)
    result = helpers.run(tmp_path, sites, *settings, r"data.group=patient\d+", job="fedshap_gan", **public)
    summary, new = result.summary, result.predict(x[400:])
    (low, high), accuracy = summary["intervals"]["accuracy"], summary["metrics"]["accuracy"]
    assert low < np.mean(new.argmax(1) == y[400:]) < high
    assert high - low > 1.6 * 2 * 1.96 * np.sqrt(accuracy * (1 - accuracy) / summary["rows"]["scored"])
    assert summary["intervals"]["brier"][0] < brier_score_loss(y[400:], new[:, 1]) < summary["intervals"]["brier"][1]
    for name, recall in zip("ab", recall_score(y[400:], new.argmax(1), average=None), strict=True):
        assert abs(summary["by_class"][name]["metrics"]["recall"] - recall) < 0.15
    assert 0.5 <= summary["baselines"]["constant"]["accuracy"] < 0.62
    shared = (tmp_path / "out/report.html").read_text()
    (own, _) = (path.read_text() for path in tmp_path.glob("out.run/sites/*/results/*/report.html"))
    assert "given as public" in shared
    assert ("_slice" in shared, "_slice" in own, "Worst errors" in own) == (False, True, True)


def test_a_copy_of_a_patient_with_many_slices_is_a_near_copy():
    slices = (X[:40].repeat(8, 0) + np.random.default_rng(0).normal(0, 3, (320, 8, 8))).clip(0, 255).astype(np.uint8)
    synthetic = torch.from_numpy(np.stack([X[0], X[900]]))
    assert near_copies(synthetic, torch.from_numpy(slices), np.arange(320) // 8).tolist() == [True, False]

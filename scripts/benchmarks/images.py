"""The image job: MNIST on ten skewed sites with the paper's variants, speed, checks, patients, CIFAR-10, memory."""

import argparse
import copy
from pathlib import Path

import numpy as np
import shap
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV

import fedlens
from common import RESULTS, data_folder, publish, relative_error, reopened, run_job, scratch, timed
from fedlens.cli.sites import SiteOptions
from fedlens.data.holdout import TRAIN
from fedlens.explain.expected_gradients import expected_gradients
from fedlens.images.audit import measure_features
from fedlens.images.backbone import Backbone, Features
from fedlens.images.gan import GanSettings, train_gan
from fedlens.images.groups import describe_groups
from fedlens.images.moments import gather_moments
from fedlens.images.networks import in_blocks
from fedlens.images.reading import read_images
from fedlens.images.report import heat_map
from fedlens.images.site_images import scaled
from fedlens.report.drawing import drawing
from fedlens.results.folder import read_result
from size import watched

IMAGES, SAMPLES, BACKGROUND = 12, 2000, 2000
VARIANT_ROUNDS = 8  # of the default's 40
BACKBONE = "network.backbone=facebook/dinov2-small"
NEWCOMERS = {"A": range(10), "B": (0, 1, 2, 3), "C": (1, 4, 7, 9)}  # the classes that each has


def mnist(part: str) -> Path:
    return data_folder() / "images" / "mnist" / f"{part}-images-idx3-ubyte.gz"


def cifar10(part: str) -> Path:
    return data_folder() / "images" / "cifar10" / f"{part}.npz"


def values(result, images, background, seed, samples=SAMPLES):
    chosen = np.random.default_rng(seed).permutation(len(background))[:samples]
    return expected_gradients(result.network, scaled(images), scaled(background[chosen]), samples, seed).values


def train() -> None:
    """Keeps its result for the other parts."""
    where = SiteOptions(mnist("train"), 10, "skewed")
    summary = run_job("fedshap_gan", RESULTS / "mnist", where, nvflare=True, test=mnist("t10k")).summary
    audited = {f"audit, {name}": tried["relative_error"] for name, tried in summary["fidelity"]["tried"].items()}
    publish(
        "mnist_run",
        [
            {
                "accuracy": summary["metrics"]["accuracy"],
                "rounds": len(summary["history"]),
                "kept": summary["fidelity"]["method"],
                **audited,
            }
        ],
    )


def errors(result, backgrounds, train: Path, test: Path):
    """Each background's distance from pooled training images, beside two controls, and the maps that it gives."""
    real, images = read_images(train), read_images(test).pixels[:IMAGES]
    pooled = real.pixels[result.plan.parts(real, result.plan.persons(real)) == TRAIN]
    noise = np.random.default_rng(0).integers(256, size=(BACKGROUND, *result.plan.shape), dtype=np.uint8)
    found = {"pooled again (the noise floor)": pooled, "random": noise} | backgrounds
    truth = values(result, images, pooled, 0)
    maps = {name: values(result, images, pixels, 1) for name, pixels in found.items()}
    rows = [{"background": name, "relative error": relative_error(one, truth)} for name, one in maps.items()]
    return rows, maps | {"pooled": truth}


def backgrounds() -> None:
    result, rng, test = fedlens.load(RESULTS / "mnist"), np.random.default_rng(0), read_images(mnist("t10k"))
    plan, images, found = result.plan, test.pixels[:IMAGES], {"the default": result.background[..., None]}
    short = GanSettings(rounds=VARIANT_ROUNDS)
    variants = {
        "skewed": {
            "GAN": GanSettings(),
            "33%": short.model_copy(update={"share": 0.33}),
            "50%": short.model_copy(update={"share": 0.5}),
            "100%": short,
        },
        "iid": {"IID": short},
    }
    for split, settings in variants.items():
        with scratch() as folder:
            federation = reopened("fedshap_gan", mnist("train"), 10, split, [], folder)[0]
            quality = measure_features(federation, model=result.card.model)
            groups = describe_groups(federation, plan=plan)
            for name, gan in settings.items():
                label = name if gan.rounds != VARIANT_ROUNDS else f"GAN of {VARIANT_ROUNDS} rounds, {name}"
                found[label] = train_gan(
                    federation, result.network, plan=plan, groups=groups, settings=gan, real=quality
                ).sample(BACKGROUND, rng)
            found.setdefault("moments", gather_moments(federation, plan=plan, groups=groups).sample(BACKGROUND, rng))
    for name, classes in NEWCOMERS.items():
        found[f"newcomer {name}'s own images"] = test.pixels[5000:][np.isin(plan.codes(test)[5000:], classes)][:100]
    rows, maps = errors(result, found, mnist("train"), mnist("t10k"))
    publish("mnist_backgrounds", rows)
    shown = {
        "pooled": maps["pooled"],
        "default": maps["the default"],
        "GAN": maps["GAN"],
        **{f"newcomer {name}": maps[f"newcomer {name}'s own images"] for name in NEWCOMERS},
    }
    with drawing(8, 3, nrows=2, ncols=len(shown)) as canvas:
        for row, index in zip(canvas.axes, (11, 4), strict=True):
            for axes, (name, heat) in zip(row, shown.items(), strict=True):
                axes.imshow(heat_map(images[index], heat[index]))
                axes.set_title(name, fontsize=9)
                axes.axis("off")
        axes.figure.savefig(RESULTS / "newcomers.png", dpi=110)


def speed() -> None:
    """The time at equal error follows from the law that an error falls as the root of the samples."""
    result, images = fedlens.load(RESULTS / "mnist"), read_images(mnist("t10k")).pixels[:8]
    background, samples = result.background[..., None], 1000
    truth = values(result, images, background, 0, 20_000)
    explainer = shap.GradientExplainer(
        torch.nn.Sequential(result.network, torch.nn.Softmax(1)), scaled(background), batch_size=125
    )
    theirs, their_seconds = timed(
        lambda: explainer.shap_values(scaled(images), nsamples=samples, ranked_outputs=1, rseed=0)[0][..., 0]
    )
    ours, seconds = timed(
        lambda: expected_gradients(result.network, scaled(images), scaled(background), samples, 1).values
    )
    error, their_error = relative_error(ours, truth), relative_error(theirs, truth)
    row = {"our error": error, "ours, s": seconds, "GradientExplainer's error": their_error, "its s": their_seconds}
    publish(
        "expected_gradients", [row | {"ratio at equal error": their_seconds / seconds * (their_error / error) ** 2}]
    )


def map_checks(result, images) -> dict[str, float]:
    """Adebayo et al. (2018) randomise the weights, and Petsiuk et al. (2018) delete pixels.

    A deleted pixel takes the value of a background image. The area is the mean probability of the predicted class as
    2% to 20% of the pixels go.
    """
    background, rng = result.background.reshape(-1, *result.plan.shape), np.random.default_rng(0)
    maps, samples = result.attribute(images), result.card.samples
    scrambled = copy.deepcopy(result.network)
    for part in (scrambled, *getattr(scrambled, "_features", ())):
        for weight in part.parameters():
            weight.data = weight.data.flatten()[torch.from_numpy(rng.permutation(weight.numel()))].view_as(weight)
    heat = maps.values.sum(axis=1).reshape(len(images), -1)
    found = {"sampling error": float(maps.relative_errors.mean())}
    for name, network in (("another seed", result.network), ("random weights", scrambled)):
        other = expected_gradients(network, scaled(images), scaled(background), samples, 1).values.sum(axis=1)
        pairs = zip(heat, other.reshape(heat.shape), strict=True)
        found[f"correlation, {name}"] = float(np.mean([np.corrcoef(pair)[0, 1] for pair in pairs]))
    for name, scores in (("top", heat), ("random", rng.random(heat.shape))):
        ranks = np.argsort(np.argsort(-scores)).reshape(*images.shape[:3], 1) / heat.shape[1]
        deleted = [
            np.where(ranks < share, other, images) for share in (0.02, 0.05, 0.1, 0.2) for other in background[:4]
        ]
        kept = [result.predict(some)[np.arange(len(images)), maps.classes] for some in deleted]
        found[f"area, deleting {name} pixels"] = float(np.mean(kept))
    return found


def checks() -> None:
    publish("mnist_checks", [map_checks(fedlens.load(RESULTS / "mnist"), read_images(mnist("t10k")).pixels[:IMAGES])])


def patients() -> None:
    """400 people have 5 shifted, noisy copies of a digit. Half of all people have a random class."""
    digits, rows = read_images(mnist("train")), []
    true = np.array(digits.labels.names, int)[digits.labels.codes] % 2
    for seed in range(5):
        rng = np.random.default_rng(seed)
        people = rng.permutation(len(true))[:5400]
        y = np.where(rng.random(len(people)) < 0.5, rng.integers(2, size=len(people)), true[people])
        x = np.stack([np.roll(digits.pixels[one, ..., 0], rng.integers(-1, 2, 2), (0, 1)) for one in people.repeat(5)])
        x = (x + rng.normal(0, 8, x.shape)).clip(0, 255).astype(np.uint8)
        with scratch() as folder:
            for number, image in enumerate(x[:2000]):
                (own := folder / "in" / str(y[number // 5])).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(own / f"patient{number // 5:05}_slice{number % 5}.png")
            settings = [f"seed={seed}", r"data.group=patient\d+", "background.method=moments", "background.probes=1"]
            result = run_job("fedshap_gan", folder / "out", SiteOptions(folder / "in", 3, "iid"), *settings)
        low, high = result.summary["intervals"]["accuracy"]
        new = float(np.mean(result.predict(x[2000::5]).argmax(axis=1) == y[400:]))
        rows.append({"reported": result.summary["metrics"]["accuracy"], "low": low, "high": high, "new people": new})
    publish("image_patients", rows)


def cifar() -> None:
    where = SiteOptions(cifar10("train"), 5, "dirichlet")
    _, seconds = timed(
        lambda: run_job("fedshap_gan", RESULTS / "cifar", where, BACKBONE, nvflare=True, test=cifar10("test"))
    )
    publish("cifar", [{"minutes": seconds / 60, **against_pooled(RESULTS / "cifar")}])


def against_pooled(out: Path) -> dict[str, float]:
    """The peer is scikit-learn's cross-validated logistic regression on the features of all sites' images."""
    result, features = fedlens.load(out), Features(Backbone.read(read_result(out)[1]))
    train, test = (read_images(cifar10(part)) for part in ("train", "test"))
    found = {
        "accuracy": result.summary["metrics"]["accuracy"],
        "audit": result.summary["fidelity"]["relative_error"],
        "seconds for one image": timed(lambda: result.explain(test.pixels[:1]))[1],
    }
    pooled = LogisticRegressionCV(Cs=[3, 10, 30, 100], cv=3, max_iter=500)
    pooled.fit(in_blocks(features, train.pixels), result.plan.codes(train))
    found["pooled"] = pooled.score(in_blocks(features, test.pixels), result.plan.codes(test))
    return found | map_checks(result, test.pixels[:4])


def memory() -> None:
    """The peak of the site's own process under NVFLARE. size.py has that of the interpreter alone."""
    source, rows = read_images(cifar10("train"))[np.arange(2000)], []
    short = ["training.rounds=2", "gan.rounds=1", "background.probes=2", "background.audit_samples=16"]
    with scratch() as folder:
        np.savez(folder / "a.npz", x=(x := source.shaped((224, 224, 3))), y=source.labels.codes)
        for setting in ("data.size=224", "network.backbone=timm/resnet18.a1_in1k"):
            flags = [part for one in [*short, setting] for part in ("--set", one)]
            _, peaks = watched(
                "run", "fedshap_gan", "--site", f"a={folder}/a.npz", "--out", folder / "out", "--overwrite", *flags
            )
            rows.append({"settings": setting, "images, MiB": x.nbytes / 2**20, "site, MiB": peaks["site"]})
    publish("image_memory", rows)


if __name__ == "__main__":
    parts = {"train": train, "backgrounds": backgrounds, "speed": speed, "checks": checks}
    parts |= {"patients": patients, "cifar": cifar, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()

"""The image job: MNIST on ten skewed sites with the paper's variants, our speed against shap's, and CIFAR-10."""

import argparse
from pathlib import Path

import numpy as np
import shap
import torch

import fedlens
from common import RESULTS, data_folder, publish, relative_error, reopened, run_job, scratch, timed
from fedlens.cli.sites import SiteOptions
from fedlens.data.holdout import TRAIN
from fedlens.explain.expected_gradients import expected_gradients
from fedlens.images.audit import measure_features
from fedlens.images.gan import GanSettings, train_gan
from fedlens.images.moments import gather_moments
from fedlens.images.reading import read_images
from fedlens.images.report import heat_map
from fedlens.images.site_images import scaled
from fedlens.report.drawing import drawing

IMAGES, SAMPLES, BACKGROUND = 12, 2000, 2000
VARIANT_ROUNDS = 8  # of the default's 40
CIFAR_BUDGET = ["training.rounds=30", "gan.rounds=3", "background.audit_samples=300", "background.probes=4"]
NEWCOMERS = {"A": range(10), "B": (0, 1, 2, 3), "C": (1, 4, 7, 9)}  # the classes that each has


def mnist(part: str) -> Path:
    return data_folder() / "images" / "mnist" / f"{part}-images-idx3-ubyte.gz"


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


def backgrounds() -> None:
    """Fréchet distances are in the features of the run's own classifier."""
    result, rng, real = fedlens.load(RESULTS / "mnist"), np.random.default_rng(0), read_images(mnist("train"))
    plan, test = result.plan, read_images(mnist("t10k"))
    pooled, images = real.pixels[plan.parts(real.pixels, plan.codes(real)) == TRAIN], test.pixels[:IMAGES]
    found = {
        "pooled again (the noise floor)": pooled,
        "random": rng.integers(256, size=(BACKGROUND, *plan.shape), dtype=np.uint8),
    }
    found["the default"] = result.background[..., None]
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
            for name, gan in settings.items():
                label = name if gan.rounds != VARIANT_ROUNDS else f"GAN of {VARIANT_ROUNDS} rounds, {name}"
                found[label] = train_gan(federation, result.network, plan=plan, settings=gan, real=quality).sample(
                    BACKGROUND, rng
                )
            found.setdefault("moments", gather_moments(federation, plan=plan).sample(BACKGROUND, rng))
    for name, classes in NEWCOMERS.items():
        found[f"newcomer {name}'s own images"] = test.pixels[5000:][np.isin(plan.codes(test)[5000:], classes)][:100]
    truth, maps = (
        values(result, images, pooled, 0),
        {name: values(result, images, pixels, 1) for name, pixels in found.items()},
    )
    rows = [
        {
            "background": name,
            "relative error": relative_error(maps[name], truth),
            "Fréchet distance": quality.distance(result.network, pixels[:BACKGROUND]),
        }
        for name, pixels in found.items()
    ]
    publish("mnist_backgrounds", rows)
    shown = {
        "pooled": truth,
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


def cifar() -> None:
    folder = data_folder() / "images" / "cifar10"
    where = SiteOptions(folder / "train.npz", 2, "iid")
    result, seconds = timed(
        lambda: run_job("fedshap_gan", RESULTS / "cifar", where, *CIFAR_BUDGET, nvflare=True, test=folder / "test.npz")
    )
    fidelity = result.summary["fidelity"]
    audited = {f"audit, {name}": tried["relative_error"] for name, tried in fidelity["tried"].items()}
    publish(
        "cifar",
        [
            {
                "accuracy": result.summary["metrics"]["accuracy"],
                "minutes": seconds / 60,
                **audited,
                "noise floor": fidelity["noise_floor"],
            }
        ],
    )


if __name__ == "__main__":
    parts = {"train": train, "backgrounds": backgrounds, "speed": speed, "cifar": cifar}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()

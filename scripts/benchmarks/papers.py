"""The papers' presets as published, but for the image classifiers, which are cut short. Lines print as measured."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import fraud
import images
import privacy
from common import RESULTS, data_folder, interval, publish, reopened, run_job, scratch
from fedlens.cli.catalogue import generate_folder
from fedlens.cli.sites import SiteOptions
from fedlens.images.result import ImageResult

Lines = Iterator[dict[str, object]]
NETWORKS = ("autoencoder", "cnn", "dnn", "fnn", "lstm", "stacked")
TABLE_5 = {
    *("radius_mean", "area_worst", "smoothness_se", "radius_worst", "concave points_worst"),
    *("texture_mean", "symmetry_worst", "area_se", "perimeter_se", "perimeter_worst"),
}


def fraud_network(network: str) -> Lines:
    with scratch() as folder:
        result = fraud.run(folder, "preset=paper", f"fraud.networks={network}", sites=2 if network == "lstm" else 3)
    figures = fraud.figures(result, pd.read_parquet(fraud.cards()))
    yield {"network": network, "rounds": len(result.summary["history"]), **figures}


def fraud_controls() -> Lines:
    """The preset's DNN without resampling, on pooled rows, and at each site alone."""
    table = pd.read_parquet(fraud.cards())
    with scratch() as folder:
        files = reopened("fraud_fedavg", fraud.cards(), 3, "iid", ["data.target=Class"], folder)[1]
        controls = {"no resampling": (["resampling.ratios=0"], 3, None), "pooled": ([], 1, None)}
        controls |= {f"{file.stem} alone": ([], 1, file) for file in files}
        for name, (settings, sites, data) in controls.items():
            result = fraud.run(folder, "preset=paper", *settings, sites=sites, data=data)
            yield {"control": name, **fraud.figures(result, table)}


def site_privacy() -> Lines:
    """Tables 3 to 5 of FedXAI-DP, over three splits."""
    fedavg = ["privacy.epsilon=null", "aggregation.shap_weight=0", "background.audit=false"]
    methods = {"FedAvg, IID": (fedavg, "iid"), "FedAvg, Dirichlet": (fedavg, "dirichlet")}
    methods |= {f"ε = {epsilon}": ([f"privacy.epsilon={epsilon}"], "dirichlet") for epsilon in (2, 5, 10, 20)}
    for method, (settings, split) in methods.items():
        runs = [privacy.federated(seed, ["preset=paper", *settings], split) for seed in range(3)]
        metrics = {name: interval([found[name] for found, _ in runs]) for name in runs[0][0]}
        shared = [len(TABLE_5.intersection(list(importance)[:10])) for _, importance in runs]
        yield {"method": method, **metrics, "of Table 5's ten": shared}


def ears() -> Lines:
    with scratch() as folder:
        generate_folder(data_folder() / "recsys" / "movies.csv", folder / "users", 2000, 1, 0)
        summary = run_job("ears_xtsk", folder / "out", SiteOptions(folder / "users", 2, "iid"), "preset=paper").summary
    yield from (summary["history"][0], summary["history"][-1], summary["weight_drift"])
    yield summary["metrics"] | {"popularity": summary["popularity"]["metrics"]["ndcg_at_10"]}


def image_files(name: str) -> tuple[Path, Path]:
    """The training images and the test images."""
    if name == "mnist":
        return images.mnist("train"), images.mnist("t10k")
    return images.cifar10("train"), images.cifar10("test")


def gan_figures(result: ImageResult, name: str) -> Lines:
    gan, tried = result.summary["gan"], result.summary["fidelity"]["tried"]
    yield {"rounds": len(gan["history"]), "kept": gan["best_round"], "Fréchet": tried["gan"]["frechet_distance"]}
    background = result.background.reshape(-1, *result.plan.shape)
    yield from images.errors(result, {"the plain GAN": background}, *image_files(name))[0]


def gan_at_ten_sites(name: str) -> Lines:
    """The GAN has its full schedule. The classifier, which only gives it something to explain, is cut short."""
    train, test = image_files(name)
    where, settings = SiteOptions(train, 10, "skewed"), ["preset=paper", "training.rounds=8"]
    result = run_job("fedshap_gan", RESULTS / f"{name}_paper", where, *settings, test=test)
    yield {"accuracy": result.summary["metrics"]["accuracy"]}
    yield from gan_figures(result, name)


def gan_pooled(name: str, *schedule: str) -> Lines:
    """The same GAN at one site. It explains the classifier that `gan_at_ten_sites` has left."""
    where, settings = SiteOptions(image_files(name)[0], 1, "iid"), ["preset=paper", "training.rounds=0", *schedule]
    with scratch() as folder:
        result = run_job("fedshap_gan", folder / "out", where, *settings, start=RESULTS / f"{name}_paper")
    yield from gan_figures(result, name)


if __name__ == "__main__":
    parts = {f"fraud-{network}": fraud_network(network) for network in NETWORKS}
    parts |= {
        "fraud-controls": fraud_controls(),
        "site-privacy": site_privacy(),
        "ears": ears(),
        "mnist": gan_at_ten_sites("mnist"),
        "mnist-pooled": gan_pooled("mnist", "gan.rounds=20"),
        "mnist-short-rounds": gan_pooled("mnist", "gan.epochs=null", "gan.steps=66"),
        "cifar": gan_at_ten_sites("cifar"),
        "cifar-pooled": gan_pooled("cifar", "gan.rounds=60"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        lines = []
        for line in parts[part]:
            print(part, line, flush=True)
            lines.append(line)
        publish(f"papers_{part}", lines)

"""The papers' presets as published, with no schedule cut short. Each line is printed as soon as it is measured."""

import argparse
from collections.abc import Iterator

import pandas as pd

import fraud
import privacy
from common import data_folder, interval, publish, run_job, scratch
from fedlens.cli.catalogue import generate_folder
from fedlens.cli.sites import SiteOptions

Lines = Iterator[dict[str, object]]


def fraud_network(network: str) -> Lines:
    with scratch() as folder:
        result = fraud.run(folder, "preset=paper", f"fraud.networks={network}", sites=2 if network == "lstm" else 3)
    figures = fraud.figures(result, pd.read_parquet(fraud.cards()))
    yield {"network": network, "rounds": len(result.summary["history"]), **figures}


def site_privacy() -> Lines:
    for epsilon in (2, 5, 10, 20):
        settings = ["preset=paper", f"privacy.epsilon={epsilon}", *privacy.LEAN]
        runs = [privacy.federated(seed, settings)[0] for seed in range(3)]
        yield {"ε": epsilon, **{name: interval([run[name] for run in runs]) for name in runs[0]}}


def ears() -> Lines:
    with scratch() as folder:
        generate_folder(data_folder() / "recsys" / "movies.csv", folder / "users", 2000, 1, 0)
        summary = run_job("ears_xtsk", folder / "out", SiteOptions(folder / "users", 2, "iid"), "preset=paper").summary
    yield from (summary["history"][0], summary["history"][-1], summary["weight_drift"])
    yield summary["metrics"] | {"popularity": summary["popularity"]["metrics"]["ndcg_at_10"]}


if __name__ == "__main__":
    parts = {f"fraud-{network}": fraud_network(network) for network in fraud.TABLE_II}
    parts |= {"site-privacy": site_privacy(), "ears": ears()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        lines = []
        for line in parts[part]:
            print(part, line, flush=True)
            lines.append(line)
        publish(f"papers_{part}", lines)

"""What the commands do with a table before a job runs: split it into sites, check it, or write a demo's share."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedlens.data import demo
from fedlens.data.agreement import agree
from fedlens.data.public import carve_shard
from fedlens.data.reading import read_table
from fedlens.data.schema import Numeric
from fedlens.data.splitting import split_table
from fedlens.data.table import Table
from fedlens.data.warnings import examine
from fedlens.errors import FedlensError, quoted
from fedlens.federation.federation import Federation
from fedlens.federation.site import DemoShare
from fedlens.methods.base import SHARD, Cut, Demo, Inputs
from fedlens.methods.tables.settings import TableSettings
from fedlens.methods.tables.start import announce
from fedlens.privacy.policy import Policy


def _pooled(settings: TableSettings, path: Path) -> tuple[Table, str]:
    if settings.data.target is None:
        raise FedlensError("Name the column to predict with --target.")
    table = read_table(path, settings.data.reading, [settings.data.target])
    return table, table.meant(settings.data.target)


def split_into_sites(settings: TableSettings, cut: Cut, inputs: Inputs) -> tuple[dict[str, Path], Inputs]:
    table, target = _pooled(settings, cut.path)
    group = settings.data.group and table.meant(settings.data.group)
    if settings.promise and not inputs.public and not inputs.start:
        shard, remaining = carve_shard(table, group, Policy().min_group, settings.seed)
        inputs = replace(inputs, public=cut.folder / SHARD)
        shard.to_parquet(cut.folder / SHARD, index=False)
        table = Table(table.frame[remaining].reset_index(drop=True), settings.data.missing)
    assigned = split_table(table, target, group, len(cut.sites), cut.split, settings.seed)
    files = {site: cut.folder / f"{site}.parquet" for site in cut.sites}
    for number, path in enumerate(files.values()):
        table.frame[assigned == number].to_parquet(path, index=False)
    return files, inputs


def check_table(federation: Federation, settings: TableSettings, path: Path) -> list[dict[str, str]]:
    table, _ = _pooled(settings, path)
    agreement = agree(federation, settings.data, settings.task, settings.seed)
    rows = agreement.rows
    federation.progress.say(
        f"{len(table):,} rows: {rows['train']:,} to train, {rows['validation']:,} to validate, {rows['test']:,} to "
        "test."
    )
    announce(federation, replace(agreement, set_aside={}))
    federation.progress.warn([*agreement.warnings, *examine(federation, agreement.plan).warnings])
    readings = {name: f"set aside: it {why}" for name, why in agreement.set_aside.items()}
    readings[agreement.plan.columns.target.name] = "the target"
    for feature in agreement.plan.columns.features:
        if isinstance(feature, Numeric):
            readings[feature.name] = f"{'whole ' * feature.whole}numbers, mostly {feature.low:g} to {feature.high:g}"
        else:
            more = len(feature.categories) - 12
            readings[feature.name] = f"categories {quoted(feature.categories[:12])}" + f" and {more} more" * (more > 0)
    numeric = agreement.plan.holdout.numeric
    missing = {
        name: np.isnan(table.numbers(name, lenient=True)) if name in numeric else table.labels(name).codes < 0
        for name in table.names
    }
    return [{"Column": name, "Read as": readings[name], "Missing": f"{missing[name].sum():,}"} for name in table.names]


def write_demo_share(path: Path, share: DemoShare) -> Path:
    demo.demo_share(share).to_csv(path.with_suffix(".csv"), index=False)
    return path.with_suffix(".csv")


CANCER_DEMO = Demo(demo.DESCRIPTION, {"data": {"target": demo.TARGET}}, write_demo_share)

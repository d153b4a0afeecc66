"""Splitting one table among simulated sites."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.arrays import Array, seeded
from fedlens.data.copies import look_alike
from fedlens.data.holdout import one_row_each, persons
from fedlens.privacy.policy import Policy
from fedlens.reading import Table, read_table
from fedlens.reading.typed_files import store_rows
from fedlens.simulation.splitting import Cut, assign
from fedlens.tables.columns.header import DataSettings
from fedlens.tables.columns.profile import named_as_identifier

SHARD = "shard.parquet"
"""The name of public rows that a simulation sets aside from its one table."""

SHARD_ROWS = 50


def split_into_sites(cut: Cut, data: DataSettings, *, with_shard: bool) -> dict[str, Path]:
    """Write each site's file and, if asked, the `SHARD` beside them."""
    table = read_table(cut.path, data.reading, [data.target] if data.target else [])
    target = table.resolve(data.target or table.names[-1])
    group = data.group and table.resolve(data.group)
    if with_shard:
        shard, remaining = carve_shard(table, group, Policy().min_group, cut.seed)
        store_rows(table.with_rows(shard), cut.folder / SHARD)
        table = table.with_rows(table.frame[remaining])
    assigned = split_table(table, target, group, cut)
    files = {site: cut.folder / f"{site}.parquet" for site in cut.sites}
    for number, path in enumerate(files.values()):
        store_rows(table.with_rows(table.frame[assigned == number]), path)
    return files


def split_table(table: Table, target: str, group: str | None, cut: Cut) -> Array:
    """Return the site of each row. One person's rows go to one site, and so do the copies of a row."""
    units, hashes = persons(table, group), table.row_hashes()
    if group is None and pd.Series(hashes).duplicated().any():
        alike = look_alike(partial(_cell_hashes, table), len(table))
        units = np.where(alike, len(table) + units, pd.factorize(hashes)[0])
    return assign(units, _ordinal(table, target), lambda: _skewing_feature(table, target, group), cut)


def _cell_hashes(table: Table) -> Iterator[Array]:
    return (pd.util.hash_pandas_object(column, index=False).to_numpy() for _, column in table.frame.items())


def _ordinal(table: Table, name: str) -> Array:
    parsed = table.parse(name)
    if np.isfinite(parsed.values).sum() > parsed.text.sum():
        return np.nan_to_num(parsed.values, nan=np.nanmedian(parsed.values))
    labels = table.labels(name)
    return labels.mapped(np.argsort(np.argsort([label.casefold() for label in labels.names])), -1)


def _skewing_feature(table: Table, target: str, group: str | None) -> Array:
    """Return the first numeric column that is no identifier."""
    for name in table.names:
        is_feature = name not in (target, group) and not named_as_identifier(name)
        if is_feature and np.isfinite(table.parse(name).values).any():
            return _ordinal(table, name)
    return np.zeros(len(table))


def carve_shard(table: Table, group: str | None, min_group: int, seed: int) -> tuple[pd.DataFrame, Array]:
    """Return public rows for a simulation, with rare labels blanked, and which of `table`'s rows remain."""
    person, rng = persons(table, group), seeded("shard", seed)
    rows = rng.permutation(one_row_each(person, rng))[: min(SHARD_ROWS, len(table) // 4)]
    shard = table.frame.iloc[rows].copy()
    for name in table.names:
        if (text := table.parse(name).text).any():
            labels = table.labels(name)
            pairs = pd.DataFrame({"person": person, "label": labels.codes}).drop_duplicates()
            shared = pairs["label"].value_counts().reindex(labels.codes[rows]).to_numpy()
            shard[name] = shard[name].mask(text[rows] & (shared < min_group))
    return shard, ~np.isin(person, person[rows])

"""Columns described from what is not secret: public rows, or ranges that the user declares."""

import numpy as np
import pandas as pd

from fedlens.arrays import Array, seeded
from fedlens.data.holdout import persons
from fedlens.data.scaling import roundest
from fedlens.data.schema import Numeric
from fedlens.data.table import Table

SHARD_ROWS = 50


def from_range(name: str, low: float, high: float) -> Numeric:
    return Numeric(name=name, low=low, high=high, centre=(low + high) / 2, scale=(high - low) / 4)


def from_values(name: str, values: Array) -> Numeric | None:
    """The most extreme row on each side is pulled in and the range is rounded, so no row is stored with the scale."""
    present = np.sort(values[np.isfinite(values)])
    if len(present) < 5 or present[0] == present[-1]:
        return None
    if present[1] < present[-2]:
        present = np.clip(present, present[1], present[-2])
    spread = float(present.std())
    low, high = roundest(present[0] - spread / 2, present[0]), roundest(present[-1], present[-1] + spread / 2)
    facts = {"whole": not np.any(present % 1), "missing": len(present) < len(values)}
    return Numeric(name=name, low=low, high=high, centre=float(present.mean()), scale=spread, **facts)


def carve_shard(table: Table, group: str | None, min_group: int, seed: int) -> tuple[pd.DataFrame, Array]:
    """Public rows for a simulation, and which of `table`'s rows remain. Labels that few share are blanked in them."""
    person = persons(table, group)
    chosen = seeded("shard", seed).permutation(np.unique(person))[: min(SHARD_ROWS, len(table) // 4)]
    rows = [int(np.argmax(person == one)) for one in chosen]
    shard = table.frame.iloc[rows].copy()
    for name in table.names:
        if (text := table.parse(name).text).any():
            labels = table.labels(name)
            pairs = pd.DataFrame({"person": person, "label": labels.codes}).drop_duplicates()
            shared = pairs["label"].value_counts().reindex(labels.codes[rows]).to_numpy()
            shard[name] = shard[name].mask(text[rows] & (shared < min_group))
    return shard, ~np.isin(person, chosen)

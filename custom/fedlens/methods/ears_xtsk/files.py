"""What the commands do with recommendation data before a job runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.arrays import seeded
from fedlens.data.recsys.catalogue import generated_catalogue, genres_of, read_catalogue
from fedlens.data.recsys.folder import table_file
from fedlens.data.recsys.generator import generate_users
from fedlens.data.recsys.site_users import agree_on_users
from fedlens.data.recsys.users import ages, read_records
from fedlens.data.splitting import assign
from fedlens.errors import quoted
from fedlens.federation.federation import Federation
from fedlens.federation.site import DemoShare
from fedlens.files import write_folder
from fedlens.methods.base import Cut, Inputs
from fedlens.methods.ears_xtsk.settings import Settings


def split_users(settings: Settings, cut: Cut, inputs: Inputs) -> tuple[dict[str, Path], Inputs]:
    """Sites hold different users. Uneven splits go by age, and skewed ones also by how active a user is."""
    records = read_records(cut.path)
    everyone = np.arange(len(records.users))
    activity = np.bincount(records.user_of[records.user_of >= 0], minlength=len(everyone))
    age, rng = np.nan_to_num(ages(records.users)), seeded("split", settings.seed)
    assigned = assign(everyone, age, lambda: activity, len(cut.sites), cut.split, rng)
    for number, site in enumerate(cut.sites):
        users, interactions = (
            records.users.frame[assigned == number],
            records.interactions.frame[assigned[records.user_of] == number],
        )
        write_folder(
            cut.folder / site,
            {
                "users.parquet": users.to_parquet(index=False),
                "interactions.parquet": interactions.to_parquet(index=False),
            },
        )
    public = inputs.public or (None if inputs.start else table_file(cut.path, "items"))
    return {site: cut.folder / site for site in cut.sites}, replace(inputs, public=public)


def united_catalogue(folders: Sequence[Path], scratch: Path) -> Path | None:
    """The items tables of all simulated sites, as one."""
    files = [file for folder in folders if (file := table_file(folder, "items"))]
    if not files:
        return None
    pd.concat(map(read_catalogue, files)).drop_duplicates("item_id").to_parquet(scratch / "items.parquet", index=False)
    return scratch / "items.parquet"


def check_users(federation: Federation, settings: Settings, path: Path) -> list[dict[str, str]]:
    records, inputs = read_records(path), agree_on_users(federation, centred=True)
    users, table, threshold = records.users, records.interactions, settings.data.threshold
    positives = (
        f"those with a rating of {threshold:g} or more"
        if threshold is not None
        else "those with label 1"
        if "label" in table
        else "all"
    )
    coded = inputs.encode(users)
    readings = {
        "users": f"{len(users):,}",
        "interactions": f"{len(table):,}, on {len(table.labels('item_id').names):,} items; positives are {positives}",
        "gender": f"female or male for {np.count_nonzero(coded[:, 0]):,} users",
        "age": f"known for {np.isfinite(ages(users)).sum():,} users",
        "location": f"named to the server: {quoted(inputs.locations) or 'none'}",
    }
    return [{"Field": name, "Read as": text} for name, text in readings.items()]


def write_demo_users(path: Path, share: DemoShare) -> Path:
    items = generated_catalogue()
    tables = generate_users(list(items["item_id"]), *genres_of(items)).share(share.index, share.sites)
    write_folder(
        path,
        {
            f"{name}.csv": table.to_csv(index=False).encode()
            for name, table in zip(("users", "interactions"), tables, strict=True)
        },
    )
    return path

"""Splitting a recommender's users among simulated sites."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.files import write_folder
from fedlens.recommender.catalogue import read_catalogue
from fedlens.recommender.folder import table_file
from fedlens.recommender.users import ages, read_records
from fedlens.simulation.splitting import Cut, assign


def split_users(cut: Cut) -> dict[str, Path]:
    """Sites hold different users. Uneven splits go by age, and skewed ones also by how active a user is."""
    records = read_records(cut.path)
    everyone = np.arange(len(records.users))
    activity = np.bincount(records.user_of[records.user_of >= 0], minlength=len(everyone))
    assigned = assign(everyone, np.nan_to_num(ages(records.users)), lambda: activity, cut)
    for number, site in enumerate(cut.sites):
        users = records.users.frame[assigned == number].to_parquet(index=False)
        interactions = records.interactions.frame[assigned[records.user_of] == number].to_parquet(index=False)
        write_folder(cut.folder / site, {"users.parquet": users, "interactions.parquet": interactions})
    return {site: cut.folder / site for site in cut.sites}


def united_catalogue(folders: Sequence[Path], scratch: Path) -> Path | None:
    """The items tables of all simulated sites, as one."""
    files = [file for folder in folders if (file := table_file(folder, "items"))]
    if not files:
        return None
    pd.concat(map(read_catalogue, files)).drop_duplicates("item_id").to_parquet(scratch / "items.parquet", index=False)
    return scratch / "items.parquet"

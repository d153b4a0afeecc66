"""A folder of recommendation data: `users`, `items` and `interactions` tables, or MovieLens 100K as published."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.errors import FedlensError, Refusal
from fedlens.reading import Reading, Table, name_key, read_table

_PUBLISHED = {"users": "u.user", "items": "u.item", "interactions": "u.data"}
_SPELLINGS = {
    "user_id": ("user id", "userid"),
    "item_id": ("item id", "itemid", "movie id", "movieid"),
    "gender": ("gender", "sex"),
    "genres": ("genres", "genre"),
    "directors": ("directors", "director"),
    "cast": ("cast", "casts", "actors"),
}
_FILM_GENRES = (
    "unknown,Action,Adventure,Animation,Children's,Comedy,Crime,Documentary,Drama,Fantasy,Film-Noir,Horror,Musical,"
    "Mystery,Romance,Sci-Fi,Thriller,War,Western"
)


def table_file(folder: Path, name: str) -> Path | None:
    if not folder.is_dir():
        raise Refusal("bad_tables", detail=f"{folder} is no folder. Give one that holds users and interactions tables.")
    files = folder.iterdir()
    found = [file for file in files if file.name.lower().partition(".")[0] == name or file.name == _PUBLISHED[name]]
    if len(found) > 1:
        raise Refusal("bad_tables", detail=f"{folder} has {len(found)} tables called {name}. Keep one of them.")
    return found[0] if found else None


def read_named_table(path: Path, needed: str) -> Table:
    """Return one of the tables, with our names for its columns. It must have the column `needed`."""
    if path.name.endswith(tuple(_PUBLISHED.values())):
        return Table(_movielens(path))
    table = read_table(path, Reading(), [needed, *_SPELLINGS[needed], "age", "rating", "label"], verbatim=True)
    ours = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
    table = Table(table.frame.rename(columns=lambda name: ours.get(name_key(name), name)))
    table.column(needed)
    return table


def _movielens(path: Path) -> pd.DataFrame:
    try:
        separator = "\t" if path.suffix == ".data" else "|"
        frame = pd.read_csv(path, sep=separator, header=None, dtype=str, encoding="latin-1")
        if path.suffix == ".data":
            return frame.set_axis(["user_id", "item_id", "rating", "timestamp"], axis=1)
        if path.suffix == ".user":
            return pd.DataFrame({"user_id": frame[0], "age": frame[1], "gender": frame[2], "location": frame[4].str[0]})
        names, flags = np.array(_FILM_GENRES.split(",")), frame.iloc[:, 5:].eq("1").to_numpy()
        genres = ["|".join(names[1:][row[1:]]) for row in flags]
        return pd.DataFrame({"item_id": frame[0], "title": frame[1], "year": frame[2].str[-4:], "genres": genres})
    except (ValueError, KeyError, IndexError) as error:
        raise FedlensError(f"{path} is not as MovieLens 100K publishes it: {error}") from None

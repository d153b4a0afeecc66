"""The catalogue of items, which is public: from a table, or generated for the demo."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.errors import FedlensError
from fedlens.reading import Table, find, label_key
from fedlens.reading.cells import flattened
from fedlens.reading.words import MISSING
from fedlens.recommender.folder import USUAL, Layout, read_named_table, table_file

MAX_ITEMS, MAX_GENRES = 50_000, 1000
TEXTS = ("title", "summary", "plot")
LISTS = ("genres", "keywords", "directors", "cast")
OWN_COLUMNS = ("item_id", "year", *TEXTS, *LISTS)
_YEAR_IN_TITLE = r"\(((?:18|19|20)\d\d)(?:[-–]\d*)?\)$"
_THEMES = {
    "Action": "chase explosion rescue",
    "Comedy": "prank wedding mix-up",
    "Crime": "heist detective alibi",
    "Documentary": "archive interview survey",
    "Drama": "family grief secret",
    "Fantasy": "dragon spell kingdom",
    "Horror": "ghost cellar curse",
    "Musical": "stage chorus dance",
    "Romance": "letter courtship reunion",
    "Science Fiction": "starship android colony",
    "War": "trench convoy siege",
    "Western": "ranch sheriff desert",
}


def read_catalogue(path: Path, layout: Layout = USUAL) -> pd.DataFrame:
    """Read a table, or the `items` table of a folder."""
    if not (file := table_file(path, "items", layout) if path.is_dir() else path):
        raise FedlensError(f"{path} has no items table.")
    return as_catalogue(read_named_table(file, "item_id", layout))


def as_catalogue(table: Table) -> pd.DataFrame:
    """`item_id`, `year`, the `TEXTS` and the `LISTS`. What the table lacks is empty. Its further columns follow."""
    if len(table) > MAX_ITEMS:
        raise FedlensError(f"The catalogue has {len(table):,} items, and the limit is {MAX_ITEMS:,}.")
    ids = _text(table, "item_id")
    if (wrong := ids.map(label_key).duplicated() | ids.eq("")).any():
        raise FedlensError(f"In the catalogue, the item_id '{ids[wrong].iloc[0]}' is empty or occurs twice.")
    # A series has a range of years, of which the first counts.
    items = pd.DataFrame({"item_id": ids, "year": _text(table, "year").str.extract(r"(\d{4})")[0].astype(float)})
    for name in TEXTS:
        items[name] = _text(table, name)
    items["year"] = items["year"].fillna(items["title"].str.extract(_YEAR_IN_TITLE)[0].astype(float))
    for name in LISTS:
        cells = _text(table, name).replace("(no genres listed)", "")
        separator = next((mark for mark in "|;" if cells.str.contains(mark, regex=False).any()), ",")
        items[name] = [[part.strip() for part in cell.split(separator) if part.strip()] for cell in cells]
    further = [name for name in table.names if not find(name, OWN_COLUMNS)]
    return pd.concat([items, *(_text(table, name).rename(name) for name in further)], axis=1)


def _text(table: Table, name: str) -> pd.Series:
    if name not in table:
        return pd.Series([""] * len(table))
    column = table.column(name).reset_index(drop=True).map(flattened)
    cells = column.astype("str").fillna("").str.strip()
    return cells.mask(cells.str.lower().isin(MISSING), "")


def genres_of(items: pd.DataFrame, known: list[str] | None = None) -> tuple[list[str], np.ndarray]:
    """Return the genres, by default those of `items`, and `(items, genres)` flags. Letter case does not count."""
    spellings = {label_key(name): name for name in known or sorted({name for row in items["genres"] for name in row})}
    if len(spellings) > MAX_GENRES:
        raise FedlensError(f"The catalogue has {len(spellings):,} genres, and the limit is {MAX_GENRES:,}.")
    flags = [[key in own for key in spellings] for own in (set(map(label_key, row)) for row in items["genres"])]
    return list(spellings.values()), np.array(flags, bool).reshape(len(items), len(spellings))


def generated_catalogue(count: int = 400) -> pd.DataFrame:
    rng, rows = np.random.default_rng(0), []
    for number in range(1, count + 1):
        genres = rng.choice(list(_THEMES), rng.choice([1, 2], p=[0.6, 0.4]), replace=False).tolist()
        words = rng.choice(" ".join(_THEMES[genre] for genre in genres).split(), 2, replace=False).tolist()
        rows.append(
            {
                "item_id": f"synthetic-{number}",
                "title": f"Synthetic film {number}",
                "year": str(rng.integers(1950, 2025)),
                "genres": "|".join(genres),
                "directors": f"Director {rng.integers(40)}",
                "cast": "|".join(f"Actor {actor}" for actor in rng.choice(150, 3, replace=False)),
                "keywords": "|".join(words),
                "summary": f"A story of {words[0]} and {words[1]}.",
            }
        )
    return as_catalogue(Table(pd.DataFrame(rows)))

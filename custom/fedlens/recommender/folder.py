"""A folder of recommendation data: tables of users, items and interactions, also as MovieLens and RecBole have them."""

from difflib import get_close_matches
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pandas as pd
from pydantic import Field

from fedlens.errors import FedlensError, Refusal, quoted, suggestion
from fedlens.reading import Reading, Table, find, name_key, read_table
from fedlens.reading.settings import CellSettings

Kind = Literal["users", "items", "interactions"]

_STEMS = {"users": ("users",), "items": ("items", "movies"), "interactions": ("interactions", "ratings")}
_MOVIELENS = {"users": "u.user", "items": "u.item", "interactions": "u.data"}
_RECBOLE = {"users": ".user", "items": ".item", "interactions": ".inter"}
_SPELLINGS = {
    "user_id": ("user id", "userid"),
    "item_id": ("item id", "itemid", "movie id", "movieid"),
    "gender": ("gender", "sex"),
    "title": ("title", "movie title"),
    "year": ("year", "release year"),
    "genres": ("genres", "genre"),
    "directors": ("directors", "director"),
    "cast": ("cast", "casts", "actors"),
}
_OTHERS = ("rating", "label", "age", "location", "summary", "plot", "keywords")
_FILM_GENRES = (
    "unknown,Action,Adventure,Animation,Children's,Comedy,Crime,Documentary,Drama,Fantasy,Film-Noir,Horror,Musical,"
    "Mystery,Romance,Sci-Fi,Thriller,War,Western"
)
_DAT_COLUMNS = {
    "ratings": ["user_id", "item_id", "rating", "timestamp"],
    "users": ["user_id", "gender", "age", "occupation", "zip_code"],
    "movies": ["item_id", "title", "genres"],
}


class Layout(CellSettings):
    """Which files and columns hold what, and how they are read."""

    files: dict[str, str] = Field({}, description="The file of `users`, `items` or `interactions`, if named otherwise.")
    columns: dict[str, str] = Field({}, description="Your column for one of ours, such as columns.item_id=placeID.")

    def model_post_init(self, _context: object) -> None:
        for setting, known in (("files", list(_STEMS)), ("columns", [*_SPELLINGS, *_OTHERS])):
            if unknown := getattr(self, setting).keys() - set(known):
                raise ValueError(f"data.{setting} takes {quoted(known)}, and not '{min(unknown)}'")

    @property
    def reading(self) -> Reading:
        return Reading(**self.model_dump(include=set(Reading.model_fields)))


USUAL = Layout()
DROPPED = "is left out by data.drop"


def table_file(folder: Path, kind: Kind, layout: Layout = USUAL) -> Path | None:
    """Our own name comes before another's, and `data.files` before both.

    Sites may name their files differently, so a usual name can stand in for one in `data.files`, unless that one looks
    like a misspelling of another file's.
    """
    if not folder.is_dir():
        raise Refusal("bad_tables", detail=f"{folder} is no folder. Give one that holds a table of interactions.")
    files = sorted(file for file in folder.iterdir() if not file.name.startswith((".", "~$")))
    wanted = layout.files.get(kind)
    named = _called(files, wanted)
    found = named or _usual(files, kind)
    if len(found) > 1:
        names = quoted(file.name for file in found)
        raise Refusal("bad_tables", detail=f"{folder} has {names} for {kind}. Choose one with data.files.{kind}.")
    if wanted and not named:
        meant = _nearly_called(wanted, files, layout)
        if meant or not found:
            hint = f" Did you mean '{meant}'?" if meant else suggestion(wanted, [file.name for file in files])
            raise Refusal("bad_tables", detail=f"{folder} has no file {wanted}, which data.files.{kind} names.{hint}")
    return found[0] if found else None


def _called(files: list[Path], name: str | None) -> list[Path]:
    return [file for file in files if name in (file.name, file.stem)]


def _nearly_called(name: str, files: list[Path], layout: Layout) -> str | None:
    """Return the file that has nearly this name and is none of the tables."""
    tables = {file for kind in get_args(Kind) for file in _called(files, layout.files.get(kind)) or _usual(files, kind)}
    others = {file.stem: file.name for file in files if file not in tables}
    nearest = get_close_matches(Path(name).stem, others, n=1, cutoff=0.8)
    return others[nearest[0]] if nearest else None


def _usual(files: list[Path], kind: Kind) -> list[Path]:
    choices = [[file for file in files if file.name.lower().partition(".")[0] == stem] for stem in _STEMS[kind]]
    choices.append([file for file in files if file.name == _MOVIELENS[kind] or file.suffix == _RECBOLE[kind]])
    return next(filter(None, choices), [])


def read_named_table(path: Path, needed: str, layout: Layout = USUAL) -> Table:
    """Return one of the tables, with our names for its columns. It must have the column `needed`."""
    if path.name.endswith(tuple(_MOVIELENS.values())):
        frame = _movielens(path)
    elif path.suffix in _RECBOLE.values():
        frame = _recbole(path)
    elif path.suffix == ".dat" and (stem := path.stem.rpartition(".")[2]) in _DAT_COLUMNS:
        frame = _with_places(_double_colons(path, _DAT_COLUMNS[stem]))
    else:
        frame = _plain_table(path, needed, layout)
    require(table := with_our_names(frame, layout), needed, path.name)
    return table


def _plain_table(path: Path, needed: str, layout: Layout) -> pd.DataFrame:
    """Identifiers and texts stay as they are written. Further columns of users or items may be numbers in any form."""
    expected = [needed, *_SPELLINGS[needed], "age", "rating", "label"]
    expected += [layout.columns[name] for name in expected if name in layout.columns]
    frame = read_table(path, layout.reading, expected, verbatim=True).frame
    ours = _our_names(list(frame.columns), layout)
    further = [name for name in frame.columns if name not in ours and not find(name, _OTHERS)]
    if further and not {"user_id", "item_id"} <= set(ours.values()):
        as_text = dict.fromkeys(frame.columns.difference(further), "categorical")
        reading = layout.reading.model_copy(update={"types": layout.types | as_text})
        frame[further] = read_table(path, reading, expected).frame[further]
    return frame


def _our_names(names: list[str], layout: Layout) -> dict[str, str]:
    chosen = {found: ours for ours, theirs in layout.columns.items() if (found := find(theirs, names))}
    for ours, spellings in _SPELLINGS.items():
        usual = [name for spelling in spellings for name in names if name_key(name) == spelling and name not in chosen]
        if usual and ours not in chosen.values():
            chosen[usual[0]] = ours
    return chosen


def with_our_names(frame: pd.DataFrame, layout: Layout) -> Table:
    """A column of `data.drop` is emptied, so that its name can still be checked."""
    chosen = _our_names(names := list(frame.columns), layout)
    displaced = [name for name in names if name not in chosen and find(name, list(chosen.values()))]
    dropped = [name for name in names if find(name, layout.drop) or find(chosen.get(name, name), layout.drop)]
    frame = frame.assign(**dict.fromkeys(dropped, "")).drop(columns=displaced)
    return Table(frame.rename(columns=chosen), layout.reading)


def require(table: Table, name: str, where: str) -> None:
    if name not in table:
        raise FedlensError(f"There is no column '{name}' in {where}. Name yours with data.columns.{name}.")


def _with_places(users: pd.DataFrame) -> pd.DataFrame:
    """A zip code's first character is the location, and a numbered occupation is no quantity."""
    if "zip_code" in users:
        users = users.assign(location=users["zip_code"].str[0]).drop(columns="zip_code")
    if "occupation" in users:
        users["occupation"] = users["occupation"].str.replace(r"^(\d+)$", r"number \1", regex=True)
    return users


def _double_colons(path: Path, names: list[str]) -> pd.DataFrame:
    """MovieLens 1M is in Latin-1, and 10M, which has tags beside it, in UTF-8."""
    lines = path.read_text("utf-8" if path.with_name("tags.dat").exists() else "latin-1").split("\n")
    frame = pd.Series([line for line in lines if line], dtype="str").str.split("::", expand=True)
    if frame.shape[1] != len(names):
        raise FedlensError(f"{path} is not as MovieLens publishes it, with {len(names)} fields between ::.")
    return frame.set_axis(names, axis=1)


def _recbole(path: Path) -> pd.DataFrame:
    """Its header has name:type, and the entries of a list have spaces between them."""
    frame = read_table(path, Reading(), verbatim=True).frame
    columns = {}
    for header in frame.columns:
        name, _, kind = header.partition(":")
        is_list = kind == "token_seq" and not any(word in name for word in ("title", "name", "summary", "plot"))
        name = "genres" if is_list and name in ("class", "categories") else name
        columns[name] = frame[header].astype("str")
        if is_list:
            columns[name] = columns[name].str.replace("(no genres listed)", "").str.replace(" ", "|")
    return _with_places(pd.DataFrame(columns))


def _movielens(path: Path) -> pd.DataFrame:
    try:
        separator = "\t" if path.suffix == ".data" else "|"
        frame = pd.read_csv(path, sep=separator, header=None, dtype=str, encoding="latin-1")
        if path.suffix == ".data":
            return frame.set_axis(_DAT_COLUMNS["ratings"], axis=1)
        if path.suffix == ".user":
            return _with_places(frame.set_axis(["user_id", "age", "gender", "occupation", "zip_code"], axis=1))
        names, flags = np.array(_FILM_GENRES.split(",")), frame.iloc[:, 5:].eq("1").to_numpy()
        genres = ["|".join(names[1:][row[1:]]) for row in flags]
        return pd.DataFrame({"item_id": frame[0], "title": frame[1], "year": frame[2].str[-4:], "genres": genres})
    except (ValueError, KeyError, IndexError) as error:
        raise FedlensError(f"{path} is not as MovieLens 100K publishes it: {error}") from None

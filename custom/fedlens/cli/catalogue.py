"""`fedlens catalogue` and `fedlens generate`: the recommender's public items, and synthetic users over them."""

import os
from pathlib import Path

from fedlens.errors import FedlensError, quoted
from fedlens.files import cache_folder, write_file, write_folder
from fedlens.reading import Table
from fedlens.recommender.catalogue import as_catalogue, genres_of, read_catalogue
from fedlens.recommender.generator import CLASSES, generate_users
from fedlens.recommender.item_vectors import FIELDS, embed
from fedlens.recommender.omdb import Omdb
from fedlens.recommender.text_models import SENTENCE_MODEL
from fedlens.results.folder import to_json
from fedlens.results.table_files import write_table


def _key() -> str:
    if not (key := os.environ.get("OMDB_API_KEY")):
        raise FedlensError("Set the environment variable OMDB_API_KEY to your key.")
    return key


def fetch_catalogue(wanted: Path, out: Path, limit: int) -> None:
    _check_new(out)
    names = list(dict.fromkeys(filter(None, map(str.strip, wanted.read_text("utf-8-sig", "replace").splitlines()))))
    table, absent, failed = Omdb(_key, cache_folder() / "omdb", limit).catalogue(names)
    as_catalogue(Table(table))
    write_table(table, out)
    print(f"Wrote {len(table):,} items to {out}.")
    if absent:
        print(f"OMDb does not have {quoted(absent)}.")
    if failed:
        print(f"OMDb failed on {quoted(failed)}. Another run asks for those again.")


def prepare_catalogue(source: Path, out: Path, sentence_model: str | None, fasttext: Path | None) -> None:
    _check_new(out)
    if out.suffix != ".safetensors":
        raise FedlensError("End --out in .safetensors, by which a job tells a prepared catalogue from a table.")
    items = embed(read_catalogue(source), sentence_model or SENTENCE_MODEL, fasttext)
    write_file(out, items.to_bytes())
    print(f"Wrote {len(items):,} vectors of {items.vectors.shape[1]} numbers to {out}.")
    if lacking := [name for name in FIELDS if name not in items.groups]:
        print(f"It has no {quoted(lacking)}.")
    for name, reason in items.about.set_aside.items():
        print(f"Column '{name}' is set aside: it {reason}.")


def generate_folder(source: Path, out: Path, users: int, negatives: float, seed: int) -> None:
    _check_new(out)
    items = read_catalogue(source)
    generated = generate_users(list(items["item_id"]), *genres_of(items), users, negatives, seed)
    classes = [
        dict(zip(("gender", "location", "youngest", "oldest", "genres"), (*kind, genres), strict=True))
        for kind, genres in zip(CLASSES, generated.preferred, strict=True)
    ]
    tables = {"users": generated.users, "interactions": generated.interactions}
    files = {f"{name}.csv": table.to_csv(index=False).encode() for name, table in tables.items()}
    write_folder(out, files | {"items.parquet": items.to_parquet(index=False), "classes.json": to_json(classes)})
    print(f"Wrote {users:,} synthetic users and {len(generated.interactions):,} interactions to {out}.")


def _check_new(out: Path) -> None:
    if out.exists():
        raise FedlensError(f"{out} exists. Choose another --out.")

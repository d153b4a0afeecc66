"""Item vectors as in the paper's Table 1: 384 + 384 + 64 + 32 + 64 + 1 + G wide, less what a catalogue lacks."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
from pydantic import Field

from fedlens.arrays import Array, fingerprint
from fedlens.config import Section
from fedlens.data.features import Feature
from fedlens.errors import FedlensError
from fedlens.reading import Table, label_key
from fedlens.reading.cells import key
from fedlens.recommender.catalogue import OWN_COLUMNS, genres_of
from fedlens.recommender.folder import USUAL, Layout
from fedlens.recommender.further import encode_further, item_features
from fedlens.recommender.text_models import SENTENCE_MODEL, sentence_vectors, word_vectors

FIELDS = ("title", "summary", "keywords", "directors", "cast", "year", "genres")
_WORD_WIDTHS = {"keywords": 64, "directors": 32, "cast": 64}
_KEYWORDS = 8


class Description(Section):
    ids: tuple[str, ...]
    titles: tuple[str, ...]
    widths: dict[str, int]  # of the fields that the catalogue has, in order
    genres: tuple[str, ...]
    years: tuple[float, float]
    sentence_model: str
    further: tuple[Feature, ...] = ()
    set_aside: dict[str, str] = Field({})  # the reason, by further column


@dataclass(frozen=True)
class Items:
    """Text vectors have length 1 and are then centred, so that zero stands for an average or a missing field."""

    about: Description
    vectors: Array  # float32 (items, width)
    centre: Array  # (width,)

    def __len__(self) -> int:
        return len(self.vectors)

    @cached_property
    def groups(self) -> dict[str, slice]:
        edges = pairwise(np.cumsum([0, *self.about.widths.values()]).tolist())
        return {name: slice(*ends) for name, ends in zip(self.about.widths, edges, strict=True)}

    @cached_property
    def digest(self) -> str:
        return fingerprint(self.about.model_dump(exclude_defaults=True), self.vectors)

    @property
    def genre_flags(self) -> Array:
        return self.vectors[:, self.groups.get("genres", slice(0))] > 0

    def genres(self, item: int) -> list[str]:
        flags = self.vectors[item, self.groups.get("genres", slice(0))]
        return [name for name, has in zip(self.about.genres, flags, strict=True) if has]

    def name(self, item: int) -> str:
        return self.about.titles[item] or f"Item {self.about.ids[item]}"

    def positions(self, ids: Sequence[object]) -> Array:
        """Return each identifier's position, or -1 if it is not in the catalogue."""
        return np.array([self._positions.get(label_key(item), -1) for item in ids], int)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {label_key(item): position for position, item in enumerate(self.about.ids)}

    def with_new(self, items: pd.DataFrame) -> "Items":
        """Return these items and then `items`. The fastText model is not kept, so the new ones lack its fields."""
        if (known := self.positions(list(items["item_id"])) >= 0).any():
            raise FedlensError(f"Item '{items['item_id'][known].iloc[0]}' is in the catalogue already.")
        blocks = _blocks(items, self.about.sentence_model, self.about.years, list(self.about.genres))
        blocks |= _further_blocks(Table(items), [one for one in self.about.further if one.name in Table(items)])
        new = np.full((len(items), len(self.centre)), np.nan, np.float32)
        for name in blocks.keys() & self.groups.keys():
            new[:, self.groups[name]] = blocks[name]
        names = {"ids": (*self.about.ids, *items["item_id"]), "titles": (*self.about.titles, *items["title"])}
        vectors = np.vstack([self.vectors, np.nan_to_num(new - self.centre)])
        return Items(self.about.model_copy(update=names), vectors, self.centre)

    def to_bytes(self) -> bytes:
        about = np.frombuffer(self.about.model_dump_json().encode(), np.uint8)
        return safetensors.numpy.save({"vectors": self.vectors, "centre": self.centre, "about": about})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Items":
        try:
            arrays = safetensors.numpy.load(content)
            return cls(Description(**json.loads(arrays["about"].tobytes())), arrays["vectors"], arrays["centre"])
        except (safetensors.SafetensorError, KeyError, ValueError):
            raise FedlensError("That is not a catalogue that `fedlens catalogue` prepared.") from None


def embed(
    items: pd.DataFrame, sentence_model: str = SENTENCE_MODEL, fasttext: Path | None = None, layout: Layout = USUAL
) -> Items:
    known = items["year"].dropna()
    years = (known.min(), known.max()) if len(known) else (0.0, 0.0)
    genres = genres_of(items)[0]
    blocks = _blocks(items, sentence_model, years, genres) | _word_blocks(items, fasttext)
    table = Table(items.drop(columns=list(OWN_COLUMNS)), layout.reading)
    further, set_aside = item_features(table)
    if not (blocks := _further_blocks(table, further) | {name: blocks[name] for name in FIELDS if name in blocks}):
        raise FedlensError(
            f"The catalogue has none of the columns {', '.join(FIELDS)}, and no other that describes items."
        )
    vectors = np.hstack(list(blocks.values())).astype(np.float32)
    centre = np.nanmean(vectors, axis=0)
    centre[len(centre) - len(genres) :] = 0  # so that only the genres that an item has get an attribution
    widths = {name: block.shape[1] for name, block in blocks.items()}
    names = {"ids": tuple(items["item_id"]), "titles": tuple(items["title"]), "genres": tuple(genres)}
    about = Description(
        **names, widths=widths, years=years, sentence_model=sentence_model, further=tuple(further), set_aside=set_aside
    )
    return Items(about, np.nan_to_num(vectors - centre), centre)


def _blocks(items: pd.DataFrame, model: str, years: tuple[float, float], genres: list[str]) -> dict[str, Array]:
    """Return vectors by field, NaN where an item lacks it. The paper's titles describe, so ours get a line of plot."""
    opening = items["plot"].map(lambda plot: re.split(r"(?<=[.!?])\s", plot)[0])
    texts = {
        "title": (items["title"] + ". " + opening).str.strip(". "),
        "summary": items["summary"].mask(items["summary"].eq(""), items["plot"]),
    }
    blocks = {
        name: _unit_length(sentence_vectors(list(cells), model), cells.ne("").to_numpy())
        for name, cells in texts.items()
        if cells.ne("").any()
    }
    if items["year"].notna().any():
        blocks["year"] = ((items["year"].to_numpy() - years[0]) / (years[1] - years[0] or 1))[:, None]
    return blocks | ({"genres": genres_of(items, genres)[1]} if genres else {})


def _further_blocks(table: Table, further: Sequence[Feature]) -> dict[str, Array]:
    return dict(zip((one.name for one in further), encode_further(further, table), strict=True))


def _unit_length(vectors: Array, present: Array) -> Array:
    return np.where(present[:, None], vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12), np.nan)


def _word_blocks(items: pd.DataFrame, pretrained: Path | None) -> dict[str, Array]:
    lists: Mapping[str, list[list[str]]] = {name: list(items[name]) for name in _WORD_WIDTHS}
    if not any(lists["keywords"]):
        lists = {**lists, "keywords": derived_keywords(list(items["plot"] + " " + items["summary"]))}
    # Trained on the catalogue, a name is one word. A pretrained model knows only its parts.
    split = str.split if pretrained else lambda entry: [key(entry).replace(" ", "_")]
    tokens = {
        name: [[word for entry in row for word in split(entry)] for row in lists[name]]
        for name in lists
        if any(lists[name])
    }
    if not tokens:
        return {}
    words = pd.Index(sorted({word for rows in tokens.values() for row in rows for word in row}))
    corpus = [" ".join(word for row in rows for word in row) for rows in zip(*tokens.values(), strict=True)]
    vectors = word_vectors(list(words), corpus, pretrained)
    vectors -= vectors.mean(axis=0)  # from a small corpus they all point nearly the same way
    blocks = {}
    for name, rows in tokens.items():
        sums = [vectors[words.get_indexer(pd.Index(row)), : _WORD_WIDTHS[name]].sum(axis=0) for row in rows]
        blocks[name] = _unit_length(np.stack(sums), np.array(list(map(bool, rows))))
    return blocks


def derived_keywords(plots: Sequence[str]) -> list[list[str]]:
    """Return each plot's most telling words, by tf-idf."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    counter = TfidfVectorizer(stop_words="english", token_pattern=r"[^\W\d_]{3,}")
    if not any(map(counter.build_analyzer(), plots)):
        return [[] for _ in plots]
    weights, words = counter.fit_transform(plots), counter.get_feature_names_out()
    return [words[row.indices[np.argsort(-row.data, kind="stable")[:_KEYWORDS]]].tolist() for row in weights]

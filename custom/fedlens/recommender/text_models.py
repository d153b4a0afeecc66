"""The two text models: a sentence transformer behind a cache, and fastText."""

import hashlib
import io
import json
import math
import sqlite3
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from fedlens.arrays import Array
from fedlens.errors import FedlensError
from fedlens.files import cache_folder

SENTENCE_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_BATCH = 512


def _require(module: str) -> None:
    if find_spec(module) is None:
        raise FedlensError(f"Item vectors need the package {module}. Install fedlens with its `text` extra.")


@cache
def _sentence_model(name: str) -> Any:
    _require("sentence_transformers")
    from sentence_transformers import SentenceTransformer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    try:
        return SentenceTransformer(name)
    except Exception as error:
        raise FedlensError(
            f"Cannot load the sentence model {name}: {str(error).partition(chr(10))[0]} Where it can be had, prepare "
            "the catalogue with `fedlens catalogue`, and give that file with --public."
        ) from None


def _of_whole_texts(model: Any, texts: Sequence[str]) -> Array:
    """The model would cut a text at its window. So a long one is read in equal pieces, whose vectors are averaged."""
    window = model.max_seq_length - 4  # room for its own marks, and for a word that is cut in two
    tokens = model.tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    pieces, counts = [], []
    for text, offsets in zip(texts, tokens["offset_mapping"], strict=True):
        counts.append(count := max(math.ceil(len(offsets) / window), 1))
        starts = [0, *(offsets[len(offsets) * number // count][0] for number in range(1, count)), len(text)]
        pieces += [text[start:end] for start, end in pairwise(starts)]
    vectors = model.encode(pieces, show_progress_bar=False)
    return np.asarray(np.add.reduceat(vectors, np.cumsum(counts) - counts) / np.array(counts)[:, None])


def sentence_vectors(texts: Sequence[str], model: str) -> Array:
    """Each text's vector is computed once on a machine, and kept in an SQLite file."""
    keys = {text: hashlib.sha256(f"{model}\nwhole\n{text}".encode()).digest() for text in texts}
    with closing(sqlite3.connect(cache_folder() / "embeddings.sqlite", timeout=60)) as store:
        store.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")

        def stored(text: str) -> Any:
            return store.execute("SELECT vector FROM vectors WHERE key = ?", [keys[text]]).fetchone()

        new = sorted((text for text in keys if not stored(text)), key=len)
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            vectors = _of_whole_texts(_sentence_model(model), batch).astype("<f4")
            with store:
                pairs = [(keys[text], vector.tobytes()) for text, vector in zip(batch, vectors, strict=True)]
                store.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", pairs)
        return np.stack([np.frombuffer(stored(text)[0], "<f4") for text in texts])


def word_vectors(words: Sequence[str], corpus: Sequence[str], pretrained: Path | None) -> Array:
    """Return fastText's vectors of `words`, from the `pretrained` file or else trained on the lines of `corpus`."""
    _require("fasttext")
    request = {"words": list(words), "corpus": list(corpus), "pretrained": pretrained and str(pretrained)}
    command = [sys.executable, "-m", "fedlens.recommender.fasttext_process"]
    done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        attempt = f"load {pretrained}" if pretrained else "train on the catalogue"
        raise FedlensError(f"fastText cannot {attempt}: {cause}")
    vectors: Array = np.load(io.BytesIO(done.stdout))
    return vectors

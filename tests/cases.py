"""One small federation for every job, with a secret planted at its first site, and the search for that secret."""

import io
import json
import zipfile
from functools import cached_property

import lightgbm
import numpy as np
import pandas as pd
import torch
from PIL import Image

import helpers
from fedlens.federation.site import DemoShare
from fedlens.methods import METHODS
from fedlens.recommender.catalogue import generated_catalogue, genres_of
from fedlens.recommender.generator import generate_users
from fedlens.recommender.item_vectors import embed
from fedlens.simulation.demo import demo_images

JOBS = list(METHODS)
PROVISIONED = ["fedshap_fcm", "fedxai_dp", "validate_model"]  # the others run in NVFLARE's simulator
WITH_ROUNDS = [job for job in JOBS if job not in ("fedshap_linear", "validate_model")]
IDENTIFIER, RARE, EXTREME, STRAY = "Zq7-unique-4471", "Xylotomy", 987654.321, "Wv3-stray-text"
SITES = ["site-1", "site-2", "site-3"]
SETTINGS = {
    "fedshap_fcm": ["data.target=outcome", *helpers.QUICK],
    "fedshap_linear": ["data.target=outcome", *helpers.QUICK[2:]],
    "fedshap_trees": ["data.target=outcome", "training.rounds=4", "trees.depth=3", *helpers.QUICK[2:]],
    "validate_model": ["data.target=outcome", "data.positive=ill", *helpers.QUICK[2:]],
    "fedxai_dp": ["data.target=outcome", "privacy.epsilon=8", *helpers.QUICK],
    "fraud_fedavg": [
        "data.target=outcome",
        "training.steps=5",
        "resampling.ratios=0,1",
        "lime.samples=300",
        *helpers.NO_AUDIT,
    ],
    "fedshap_gan": [
        *("training.rounds=4", "gan.rounds=3", "gan.steps=2", "explain.samples=64"),
        *("background.size=100", "background.probes=2", "background.audit_samples=64"),
    ],
    "ears_xtsk": ["training.rounds=4", "towers.width=16"],
}


def fitting_stage(job):
    return {"fedshap_linear": "regression", "validate_model": "patterns"}.get(job, "training")


def lightgbm_file(path):
    """A model of `helpers.patients` that was trained elsewhere."""
    rows = helpers.patients(800, 99).astype({"ward": "category", "smoker": "category"})
    known = lightgbm.Dataset(rows.drop(columns=["patient_id", "outcome"]), rows["outcome"] == "ill")
    lightgbm.train({"objective": "binary", "num_leaves": 6, "verbose": -1, "num_threads": 1}, known, 30).save_model(
        path
    )
    return path


BACKBONES = {
    "dinov2": dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=8, image_size=48),
    "vit": dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=8, image_size=48),
    "resnet": dict(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic"),
    "convnext": dict(hidden_sizes=[16, 32], depths=[1, 1], num_stages=2),
}


def tiny_backbone(folder, kind):
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **BACKBONES[kind])).eval()
    model.save_pretrained(folder / kind)
    (folder / kind / "preprocessor_config.json").write_text(json.dumps({"size": 48, "image_mean": [0.1, 0.2, 0.3]}))
    return folder / kind, model


def planted_image():
    return np.random.default_rng(4471).integers(256, size=(8, 8), dtype=np.uint8)


def plain_catalogue(count=120):
    """Genres and years alone, which need no text model."""
    items = generated_catalogue(count)
    return items.assign(title="", summary="", **{name: [[]] * count for name in ("keywords", "directors", "cast")})


class Case:
    def __init__(self, job, folder):
        self.job, self.folder, self.settings = job, folder, SETTINGS[job]
        self.inputs = {"model": lightgbm_file(folder / "model.txt")} if job == "validate_model" else {}
        write = {"fedshap_gan": self._images, "ears_xtsk": self._users}.get(job, self._table)
        self.files = [write(folder / name, number, False) for number, name in enumerate(SITES)]
        self.broken = write(folder / "broken", 0, True)

    @property
    def repeatable(self):
        return self.job != "fedxai_dp"

    @cached_property
    def result(self):
        return helpers.run(
            self.folder / "in-process", self.files, *self.settings, job=self.job, draw=True, **self.inputs
        )

    @property
    def flags(self):
        return [
            *helpers.as_flags(self.settings),
            *(word for name, path in self.inputs.items() for word in (f"--{name}", path)),
        ]

    def site_flags(self, broken=False):
        files = [self.broken, *self.files[1:]] if broken else self.files
        return [word for name, path in zip(SITES, files, strict=True) for word in ("--site", f"{name}={path}")]

    def _table(self, path, number, broken):
        rows = helpers.patients(500, number)
        if number == 0:
            rows.loc[7, ["patient_id", "ward", "pulse"]] = IDENTIFIER, RARE, EXTREME
        text = rows.to_csv(index=False)
        path.with_suffix(".csv").write_text(text + f"{STRAY},{IDENTIFIER},{EXTREME}\n" * broken)
        return path.with_suffix(".csv")

    def _images(self, path, number, broken):
        x, y = (part[:150] for part in demo_images(DemoShare(number, 3)))
        files = {f"{label}/{index}.png": image for index, (image, label) in enumerate(zip(x, y, strict=True))}
        if number == 0:
            files |= {f"3/{IDENTIFIER}.png": planted_image(), f"{RARE}/{EXTREME}.png": x[0][::-1]}
        for name, image in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path / name)
        if broken:
            (path / "3" / f"{STRAY}.png").write_text(STRAY)
        return path

    def _users(self, path, number, broken):
        items = plain_catalogue()
        self.inputs = {"public": self.folder / "catalogue.safetensors"}
        self.inputs["public"].write_bytes(embed(items).to_bytes())
        users, interactions = generate_users(list(items["item_id"]), *genres_of(items), 240).share(number, 3)
        if number == 0:
            planted = {"user_id": IDENTIFIER, "gender": "F", "age": STRAY if broken else EXTREME, "location": RARE}
            users = pd.concat([users, pd.DataFrame([planted])])
            own = pd.DataFrame({"user_id": IDENTIFIER, "item_id": [*items["item_id"][:6], RARE], "label": 1})
            interactions = pd.concat([interactions, own])
        path.mkdir()
        users.to_csv(path / "users.csv", index=False)
        interactions.to_csv(path / "interactions.csv", index=False)
        return path


def secrets_in(content):
    """The planted secrets that `content` holds, as text or as a number of either precision and byte order."""
    if content.startswith(b"PK") and zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return [found for name in archive.namelist() for found in secrets_in(archive.read(name))]
    texts = [IDENTIFIER, RARE, STRAY, "987654.3", "987,654"]
    found = [text for text in texts if text.lower().encode() in content.lower()]
    numbers = [np.array(EXTREME, kind).tobytes() for kind in ("<f8", ">f8")]
    return found + ["a number" for number in [*numbers, planted_image().tobytes()] if number in content]


def secrets_under(*folders):
    files = [
        path for folder in folders for path in ([folder] if folder.is_file() else folder.rglob("*")) if path.is_file()
    ]
    assert files
    return {str(path): found for path in files if (found := secrets_in(path.read_bytes()))}

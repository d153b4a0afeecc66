"""A pretrained backbone: fetched by the server, carried as plain data, and built anywhere without a network."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.arrays import fingerprint
from fedlens.errors import FedlensError, Refusal, quoted
from fedlens.files import Files

CARD, WEIGHTS = "backbone.json", "backbone.safetensors"
KINDS = ("dinov2", "dinov2_with_registers", "vit", "resnet", "convnext", "convnextv2")
"""The architectures that a site builds. No other code can be named."""

_MAX_BYTES = 900 << 20  # which fit into one message
_USUAL_SIDE, _IMAGENET = 224, ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_LEAST_SHARE = 5 / 8  # of its own side: smaller images are enlarged to that, since its features need the room
_POSITIONS = "embeddings.position_embeddings"
_TIMM_DEPTHS = {
    "resnet18": [2, 2, 2, 2],
    "resnet34": [3, 4, 6, 3],
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
}
_TIMM_NAMES = [
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers"),
    (r"\.conv(\d)", lambda match: f".layer.{int(match[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda match: f".layer.{int(match[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]


@dataclass(frozen=True)
class Backbone:
    name: str
    config: dict[str, Any]  # of transformers
    side: int  # of the square that it is given
    mean: list[float]
    deviation: list[float]
    weights: dict[str, Tensor]

    def files(self) -> Files:
        card = {name: value for name, value in vars(self).items() if name != "weights"}
        return {CARD: json.dumps(card, indent=2).encode(), WEIGHTS: safetensors.torch.save(self.weights)}

    @classmethod
    def read(cls, files: Files) -> "Backbone":
        return cls(**json.loads(files[CARD]), weights=safetensors.torch.load(files[WEIGHTS]))

    def for_images(self, side: int, *, enlarge: bool) -> "Backbone":
        """Return it for images of about that side, with a transformer's positions on the new grid of patches.

        They are averaged down, since the library's own sampling skips some, which costs accuracy at some sizes.
        """
        patch = self.config["patch_size"] if _POSITIONS in self.weights else 1
        wanted = max(side, _LEAST_SHARE * self.side) if enlarge else max(side, 32)
        grid = max(round(wanted / patch), 1)
        if _POSITIONS not in self.weights:
            return replace(self, side=grid)
        first, rest = self.weights[_POSITIONS][:, :1], self.weights[_POSITIONS][0, 1:].T
        rest = rest.unflatten(1, (round(rest.shape[1] ** 0.5), -1))
        rest = functional.interpolate(rest[None], grid, mode="bicubic", antialias=True).flatten(2).mT
        weights = self.weights | {_POSITIONS: torch.cat([first, rest], dim=1)}
        return replace(self, side=grid * patch, config=self.config | {"image_size": grid * patch}, weights=weights)


class Features(nn.Module):
    """From images in [0, 1], of any size, to vectors of length 1."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        with torch.device("meta"):
            self.body = _architecture(backbone.config)
        self.body.load_state_dict({name: one.clone() for name, one in backbone.weights.items()}, assign=True)
        self.side, self.mean, self.deviation = (
            backbone.side,
            *(nn.Buffer(torch.tensor(values).view(-1, 1, 1)) for values in (backbone.mean, backbone.deviation)),
        )
        self.digest = fingerprint(backbone.side, [float(one.double().sum()) for one in backbone.weights.values()])
        self.values_in_use = 3 * self.side**2 // 2  # by which batches are sized
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (self.side, self.side):
            images = functional.interpolate(images, self.side, mode="bicubic")
        hidden = self.body((images - self.mean) / self.deviation).last_hidden_state
        # A transformer gives its class token beside the mean of its patches.
        pooled = hidden.mean((2, 3)) if hidden.ndim == 4 else torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], dim=1)
        return functional.normalize(pooled)

    def blocks(self) -> list[nn.Module]:
        """Return its transformer layers or residual blocks, in order."""
        stacks = [
            layer
            for name, layer in self.body.named_modules()
            if re.fullmatch(r"(encoder\.)?(stages\.\d+\.)?layers?", name)
        ]
        return [block for stack in stacks for block in stack.children()]


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise Refusal("no_extra", "backbone", "A backbone needs a library: pip install 'fedlens[backbone]'") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _architecture(config: dict[str, Any]) -> nn.Module:
    options = {"add_pooling_layer": False} if config.get("model_type") == "vit" else {}
    body: nn.Module = _transformers().AutoModel.from_config(_architecture_config(config), **options)
    return body


def _architecture_config(config: dict[str, Any]) -> Any:
    """Only the sizes that this kind of network has are passed on. Other keys can make the library fetch code."""
    if (kind := config.get("model_type")) not in KINDS:
        raise Refusal("network", detail=f"The backbone is a '{kind}', and must be one of {quoted(KINDS)}.")
    library = _transformers()
    known = library.AutoConfig.for_model(kind).to_dict().keys() - library.PretrainedConfig().to_dict().keys()
    sizes = {
        name: value for name, value in config.items() if name in known and not name.startswith(("_", "out_", "stage_"))
    }
    return library.AutoConfig.for_model(kind, **sizes)


def fetch_backbone(name: str) -> Backbone:
    """`name` is a folder, or else a model's name at Hugging Face. Only its JSON and safetensors files are read."""
    library = _transformers()
    try:
        config = json.loads(_file(name, "config.json").read_bytes())
        if config.get("architecture") in _TIMM_DEPTHS:
            return _from_timm(name, config)
        if (kind := config.get("model_type") or config.get("architecture")) not in KINDS:
            raise ValueError(f"it is a '{kind}', and must be one of {quoted([*KINDS, *_TIMM_DEPTHS])}")
        if _file(name, "model.safetensors").stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        # The library renames the stored weights for its present layers.
        body, report = library.AutoModel.from_pretrained(
            name,
            config=(own := _architecture_config(config)),
            use_safetensors=True,
            output_loading_info=True,
            dtype=torch.float32,
        )
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise ValueError(f"its weights lack {missing[0]}")
        side, mean, deviation = _preparation(name, own.to_dict())
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise FedlensError(
            f"Cannot load the backbone '{name}': {reason}. Give a model's name at Hugging Face, or its folder on the "
            "server, with config.json and model.safetensors."
        ) from None
    weights = {key: value.contiguous() for key, value in body.state_dict().items() if not key.startswith("pooler.")}
    return Backbone(_shown(name), own.to_dict(), side, mean, deviation, weights)


def _shown(name: str) -> str:
    return Path(name).resolve().name if Path(name).is_dir() else name


def _file(name: str, file: str) -> Path:
    from transformers.utils.hub import cached_file

    if not (found := cached_file(name, file)):
        raise OSError(f"it has no {file}")
    return Path(found)


def _preparation(name: str, config: dict[str, Any]) -> tuple[int, list[float], list[float]]:
    """Return the side, the mean and the deviation with which it was trained; ImageNet's where it does not say."""
    try:
        stated = json.loads(_file(name, "preprocessor_config.json").read_bytes())
    except OSError:
        stated = {}
    size = stated.get("crop_size") or stated.get("size") or min(config.get("image_size") or _USUAL_SIDE, _USUAL_SIDE)
    side = max(filter(None, size.values())) if isinstance(size, dict) else size
    return side, stated.get("image_mean", _IMAGENET[0]), stated.get("image_std", _IMAGENET[1])


def _from_timm(name: str, stated: dict[str, Any]) -> Backbone:
    """timm's plain ResNets are those of transformers, under other names."""
    basic, usual, weights = stated["num_features"] == 512, stated["pretrained_cfg"], {}
    config = {
        "model_type": "resnet",
        "depths": _TIMM_DEPTHS[stated["architecture"]],
        "layer_type": "basic" if basic else "bottleneck",
        "hidden_sizes": [stated["num_features"] >> halvings for halvings in (3, 2, 1, 0)],
    }
    for key, value in safetensors.torch.load_file(_file(name, "model.safetensors")).items():
        if not key.startswith("fc."):
            for pattern, replacement in _TIMM_NAMES:
                key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
            weights[key] = value
    return Backbone(_shown(name), config, usual["input_size"][-1], usual["mean"], usual["std"], weights)

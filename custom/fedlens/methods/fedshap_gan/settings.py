"""The image job's settings."""

from typing import Literal

from pydantic import Field

from fedlens.background.gan import GanSettings
from fedlens.config import Section
from fedlens.data.site_images import ImageSettings
from fedlens.learning.fedavg import TrainingSettings
from fedlens.methods.base import JobSettings


class NetworkSettings(Section):
    kind: Literal["cnn", "resnet20"] | None = Field(None, description="By default cnn for grey images, else resnet20.")
    balance: bool = Field(True, description="Correct each site's loss for its own mix of classes.")


class BackgroundSettings(Section):
    method: Literal["best", "gan", "moments"] = Field("best", description="`best` builds both and keeps the closer.")
    size: int = Field(2000, ge=50, le=20_000, description="Its number of images.")
    probes: int = Field(8, ge=1, le=64, description="The synthetic images that the audit and the report explain.")
    audit_samples: int = Field(600, ge=16, description="Gradients for each probe, in each of the audit's estimates.")


class ExplainSettings(Section):
    samples: int = Field(2000, ge=16, description="Gradients for each explained image.")


class Settings(JobSettings):
    data: ImageSettings = ImageSettings()
    network: NetworkSettings = NetworkSettings()
    training: TrainingSettings = TrainingSettings()
    gan: GanSettings = GanSettings()
    background: BackgroundSettings = BackgroundSettings()
    explain: ExplainSettings = ExplainSettings()

    @property
    def dataset(self) -> str:
        return self.data.dataset

    def for_colour(self) -> "Settings":
        """Under the preset: the paper's CIFAR-10 schedule, in each setting that still has its MNIST value."""
        parts = {}
        for part, changes in _PAPER_COLOUR.items():
            section = getattr(self, part)
            update = {name: value for name, value in changes.items() if getattr(section, name) == PAPER[part][name]}
            parts[part] = section.model_copy(update=update)
        return self.model_copy(update=parts)

    def for_batch_norm(self) -> "Settings":
        """Momentum at the server would carry the weights away from the statistics that the sites measured for them."""
        usual = TrainingSettings.model_validate(DEFAULTS["training"])
        if any(getattr(self.training, name) != getattr(usual, name) for name in _BATCH_NORM):
            return self
        return self.model_copy(update={"training": self.training.model_copy(update=_BATCH_NORM)})


DEFAULTS = {
    "training": {
        "rounds": 120,
        "patience": 20,
        "steps": 10,
        "batch_size": 32,
        "learning_rate": 0.06,
        "weight_decay": 1e-4,
        "decay": 0.6,
    }
}
_BATCH_NORM = {"optimiser": "adam", "learning_rate": 0.002, "server_optimiser": "average"}
PAPER: dict[str, dict[str, object]] = {
    "data": {"validation": 0.2},
    "network": {"balance": False},
    "training": {
        "rounds": 200,
        "epochs": 3,
        "batch_size": 64,
        "optimiser": "adam",
        "learning_rate": 0.001,
        "weight_decay": 0,
        "decay": 1,
        "server_optimiser": "average",
    },
    "gan": {
        "rounds": 200,
        "patience": 50,
        "epochs": 1,
        "batch_size": 64,
        "generator_rate": 2e-4,
        "discriminator_rate": 1e-4,
        "conditional": False,
        "matching": 0,
    },
    "background": {"method": "gan", "size": 6000},
}
_PAPER_COLOUR: dict[str, dict[str, object]] = {
    "training": {"epochs": 10, "batch_size": 32},
    "gan": {"rounds": 600, "batch_size": 128, "discriminator_rate": 2e-4},
    "background": {"size": 5000},
}

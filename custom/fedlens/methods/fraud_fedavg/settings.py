"""The fraud job's settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedlens.config import Section, Several
from fedlens.explain.local_fit import LimeSettings
from fedlens.learning.decisions import ThresholdSettings
from fedlens.methods.tables.settings import TableSettings

Network = Literal["dnn", "fnn", "cnn", "lstm", "autoencoder", "stacked"]
Ratio = Annotated[float, Field(ge=0, le=1)]


class ResamplingSettings(Section):
    ratios: Several[Ratio] = Field(
        (0, 0.02, 0.2), min_length=1, description="Frauds for each legitimate row, to choose from; 0 is no resampling."
    )
    cluster: Literal["minority", "all"] = Field("minority", description="Which rows k-means clusters.")
    clusters: int = Field(8, ge=1, description="The most clusters.")
    correct: bool = Field(True, description="Shift each site's logit in training by what resampling did to its odds.")


class FraudSettings(Section):
    networks: Several[Network] = Field(("dnn",), min_length=1, description="Those to train; the best is kept.")
    focus: bool = Field(True, description="Draw frauds, and the rows that the model gets wrong, more often.")
    rate: float | None = Field(None, gt=0, lt=1, description="The true fraud rate, if the files are downsampled.")


class Settings(TableSettings):
    fraud: FraudSettings = FraudSettings()
    resampling: ResamplingSettings = ResamplingSettings()
    threshold: ThresholdSettings = ThresholdSettings()
    lime: LimeSettings = LimeSettings()

    @model_validator(mode="after")
    def _fits_the_job(self) -> Self:
        if self.privacy.epsilon:
            raise ValueError("resampling has no privacy mechanism. For privacy.epsilon, use fedshap_fcm or fedxai_dp")
        if self.task not in (None, "binary"):
            raise ValueError("fraud_fedavg takes a binary target")
        if not self.data.validation:
            raise ValueError("fraud_fedavg needs data.validation above 0, to calibrate and to choose its threshold")
        return self


DEFAULTS = {
    "network": {"hidden": [128, 64, 32], "dropout": 0.3},
    "training": {
        "rounds": 40,
        "patience": None,
        "anneal": True,
        "steps": 40,
        "batch_size": 256,
        "optimiser": "adam",
        "learning_rate": 0.004,
        "server_optimiser": "average",
    },
    "background": {"max_size": 50},
}
PAPER = {
    "training": {
        "rounds": 50,
        "anneal": False,
        "epochs": 1,
        "learning_rate": 0.001,
        "weight_decay": 0,
    },
    "resampling": {"ratios": [1], "correct": False},
    "fraud": {"focus": False},
    "lime": {"quartiles": True},
}
TABLE_I: dict[Network, tuple[float, float]] = {"dnn": (1, 0.3), "cnn": (0.1, 0.2), "lstm": (1, 0.2)}
"""Under the preset: a network's factor on the learning rate, and its decay."""

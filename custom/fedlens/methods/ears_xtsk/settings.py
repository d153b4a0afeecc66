"""The recommender's settings."""

from pydantic import Field

from fedlens.config import Section
from fedlens.data.recsys.site_users import Holding
from fedlens.learning.fedavg import TrainingSettings
from fedlens.learning.towers import TowerSettings
from fedlens.methods.base import JobSettings


class DataSettings(Holding):
    dataset: str = Field("default", description="The name that each site's own config maps to a folder.")

    @property
    def holding(self) -> Holding:
        return Holding(**self.model_dump(exclude={"dataset"}))


class CatalogueSettings(Section):
    generated: bool = Field(False, description="Without --public, use the demo's synthetic catalogue.")


class Settings(JobSettings):
    data: DataSettings = DataSettings()
    catalogue: CatalogueSettings = CatalogueSettings()
    towers: TowerSettings = TowerSettings()
    training: TrainingSettings = TrainingSettings()

    @property
    def dataset(self) -> str:
        return self.data.dataset


DEFAULTS = {
    "training": {
        "rounds": 60,
        "patience": None,
        "anneal": True,
        "steps": 5,
        "batch_size": 128,
        "optimiser": "adam",
        "learning_rate": 0.01,
        "weight_decay": 1e-5,
        "server_optimiser": "average",
    }
}
PAPER = {
    "towers": {"published": True},
    "training": {
        "rounds": 50,
        "anneal": False,
        "epochs": 1,
        "batch_size": 32,
        "learning_rate": 0.001,
        "weight_decay": 0,
    },
}

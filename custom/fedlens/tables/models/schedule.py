"""How a network for tables is trained, where the user leaves that to the job."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from fedlens.learning import TrainingSettings
from fedlens.learning.optimisers import ServerOptimiser

Auto = Literal["auto"]
_POOLED_BATCH = 2560  # rows in a round, over all sites
_LARGE = 2000  # people, from which a fit goes on improving for longer


class TableTraining(TrainingSettings):
    rounds: NonNegativeInt | Auto | None = Field(  # type: ignore[assignment]
        "auto", description="The most rounds. With 0 nothing is trained, and null takes the paper's number."
    )
    patience: PositiveInt | Auto | None = Field(  # type: ignore[assignment]
        "auto", description="Stop after this many rounds without a better validation loss."
    )
    steps: PositiveInt | Auto = Field(  # type: ignore[assignment]
        "auto", description="Local steps in each round. With few, sites that differ cannot drift apart."
    )
    batch_size: Annotated[int, Field(ge=2)] | Auto = Field(  # type: ignore[assignment]
        "auto", description="Rows in each local step, and more if an outcome is rare."
    )
    server_optimiser: ServerOptimiser | Auto = Field(  # type: ignore[assignment]
        "auto", description="How the server applies the sites' mean change."
    )

    def resolved(self, *, private_rounds: int | None, people: int, sites: int, validated: bool) -> TrainingSettings:
        """By default a round is one step of Adam on a batch from all sites, for as long as validation improves.

        Under privacy noise, or with a local optimiser that is not a plain step, it is FedAvg with momentum.
        """
        chosen = {name: value for name, value in self if value != "auto"}
        plain = not private_rounds and self.optimiser == "sgd" and not self.epochs
        if chosen.get("server_optimiser", "averaged_adam" if plain else "") != "averaged_adam":
            return TrainingSettings.model_validate({"rounds": private_rounds or 150} | chosen)
        automatic = {
            "server_optimiser": "averaged_adam",
            "steps": 1,
            "batch_size": max(_POOLED_BATCH // sites, 128),
            "rounds": 1000 if validated else min(max(people // 50, 30), 300),
            "patience": 100 if people >= _LARGE else 50,
        }
        return TrainingSettings.model_validate(automatic | chosen)

"""The network family: a torch module that maps encoded rows to logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Annotated, Literal, cast

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from fedlens import hardware
from fedlens.arrays import Array, Rng, seeded
from fedlens.config import Section, Several
from fedlens.data import TRAIN, VALIDATION, Plan, Schema, site_part
from fedlens.data.site_rows import Part
from fedlens.errors import FedlensError
from fedlens.explain.game import FeatureSums, Function
from fedlens.federation import Site
from fedlens.federation.summing import MAX_MESSAGE
from fedlens.learning import MLP, LocalTraining, NetworkModel, OwnNetwork, load_weights, train_locally, weights_of
from fedlens.learning.networks import after_first_layer, own_network
from fedlens.tables.models.layers import Autoencoder, Convolutional, Recurrent, Stacked
from fedlens.tables.models.model import Predictor, TableModel
from fedlens.tables.models.ramps import Ramped, poisson_deviance

MAX_WEIGHTS = MAX_MESSAGE // 16  # as many as a round can send
_ALONE_SPELLS, _ALONE_STEPS = 10, (15, 200)  # of a site's own training, and the fewest and most steps in each


class NetworkSettings(Section):
    hidden: Several[Annotated[int, Field(ge=1, le=8192)]] = Field(
        (128, 128), max_length=16, description="Widths of the hidden layers, or `none`."
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="The dropout rate after each hidden layer.")

    @field_validator("hidden", mode="before")
    @classmethod
    def _none(cls, value: object) -> object:
        return () if value is None or str(value).lower() == "none" else value


class Architecture(NetworkSettings):
    inputs: int
    outputs: int
    ramps: int = 0
    mean: float | None = None  # of a skewed target, in its standard deviations
    kind: Literal["mlp", "ramped", "cnn", "lstm", "autoencoder", "stacked", "own"] = "mlp"

    @property
    def starts_as_regression(self) -> bool:
        return self.kind == "ramped" and not self.mean


@dataclass(frozen=True)
class NetworkPredictor(Predictor):
    network: nn.Module

    @torch.inference_mode()
    def raw_margin(self, rows: Array) -> Array:
        return self.raw_tensor_margin(hardware.tensor(rows)).cpu().numpy()

    def raw_tensor_margin(self, rows: Tensor) -> Tensor:
        return cast(Tensor, self.network(rows))

    def layers(self) -> tuple[Function, Function] | None:
        network, owners = self.network, hardware.tensor(self.owners)
        if type(network) is Ramped:
            return network.layered(owners)
        if type(network) is MLP:
            parts = FeatureSums(network.layers[0].get_parameter("weight").T, owners)
            return parts, partial(after_first_layer, network.layers)
        return None

    def gradient(self, rows: Array, outputs: Array) -> Array:
        if isinstance(self.network, Ramped) and len(self.network.ramp_inputs):  # its slopes change from ramp to ramp
            return super().gradient(rows, outputs)
        x = torch.tensor(rows, device=hardware.device(), requires_grad=True)
        return torch.autograd.grad(self.network(x)[np.arange(len(x)), outputs].sum(), x)[0].cpu().numpy()

    def fit(
        self, rows: Part, local: LocalTraining, rng: Rng, stepped: Callable[[float], None] = lambda _rate: None
    ) -> list[Tensor]:
        """Train the network in place, and return the batches."""
        target = self.schema.target
        mean = self.network.mean if isinstance(self.network, Ramped) else None

        def batch_loss(batch: Tensor) -> Tensor:
            at = batch.cpu().numpy()
            margins, y = self.network(hardware.tensor(rows.x[at])), target.tensor(rows.y[at])
            losses = poisson_deviance(margins, y, mean) if mean else target.losses(margins, y)
            return target.loss_scale * losses.mean()

        return train_locally(self.network, batch_loss, len(rows), local, rng, stepped)


class Network(TableModel, NetworkModel):
    family: str = "network"
    architecture: Architecture

    @property
    def in_words(self) -> str:
        return "A neural network" if self.architecture.hidden or self.architecture.kind != "mlp" else "A linear model"

    def build(self, own: OwnNetwork | None) -> nn.Module:
        shape = self.architecture
        layered = shape.kind in ("mlp", "ramped", "stacked")
        sizes = [shape.inputs + shape.ramps, *shape.hidden, shape.outputs] if layered else []
        if (weights := sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))) > MAX_WEIGHTS:
            raise FedlensError(
                f"The network would have {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. Lower network.hidden."
            )
        match shape.kind:
            case "mlp":
                return MLP(shape.inputs, shape.hidden, shape.outputs, shape.dropout)
            case "ramped":
                return Ramped(shape.inputs, shape.ramps, shape.hidden, shape.outputs, shape.dropout, shape.mean)
            case "stacked":
                return Stacked(shape.inputs, shape.hidden)
            case "own":
                return own_network(own, (shape.inputs,), shape.outputs)
        return {"cnn": Convolutional, "lstm": Recurrent, "autoencoder": Autoencoder}[shape.kind](shape.inputs)

    def predictor(self, schema: Schema, own: OwnNetwork | None = None) -> NetworkPredictor:
        return NetworkPredictor(schema, self, self.network(own))

    def predictor_at(self, site: Site, schema: Schema) -> NetworkPredictor:
        return NetworkPredictor(schema, self, self.network_at(site))

    def trained_alone(self, site: Site, plan: Plan) -> NetworkPredictor:
        """Train the same network anew on this site's rows, and keep the spell that does best on its validation rows."""
        rows = site_part(site, plan, TRAIN)
        validation = site_part(site, plan, VALIDATION)
        target = plan.columns.target
        fresh = Network(architecture=self.architecture).initialised(site.network, 0)
        ramps = {name: value for name, value in self.weights.items() if name.startswith("ramp_")}
        alone = fresh.with_weights(fresh.weights | ramps).predictor(plan.columns, site.network)
        steps = int(np.clip(len(rows) // 100, *_ALONE_STEPS))
        local = LocalTraining(optimiser="adam", learning_rate=0.003, steps=steps, weight_decay=target.prior / len(rows))
        best, least, rng = alone.model.weights, np.inf, seeded("own model", site.name)
        for _ in range(_ALONE_SPELLS):
            alone.fit(rows, local, rng)
            if (loss := target.validation_sums(alone.margin(validation.x), validation.y)["loss"]) <= least:
                best, least = weights_of(alone.network), loss
        return replace(alone, model=alone.model.with_weights(best), network=load_weights(alone.network, best))

"""A network together with the columns that it reads and the target that it predicts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens import hardware
from fedlens.arrays import Array, Arrays
from fedlens.data.encoded import Encoded, row_blocks
from fedlens.data.schema import Schema, Target
from fedlens.errors import FedlensError
from fedlens.federation.site import Site
from fedlens.learning.networks import Architecture, build_network, load_weights

Output = Literal["probability", "log_odds"]


@dataclass(frozen=True)
class Model:
    schema: Schema
    network: nn.Module

    @torch.inference_mode()
    def logits(self, x: Encoded | Array) -> Array:
        """float64 `(rows, outputs)`; for a regression, the standardised value."""
        logits = np.empty((len(x), self.schema.target.outputs))
        for rows in row_blocks(x):
            logits[rows] = self.network(hardware.tensor(x[rows])).cpu().numpy()
        return logits

    def function(self, output: Output = "probability") -> Callable[[Tensor], Tensor]:
        """From encoded rows to what is explained, `(rows, outputs)`: the positive class, every class, or the value."""
        target, network = self.schema.target, self.network
        check_output(target, output)
        return lambda x: link(target, network(x), output)

    def predict(self, x: Encoded | Array) -> Array:
        """`(rows, classes)` probabilities, or `(rows,)` values in the target's units."""
        target = self.schema.target
        outputs = link(target, torch.from_numpy(self.logits(x)), "probability").numpy()
        if target.task == "regression":
            return outputs[:, 0]
        return np.hstack([1 - outputs, outputs]) if target.task == "binary" else outputs


def check_output(target: Target, output: str) -> None:
    if output not in ("probability", "log_odds") or (output == "log_odds" and target.numeric):
        raise FedlensError(f"This model has no output '{output}'. A classifier has probability and log_odds.")


def link(target: Target, logits: Tensor, output: Output) -> Tensor:
    if target.numeric:
        return logits.double() * target.numeric.scale + target.numeric.centre
    if target.task == "binary":
        return logits if output == "log_odds" else logits.sigmoid()
    if output == "probability":
        return logits.softmax(dim=1)
    own_class = torch.eye(logits.shape[1], dtype=torch.bool, device=logits.device)
    return logits - logits[:, None, :].masked_fill(own_class, -torch.inf).logsumexp(dim=2)


def training_targets(target: Target, y: Array) -> Tensor:
    if target.task == "multiclass":
        return hardware.tensor(y.astype(np.int64))
    return hardware.tensor((target.numeric.standardise(y) if target.numeric else y).astype(np.float32))


def loss(target: Target, logits: Tensor, y: Tensor, reduction: str = "mean") -> Tensor:
    if target.task == "multiclass":
        return functional.cross_entropy(logits, y, reduction=reduction)
    measure = functional.mse_loss if target.numeric else functional.binary_cross_entropy_with_logits
    return measure(logits[:, 0], y, reduction=reduction)


def site_model(site: Site, schema: Schema, architecture: Architecture, weights: Arrays) -> Model:
    network = site.cached("network", architecture, lambda: build_network(architecture, site.network))
    return Model(schema, load_weights(network, weights).eval())

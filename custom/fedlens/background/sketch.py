"""The sketch: the mean of random Fourier features over all rows, which one masked sum gives."""

import numpy as np
import torch

from fedlens import hardware
from fedlens.arrays import Array, seeded
from fedlens.config import Section
from fedlens.data.holdout import TRAIN
from fedlens.data.schema import Schema
from fedlens.data.site_rows import Plan, site_part
from fedlens.federation.answers import Sum
from fedlens.federation.site import Site
from fedlens.federation.steps import step

_BLOCK = 512


class Frequencies(Section):
    """The recipe from which the server and every site draw the same frequencies."""

    count: int
    seed: int
    emphasis: tuple[float, ...]  # the chance that a frequency involves each feature
    most_features: int = 4
    scales: tuple[float, float] = (0.3, 2.0)

    def matrix(self, schema: Schema) -> Array:
        """float32 `(inputs, count)`. Each frequency involves a few features, as most interactions in a model do."""
        rng, features = seeded("frequencies", self.seed), len(schema.features)
        sizes = rng.integers(1, min(self.most_features, features) + 1, self.count)
        # Gumbel keys draw without replacement in proportion to the emphasis.
        keys = np.log(self.emphasis)[:, None] + rng.gumbel(size=(features, self.count))
        involved = (-keys).argsort(axis=0).argsort(axis=0) < sizes
        scale = np.exp(rng.uniform(np.log(self.scales[0]), np.log(self.scales[1]), self.count)) / np.sqrt(sizes)
        waves = rng.normal(size=(schema.inputs, self.count)) * involved[schema.owners] * scale
        return np.asarray(waves, np.float32)


@step("sums of sines and cosines of random projections of the training rows", {"sketch": "2 frequencies", "rows": ""})
def sketch_sums(site: Site, *, plan: Plan, frequencies: Frequencies) -> Sum:
    rows = site_part(site, plan, TRAIN)
    waves = torch.from_numpy(frequencies.matrix(plan.columns)).to(hardware.device())
    total = torch.zeros(2, frequencies.count, dtype=torch.float64, device=waves.device)
    for block in torch.from_numpy(rows.x).split(_BLOCK):
        phases = block.to(waves.device) @ waves
        total += torch.stack([phases.cos().sum(0), phases.sin().sum(0)])
    return Sum({"sketch": total.cpu().numpy(), "rows": len(rows)}, rows.people)

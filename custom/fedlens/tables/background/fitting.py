"""Fitting a background to the pooled gains of probes, by choosing and weighting among many candidate points."""

from functools import partial

import numpy as np
import torch

from fedlens.arrays import Array, Arrays, Rng, fingerprint
from fedlens.explain.game import Background
from fedlens.federation import Federation
from fedlens.tables.background.copies import cleared
from fedlens.tables.background.pooled import Pooled
from fedlens.tables.background.sketch import Sketch, frequencies
from fedlens.tables.background.variants import Variants
from fedlens.tables.background.weighting import Weighting
from fedlens.tables.models.model import Study

_GENERATIONS = 2  # of candidates, for each size
_CANDIDATES = 4  # in a generation, for each point of the first size
_SKETCH_SHARE = 0.01  # of the squared miss; it keeps the background fit for other outputs and other models


class Fitter:
    """Keeps the candidates that have been of use, with how far each alone is from the pooled gains and the sketch."""

    def __init__(
        self,
        federation: Federation,
        study: Study,
        variants: Variants,
        sketch: Sketch,
        pooled: Pooled,
        start: Background,
    ) -> None:
        self._federation, self._study, self._variants = federation, study, variants
        self._walker, self._gains = pooled.question.walker(study.predictor), pooled.gains
        self._waves = torch.from_numpy(
            frequencies(study.plan.columns, sketch.slopes, sketch.mean.shape[1], federation.seed)
        )
        self._sketch = torch.tensor(sketch.mean.ravel(), dtype=torch.float32)
        self._latest, self._count = start, _CANDIDATES * len(start.points)
        self._points, self._misses = start.points, self._misses_of(start.points)
        self._tried = set(map(fingerprint, start.points))

    def fitted(self, size: int, rng: Rng) -> Background:
        federation = self._federation
        floor = min(federation.min_group / self._study.people, 1 / size)
        for _ in range(_GENERATIONS):
            self._add(self._variants.candidates(self._latest, self._count, rng))
            weighting = Weighting((self._misses @ self._misses.T).double().numpy())
            kept, weights = weighting.chosen(size, floor)
            choice: Arrays = federation.once(
                "choice", partial(dict, useful=weighting.useful, kept=kept, weights=weights)
            )
            self._latest = Background(self._points[choice["kept"]], choice["weights"])
            self._points, self._misses = self._points[choice["useful"]], self._misses[choice["useful"]]
        return self._latest

    def _add(self, candidates: Array) -> None:
        """The sites are asked about each candidate once, and one that they flag is never used."""
        new = {key: point for point in candidates if (key := fingerprint(point)) not in self._tried}
        self._tried |= new.keys()
        if new and (allowed := cleared(self._federation, self._study.plan, points := np.array([*new.values()]))).any():
            self._points = np.concatenate([self._points, points[allowed]])
            self._misses = torch.cat([self._misses, self._misses_of(points[allowed])])

    def _misses_of(self, points: Array) -> torch.Tensor:
        gains = (self._walker.of_points(points) - self._gains) / (np.linalg.norm(self._gains) + 1e-30)
        phases = torch.tensor(points) @ self._waves
        waves = (torch.cat([phases.cos(), phases.sin()], dim=1) - self._sketch) * (
            _SKETCH_SHARE / phases.shape[1]
        ) ** 0.5
        return torch.cat([torch.from_numpy(gains).flatten(1).float(), waves], dim=1)

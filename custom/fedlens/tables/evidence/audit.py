"""The fidelity audit: how far a background's explanations are from those of the pooled rows.

Each probe is asked about twice, with another order of the features and another sample of the rows. The product of two
independent estimates has no bias from their noise, be it sampling error or privacy noise.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlens.arrays import Array, seeded
from fedlens.evaluation.metrics import relative_error
from fedlens.explain.game import Background
from fedlens.explain.shapley import ShapleySettings
from fedlens.federation import Federation, stage
from fedlens.privacy.budget import AUDIT
from fedlens.tables.background.building import Builder
from fedlens.tables.background.copies import copy_counts
from fedlens.tables.background.pooled import Pooled, Question, ask_sites, audit_sums, share_of_rows
from fedlens.tables.background.sketch import Sketch
from fedlens.tables.background.variants import Variants
from fedlens.tables.models.model import Predictor, Study

PROBES = 32
_EVALUATIONS = 8_000_000  # of the model, over all sites


@dataclass(frozen=True)
class Audit(Pooled):
    def error(self, predictor: Predictor, background: Background) -> float | None:
        return self.distance(self._gains(predictor, background))

    def noise(self, predictor: Predictor, background: Background) -> float:
        """Return the relative error of one of the two estimates, which `error` corrects for."""
        first, second = _both(self._gains(predictor, background) - self.gains)
        return float(np.linalg.norm(first - second) / (np.linalg.norm(self.gains) + 1e-30))

    def counted_error(self, predictor: Predictor, background: Background) -> float | None:
        values = predictor.explain(self.question.probes, background, self.question.output, ShapleySettings(), 0).values
        return self.distance(values / predictor.schema.target.unit)

    def distance(self, gains: Array) -> float | None:
        return relative_error(_both(gains), _both(self.gains))

    def _gains(self, predictor: Predictor, background: Background) -> Array:
        question = self.question
        if not question.exact:
            return np.tensordot(background.weights, question.walker(predictor).of_points(background.points), 1)
        values = predictor.shapley(question.probes, background, question.output, ShapleySettings(), 0).values
        return values / predictor.schema.target.unit


def _both(gains: Array) -> Array:
    return gains.reshape(2, -1, *gains.shape[1:])


@stage("audit", [copy_counts, audit_sums], title="Asking for the explanations of pooled data", share=AUDIT)
def run_audit(federation: Federation, *, study: Study, variants: Variants, sketch: Sketch | None) -> Audit:
    """The probes come from a background of their own. Near the audited one's points, its error would look too small."""
    noised = bool(federation.allot())
    like = Builder(federation, study.plan, sketch, study.people).build("sketch", PROBES, rough=True)

    def ask() -> dict[str, Any]:
        probes = np.tile(variants.probes(like, PROBES, seeded("probes", federation.seed)), (2, 1))
        question = Question(probes=probes, output=study.output, seed=f"audit {federation.seed}")
        if noised:  # three times the typical norm of one row's gains, judged on the probes, clips few rows
            gains = question.walker(study.predictor).of_points(probes[:PROBES])
            return question.model_dump() | {"clip": 3 * float(np.linalg.norm(gains)) / math.sqrt(PROBES) + 1e-6}
        share = share_of_rows(study, len(probes), _EVALUATIONS)
        return question.model_dump() | {"share": share, "exact": study.predictor.counted(study.output)}

    return Audit(**vars(ask_sites(federation, audit_sums, study, Question(**federation.once("question", ask)))))

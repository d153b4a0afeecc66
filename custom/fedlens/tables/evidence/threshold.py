"""The probability from which a row is flagged, chosen by a rule."""

from fedlens.errors import FedlensError
from fedlens.evaluation.decisions import ThresholdSettings, choose_threshold
from fedlens.federation import Federation, stage
from fedlens.tables.evidence.outcomes import Scored
from fedlens.tables.evidence.scores import binary_scores, held_out_scores


@stage("threshold", [held_out_scores], title="Choosing the threshold")
def threshold_by_rule(federation: Federation, *, scored: Scored, settings: ThresholdSettings) -> float:
    scores = binary_scores(federation, scored, training=False)
    if not (scores.any() if settings.alerts and not settings.cost else scores.sum(axis=1).all()):
        raise FedlensError(
            "Too few validation rows are positive to choose a threshold. Resume with --threshold, or start anew with a "
            "greater data.validation."
        )
    return choose_threshold(scores, settings)

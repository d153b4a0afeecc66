"""Which steps a job on tables may ask of a site, for `fedlens check`."""

from fedlens.background.audit import audit_sums
from fedlens.background.copies import copy_counts
from fedlens.background.fcm import membership_sums
from fedlens.background.importance import importance_sums
from fedlens.background.sketch import sketch_sums
from fedlens.data import agreement, private_agreement, scaling
from fedlens.data.categories import common_labels
from fedlens.data.header import column_names
from fedlens.data.private_scaling import noisy_histograms
from fedlens.data.time_split import rows_after
from fedlens.data.units import unit_votes
from fedlens.data.warnings import warning_sums
from fedlens.federation.steps import Step
from fedlens.learning import scoring
from fedlens.learning.own_figures import site_figures
from fedlens.learning.private_scoring import noisy_scores
from fedlens.learning.private_training import clipped_update, private_gradient
from fedlens.learning.table_training import validation_sums, weight_update
from fedlens.methods.tables.settings import TableSettings

_AGREEING: list[Step[...]] = [
    column_names,
    agreement.column_profiles,
    common_labels,
    agreement.row_counts,
    scaling.rough_moments,
    scaling.people_beyond,
    scaling.bounded_moments,
    warning_sums,
]
_EVIDENCE: list[Step[...]] = [
    scoring.class_scores,
    scoring.value_scores,
    site_figures,
    membership_sums,
    sketch_sums,
    copy_counts,
    audit_sums,
    importance_sums,
    unit_votes,
]


def steps_around(settings: TableSettings, *training: Step[...]) -> list[Step[...]]:
    """Without differential privacy."""
    return [*_AGREEING, *[rows_after] * bool(settings.data.time), *training, *_EVIDENCE]


def table_steps(settings: TableSettings) -> list[Step[...]]:
    if settings.promise is None:
        return steps_around(settings, weight_update, validation_sums)
    if settings.promise.unit == "site":
        return [column_names, clipped_update]
    agreeing: list[Step[...]] = [
        column_names,
        private_agreement.noisy_types,
        common_labels,
        noisy_histograms,
        private_agreement.noisy_counts,
    ]
    return [
        *agreeing,
        private_gradient,
        noisy_scores,
        sketch_sums,
        *[audit_sums] * bool(settings.privacy.audit),
    ]

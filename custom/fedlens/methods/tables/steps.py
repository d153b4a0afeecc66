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
from fedlens.data.warnings import warning_sums
from fedlens.federation.steps import Step
from fedlens.learning import scoring
from fedlens.learning.private_training import clipped_update, private_gradient
from fedlens.learning.table_training import validation_sums, weight_update
from fedlens.methods.tables.settings import TableSettings

AGREEING: list[Step[...]] = [
    column_names,
    agreement.column_profiles,
    common_labels,
    agreement.row_counts,
    scaling.rough_moments,
    scaling.people_beyond,
    scaling.bounded_moments,
    warning_sums,
]
EVIDENCE: list[Step[...]] = [
    scoring.class_scores,
    scoring.value_scores,
    scoring.site_figures,
    membership_sums,
    sketch_sums,
    copy_counts,
    audit_sums,
    importance_sums,
]


def table_steps(settings: TableSettings) -> list[Step[...]]:
    if settings.promise is None:
        return [*AGREEING, *[rows_after] * bool(settings.data.time), weight_update, validation_sums, *EVIDENCE]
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
        scoring.noisy_scores,
        sketch_sums,
        *[audit_sums] * bool(settings.privacy.audit),
    ]

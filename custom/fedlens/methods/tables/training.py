"""The training stage of a job on tables, with or without differential privacy."""

from fedlens.arrays import Array
from fedlens.federation.federation import Federation
from fedlens.learning.fedavg import Aggregator, Training
from fedlens.learning.private_training import train_privately
from fedlens.learning.table_training import train_on_tables
from fedlens.methods.tables.settings import TableSettings
from fedlens.methods.tables.start import Start

SCORING_SHARE, SKETCH_SHARE = 0.08, 0.08
_PAPER_ROUNDS = {"binary": 20, "multiclass": 20, "regression": 60}


def train(
    federation: Federation,
    settings: TableSettings,
    start: Start,
    aggregator: Aggregator,
    reference: Array | None = None,
) -> Training:
    """With `reference` rows, sites also weight their updates by their importances against them."""
    federation.progress.stage("Training")
    training, spending, rows = settings.training, start.spending, start.agreement.rows.get("train", 0)
    if training.rounds is None:
        training = training.model_copy(update={"rounds": _PAPER_ROUNDS[start.plan.columns.target.task]})
    given = (federation, start.plan, start.architecture, start.weights, training, aggregator)
    if spending is None:
        return train_on_tables(*given, rows, reference)
    later = (
        0.0
        if spending.unit == "site"
        else SKETCH_SHARE + SCORING_SHARE * bool(start.plan.holdout.test) + settings.privacy.audit
    )
    published = spending.unit == "site" and settings.preset == "paper"
    return train_privately(*given, settings.privacy, spending, spending.left - later, rows, reference, published)

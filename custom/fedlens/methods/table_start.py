"""Where a job on tables starts: from agreeing on columns and fresh weights, or from what the user gives."""

from pathlib import Path

import safetensors.numpy

from fedlens.arrays import Arrays
from fedlens.data.agreement import Agreement, row_counts, row_totals
from fedlens.data.header import column_names
from fedlens.data.settings import DataSettings
from fedlens.data.site_rows import Source
from fedlens.errors import FedlensError
from fedlens.federation.federation import Federation
from fedlens.methods.table_result import MODEL, WEIGHTS, ModelCard
from fedlens.storage.result_folder import read_result


def read_start(path: Path | None) -> tuple[ModelCard | None, Arrays | None]:
    """An earlier result gives its columns and weights; a safetensors file gives weights alone."""
    if path is None:
        return None, None
    if path.is_dir():
        _, files = read_result(path)
        return ModelCard.model_validate_json(files[MODEL]), safetensors.numpy.load(files[WEIGHTS])
    try:
        return None, safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise FedlensError(f"Cannot start from {path}: it is no result folder or safetensors file ({error}).") from None


def adopt(federation: Federation, card: ModelCard, data: DataSettings, noise: float | None = None) -> Agreement:
    """Keep an earlier result's columns, and its hold-out, so that no row that trained it comes to score it."""
    plan = card.plan
    reading = data.reading if data.reading != DataSettings().reading else plan.source.reading
    source = Source(reading=reading, target=plan.source.target, group=data.group or plan.source.group)
    plan = plan.model_copy(
        update={"source": source, "holdout": plan.holdout.model_copy(update={"group": source.group})}
    )
    federation.each(column_names(source=source))
    counts = federation.sum(row_counts(plan=plan), noise=noise)
    return Agreement(plan, {}, row_totals(counts["parts"]), int(counts["people"]))

"""`fedlens explain` and `fedlens evaluate`."""

import json
from pathlib import Path

import fedlens
from fedlens.data.reading import read_table
from fedlens.data.table import Table
from fedlens.errors import FedlensError
from fedlens.learning.networks import OwnNetwork
from fedlens.methods.reasons import reasons_table
from fedlens.methods.table_result import TableResult
from fedlens.storage.tables import check_suffix, write_table


def _rows(result: TableResult, path: Path) -> Table:
    schema = result.schema
    return read_table(path, schema.reading, [*schema.names, schema.target.name], optional=schema.target.name)


def explain_file(folder: Path, rows: Path, out: Path, output: str | None, network: OwnNetwork | None) -> None:
    check_suffix(out)
    if (
        out.exists()
        and rows.exists()
        and (out.samefile(rows) or (out.resolve().parent == folder.resolve() and out.suffix == ".json"))
    ):
        raise FedlensError(f"--out would overwrite {out}, which this command reads. Choose another file.")
    result = fedlens.load(folder, network)
    table = _rows(result, rows)
    write_table(reasons_table(result, table, output), out)  # type: ignore[arg-type]
    print(f"Explained {len(table):,} rows: {out}")


def evaluate_file(folder: Path, rows: Path, network: OwnNetwork | None) -> None:
    result = fedlens.load(folder, network)
    evaluation = result.evaluate(_rows(result, rows))
    print(
        json.dumps(
            {"rows": evaluation.rows, "without_target": evaluation.without_target, **evaluation.metrics}, indent=2
        )
    )

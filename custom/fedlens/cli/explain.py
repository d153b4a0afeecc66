"""`fedlens explain` and `fedlens evaluate`."""

import json
from pathlib import Path
from typing import cast

import fedlens
from fedlens.data.reading import read_table
from fedlens.data.table import Table
from fedlens.errors import FedlensError
from fedlens.files import write_file
from fedlens.learning.model import Output
from fedlens.learning.networks import OwnNetwork
from fedlens.methods.tables.reasons import reasons_table
from fedlens.methods.tables.result import TableResult
from fedlens.report.page import REPORT, render
from fedlens.storage.result_folder import SUMMARY
from fedlens.storage.tables import check_suffix, write_table


def _rows(result: TableResult, path: Path) -> Table:
    schema = result.schema
    return read_table(path, schema.reading, [*schema.names, schema.target.name], optional=schema.target.name)


def explain_file(
    folder: Path, rows: Path, out: Path, output: str | None, report: bool, network: OwnNetwork | None
) -> None:
    check_suffix(out)
    result = fedlens.load(folder, network)
    page = out.with_suffix(".html")
    read = [rows, *(folder / name for name in [SUMMARY, REPORT, *result.summary["files"]])]
    for written in [out, *[page] * report]:
        if written.resolve() in {path.resolve() for path in read}:
            raise FedlensError(f"That would overwrite {written}, which is part of the input. Choose another --out.")
    table, chosen = _rows(result, rows), cast(Output, output or result.card.output)
    attribution = result.attribute(table, output=chosen)
    write_table(reasons_table(result, table, attribution, chosen), out)
    print(f"Explained {len(table):,} rows: {out}")
    if report:
        from fedlens.methods.tables.report import explained, rows_page

        drawn = explained(result.schema.target, chosen, result.readable(table), attribution, f"rows of {rows.name}")
        write_file(page, render(rows_page(result.summary, drawn)))
        print(f"Report: {page}")


def evaluate_file(folder: Path, rows: Path, network: OwnNetwork | None) -> None:
    result = fedlens.load(folder, network)
    evaluation = result.evaluate(_rows(result, rows))
    print(
        json.dumps(
            {"rows": evaluation.rows, "without_target": evaluation.without_target, **evaluation.metrics}, indent=2
        )
    )

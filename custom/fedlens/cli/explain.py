"""The commands on a result: `fedlens explain`, `predict`, `evaluate` and `drift`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from fedlens.cli.display import row_bar
from fedlens.errors import FedlensError
from fedlens.files import write_file, write_folder
from fedlens.images.result import ImageResult
from fedlens.learning import OwnNetwork
from fedlens.methods import load_result
from fedlens.report.page import REPORT, render
from fedlens.report.words import counted
from fedlens.results.folder import SUMMARY
from fedlens.results.result import Options
from fedlens.results.summary import Summary, demo_notice
from fedlens.results.table_files import check_suffix, write_blocks, write_table
from fedlens.tables.result import TableResult


def explain_file(
    folder: Path, rows: Path, out: Path, options: Options, *, report: bool, network: OwnNetwork | None
) -> None:
    check_suffix(out)
    result = load_result(folder, network)
    page, beside = out.with_suffix(".html"), out.with_name(f"{out.stem}_maps")
    _spare_the_input([out, beside, page] if report else [out, beside], folder, result.summary, rows)
    with row_bar("Explaining") as advance:
        answer = result.explain_file(rows, options, advance)
        write_blocks(answer.blocks, out)
    print(*demo_notice(result.summary), f"{answer.done}: {out}", sep="\n")
    _warn(answer.warnings())
    if answer.beside:
        write_folder(beside, answer.beside)
        print(f"Heat maps: {beside}")
    if report:
        write_file(page, render(answer.page()))
        print(f"Report: {page}")


def evaluate_file(folder: Path, rows: Path, options: Options, network: OwnNetwork | None) -> None:
    result = load_result(folder, network)
    scores = result.evaluate_file(rows, options)
    print(json.dumps(scores.figures, indent=2))
    _warn(scores.warnings)


def predict_file(folder: Path, rows: Path, out: Path, options: Options, network: OwnNetwork | None) -> None:
    check_suffix(out)
    result = load_result(folder, network)
    if not isinstance(result, TableResult | ImageResult):
        raise FedlensError(
            f"`fedlens predict` is for tables and images, and {folder} is a result of {result.summary['job']}."
        )
    _spare_the_input([out], folder, result.summary, rows)
    table, warnings = result.predict_file(rows, options)
    write_table(table, out)
    print(*demo_notice(result.summary), f"Scored {counted(len(table), 'row')}: {out}", sep="\n")
    _warn(warnings)


def drift_file(folder: Path, rows: Path, options: Options, network: OwnNetwork | None) -> None:
    if not isinstance(result := load_result(folder, network), TableResult):
        raise FedlensError(f"`fedlens drift` is for tables, and {folder} is a result of {result.summary['job']}.")
    found = result.drift_file(rows, options)
    print(json.dumps(found, indent=2))
    _warn(found["moved"])


def _spare_the_input(written: Sequence[Path], folder: Path, summary: Summary, rows: Path) -> None:
    read = [rows, *rows.glob("*"), *(folder / name for name in [SUMMARY, REPORT, *summary["files"]])]
    for path in written:
        if path.resolve() in {one.resolve() for one in read}:
            raise FedlensError(f"That would overwrite {path}, which is part of the input. Choose another --out.")


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)

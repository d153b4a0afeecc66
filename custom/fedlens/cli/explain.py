"""`fedlens explain` and `fedlens evaluate`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from fedlens.cli.display import row_bar
from fedlens.errors import FedlensError
from fedlens.files import write_file, write_folder
from fedlens.learning import OwnNetwork
from fedlens.methods import load_result
from fedlens.report.page import REPORT, render
from fedlens.results.folder import SUMMARY
from fedlens.results.result import Options
from fedlens.results.summary import demo_notice
from fedlens.results.table_files import check_suffix, write_table


def explain_file(
    folder: Path, rows: Path, out: Path, options: Options, *, report: bool, network: OwnNetwork | None
) -> None:
    check_suffix(out)
    result = load_result(folder, network)
    page, beside = out.with_suffix(".html"), out.with_name(f"{out.stem}_maps")
    read = [rows, *rows.glob("*"), *(folder / name for name in [SUMMARY, REPORT, *result.summary["files"]])]
    for written in [out, beside, page] if report else [out, beside]:
        if written.resolve() in {path.resolve() for path in read}:
            raise FedlensError(f"That would overwrite {written}, which is part of the input. Choose another --out.")
    with row_bar("Explaining") as advance:
        answer = result.explain_file(rows, options, advance)
    write_table(answer.table, out)
    print(*demo_notice(result.summary), f"{answer.done}: {out}", sep="\n")
    _warn(answer.warnings)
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


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)

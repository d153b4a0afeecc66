"""Which picture files a folder or a table names, with each one's class and what else is known of it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.errors import FedlensError, quoted
from fedlens.images.pictures import ImageSource, is_picture
from fedlens.reading import Reading, Table, cells, find, read_table

FOLDER = "folder"
"""The fact, and so the value of data.group, that is the folder of a patient's images."""

TABLES = {".csv", ".tsv", ".xlsx", ".xls", ".parquet"}
_UNREAD = {".gif", ".heic", ".jp2", ".nii", ".nrrd", ".mha", ".mhd", ".svs", ".ndpi", ".pgm", ".ppm", ".avif"}
_PATH_COLUMNS = ["path", "image_path", "file_path", "filepath", "filename", "file_name", "file", "image", "image_name"]
_PATH_COLUMNS += ["image_id", "image index", "id_code"]
_LABEL_COLUMNS = ("label", "labels", "class", "target", "diagnosis", "dx", "category")
_SPLIT = re.compile(
    r"(?:.*[-_ ])?(train|training|val|valid|validation|test|testing|fold|split)(?:[-_ ].*|\d+|set)?", re.I
)
_MANY_PATIENTS = 10


@dataclass(frozen=True)
class Listing:
    root: Path
    names: list[str]  # of the files, from the root
    labels: cells.LabelColumn
    tested: Array  # whether each lies in a test folder
    facts: dict[str, cells.LabelColumn] = field(default_factory=dict)  # that may name its patient
    skipped: list[str] = field(default_factory=list)  # files that are no images, or that the table does not list


def list_folder(root: Path, source: ImageSource) -> Listing:
    """A table in the folder gives the classes, if the folders do not or if data.group or data.target is its column."""
    names, others = _files_in(root)
    if unread := [name for name in others if _UNREAD.intersection(Path(name.lower()).suffixes)]:
        raise FedlensError(f"{unread[0]} is of a format that is not read. Convert it to PNG, or move it out")
    if not names:
        raise FedlensError("it has no PNG, JPEG, TIFF or DICOM file")
    folders, tested = _without_splits([Path(name).parent.parts for name in names])
    by_patient = _patients_first(folders, source.group)
    labels = cells.labels(pd.Series([_at(parts, int(by_patient)) for parts in folders], dtype=object))
    if len(labels.names) < 2 or source.target or source.group:
        tables = dict(_listing_tables(root, others, source))
        if len(labels.names) > 1 and not source.target:
            tables = {name: table for name, table in tables.items() if (source.group or "") in table}
        if len(tables) > 1:
            raise FedlensError(f"{quoted(tables)} all list images. Give one of them in place of the folder")
        if tables:
            return list_table(root / next(iter(tables)), next(iter(tables.values())), source)
    below = [[_at(parts, level) for parts in folders] for level in range(1, max(map(len, folders)) + 2)]
    many = (names for names in below if len(set(names)) >= fewest_patients(len(labels.names)))
    patients = cells.labels(
        pd.Series([parts[0] for parts in folders] if by_patient else next(many, below[0]), dtype=object)
    )
    return Listing(root, names, labels, tested, {FOLDER: patients}, others)


def _files_in(root: Path) -> tuple[list[str], list[str]]:
    """Return the pictures and the other files. Hidden files are neither."""
    pictures, others = list[str](), list[str]()
    for path in sorted(_walk(root, {root.resolve()})):
        (pictures if is_picture(path) else others).append(path.relative_to(root).as_posix())
    return pictures, others


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Unlike `rglob`, it follows a link to a folder, and fails on a folder that it may not open."""
    for path in folder.iterdir():
        if path.name.startswith((".", "__MACOSX")) or path.name.lower() in ("thumbs.db", "desktop.ini"):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from _walk(path, above | {path.resolve()})


def _at(parts: Sequence[str], level: int) -> str | None:
    return parts[level] if len(parts) > level else None


def _without_splits(folders: list[tuple[str, ...]]) -> tuple[list[tuple[str, ...]], Array]:
    """Drop each level of train/, test/ or fold_0/, and a lone folder around it. Tell which files lay in test/.

    Beside other names, a folder that holds images is a class: valid/ and invalid/, or train/ and car/.
    """
    tested, level, in_folds = np.zeros(len(folders), bool), 0, False
    while names := {parts[level] for parts in folders if len(parts) > level}:
        splits = {name: match[1].lower() for name in names if (match := _SPLIT.fullmatch(name))}
        holding = {parts[level] for parts in folders if len(parts) > level + 1}
        results = not holding and len(names) > 1 and set(splits.values()) == {"test"}  # test_positive, test_negative
        if len(splits) == len(names) and not results:
            in_folds |= len(names) > 1 and set(splits.values()) <= {"fold", "split"}  # whose test sets take turns
            tested |= [splits.get(_at(parts, level) or "", "").startswith("test") and not in_folds for parts in folders]
            first = 0 if holding and len({parts[:level] for parts in folders}) == 1 else level
            folders, level = [parts[:first] + parts[level + 1 :] for parts in folders], first
        elif not level and (nested := holding & splits.keys()):
            other = min(names - splits.keys())
            raise FedlensError(
                f"{min(nested)} is no class, and {other} lies beside it. Give one of them, or move one out"
            )
        else:
            level += 1
    return folders, tested


def fewest_patients(classes: int) -> int:
    """Fewer folders or prefixes than this are kinds of image, such as scanners or views."""
    return 2 * max(classes, 2) + 1


def _patients_first(folders: Sequence[tuple[str, ...]], group: str | None) -> bool:
    """Tell patient/class/ from class/patient/: many folders then hold the same few.

    They might be classes with the same views. Without data.group they count as patients, whose names must not leave.
    """
    first, second = ({_at(parts, level) for parts in folders} for level in (0, 1))
    numbered = all(re.search(r"\d", name or "") for name in first)
    likely = group in (None, FOLDER) or (numbered and len(first) > _MANY_PATIENTS)
    return likely and None not in second and len(second) > 1 and len(first) >= fewest_patients(len(second))


def _listing_tables(root: Path, files: Sequence[str], source: ImageSource) -> Iterator[tuple[str, Table]]:
    for name in files:
        if "/" not in name and Path(name).suffix.lower() in TABLES:
            table = read_list(root / name, source)
            if column_of(table, _PATH_COLUMNS):
                yield name, table


def read_list(path: Path, source: ImageSource) -> Table:
    return read_table(path, Reading(), [*_PATH_COLUMNS, source.target or "label"], verbatim=True)


def column_of(table: Table, names: Sequence[str]) -> str | None:
    return next((found for name in names if (found := find(name, table.names))), None)


def label_column(table: Table, source: ImageSource) -> str | None:
    if source.target and source.target not in table:
        raise FedlensError(f"it has no column '{source.target}', which data.target names")
    return column_of(table, [source.target] if source.target else _LABEL_COLUMNS)


def lists_files(table: Table) -> bool:
    return column_of(table, _PATH_COLUMNS) is not None


def list_table(path: Path, table: Table, source: ImageSource) -> Listing:
    """A cell is a path from the table's folder, or the name of a file below it, with or without its suffix."""
    root = path.parent
    column = column_of(table, _PATH_COLUMNS) or ""
    target = label_column(table, source)
    written = [cells.spelling(cell, as_code=True).replace("\\", "/") for cell in table.column(column).fillna("")]
    pictures, by_name = _files_in(root)[0], defaultdict(list)
    for name in pictures:
        for form in {Path(name).name, Path(name).stem}:
            by_name[form].append(name)
    names = []
    for row, cell in enumerate(written, 1):
        found = [Path(cell).as_posix()] if (root / cell).is_file() else by_name[cell]
        if len(found) != 1:
            raise FedlensError(
                f"row {row} of {path.name} names '{cell}', and {len(found) or 'no'} files have that name"
            )
        names.append(found[0])
    labels = table.labels(target) if target else cells.labels(pd.Series([None] * len(names)))
    facts = {name: table.labels(name) for name in table.names if name not in (column, target)}
    tested = np.zeros(len(names), bool)
    if split := column_of(table, ["split", "set", "subset"]):
        tested = facts[split].mapped(
            np.array([cells.key(name).startswith("test") for name in facts[split].names]), False
        )
    listed = {(root / name).resolve() for name in names}
    skipped = [name for name in pictures if (root / name).resolve() not in listed]
    return Listing(root, names, labels, tested.astype(bool), facts, skipped)

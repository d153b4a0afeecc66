"""Agreeing on the columns of a model that exists already, and tying its inputs and its outputs to them."""

import re
from collections.abc import Sequence

import numpy as np
from pydantic import Field

from fedlens.config import Section, Several
from fedlens.data import Numeric, Schema, Source
from fedlens.data.labels import united
from fedlens.data.targets import AnyTarget, Binary, Multiclass, Regression, Task
from fedlens.errors import FedlensError, quoted
from fedlens.federation import Federation, stage
from fedlens.reading import Reading, find, positions, truth
from fedlens.reading.cells import is_number
from fedlens.tables.columns.agreement import Agreement, Given, agree_on_columns, recounted
from fedlens.tables.columns.header import DataSettings, column_names
from fedlens.tables.columns.labels import common_labels
from fedlens.tables.models.model import TableModel
from fedlens.tables.outside.graph_files import GraphFile
from fedlens.tables.outside.models import Column, Graph, OutsideTrees
from fedlens.tables.outside.tree_files import TreesFile

ModelFile = TreesFile | GraphFile
_TIE = 0.01  # by which a column that the model takes for categories leads another
_UNNAMED = "the prediction"  # the target, where the files have none


class ModelSettings(Section):
    columns: Several[str] = Field((), description="The columns that the model reads, in its order, if it names none.")
    classes: Several[str] = Field((), description="The target's labels for the model's classes 0, 1 and so on.")


@stage("header", [column_names])
def site_headers(federation: Federation, *, reading: Reading, group: str | None) -> dict[str, list[str]]:
    answers = federation.each(column_names(source=Source(reading=reading, target="", group=group)))
    return {site: answer["names"] for site, answer in answers.items()}


def _in_header(name: str, header: Sequence[str]) -> str | None:
    """Libraries put underscores in place of the signs that they cannot have in a name."""
    if (name in header or not name.isdecimal()) and (exact := find(name, header)):
        return exact
    alike = [own for own in header if re.sub(r"[\W_]", "", own).casefold() == re.sub(r"[\W_]", "", name).casefold()]
    return alike[0] if len(alike) == 1 else None


def _columns(file: ModelFile, named: Sequence[str], data: DataSettings, headers: dict[str, list[str]]) -> list[Column]:
    """Return the model's columns as the first site spells them. Declared values name the categories that it codes."""
    names = list(named) or [column.name for column in file.columns]
    if len(names) != len(file.columns) or not all(names):
        raise FedlensError(
            f"The model has {len(file.columns)} inputs, which need their columns' names. List those in its order, as "
            "in model.columns=age,dose."
        )
    for site, header in headers.items():
        if absent := [name for name in names if not _in_header(name, header)]:
            raise FedlensError(
                f"Site '{site}' has no column {quoted(absent)}, which the model reads. Add it to the file or, if it "
                "has another name there, list all of the model's columns in model.columns."
            )
    header = next(iter(headers.values()))
    entries, columns = data.entries(header), []
    for name, column in zip(names, file.columns, strict=True):
        entry = entries[_in_header(name, header) or name]
        if "drop" in entry.roles or entry.name in (find(other or "", header) for other in (data.target, data.group)):
            raise FedlensError(f"The model reads '{entry.name}', so that cannot be dropped, the target or data.group.")
        if column.kind == "code" and not all(map(is_number, entry.categories)):
            column = Column(name=entry.name, kind="label", labels=entry.categories)
        columns.append(column.model_copy(update={"name": entry.name}))
    if len({column.name for column in columns}) < len(columns):
        raise FedlensError("Two of the model's inputs would read one column. Name them all in model.columns.")
    return columns


@stage("labels", [common_labels])
def site_labels(federation: Federation, *, source: Source, columns: list[str]) -> dict[str, tuple[str, ...]]:
    named = federation.each(common_labels(source=source.with_codes(columns), columns=columns))
    return {column: united(named, column) for column in columns}


def _with_label_lists(federation: Federation, file: TreesFile, columns: list[Column], source: Source) -> list[Column]:
    """Give each list of labels to a column, in their order, so that they best match the labels that the sites have."""
    longest = max(map(len, file.label_lists))
    candidates = [at for at, highest in enumerate(file.highest_codes) if highest < longest]
    seen = site_labels(federation, source=source, columns=[columns[at].name for at in candidates])
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # by how many lists are given out
    for at in candidates:
        for count, (score, chosen) in list(best.items()):
            if count < len(file.label_lists) and file.highest_codes[at] < len(labels := file.label_lists[count]):
                own = seen[columns[at].name]
                score += np.sum(positions(labels, own) >= 0) / max(len(own), 1) + _TIE * (columns[at].kind != "number")
                best[count + 1] = max(best.get(count + 1, (-1.0, [])), (score, [*chosen, at]))
    if len(file.label_lists) not in best:
        raise FedlensError("The model's lists of pandas categories fit none of its columns. Save it anew.")
    lists = dict(zip(best[len(file.label_lists)][1], file.label_lists, strict=True))
    return [
        Column(name=one.name, kind="label", labels=tuple(lists[at])) if at in lists else one
        for at, one in enumerate(columns)
    ]


def _known_labels(
    federation: Federation, file: ModelFile, columns: Sequence[Column], data: DataSettings
) -> dict[str, tuple[str, ...]]:
    """Return the categories to declare, so that one such as NA is not read as missing.

    A graph does not say which of its categories are whose, so each column gets those that the sites have in it.
    """
    entries = data.entries([column.name for column in columns])
    undeclared = [one for one in columns if one.kind == "label" and not entries[one.name].categories]
    if isinstance(file, TreesFile) or not (undeclared and file.words):
        return {one.name: one.labels for one in undeclared if one.labels}
    names = [one.name for one in undeclared]
    words = tuple(word for word in file.words if word not in ("", "nan", "None"))
    reading = data.reading.model_copy(update={"values": data.values | dict.fromkeys(names, words)})
    seen = site_labels(federation, source=Source(reading=reading, target="", group=data.group), columns=names)
    return {name: labels for name, labels in seen.items() if labels}


def _classes(file: ModelFile) -> tuple[str, ...]:
    """Return the labels of a model's classes, which are their numbers unless it names them."""
    if isinstance(file, GraphFile):
        return tuple(file.labels or map(str, range(max(file.width, 2))))
    return tuple(map(str, range(max(len(file.forest.base), 2))))


def _unobserved(file: ModelFile, task: Task | None) -> AnyTarget:
    if task in ("binary", "multiclass"):
        return (Binary if task == "binary" else Multiclass)(name=_UNNAMED, classes=_classes(file))
    return Regression(name=_UNNAMED, numeric=Numeric(name=_UNNAMED, low=-1, high=1))


def _in_models_order(
    file: ModelFile, schema: Schema, data: DataSettings, named: Sequence[str], federation: Federation
) -> tuple[AnyTarget, list[int]]:
    """Return the target with the model's classes, and the place of each among the model's outputs."""
    target, own = schema.target, tuple(named) or _classes(file)
    entry = schema.reading.entries([target.name])[target.name]
    places = positions(own, target.classes)
    if len(own) != len(_classes(file)) or (named and (places < 0).all()):
        raise FedlensError(
            f"model.classes must list the model's {len(_classes(file))} classes, as '{target.name}' has them."
        )
    if isinstance(target, Binary):
        labelled = named or (isinstance(file, GraphFile) and file.labels)
        if places[1] >= 0 and (labelled or places[0] >= 0):  # but the 1 of 1 and 2 is not its class 1
            return target, [1 - places[1], places[1]]
        if not data.positive and not truth(entry.values.get(target.classes[1]) or target.classes[1]):
            raise FedlensError(
                f"The model gives the probability of one of {quoted(target.classes)}, and does not say of which. Name "
                "that class with --positive. If it learnt from these very labels through scikit-learn's interface, set "
                f"model.classes={','.join(sorted(target.classes))}, and --positive may then be either."
            )
        return target, [0, 1]
    if (places < 0).any():
        found = sorted(target.classes, key=float if all(map(is_number, target.classes)) else str)
        if named or len(found) != len(own):
            raise FedlensError(
                f"The model has {len(own)} classes, and '{target.name}' has {quoted(found)}. List all of the model's "
                "classes in its order, in model.classes."
            )
        federation.progress.note(f"The model's classes are taken to be {quoted(own := tuple(found))}, in that order.")
    return Multiclass(name=target.name, classes=own), list(range(len(own)))


def adopt_model(
    federation: Federation, file: ModelFile, *, data: DataSettings, task: Task | None, settings: ModelSettings
) -> tuple[Agreement, TableModel]:
    if task and file.task and task != file.task:
        raise FedlensError(f"The model's task is {file.task}, but task is set to {task}. Remove that setting.")
    columns = _columns(file, settings.columns, data, site_headers(federation, reading=data.reading, group=data.group))
    if isinstance(file, TreesFile) and file.label_lists:
        columns = _with_label_lists(
            federation, file, columns, Source(reading=data.reading, target="", group=data.group)
        )
    known = _known_labels(federation, file, columns, data)
    task = task or file.task
    kinds = {one.name: "numeric" if one.kind == "number" else "categorical" for one in columns}
    given = Given(kinds, None if data.target else _unobserved(file, task))
    data = data.model_copy(update={"target": data.target or "", "values": data.values | known})
    agreement = agree_on_columns(federation, data=data, task=task, given=given)
    places = list[int]()
    plan = agreement.plan
    if plan.columns.target.classes:
        if not task and plan.columns.target.outputs > 1:
            raise FedlensError("The model has one output. Set task=regression, or name its class with --positive.")
        target, places = _in_models_order(file, plan.columns, data, settings.classes, federation)
        if target != plan.columns.target:
            schema = Schema(features=plan.columns.features, target=target, reading=plan.columns.reading)
            agreement = recounted(federation, agreement=agreement, plan=plan.model_copy(update={"columns": schema}))
    return agreement, _tied(file, columns, agreement.plan.columns, places)


def _tied(file: ModelFile, columns: Sequence[Column], schema: Schema, places: Sequence[int]) -> TableModel:
    features = np.array([schema.names.index(column.name) for column in columns], np.int32)
    target = schema.target
    ordered = tuple(columns[at] for at in np.argsort(features))
    if isinstance(file, GraphFile):
        feeds = tuple(
            one.model_copy(update={"features": tuple(features[list(one.features)].tolist())}) for one in file.feeds
        )
        weights = {"graph": np.frombuffer(file.content, np.uint8)}
        return Graph(
            weights=weights,
            columns=ordered,
            feeds=feeds,
            output=file.output,
            classes=tuple(map(int, places)),
            words=tuple(file.words),
        )
    forest = file.forest._replace(feature=np.where(file.forest.feature < 0, -1, features[file.forest.feature]))
    line = (-1.0, 0.0) if list(places) == [1, 0] else None
    if isinstance(target, Regression):
        line = 1 / target.unit, -target.numeric.centre / target.unit
    return OutsideTrees(
        weights=forest._asdict(), library=file.library, columns=ordered, exponential=file.exponential, calibration=line
    )

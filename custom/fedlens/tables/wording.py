"""Columns, cells and classes in the dictionary's words. Keys and settings keep the names in the file."""

import re
from collections.abc import Sequence

from fedlens.data import Output, Schema
from fedlens.reading import positions
from fedlens.reading.cells import spelling
from fedlens.report.words import shown


class Wording:
    def __init__(self, schema: Schema) -> None:
        self._target = schema.target
        modelled = schema.reading.entries([*schema.names, schema.target.name])
        self.entries = {entry.name: entry for entry in schema.reading.dictionary} | modelled

    def label(self, name: str) -> str:
        return (self.entries[name].label if name in self.entries else "") or name

    def heading(self, name: str) -> str:
        """Return the label with its unit, as on an axis."""
        unit = self.entries[name].unit if name in self.entries else ""
        return f"{self.label(name)} ({unit})" if unit else self.label(name)

    def headings(self, names: Sequence[str]) -> list[str]:
        """Columns of one label are told apart by their names."""
        headings = list(map(self.heading, names))
        return [
            f"{one} [{name}]" if headings.count(one) > 1 else one for name, one in zip(names, headings, strict=True)
        ]

    def cell(self, name: str, cell: object) -> str:
        """Return a code's label, or a number with its unit."""
        if not (entry := self.entries.get(name)) or cell != cell:
            return shown(cell)
        if entry.values and (at := positions(list(entry.values), [spelling(cell, as_code=True)])[0]) >= 0:
            return list(entry.values.values())[at] or shown(cell)
        return f"{shown(cell)} {entry.unit}" if entry.unit and isinstance(cell, float) else shown(cell)

    def amount(self, name: str, size: float) -> str:
        return f"{size:g} {self.entries[name].unit}".strip()

    @property
    def classes(self) -> list[str]:
        return [self._class(name) for name in self._target.classes]

    def _class(self, name: str) -> str:
        """A class may be put together from several codes, as in "not 1 or 2"."""
        parts = [name] if name in self.entries[self._target.name].values else re.split("(^not | or )", name)
        return "".join(self.cell(self._target.name, part) if at % 2 == 0 else part for at, part in enumerate(parts))

    @property
    def goal(self) -> str:
        return self._target.in_words(self.heading(self._target.name), self.classes)

    def output(self, output: Output, index: int) -> str:
        """Return what is explained. A class such as 1 or yes says little without the target's label."""
        name, classes = self._target.name, self.classes
        if self.entries[name].label:
            classes = [f"{self.label(name)}: {one}" for one in classes]
        return self._target.output_name(output, index, self.heading(name), classes)

    def glossed(self, sentence: str) -> str:
        """Add each column's label where a message first names it."""
        for name, entry in self.entries.items():
            if entry.label and entry.label != name:
                sentence = sentence.replace(f"'{name}'", f"'{name}' ({entry.label})", 1)
        return sentence

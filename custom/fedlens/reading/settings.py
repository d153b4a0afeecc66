"""Settings that say how a file is read."""

import codecs
from collections.abc import Sequence
from typing import Literal

from pydantic import Field, field_validator

from fedlens.config import Section, Several
from fedlens.reading.cells import find
from fedlens.reading.dictionary import Entry


class CellSettings(Section):
    """How the cells of any table are read."""

    missing: dict[str, Several[str]] = Field({}, description="Further codes for a missing cell, by column; * for all.")
    decimal: Literal["point", "comma"] | None = Field(None, description="The decimal mark, where a file is ambiguous.")
    encoding: str | None = Field(None, description="The encoding of text that is not Unicode; by default Windows-1252.")
    date_order: Literal["dmy", "mdy"] | None = Field(None, description="Day or month first, where that is ambiguous.")
    drop: Several[str] = Field((), description="Columns to leave out.")
    types: dict[str, Literal["numeric", "categorical"]] = Field({}, description="Types that override the inferred.")
    values: dict[str, Several[str]] = Field({}, description="The public categories of a column, by column.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"there is no encoding called '{name}'") from None


class Reading(CellSettings):
    """What a file cannot tell about itself."""

    names: Several[str] = Field((), description="The columns of a file without a header, in order.")
    dictionary: tuple[Entry, ...] = Field((), description="The data dictionary, which `--dictionary FILE` fills.")

    def entries(self, names: Sequence[str]) -> dict[str, Entry]:
        """Return what is declared of each of a file's columns. Settings come before the dictionary."""
        described = {find(entry.name, names): entry for entry in self.dictionary}
        missing = {find(name, names): codes for name, codes in self.missing.items()}
        types = {find(name, names): kind for name, kind in self.types.items()}
        values = {find(name, names): codes for name, codes in self.values.items()}
        dropped = {find(name, names) for name in self.drop}
        entries = {}
        for name in names:
            entry = described.get(name) or Entry(name=name)
            changes = {
                "name": name,
                "type": types.get(name, "categorical" if name in values else entry.type),
                "values": {code: entry.values.get(code, "") for code in values.get(name, entry.values)},
                "missing": (*self.missing.get("*", ()), *missing.get(name, ()), *entry.missing),
                "roles": ("drop",) if name in dropped else entry.roles,
            }
            entries[name] = entry.model_copy(update=changes)
        return entries

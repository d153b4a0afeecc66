"""What is declared about a column: by the study's data dictionary, by a setting, or by the file itself."""

import re
from typing import Literal

from fedlens.config import Section

Type = Literal["numeric", "categorical", "text", "date", "identifier", "list"]
Role = Literal["feature", "target", "group", "time", "subgroup", "barred", "drop"]
_SPECIAL = r"-[0-9]+|9+[5-9]|7{2,}|8{2,}"  # codes such as -1 and 999 alone explain a quantity, and are no categories


class Entry(Section):
    name: str
    label: str = ""
    unit: str = ""
    type: Type | None = None
    values: dict[str, str] = {}  # noqa: RUF012  each code's label, which may be empty
    missing: tuple[str, ...] = ()
    range: tuple[float, float] | None = None
    roles: tuple[Role, ...] = ()
    reason: str = ""  # the words or code to give a customer

    @property
    def kind(self) -> Type | None:
        """The type that is declared, or that a range or a list of codes implies."""
        if self.type:
            return self.type
        if self.range:
            return "numeric"
        special = all(re.fullmatch(_SPECIAL, code) for code in self.values)
        return None if special else "categorical"

    @property
    def keeps_spelling(self) -> bool:
        return self.kind in ("categorical", "text", "identifier")

    @property
    def categories(self) -> tuple[str, ...]:
        return tuple(code for code in self.values if code not in self.missing) if self.kind == "categorical" else ()


class FileFacts(Section):
    """What a file says of itself beside its cells, and what its reader had to assume."""

    columns: dict[str, Entry] = {}  # noqa: RUF012
    notes: tuple[str, ...] = ()  # for the file's owner alone, since they quote cells
    assumed_encoding: bool = False

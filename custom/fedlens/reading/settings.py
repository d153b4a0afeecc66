"""Settings that say how a file is read."""

import codecs
from typing import Literal

from pydantic import Field, field_validator

from fedlens.config import Section, Several


class Reading(Section):
    """What a file cannot tell about itself."""

    names: Several[str] = Field((), description="The columns of a file without a header, in order.")
    missing: dict[str, Several[str]] = Field({}, description="Further codes for a missing cell, by column; * for all.")
    decimal: Literal["point", "comma"] | None = Field(None, description="The decimal mark, where a file is ambiguous.")
    encoding: str | None = Field(None, description="The text encoding, if not UTF-8, UTF-16 or Windows-1252.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"there is no encoding called '{name}'") from None

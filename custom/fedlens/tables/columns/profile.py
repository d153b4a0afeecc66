"""What each column looks like at one site: the evidence from which the sites agree on types."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.reading import Table
from fedlens.reading.cells import key
from fedlens.reading.dates import holds_dates
from fedlens.tables.columns.evidence import Facts

FEW_VALUES = 10
"""A numeric target with no more distinct whole values than this is taken for classes."""

FEW_CODES = 30  # a column with no more values is a category, even if it is named as an identifier
_MANY_LABELS, _ROWS_PER_LABEL = 50, 30
_FEWEST_CODES, LEAST_CODED = 3, 0.005  # cells with a leading zero, and their share of the numerals
_ID_WORDS = {"id", "ids", "identifier", "uuid", "guid", "mrn", "ssn", "iban", "pid", "uid"}
_PERSONS = "patient|person|subject|participant|customer|client|user|member|account|employee|student|case|record"
_PERSON_ID = re.compile(rf"({_PERSONS}) ?(id|no|nr|nbr|num|number|key|code|ref|#)|mrn|ssn|iban|pid|uid")
_CONTACT = re.compile(
    rf"((first|last|full|given|family|card|holder|{_PERSONS}) ?(name|holder)|surname|(card|cc) ?(id|no|num|number)"
    r"|(e ?mail|home|street|ip|postal|billing) ?address|address|street|e ?mail|(tele|cell ?|mobile ?)?phone( "
    r"?(no|number))?)"
)
_WITH_UNIT = r"^-?[0-9]+(?:[.,][0-9]+)? ?([°µ]?[A-Za-z][A-Za-z/²]{0,9}|)$"
EMAIL = r"[^@\s]+@[^@\s]+\.\w+"


@dataclass(frozen=True)
class Profile:
    """Two counts and then votes, each of which adds up over sites."""

    present: float  # cells that are not missing
    distinct: float
    sites: int  # 1, if enough people have a value
    numeric: int  # 1 if most cells are numbers, or most of many distinct values
    dates: int  # 1 if most cells are dates
    identifier: int  # 1 if the column looks like one
    repeats: int  # 1 if one value stands in rows that otherwise differ
    many_valued: int  # 1 if there are more than FEW_VALUES values, or several fractions
    two_valued: int  # 1 if there are no more than two values
    coded: int  # 1 if its numerals are codes
    worded: int  # 1 if it has text
    assumed_encoding: int  # 1 if it has letters whose encoding was assumed

    def facts(self, name: str) -> Facts:
        two_valued = self.two_valued == self.sites
        numeric = self.numeric > 0 and not self.coded
        return Facts(
            filled=self.sites > 0 and self.present > 0,
            numeric=numeric,
            dates=self.dates > 0 and self.dates >= self.numeric,
            identifier=self.identifier > self.sites / 2,
            repeats=self.repeats > 0,
            free_text=not numeric and self.distinct > most_labels(self.present, self.sites),
            few_ids=named_as_identifier(name) and self.distinct <= FEW_CODES * self.sites,
            mixed_flag=0 < self.numeric < self.sites and two_valued,
            many_valued=self.many_valued > 0,
            two_valued=two_valued,
            coded=self.coded > 0,
            worded=self.worded > 0,
            assumed_encoding=self.assumed_encoding > 0,
        )


def most_labels(cells: float, sites: int) -> float:
    """Return the number of labels, added up over the sites, beyond which a column is free text."""
    return max(_MANY_LABELS * sites, cells / _ROWS_PER_LABEL)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+|#", key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def named_as_identifier(name: str) -> bool:
    parts = words(name)
    return bool(parts) and (parts[0] in _ID_WORDS or parts[-1] in _ID_WORDS or names_person(name))


def names_person(name: str) -> bool:
    return bool(_PERSON_ID.fullmatch(" ".join(words(name)[-2:])))


def names_contact(name: str) -> bool:
    """Such a column names people if it has many values. With few, as in has_phone, it is a flag."""
    return bool(_CONTACT.fullmatch(" ".join(words(name)[-2:])) or re.fullmatch(f"name|holder|{_PERSONS}", key(name)))


def profile(table: Table, name: str, distinct_rows: Array) -> tuple[Profile, Array]:
    """Return the column's profile, and which rows have a value. `distinct_rows` marks one copy of each row."""
    parsed = table.parse(name)
    dates = holds_dates(table, name)
    declared = table.declared(name)
    boolean = pd.api.types.is_bool_dtype(table.column(name))  # as in Parquet; other files have words for it
    numbers = np.isfinite(parsed.values)
    coded = declared.kind != "numeric" and _are_codes(table, name, numbers)
    numeric = numbers.sum() > parsed.text.sum() and not (boolean or coded or declared.keeps_spelling)
    present, values, texts = numbers, parsed.values, pd.Series([], dtype="str")
    if not numeric:
        labels = table.labels(name)
        present = labels.codes >= 0
        values = labels.codes
        texts = pd.Series(labels.names, dtype="str")
    seen = values[present & distinct_rows]
    unique = np.unique(seen)
    whole = bool(np.all(unique == np.round(unique)))
    addresses = texts.str.fullmatch(EMAIL).mean() > 0.5
    person = names_person(name) or addresses or (names_contact(name) and len(unique) > FEW_VALUES)
    named = person or (named_as_identifier(name) and len(unique) > min(FEW_CODES, len(seen) / 4))
    serial = bool(numeric) and _is_serial(unique, len(seen))
    votes = {
        "sites": 1,
        "numeric": not dates and (numeric or (not declared.keeps_spelling and _are_measurements(texts))),
        "dates": dates,
        "identifier": whole and (named or serial),
        "repeats": len(unique) < len(seen),
        "many_valued": len(unique) > FEW_VALUES or (len(unique) > 2 and not whole),
        "two_valued": len(unique) <= 2,
        "coded": coded,
        "worded": parsed.text.any(),
        "assumed_encoding": table.facts.assumed_encoding and not all(map(str.isascii, texts)),
    }
    return Profile(int(present.sum()), len(unique), **{vote: int(bool(said)) for vote, said in votes.items()}), present


def _are_codes(table: Table, name: str, numbers: Array) -> bool:
    """A stray 07 among quantities makes no column of codes."""
    marked = table.code_cells(name).sum()
    return bool(numbers.any() and marked >= min(max(_FEWEST_CODES, LEAST_CODED * numbers.sum()), numbers.sum()))


def _are_measurements(texts: pd.Series) -> bool:
    """Tell whether most values are numbers, bare or with one unit, however common a few others such as <5 are."""
    units = texts.str.extract(_WITH_UNIT)[0].value_counts()
    return len(units) > 0 and units.iloc[0] > max(FEW_VALUES, 0.75 * len(texts))


def _is_serial(unique: Array, cells: int) -> bool:
    """Tell whether whole numbers never repeat though chance would repeat them, or are long and all equally so."""
    if len(unique) < cells or cells < 20:
        return False
    chance_repeats = cells**2 / (2 * (unique[-1] - unique[0] + 1))
    long = unique[0] >= 1e7 and len(f"{unique[0]:.0f}") == len(f"{unique[-1]:.0f}")
    return bool(chance_repeats >= 10 or long)

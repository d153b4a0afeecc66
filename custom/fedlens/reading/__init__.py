"""From a file to cells. It knows nothing of federation."""

from fedlens.reading.cells import find, label_key, name_key, positions, truth
from fedlens.reading.dictionary import Entry
from fedlens.reading.reader import read_table
from fedlens.reading.settings import Reading
from fedlens.reading.table import Table
from fedlens.reading.words import NO_OUTCOME

__all__ = ["NO_OUTCOME", "Entry", "Reading", "Table", "read_table"]
__all__ += ["find", "label_key", "name_key", "positions", "truth"]

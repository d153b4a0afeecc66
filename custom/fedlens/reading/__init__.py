"""From a file to cells. It knows nothing of federation."""

from fedlens.reading.cells import label_key, name_key, positions, truth
from fedlens.reading.reader import read_table
from fedlens.reading.settings import Reading
from fedlens.reading.table import Table, find
from fedlens.reading.words import NO_OUTCOME

__all__ = ["NO_OUTCOME", "Reading", "Table", "find", "label_key", "name_key", "positions", "read_table", "truth"]

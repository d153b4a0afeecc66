"""What the kinds of data share: features, targets, the hold-out and a site's rows."""

from fedlens.data.encoded import Encoded, row_blocks
from fedlens.data.features import Categorical, Numeric
from fedlens.data.holdout import TEST, TRAIN, VALIDATION, count_people
from fedlens.data.schema import Schema
from fedlens.data.site_rows import Plan, Source, person_shares, site_part, site_parts, site_persons, site_table
from fedlens.data.targets import Output, Target

__all__ = ["Categorical", "Encoded", "Numeric", "Output", "Plan", "Schema", "Source", "Target", "row_blocks"]
__all__ += ["TEST", "TRAIN", "VALIDATION", "count_people", "person_shares"]
__all__ += ["site_part", "site_parts", "site_persons", "site_table"]

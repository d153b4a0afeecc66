"""Ask the sites, get a sum: stages, steps, the gate and the journal. These are the names that an algorithm needs."""

from fedlens.federation.answers import Figures, Header, Labels, Sum, Update
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site, site_cache, stage_cache
from fedlens.federation.stages import Stage, stage
from fedlens.federation.steps import ALWAYS, BY_RECORD, BY_SITE, WITHOUT_DP, Call, Step, step
from fedlens.privacy.cells import Blurred, Measured, Noised, Sizes, Votes
from fedlens.privacy.ring import COUNTS, MOMENTS, WEIGHTS

__all__ = ["Call", "Federation", "Site", "Stage", "Step", "site_cache", "stage", "stage_cache", "step"]
__all__ += ["Figures", "Header", "Labels", "Sum", "Update"]  # what a step answers
__all__ += ["Blurred", "Measured", "Noised", "Sizes", "Votes"]  # what it declares about its cells
__all__ += ["ALWAYS", "BY_RECORD", "BY_SITE", "COUNTS", "MOMENTS", "WEIGHTS", "WITHOUT_DP"]  # its protections and rings

"""What a site allows to leave it, and what a job promises."""

from typing import Literal

from pydantic import Field

from fedlens.config import Section

Unit = Literal["record", "person", "site"]
Protection = Literal["none", "record", "site"]
"""What a job's differential privacy protects, if it has any. A person's rows count as one record."""


Reads = Literal["all", "train", "test"]
"""Whose rows a release depends on. No one both trains and tests, so releases of those two parts cost side by side."""

_NAMING_RISK = 0.1


class Budget(Section):
    epsilon: float = Field(gt=0)
    delta: float = Field(1e-5, gt=0, lt=1)


class Promise(Budget):
    """The guarantee of one whole job."""

    unit: Unit

    @property
    def protection(self) -> Protection:
        return "site" if self.unit == "site" else "record"

    @property
    def risk(self) -> float:
        """The chance that is allowed of naming a category that one person has. It is a part of δ."""
        return _NAMING_RISK * self.delta if self.protection == "record" else 0.0


class Policy(Section):
    """Read from the site's own config. No job can change it."""

    min_group: int = Field(5, ge=2, description="The fewest people that a statistic, category or point describes.")
    min_sites: int = Field(3, ge=1, description="The fewest sites in a masked sum. At 1, sums may go unmasked.")
    site_figures: bool = Field(
        False,
        description="Whether this site's own size, metrics and drift may be published, and a job may train without "
        "it to compare. A simulated site allows that.",
    )
    require_dp: bool = Field(False, description="Refuse jobs without differential privacy.")
    budget: Budget | None = Field(None, description="The total for each data set, over all jobs. Implies require_dp.")
    trusted_sites: int = Field(
        0,
        ge=0,
        description="How many other sites it trusts not to collude with the server. They share its privacy noise.",
    )
    seeded_blur: bool = Field(
        False, description="Draw the blur from the job's seed, as simulated sites do. The server could then remove it."
    )

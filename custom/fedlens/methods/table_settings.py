"""The settings that all jobs on tables have."""

from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from fedlens.config import Section, Several, merged
from fedlens.data.targets import Task
from fedlens.evaluation.decisions import ThresholdSettings
from fedlens.explain.shapley import ShapleySettings
from fedlens.methods.base import JobSettings
from fedlens.privacy.budget import PrivacySettings
from fedlens.privacy.policy import Promise
from fedlens.reading import Reading
from fedlens.tables.background.building import BackgroundSettings
from fedlens.tables.columns.header import DataSettings
from fedlens.tables.models.network import NetworkSettings
from fedlens.tables.models.schedule import TableTraining


class ExplainSettings(ShapleySettings):
    importance_rows: int | None = Field(
        None, ge=1, description="Rows for global importance; by default 600, or down to 100 if wide."
    )


class TableNetwork(NetworkSettings):
    ramps: int = Field(24, ge=0, le=64, description="The most ramps for a numeric column, under averaged_adam.")


class ReportSettings(Section):
    subgroup: Several[str] | None = Field(None, description="The columns by which metrics are broken down.")
    folds: int | None = Field(None, ge=2, le=20, description="Score by cross-validation with so many folds.")
    leave_site_out: bool = Field(False, description="Also train without each site in turn, and score the model there.")


class TableSettings(JobSettings):
    task: Task | None = Field(None, description="By default it is inferred from the target.")
    data: DataSettings = DataSettings()
    network: TableNetwork = TableNetwork()
    training: TableTraining = TableTraining()
    background: BackgroundSettings = BackgroundSettings()
    explain: ExplainSettings = ExplainSettings()
    privacy: PrivacySettings = PrivacySettings()
    report: ReportSettings = ReportSettings()
    threshold: ThresholdSettings = ThresholdSettings()

    private_rounds: ClassVar[int] = 150  # the default under differential privacy
    after_training: ClassVar[tuple[str, ...]] = ("background", "explain", "report", "threshold")

    @model_validator(mode="before")
    @classmethod
    def _with_roles(cls, values: Any) -> Any:
        """The dictionary's roles fill the settings that are not given. A private job has no subgroups."""
        try:
            dictionary = Reading(dictionary=values["data"]["dictionary"]).dictionary
        except (KeyError, TypeError, ValueError):  # there is none, or the field's own validation will name the fault
            return values
        for role, section in {"target": "data", "group": "data", "time": "data", "subgroup": "report"}.items():
            names = [entry.name for entry in dictionary if role in entry.roles]
            unscored = role == "subgroup" and values.get("privacy", {}).get("epsilon")
            if names and not unscored and values.get(section, {}).get(role) is None:
                values = merged(values, {section: {role: names if role == "subgroup" else names[0]}})
        return values

    @model_validator(mode="after")
    def _has_mechanisms(self) -> Self:
        if self.privacy.epsilon and self.background.method == "fcm":
            raise ValueError("background.method=fcm has no privacy mechanism. With privacy.epsilon, use sketch")
        blurred = {f"report.{name}": value for name, value in self.report} | {"data.time": self.data.time}
        for name, value in (blurred | {"a rule for the threshold": self.threshold.rule}).items():
            if self.privacy.epsilon and value:
                raise ValueError(f"{name} has no privacy mechanism. With privacy.epsilon, leave it out")
        if self.report.folds and self.data.time:
            raise ValueError("report.folds would train on later rows than it scores. With data.time, leave it out")
        if self.report.folds and self.data.validation + 1 / self.report.folds > 0.9:
            raise ValueError("data.validation and report.folds leave less than a tenth of the rows for training")
        return self

    @property
    def subgroups(self) -> list[str]:
        return list(dict.fromkeys(self.report.subgroup or ()))

    @property
    def promise(self) -> Promise | None:
        return self.privacy.promise(grouped=self.data.group is not None)

    @property
    def audited(self) -> bool:
        """Under differential privacy the audit needs a share of the budget, and records to spend it on."""
        affordable = self.promise is None or (self.promise.protection == "record" and self.privacy.audit > 0)
        return self.background.audit and affordable

    @property
    def sketched(self) -> bool:
        return self.background.method != "fcm" or self.audited

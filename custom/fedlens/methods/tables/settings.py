"""The settings that all jobs on tables have."""

from typing import Self

from pydantic import Field, model_validator

from fedlens.background.tables import BackgroundSettings
from fedlens.config import Section
from fedlens.data.settings import DataSettings, Task
from fedlens.explain.shapley import ShapleySettings
from fedlens.learning.fedavg import TrainingSettings
from fedlens.learning.networks import NetworkSettings
from fedlens.methods.base import JobSettings
from fedlens.privacy.policy import Promise
from fedlens.privacy.spending import PrivacySettings


class ExplainSettings(ShapleySettings):
    importance_rows: int | None = Field(
        None, ge=1, description="Rows for global importance; by default 600, or down to 100 if wide."
    )


class ReportSettings(Section):
    subgroup: str | None = Field(None, description="A column by which metrics are broken down.")


class TableSettings(JobSettings):
    task: Task | None = Field(None, description="binary, multiclass or regression; by default inferred.")
    data: DataSettings = DataSettings()
    network: NetworkSettings = NetworkSettings()
    training: TrainingSettings = TrainingSettings()
    background: BackgroundSettings = BackgroundSettings()
    explain: ExplainSettings = ExplainSettings()
    privacy: PrivacySettings = PrivacySettings()
    report: ReportSettings = ReportSettings()

    @model_validator(mode="after")
    def _has_mechanisms(self) -> Self:
        if self.privacy.epsilon and self.background.method == "fcm":
            raise ValueError("background.method=fcm has no privacy mechanism. With privacy.epsilon, use sketch")
        for name, value in {"report.subgroup": self.report.subgroup, "data.time": self.data.time}.items():
            if self.privacy.epsilon and value:
                raise ValueError(f"{name} has no privacy mechanism. With privacy.epsilon, leave it out")
        return self

    @property
    def dataset(self) -> str:
        return self.data.dataset

    @property
    def promise(self) -> Promise | None:
        return self.privacy.promise(grouped=self.data.group is not None)

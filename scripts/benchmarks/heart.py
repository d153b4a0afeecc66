"""The four hospitals of the heart disease data, one site each, with their files as published."""

from pathlib import Path

from common import data_folder, interval, publish, run_job, scratch
from fedlens.cli.sites import SiteOptions

NAMES = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
SETTINGS = [f"data.names={NAMES}", "data.target=num", "data.positive=>0", "data.missing.chol=0"]


def hospitals() -> dict[str, Path]:
    names = ("cleveland", "hungarian", "switzerland", "va")
    return {name: data_folder() / "tabular" / "heart" / f"processed.{name}.data" for name in names}


if __name__ == "__main__":
    sites = SiteOptions(named=[f"{name}={path}" for name, path in hospitals().items()])
    with scratch() as folder:
        runs = [
            run_job("fedshap_fcm", folder / "out", sites, f"seed={seed}", *SETTINGS, "background.audit=false").summary[
                "metrics"
            ]
            for seed in range(10)
        ]
    publish("heart", [{name: interval([run[name] for run in runs]) for name in ("accuracy", "auroc")}])

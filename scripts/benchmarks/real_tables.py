"""Real tables for the benchmark of models, each divided into rows for the sites and rows that stay outside."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from common import TARGETS, data_folder, table_path
from heart import NAMES, hospitals


@dataclass(frozen=True)
class RealTable:
    read: Callable[[], pd.DataFrame]
    target: str
    tuned_on: bool = False  # whether the defaults were chosen with its help
    group: str | None = None
    site: str | None = None  # the column that gives its real sites, which stand in for the skewed split

    def divided(self, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the sites' rows, and a quarter of the people as outside rows."""
        rows = self.read()
        people = pd.factorize(rows[self.group])[0] if self.group else np.arange(len(rows))
        outside = np.random.default_rng(seed).random(people.max() + 1)[people] < 0.25
        return rows[~outside], rows[outside]


def _shared(name: str, *, tuned_on: bool = False) -> RealTable:
    def read() -> pd.DataFrame:
        return pd.read_csv(table_path(name)).dropna(axis=1, how="all").drop(columns="id", errors="ignore")

    return RealTable(read, TARGETS[name], tuned_on)


def _heart() -> pd.DataFrame:
    by_site = {site: pd.read_csv(path, names=NAMES.split(","), na_values="?") for site, path in hospitals().items()}
    rows = pd.concat([rows.assign(hospital=site) for site, rows in by_site.items()], ignore_index=True)
    return rows.assign(num=(rows["num"] > 0) * 1, chol=rows["chol"].replace(0, np.nan))


def _diabetes130() -> pd.DataFrame:
    """Diagnoses are cut to their ICD-9 category, and written so that they are codes."""
    rows = pd.read_csv(data_folder() / "tabular/diabetes130.csv.gz", dtype=str, keep_default_na=False, na_values="?")
    counts = ["time_in_hospital", *(name for name in rows if name.startswith("num"))]
    diagnoses = {name: "D" + rows[name].str.split(".").str[0] for name in ("diag_1", "diag_2", "diag_3")}
    rows = rows.astype(dict.fromkeys(counts, int)).assign(**diagnoses, readmitted=rows["readmitted"].eq("<30") * 1)
    return rows.drop(columns="encounter_id")


def _statsmodels(name: str) -> pd.DataFrame:
    import statsmodels.api as sm

    rows = getattr(sm.datasets, name).load_pandas().data
    return rows.assign(affairs=(rows["affairs"] > 0) * 1) if name == "fair" else rows


def _progression() -> pd.DataFrame:
    from sklearn.datasets import load_diabetes

    return load_diabetes(as_frame=True, scaled=False).frame


def _heavy_tails() -> pd.DataFrame:
    """Generated: log-normal, Student and Pareto columns, of which the outcome follows the logarithms."""
    rng, count = np.random.default_rng(0), 8000
    x = np.hstack([rng.lognormal(0, 1.5, (count, 6)), rng.standard_t(2, (count, 5)), rng.pareto(1.2, (count, 5))])
    x[:, 1] *= x[:, 0] ** 0.5
    logs, signs = np.log(x[:, :3]), np.tanh(x[:, 6:9])
    risk = logs @ [0.6, -0.4, 0] + 2 * signs[:, 0] * signs[:, 1] + np.log1p(x[:, 11]) + logs[:, 2] * signs[:, 2] / 2
    return pd.DataFrame(x).add_prefix("x").assign(y=(risk + rng.logistic(size=count) > 1) * 1)


def wide_rows(columns: int, count: int = 3000) -> pd.DataFrame:
    """Generated: correlated columns of which half the cells are missing in every third, and a tenth are categories."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, columns)) + rng.normal(size=(count, 5)) @ rng.normal(0, 0.4, (5, columns))
    rows = pd.DataFrame(x.round(3)).add_prefix("x").mask((rng.random(x.shape) < 0.5) & (np.arange(columns) % 3 == 2))
    for name in rows.columns[9::10]:
        rows[name] = pd.cut(rows[name], [-np.inf, -1, 0, 1, np.inf], labels=list("abcd"))
    risk = x[:, :10].sum(axis=1) / 2 + x[:, 0] * x[:, 1]
    return pd.concat([rows, pd.Series((risk + rng.logistic(size=count) > 0) * 1, name="y")], axis=1)


FURTHER_TABLES = {
    "cards": RealTable(lambda: pd.read_parquet(data_folder() / "fraud/creditcard.parquet"), "Class"),
    "heavy tails": RealTable(_heavy_tails, "y"),
    "wide": RealTable(lambda: wide_rows(100), "y"),
}
TABLES = {
    **{name: _shared(name, tuned_on=True) for name in ("wdbc", "concrete", "abalone", "phoneme", "powerplant")},
    "randhie": RealTable(lambda: _statsmodels("randhie"), "mdvis", tuned_on=True),
    "gusto": RealTable(lambda: pd.read_csv(data_folder() / "tabular/gusto.csv.gz"), "day30", True, site="regl"),
    "progression": RealTable(_progression, "target"),
    "heart": RealTable(_heart, "num", site="hospital"),
    "rice": _shared("rice"),
    "fair": RealTable(lambda: _statsmodels("fair"), "affairs"),
    "magic": _shared("magic"),
    "diabetes130": RealTable(_diabetes130, "readmitted", group="patient_nbr"),
}
